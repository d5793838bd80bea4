"""Rounds the weights of recurrent layers, stacked linears and bags while a model trains.

A module is wrapped whole. A function's weights each get a rounding node on their way to it.
"""

from collections.abc import Mapping

from torch.fx import Graph, Node

from fxquant.config.scheme import Scheme
from fxquant.graph.edits import PathChooser, bypass, module_of, safe_name, set_attribute
from fxquant.graph.facts import name_of
from fxquant.graph.model import Model
from fxquant.graph.registry import call_of, calls_of
from fxquant.nn.qat_weights import TrainingModule, WeightRounding, roundings_of
from fxquant.observers.fake_quant import row_fake_quantizer
from fxquant.ops.builder import Unsupported
from fxquant.ops.weighted import WeightedOp, tensor_at
from fxquant.passes.numerics.weighted import Grids, Settled
from fxquant.passes.planning.insert_observers import interpose


def insert_weight_roundings(model: Model, schemes: Mapping[str, Scheme]) -> None:
    """`schemes` is by the graph's names. Calls that share a weight share its rounding."""
    folder, names = PathChooser.around(model.graph).choose("weight_roundings"), PathChooser()
    paths: dict[object, str] = {}
    for call in [call for call in calls_of(model.graph, WeightedOp) if call.node.name in schemes]:
        own = {}
        for number, place in enumerate(call.op.weights(call)):
            weight, axes = tensor_at(call, place).detach(), call.op.axes(call)
            rounding = WeightRounding(row_fake_quantizer(schemes[call.node.name].weight), axes).to(
                weight.device
            )
            # This gives the per-channel buffers their shapes before DDP or a checkpoint sees them.
            rounding(weight)
            if isinstance(place, str):
                own[place] = rounding
                continue
            key = place.target if place.op == "get_attr" else place, axes
            if key not in paths:
                paths[key] = f"{folder}.{names.choose(safe_name(name_of(place)))}"
                set_attribute(model, paths[key], rounding)
            _round(call.node, number, place, paths[key])
        if call.module is not None:
            set_attribute(model, str(call.node.target), TrainingModule(call.module, own))


def _round(node: Node, number: int, weight: Node, path: str) -> None:
    interpose(node.graph, path, f"{name_of(node)}:weight{number}", weight, [node])


def copy_weight_roundings(planned: Graph, graph: Graph) -> None:
    """Let the functions in another capture of the model read their weights through the same roundings."""
    paths = {name_of(node): str(node.target) for node in planned.find_nodes(op="call_module")}
    for call in (call for call in calls_of(graph, WeightedOp) if call.module is None):
        try:
            places = call.op.weights(call)
        except Unsupported:
            continue
        for number, place in enumerate(places):
            if (path := paths.get(f"{name_of(call.node)}:weight{number}")) and isinstance(place, Node):
                _round(call.node, number, place, path)


def remove_weight_roundings(model: Model, schemes: Mapping[str, Scheme]) -> Grids:
    """Undo `insert_weight_roundings`, and return the grids of the calls in `schemes`."""
    modules = {node: module_of(node) for node in model.graph.find_nodes(op="call_module")}
    by_name = {name_of(node): module for node, module in modules.items()}
    for node, module in modules.items():
        if isinstance(module, TrainingModule):
            set_attribute(model, str(node.target), module.plain())
        elif isinstance(module, WeightRounding):
            bypass(node, node.all_input_nodes[0])
    grids = {}
    for node in model.graph.nodes:
        if node.name in schemes and (call := call_of(node, WeightedOp)):
            rows = call.op.rows(call)
            others = (by_name.get(f"{name_of(node)}:weight{number}") for number in range(len(rows)))
            if roundings := [
                each for module in (modules.get(node), *others) for each in roundings_of(module)
            ]:
                grids[node.name] = Settled(
                    [each.grid(part) for each, part in zip(roundings, rows, strict=True)]
                )
    return grids
