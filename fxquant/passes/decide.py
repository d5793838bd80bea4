"""Revises a plan from the statistics: how each layer runs, and which values are rounded to which grid."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.fx import Node

from fxquant.core.qparams import ActivationQParams
from fxquant.graph.facts import name_of, shape_of
from fxquant.graph.registry import Call, recognise
from fxquant.observers.presets import LEAST_SCALE
from fxquant.observers.site import ObserverSite
from fxquant.passes.decisions import KEPT_IN_FLOAT, Decisions, LayerChoice, Rounding
from fxquant.passes.gains import Forecast, best_gain
from fxquant.passes.noise import Channels, Reader, channels_of, positions_in
from fxquant.passes.operands import is_only_moved, peak_of
from fxquant.passes.plan import Plan
from fxquant.passes.points import Point
from fxquant.passes.taps import tap_coverage

LEAST_BENEFIT = 2.0
"""A gain must divide a layer's predicted error by this much."""
LEAST_COSTLY_BENEFIT = 4.0
"""The same where it has a price: a value that is stored in float for longer, or a second copy of a weight."""
SAFE_INPUT_ERROR = 10**-3.78
"""A linear is static if rounding its input errs by less than this share of its output's power."""
LEAST_DYNAMIC_BENEFIT = 2.5
"""A dynamic range takes time, so it must divide that error by this much."""
FEWEST_STEPS = {"linear": 3.0, "conv": 3.0}
"""A static grid is ruined if nine in ten values lie within so many steps of zero. Convs gain less and pay more."""

_LEAST_PEAK = 255 * LEAST_SCALE
"""The default observers give smaller tensors too coarse a grid."""
_OUTLIERS = "outliers in its input would ruin a static range"


def decide_layers(
    plan: Plan,
    nodes: Mapping[str, Node],
    sites: Mapping[str, ObserverSite],
    keep_float: frozenset[str] = frozenset(),
) -> Decisions:
    """Each layer's mode, and the roundings that static layers need. No other op reads those yet.

    `nodes` are those of the graph without its observers. `keep_float` names layers among them.
    """
    decider = _Decider(plan, nodes, sites)
    layers = decider.decisions.layers
    for name, scheme in decider.schemes.items():
        if name in keep_float:
            layers[name] = KEPT_IN_FLOAT
        elif scheme.tunable and _is_tiny(decider.calls[name].module.weight):
            layers[name] = LayerChoice("float", "its weights are too small for a grid")
        else:
            layers[name] = LayerChoice("dynamic" if scheme.mode == "dynamic" else "weight_only")
    for point in plan.points:
        names = [name for name in point.layers if layers[name].mode != "float"]
        if names and sites[point.name].has_range:
            decider.choose_with_range(point, names)
        else:
            decider.choose_without_range(point, names)
    return decider.decisions


def layer_call(node: Node) -> Call:
    call = recognise(node)
    assert call is not None
    return call


class _Decider:
    def __init__(self, plan: Plan, nodes: Mapping[str, Node], sites: Mapping[str, ObserverSite]) -> None:
        self.nodes, self.sites, self.decisions = nodes, sites, Decisions()
        self.schemes = {name: group.scheme for name, group in plan.groups.items()}
        self.calls = {name: layer_call(nodes[name]) for name in plan.groups}
        self.is_calibrated = any(site.has_data for site in sites.values())
        self.most_rows_seen = max(map(_rows_seen, sites.values()), default=0)
        self.weight_uses = Counter(call.module.weight.data_ptr() for call in self.calls.values())

    def choose_without_range(self, point: Point, names: list[str]) -> None:
        decisions, reason = self.decisions, "calibration never reached it"
        for name in names:
            if self.schemes[name].mode == "auto" and self.calls[name].op.can_be_dynamic_by_default:
                decisions.layers[name] = LayerChoice("dynamic", reason)
                decisions.unreached_dynamic.append(name_of(self.nodes[name]))
            elif self.is_calibrated:
                decisions.layers[name] = LayerChoice("float", reason)
                decisions.unreached.append(name_of(self.nodes[name]))
            else:
                decisions.layers[name] = LayerChoice("static", "it has no range yet")
        self._add_rounding(point, names, None, None)

    def choose_with_range(self, point: Point, names: list[str]) -> None:
        site = self.sites[point.name]
        grid, gain = site.qparams(), None
        choices = dict.fromkeys(names, LayerChoice("static"))
        first, shape = self.calls[names[0]], shape_of(self.nodes[point.value])
        headroom = self._headroom(site, positions_in(shape, first.op.channel_axis(first.module)))
        self.decisions.headroom[point.name] = headroom
        # What sticks out of a linear's input is often what the model relies on most, so none of it is clipped.
        may_clip = not first.op.can_be_dynamic_by_default and headroom == 1
        channels = channels_of(site, shape, grid if may_clip else None, headroom)
        if channels is not None and all(self.schemes[name].tunable for name in names):
            channels = channels.read_by([self.calls[name] for name in names], headroom)
            readers = [Reader(self.calls[n], self.schemes[n].weight_bits or 8, channels) for n in names]
            benefit = LEAST_COSTLY_BENEFIT if self._gain_is_costly(point, names) else LEAST_BENEFIT
            static = best_gain(channels, readers, False, benefit)
            if (gain := static.gain) is not None or not may_clip:
                grid = channels.grid(torch.ones_like(channels.mean) if gain is None else gain)
            choices = dict.fromkeys(names, LayerChoice("static", input_gain=gain))
            if automatic := [name for name in names if self.schemes[name].mode == "auto"]:
                choice = self._choose_mode(self.calls[automatic[0]], site, channels, readers, static, benefit)
                choices.update(dict.fromkeys(automatic, choice))
        elif site.has_data and (peak := peak_of(site)) < _LEAST_PEAK:
            reason = f"its input is too small for a static range: it reached {peak:.0e}"
            for name in names:
                if self.schemes[name].mode == "auto":
                    choices[name] = LayerChoice("dynamic", reason)
                elif self.schemes[name].tunable and peak > 0:
                    choices[name] = LayerChoice("float", reason)
        for name, choice in choices.items():
            is_corrected = channels is not None and self.schemes[name].tunable
            mean = _column_means(self.calls[name], site, choice.mode == "dynamic") if is_corrected else None
            self.decisions.layers[name] = replace(choice, input_mean=mean)
        self._add_rounding(point, names, grid, gain)

    def _choose_mode(
        self,
        call: Call,
        site: ObserverSite,
        channels: Channels,
        readers: list[Reader],
        static: Forecast,
        benefit: float,
    ) -> LayerChoice:
        is_linear = call.op.can_be_dynamic_by_default
        gain = torch.ones_like(channels.mean) if static.gain is None else static.gain
        step = float(channels.static_step(gain) / gain.median())
        is_ruined = _bulk_magnitude(site) < FEWEST_STEPS["linear" if is_linear else "conv"] * step
        if is_ruined and not is_linear:
            return LayerChoice("dynamic", _OUTLIERS, static.gain)
        if is_linear and (is_ruined or static.input_error > SAFE_INPUT_ERROR):
            dynamic = best_gain(channels, readers, True, benefit)
            if is_ruined or dynamic.input_error * LEAST_DYNAMIC_BENEFIT < static.input_error:
                return LayerChoice("dynamic", _OUTLIERS, dynamic.gain)
        evened = "" if static.gain is None else " once its channels are evened out"
        return LayerChoice("static", f"its input fits one range{evened}", static.gain)

    def _headroom(self, site: ObserverSite, positions: int) -> float:
        """The factor by which a range exceeds what was seen. Only a pooled value, as in a head or a gate, gets any.

        It has one number per channel and sample, so a few samples show little of its range.
        """
        seen = _rows_seen(site)
        return min(1 + 8 / seen, 2) if positions == 1 and 0 < seen < self.most_rows_seen else 1

    def _gain_is_costly(self, point: Point, names: list[str]) -> bool:
        is_tied = any(self.weight_uses[self.calls[name].module.weight.data_ptr()] > 1 for name in names)
        return is_tied or is_only_moved(self.nodes[point.value])

    def _add_rounding(
        self, point: Point, names: list[str], grid: ActivationQParams | None, gain: torch.Tensor | None
    ) -> None:
        if static := tuple(name for name in names if self.decisions.layers[name].mode == "static"):
            self.decisions.roundings[point.name] = Rounding(point, grid, static, gain)


def _rows_seen(site: ObserverSite) -> int:
    """How many pixels, tokens or vectors calibration showed to it."""
    return int(site.channels.count.max()) if site.has_data and site.channel_axis is not None else 0


def _is_tiny(weight: torch.Tensor) -> bool:
    # One row is enough to clear nearly every weight.
    return bool(weight[0].abs().max() < _LEAST_PEAK and 0 < weight.abs().max() < _LEAST_PEAK)


def _bulk_magnitude(site: ObserverSite) -> float:
    """The magnitude that nine in ten values stay below, zeros aside. Outliers have no say in it."""
    distribution = site.observer.distribution
    below = distribution.arrays["counts"].sum(0)[1:].cumsum()
    return float(distribution.edges()[2 + below.searchsorted(0.9 * below[-1])]) if below[-1] else math.inf


def _column_means(call: Call, site: ObserverSite, has_outliers: bool) -> torch.Tensor:
    """Each mean is shrunk by the part of it that may be chance, or the work of one stray sample."""
    seen, shape = site.channels, shape_of(call["input"])
    draws = seen.count / (positions_in(shape, call.op.channel_axis(call.module)) if has_outliers else 1)
    chance = seen.mean_square / (draws.clamp(min=1) * seen.mean.square())
    mean = seen.mean * (1 - chance).nan_to_num(0).clamp(min=0)
    coverage = tap_coverage(call.module, shape, shape_of(call.node))
    return torch.outer(mean, coverage).view(call.op.groups(call.module), -1)
