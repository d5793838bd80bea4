"""Which ops besides layers read a value rounded. That saves memory traffic, and must not show in the result."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.fx import Node

from fxquant.graph.facts import facts, shape_of
from fxquant.graph.registry import call_of
from fxquant.observers.site import ObserverSite
from fxquant.ops.base import KernelCall, KernelOp, Operands
from fxquant.ops.versions import is_addition
from fxquant.passes.numerics.decisions import Decisions, RoundingChoice
from fxquant.passes.numerics.noise import channels_of
from fxquant.passes.numerics.smoothing import bounded
from fxquant.passes.planning.plan import Plan
from fxquant.passes.planning.points import Point

COARSEST_OPERAND = 2.0
"""An op reads an operand rounded if that errs by at most this many levels of the grid that its result meets."""


def _known_call(node: Node) -> KernelCall | None:
    """An added op counts only where it has a kernel, so that older plans lead to the decisions that they did."""
    call = call_of(node, KernelOp)
    return None if call is None or (is_addition(call.op) and not facts(node).kernel) else call


def is_only_moved(node: Node) -> bool:
    """Whether `node` is a view or a join, above which a rounding with a gain cannot be moved."""
    while (call := _known_call(node)) and call.op.operands is Operands.COMMUTE:
        mixing = call.op.mixing(call)
        if call.op.is_view or "input" not in call.args or (mixing and not mixing.slides):
            return True
        node = call["input"]
    return False


def round_operands(
    decisions: Decisions, plan: Plan, nodes: Mapping[str, Node], sites: Mapping[str, ObserverSite]
) -> None:
    """Add the other readers to the layers' roundings, and the roundings that only such readers need."""
    peaks = {point.value: peak_of(sites[point.name]) for point in plan.points}
    points = {point.name: point for point in plan.points}
    # For each point, the scale of the finest grid that its value meets, there or later, in the value's units.
    # It is one number, or one per channel.
    finest: dict[str, torch.Tensor] = {}
    roundings = []

    def scale_met(point: Point, reader: str) -> torch.Tensor:
        later = points[point.readers[reader]]
        scale = finest[later.name] / _error_gain(nodes[reader], nodes[point.value], peaks)
        return scale if _same_channels(point, nodes[reader], later, nodes) else scale.min()

    for point in reversed(plan.points):
        site, rounding = sites[point.name], decisions.roundings.get(point.name)
        met = {reader: scale_met(point, reader) for reader in point.readers}
        if not point.layers and met and site.has_range:
            rounding = _own_rounding(point, nodes, site, met)
        finest[point.name] = torch.zeros((), dtype=torch.float64, device="cpu")
        if (
            not point.layers and met and not site.has_range
        ):  # it stays in float, and hides nothing that follows
            finest[point.name] = torch.stack(torch.broadcast_tensors(*met.values())).amin(0)
        is_bytes = rounding and rounding.qparams and not rounding.qparams.is_wide
        if rounding and is_bytes and len(rounding.readers) == len(point.layers):
            if refusing := _refusing(rounding, met):
                note = f"it reads {point.name} in float, as rounding would show in its result"
                decisions.notes.update(dict.fromkeys(refusing, note))
                finest[point.name] = torch.stack(torch.broadcast_tensors(*met.values())).amin(0)
            else:
                finest[point.name] = _scale(rounding)
                rounding = replace(rounding, readers=(*rounding.readers, *met))
        if rounding and rounding.readers:
            roundings.append(rounding)
    decisions.roundings = {rounding.point.name: rounding for rounding in reversed(roundings)}
    _share_grids(decisions, nodes)


def _own_rounding(
    point: Point, nodes: Mapping[str, Node], site: ObserverSite, met: Mapping[str, torch.Tensor]
) -> RoundingChoice:
    """For a value that no layer reads. It is evened out if the values that it leads to are."""
    grid = site.qparams()
    meets_gains = point.scheme.tunable and any(scale.dim() for scale in met.values())
    if meets_gains and (channels := channels_of(site, shape_of(nodes[point.value]), grid)):
        gain = bounded(1 / channels.width).float()
        return RoundingChoice(point, channels.grid(gain), (), gain)
    return RoundingChoice(point, grid, ())


def _scale(rounding: RoundingChoice) -> torch.Tensor:
    assert rounding.qparams is not None
    scale = torch.tensor(rounding.qparams.scale, dtype=torch.float64, device="cpu")
    return scale if rounding.gain is None else scale / rounding.gain


def _refusing(rounding: RoundingChoice, met: Mapping[str, torch.Tensor]) -> list[str]:
    own = _scale(rounding)
    return [name for name, scale in met.items() if not (own / scale).square().mean() <= COARSEST_OPERAND**2]


def _same_channels(point: Point, reader: Node, later: Point, nodes: Mapping[str, Node]) -> bool:
    """Whether each channel of `point` flows into the same channel of `later`, and into no other."""
    axis, node = point.channel_axis, nodes[later.value]
    if axis is None or axis != later.channel_axis:
        return False
    rank, width = len(shape_of(node)), shape_of(node)[axis]
    while (call := _known_call(node)) and len(shape_of(node)) == rank and shape_of(node)[axis] == width:
        mixing = call.op.mixing(call)
        if call.op.is_view or not mixing or not (mixing.axes == () or (mixing.slides and axis == 1 - rank)):
            break
        if node is reader:
            source = shape_of(nodes[point.value])
            return (len(source), source[axis]) == (rank, width)
        node = call["input"]
    return False


def peak_of(site: ObserverSite) -> float:
    if not site.has_data:
        return float("inf")
    return float(torch.maximum(site.channels.maximum, -site.channels.minimum).max())


def _error_gain(reader: Node, operand: Node, peaks: Mapping[str, float]) -> float:
    call = _known_call(reader)
    assert call is not None
    gain = call.op.error_gain(call, operand, lambda node: peaks.get(node.name, float("inf")))
    return max(gain, torch.finfo(torch.float32).tiny)


def _share_grids(decisions: Decisions, nodes: Mapping[str, Node]) -> None:
    """A value that was only moved since it was rounded keeps its grid, rather than be rounded twice."""
    for earlier in list(decisions.roundings):
        source = decisions.roundings[earlier]
        for reader in source.point.readers.keys() & set(source.readers):
            later = decisions.roundings.get(source.point.readers[reader])
            if not later or later.gain is not None or source.gain is not None:
                continue
            if later.point.scheme == source.point.scheme and _only_moves(nodes[later.point.value], reader):
                decisions.roundings[later.point.name] = replace(later, qparams=source.qparams)


def _only_moves(node: Node, reader: str) -> bool:
    """Whether every value in `node` is one that `reader` read."""
    while (call := _known_call(node)) and call.op.operands is Operands.COMMUTE and call.op.keeps_range(call):
        if node.name == reader:
            return True
        node = call["input"]
    return False
