"""Puts the regions' nodes in the place of their placeholders, and makes the model ready to be written."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, ShapeInferencePass

from fxquant.io.onnx.builder import GraphBuilder
from fxquant.io.onnx.float_ops import DOMAIN, OPSET

IR_VERSION = 10
_FOLDED = ("Mul", "Div", "Add", "Sub", "LayerNormalization")

WriteRegion = Callable[[GraphBuilder, int, Sequence[str]], Sequence[str]]
"""Takes a region's number and the names of its inputs, and gives those of its outputs."""


def fill_in(
    model: ir.Model,
    write_region: WriteRegion,
    check: Callable[[GraphBuilder, str], str],
    guards_openvino: bool,
) -> None:
    """`check` takes the name of the model's first output, and may put nodes after it."""
    graph, builder = model.graph, GraphBuilder(model.graph)
    for node in list(graph):
        if node.domain == DOMAIN:
            builder.place, inputs = node, [builder.name_of(value) for value in node.inputs]
            results = write_region(builder, node.attributes["number"].as_int(), inputs)
            for old, result in zip(node.outputs, results, strict=True):
                # ONNX Runtime's optimizer can lose the output of an Identity, so there is one only where needed.
                new = builder.values[result]
                is_own = new.producer() is not None and new.name == result and result not in inputs
                _replace(old, new if is_own else builder.values[builder.op("Identity", result)])
            graph.remove(node, safe=True)
    for node in list(graph):
        if node.op_type == "MaxPool" and len(node.outputs) > 1 and node.outputs[1].uses():
            # ONNX Runtime would move a later Q to before the pool, where ties change the indices.
            _follow(builder, node.outputs[0], lambda pooled: builder.op("Max", pooled, pooled))
    builder.place, first = None, graph.outputs[0]
    if (checked := check(builder, builder.name_of(first))) != first.name:
        graph.outputs[0] = _named_as(first, builder.values[checked])
    model.opset_imports.pop(DOMAIN, None)
    model.opset_imports[""] = OPSET
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "fxquant", ""
    ClearMetadataAndDocStringPass()(model)  # stack traces, with paths on this machine
    for value in builder.values.values():
        value.metadata_props.clear()
    if guards_openvino:
        guard_folding(model, builder)


def guard_folding(model: ir.Model, builder: GraphBuilder) -> None:
    """Guards the two cases in which OpenVINO folds a per-channel Mul or Add into a later QuantizeLinear wrongly.

    Both show only in the whole graph, since the constant and the free sizes may come from ops left to torch.
    """
    if not any(node.op_type == "QuantizeLinear" for node in model.graph):
        return
    fixed = _fixed_axes(model)
    for node in [node for node in model.graph if node.op_type in _FOLDED]:
        given = [value for value in node.inputs if value is not None]
        constants = [x.const_value for x in given if x.is_initializer() and x.const_value is not None]
        operands = [x for x in given if not x.is_initializer()]
        builder.scope = node.name or ""
        if constants and len(operands) == 1:
            # The number of channels must be known, and after a Reshape or Flatten of free sizes it is not.
            # An Expand of the operand to the constant's shape changes nothing but what is known of it.
            shape = list(constants[0].shape.numpy())
            axes = {axis for axis, length in enumerate(shape, -len(shape)) if length > 1}
            if len(axes) == 1 and not axes <= fixed.get(builder.name_of(operands[0]), set()):
                builder.place = node
                expanded = builder.op("Expand", builder.name_of(operands[0]), shape)
                node.replace_input_with(node.inputs.index(operands[0]), builder.values[expanded])
        # Factors of both signs lose them. A Max with minus infinity keeps the product from the Q node.
        is_rounded = any(use.node.op_type == "QuantizeLinear" for use in node.outputs[0].uses())
        if node.op_type in ("Mul", "Div") and is_rounded:  # noqa: SIM102
            if any(factor.size > 1 and (factor.numpy() < 0).any() for factor in constants):
                _follow(builder, node.outputs[0], lambda product: builder.op("Max", product, -math.inf))


def _fixed_axes(model: ir.Model) -> dict[str | None, set[int]]:
    """For each value, the axes whose lengths ONNX can infer, counted from the end. The model stays as it is."""
    computed = [value for node in model.graph for value in node.outputs]
    declared = [(value.type, value.shape) for value in computed]
    for value in computed:
        value.shape = None
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    shapes = {value.name: list(value.shape or ()) for value in (*model.graph.inputs, *computed)}
    for value, (kind, shape) in zip(computed, declared, strict=True):
        value.type, value.shape = kind, shape
    return {
        name: {axis for axis, length in enumerate(shape, -len(shape)) if isinstance(length, int)}
        for name, shape in shapes.items()
    }


def _follow(builder: GraphBuilder, value: ir.Value, write: Callable[[str], str]) -> None:
    """Give the readers of `value` the result of one new node, `write(value)`, instead."""
    nodes = list(builder.graph)
    builder.place = next(iter(nodes[nodes.index(value.producer()) + 1 :]), None)  # type: ignore[arg-type]
    new = builder.values[write(builder.name_of(value))]
    node = new.producer()
    assert node is not None
    _replace(value, new)
    for index, operand in enumerate(node.inputs):
        node.replace_input_with(index, value if operand is new else operand)


def _replace(old: ir.Value, new: ir.Value) -> None:
    old.replace_all_uses_with(_named_as(old, new), replace_graph_outputs=True)


def _named_as(old: ir.Value, new: ir.Value) -> ir.Value:
    """`new`, after it has swapped its name and its declared type with `old`."""
    for field in ("name", "type", "shape"):
        theirs, own = getattr(old, field), getattr(new, field)
        setattr(old, field, own)
        setattr(new, field, theirs)
    return new
