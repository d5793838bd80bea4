"""Puts a plan's observers into the graph."""

import zlib
from collections.abc import Callable

import torch
from torch import nn
from torch.fx import Graph, Node

from fxquant.graph.edits import PathChooser, place_after, safe_name, set_attribute
from fxquant.graph.facts import facts, record, tensor_of
from fxquant.graph.meta import STAGE
from fxquant.graph.model import Model
from fxquant.observers.site import ObserverSite
from fxquant.passes.planning.plan import Plan, record_plan
from fxquant.passes.planning.points import Point


def observe(point: Point) -> nn.Module:
    assert point.scheme.activation is not None
    return ObserverSite(point.name, point.scheme.activation(), point.channel_axis, point.width)


def insert_observers(
    model: Model, plan: Plan, fingerprint: str, make: Callable[[Point], nn.Module] = observe
) -> None:
    """Insert `make(point)` between each point's value and its readers, and record the plan on the model."""
    nodes = {node.name: node for node in model.graph.nodes}
    record_plan(model, plan)
    paths = PathChooser.around(model.graph)
    folder = paths.choose("observers")
    names = PathChooser()
    for point in plan.points:
        site, path = make(point), f"{folder}.{names.choose(safe_name(point.name))}"
        site.fingerprint = fingerprint  # type: ignore[assignment]
        set_attribute(model, path, site)
        readers = [nodes[name] for name in (*point.layers, *point.readers)]
        interpose(model.graph, path, point.name, nodes[point.value], readers)
    STAGE.set(model, "prepared")


def interpose(graph: Graph, path: str, name: str, value: Node, readers: list[Node]) -> Node:
    """Call the module at `path` on `value`, and let `readers` take its result instead."""
    with graph.inserting_before(place_after(value)):
        node = graph.create_node("call_module", path, (value,))
    record(node, name=name, tensor=tensor_of(value), effect=facts(value).effect)
    for reader in readers:
        reader.replace_input_with(value, node)
    return node


def weights_fingerprint(model: nn.Module) -> str:
    """A checksum of a model's parameters and buffers, by which statistics from other weights are noticed."""
    checksum = 0
    for tensor in model.state_dict().values():
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.numel():
            data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            checksum = zlib.crc32(data, checksum)
    return f"{checksum:08x}"
