"""From a captured stand-in to a converted graph, on the grids that its layers have already."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.fx import Node

from fxquant.capture import Captured
from fxquant.config.qconfig import get_default_qconfig
from fxquant.config.scheme import Scheme, scheme_of
from fxquant.core.errors import CaptureError
from fxquant.core.qparams import WeightQParams
from fxquant.core.torch_private.graphs import shallow_module_copy
from fxquant.eager.graphs.cache_reads import read_cache_in_place
from fxquant.eager.graphs.stand_in import StandIn, memory_of
from fxquant.eager.graphs.weighted import weighted_layers
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.rounding import row_factors
from fxquant.graph.edits import respell, set_attribute, target_of
from fxquant.graph.facts import facts, name_of, record
from fxquant.graph.model import Model
from fxquant.graph.registry import call_of, calls_of
from fxquant.graph.sharing import ConstantPool
from fxquant.observers.site import ObserverSite
from fxquant.ops.embedding import Embedding
from fxquant.ops.layer import LayerCall, LayerOp, layer_call, set_weights
from fxquant.ops.weighted import WeightedOp
from fxquant.passes.lowering.lower import lower
from fxquant.passes.normalise.fold_batch_norm import fold_batch_norms
from fxquant.passes.normalise.fold_constants import fold_constants
from fxquant.passes.numerics.decisions import Decisions, LayerChoice, RoundingChoice
from fxquant.passes.numerics.operands import round_operands
from fxquant.passes.numerics.to_reference import apply_decisions
from fxquant.passes.numerics.weighted import Settled
from fxquant.passes.planning.plan import Plan, make_plan, record_plan
from fxquant.passes.prepare import normalise

LAYER = "layer "
"""Starts the note by which a graph's step names its int8 layer."""
_METHODS: dict[object, str] = {torch.ops.aten.to.dtype: "to", torch.ops.aten.unsqueeze.default: "unsqueeze"}


@dataclass(frozen=True)
class _Match:
    """A graph's layer whose weight is these rows of an int8 layer's."""

    layer: Int8Layer
    rows: slice
    before_folding: torch.Tensor

    @property
    def gain(self) -> torch.Tensor | None:
        return getattr(self.layer, "gain", None)

    def grid(self, call: LayerCall) -> WeightQParams:
        """A batch norm multiplies each row by a number. With that number in the scale, the integers stay."""
        own = self.layer.grid
        grid = replace(own, scale=own.scale[self.rows], zero_point=own.zero_point[self.rows])
        if not facts(call.node).folded:
            return grid
        return grid.times(row_factors(self.before_folding, call.op.rows(call.module)))


def fuse(captured: Captured, stand_in: StandIn, backend: str, has_cache: bool) -> Model:
    model, _ = normalise(captured, None)
    if has_cache:
        captured.record_tensors()
        read_cache_in_place(model)
    matches = {
        call.node: match for call in calls_of(model.graph, LayerOp) if (match := _match(call.node, stand_in))
    }
    weighted = weighted_layers(model, stand_in)
    for node, match in matches.items():
        _correct_bias(model, layer_call(node), match)
    fold_batch_norms(model)
    captured.record_tensors()
    fold_constants(model)
    model = model.compacted()
    by_name = {node.name: matches[node] for node in model.graph.nodes if node in matches}
    plan = make_plan(model, _schemes(model, by_name, weighted))
    if stand_in.is_fast_path:
        _check_all_are_int8(model, plan, by_name, stand_in)
    record_plan(model, plan)
    pool = ConstantPool()
    for layer in stand_in.layers.values():
        pool.adopt(layer.get_buffer("values"))
    for node, layers in weighted.items():
        if node.name not in plan.tables:
            raise CaptureError(f"a graph would hold the weight of {name_of(node)} in float")
        record(node, notes=(f"{LAYER}{layers[0].name}",))
    grids = {
        node.name: Settled([layer.grid for layer in layers], getattr(layers[0], "gain", None))
        for node, layers in weighted.items()
    }
    reference = apply_decisions(model, plan, _decisions(model, plan, by_name), grids)
    return _with_methods(lower(reference, backend, pool))


def _with_methods(model: Model) -> Model:
    """A tensor's method takes half as long to call as the operator that export wrote."""
    for node in model.graph.nodes:
        if node.target in _METHODS and not node.kwargs and len(node.args) == 2:
            respell(node, "call_method", _METHODS[node.target], *node.args)
    model.recompile()
    return model


def _match(node: Node, stand_in: StandIn) -> _Match | None:
    if node.op != "call_module":
        return None
    call = layer_call(node)
    weight, layer = call.module.weight, stand_in.layers.get(memory_of(call.module.weight))
    if layer is None:
        if memory_of(weight) not in map(memory_of, stand_in.tensors.values()):
            raise CaptureError(f"the weight of {name_of(node)} is computed")
        return None
    d, (first, rest) = layer.description, divmod(int(weight.storage_offset()), math.prod(weight.shape[1:]))
    is_alike = call.op.name == d.kind and call.op.groups(call.module) == d.groups and weight.is_contiguous()
    if not (
        is_alike
        and weight.shape[1:] == d.shape[1:]
        and not rest
        and (d.kind == "linear" or weight.shape == d.shape)
    ):
        raise CaptureError(f"{name_of(node)} uses the weight of {layer.name} in another way")
    rows = call.op.rows(call.module)
    return _Match(layer, slice(first, first + len(rows)), rows)


def _correct_bias(model: Model, call: LayerCall, match: _Match) -> None:
    if (shift := getattr(match.layer, "bias_shift", None)) is not None:
        module, shift = call.module, shift[match.rows]
        bias = shift.clone() if module.bias is None else module.bias.detach() + shift
        set_attribute(
            model, str(call.node.target), set_weights(shallow_module_copy(module), module.weight, bias)
        )


def _schemes(
    model: Model, matches: dict[str, _Match], weighted: dict[Node, list[Int8Layer]]
) -> dict[str, Scheme | None]:
    """A float layer or table stays a torch op, which shares the model's weight."""
    default = scheme_of(get_default_qconfig())
    assert default is not None and default.activation is not None
    observer = default.activation

    @functools.cache
    def one_for_each(*grid: object) -> functools.partial[nn.Module]:
        return functools.partial(observer)  # the layers on one value share a rounding if they share this

    schemes: dict[str, Scheme | None] = {}
    for node in model.graph.nodes:
        scheme = None if call_of(node, (LayerOp, Embedding, WeightedOp)) else default
        if node in weighted:
            d = weighted[node][0].description
            scheme = replace(default, mode=d.mode, input_qmax=d.input_qmax)
        if match := matches.get(node.name):
            d, gain = match.layer.description, match.gain
            activation = one_for_each(d.input, gain if gain is None else gain.numpy().tobytes())
            scheme = replace(
                default, mode=d.mode, activation=activation, input_qmax=d.input_qmax, tunable=False
            )
        if origin := facts(node).origin:
            schemes[origin.name] = scheme
    return schemes


def _check_all_are_int8(model: Model, plan: Plan, matches: dict[str, _Match], stand_in: StandIn) -> None:
    """Anything else would keep a float copy of an int8 weight, and compute other numbers than the layer."""
    if not (plan.groups or plan.tables):
        raise CaptureError("it calls no int8 layer")
    for node in model.graph.nodes:
        readers = node.users if node.op == "get_attr" else [node]
        is_covered = node.name in plan.groups or all(reader.name in plan.tables for reader in readers)
        if node.op in ("call_module", "get_attr") and not is_covered:
            held = target_of(node)
            tensors = held.parameters() if isinstance(held, nn.Module) else [held]
            dense = (x for x in tensors if isinstance(x, torch.Tensor) and x.layout == torch.strided)
            if node.name in matches or any(memory_of(x) in stand_in.layers for x in dense):
                reason = next(iter(plan.notes.get(node.name, ())), "it is not only a layer's")
                raise CaptureError(f"a graph would hold the weight of {name_of(node)} in float: {reason}")


def _decisions(model: Model, plan: Plan, matches: dict[str, _Match]) -> Decisions:
    decisions, nodes = Decisions(), {node.name: node for node in model.graph.nodes}
    for name in plan.groups:
        match = matches[name]
        rounded = None, match.grid(layer_call(nodes[name]))
        d = match.layer.description
        decisions.layers[name] = LayerChoice(
            d.mode, None, match.gain, rounded=rounded, input_rotation=d.input_rotation
        )
        record(nodes[name], notes=(f"{LAYER}{match.layer.name}",))
    for point in plan.points:
        if point.layers:
            first = matches[point.layers[0]]
            decisions.roundings[point.name] = RoundingChoice(
                point, first.layer.description.input, point.layers, first.gain
            )
    # Only layers' inputs were observed, so the other values stay in float unless they are such inputs too.
    round_operands(
        decisions, plan, nodes, {point.name: ObserverSite(point.name, nn.Identity()) for point in plan.points}
    )
    return decisions
