"""Puts the regions' nodes into the outline. It imports onnx, so it is imported only for an export."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper

from fxquant.io.onnx.builder import GraphBuilder, Int4, OnnxNode
from fxquant.io.onnx.folding import guard_folding
from fxquant.io.onnx.outline import DOMAIN, OPSET

IR_VERSION = 10

WriteRegion = Callable[[GraphBuilder, int, Sequence[str]], Sequence[str]]
"""Takes a region's number and the names of its inputs, and gives those of its outputs."""


def fill_in(
    model: onnx.ModelProto, write_region: WriteRegion, check: Callable[[GraphBuilder, str], str]
) -> None:
    """`check` takes the name of the model's first output, and may put nodes after it."""
    graph = model.graph
    taken = [value.name for value in (*graph.input, *graph.initializer)]
    builder = GraphBuilder([*taken, *(name for node in graph.node for name in (node.name, *node.output))])
    read = {name for node in graph.node for name in node.input}
    nodes: list[onnx.NodeProto] = []

    def add(results: Sequence[str], outputs: Sequence[str]) -> None:
        """The builder's nodes, with `results` under the names of `outputs`."""
        made, names = {node.output for node in builder.nodes}, dict[str, str]()
        copies = []
        for result, output in zip(results, outputs, strict=True):
            # Renaming comes first, as ONNX Runtime's optimizer can lose the output of an Identity.
            if output and (result not in made or names.setdefault(result, output) != output):
                copies.append(OnnxNode("Identity", (result,), output, {}))
        for node in (*builder.nodes, *copies):
            inputs = tuple(names.get(name, name) for name in node.inputs)
            proto = node_proto(replace(node, inputs=inputs))
            proto.output[0] = names.get(node.output, node.output)
            nodes.append(proto)
        builder.nodes.clear()

    for node in graph.node:
        node.ClearField("metadata_props")  # stack traces, with paths on this machine
        if node.domain == DOMAIN:
            add(write_region(builder, node.attribute[0].i, node.input), node.output)
            continue
        nodes.append(node)
        if node.op_type == "MaxPool" and read.intersection(node.output[1:]):
            # ONNX Runtime would move a later Q to before the pool, where ties change the indices.
            pooled, node.output[0] = node.output[0], f"{node.output[0]}/pooled"
            add([builder.op("Max", node.output[0], node.output[0])], [pooled])
    first = graph.output[0].name
    if (result := check(builder, unchecked := f"{first}/unchecked")) != unchecked:
        for names in (names for node in nodes for names in (node.input, node.output)):
            names[:] = [unchecked if name == first else name for name in names]
        add([result], [first])
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.initializer.extend(tensor_proto(name, value) for name, value in builder.initializers.items())
    for part in (graph, *graph.input, *graph.output):
        part.ClearField("metadata_props")
    imports = [entry for entry in model.opset_import if entry.domain not in ("", DOMAIN)]
    model.ClearField("opset_import")
    model.opset_import.extend([helper.make_opsetid("", OPSET), *imports])
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "fxquant", ""
    guard_folding(model)


def node_proto(node: OnnxNode) -> onnx.NodeProto:
    attributes: dict[str, Any] = {
        name: int(value) if isinstance(value, bool) else value for name, value in node.attributes.items()
    }
    return helper.make_node(node.op, node.inputs, [node.output], node.output, **attributes)


def tensor_proto(name: str, value: torch.Tensor | Int4) -> onnx.TensorProto:
    if not isinstance(value, Int4):
        return numpy_helper.from_array(value.numpy(), name)
    nibbles = torch.nn.functional.pad(value.values.flatten() & 15, (0, value.values.numel() % 2)).to(
        torch.uint8
    )
    packed = (nibbles[0::2] | nibbles[1::2] << 4).numpy().tobytes()
    return onnx.TensorProto(
        name=name, data_type=onnx.TensorProto.INT4, dims=value.values.shape, raw_data=packed
    )
