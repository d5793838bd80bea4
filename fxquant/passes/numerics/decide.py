"""Revises a plan from the statistics: how each layer runs, and which values are rounded to which grid."""

import functools
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from fxquant.core import rotation
from fxquant.core.qparams import ActivationQParams
from fxquant.graph.facts import name_of, shape_of
from fxquant.observers.presets import LEAST_SCALE
from fxquant.observers.site import ObserverSite
from fxquant.ops.layer import LayerCall, layer_call
from fxquant.passes.numerics import repairs
from fxquant.passes.numerics.decisions import KEPT_IN_FLOAT, Decisions, LayerChoice, RoundingChoice
from fxquant.passes.numerics.front_ends import FrontEnds
from fxquant.passes.numerics.noise import Channels, Reader, channels_of, positions_in
from fxquant.passes.numerics.operands import is_only_moved, peak_of
from fxquant.passes.numerics.repeated_layers import (
    Gain,
    common_gains,
    linked_inputs,
    repeated_layers,
    share_means,
)
from fxquant.passes.numerics.smoothing import (
    Forecast,
    best_gain,
    best_rotated,
    forecast_for,
    gain_for_weights,
    predicted_errors,
)
from fxquant.passes.numerics.taps import tap_coverage
from fxquant.passes.planning.plan import Plan
from fxquant.passes.planning.points import Point

LEAST_BENEFIT = 2.0
"""A gain must divide a layer's predicted error by this much."""
LEAST_COSTLY_BENEFIT = 4.0
"""The same where it has a price: a value that is stored in float for longer."""
SAFE_INPUT_ERROR = 10**-3.78
"""A linear is static if rounding its input errs by less than this share of its output's power."""
LEAST_DYNAMIC_BENEFIT = 2.5
"""A dynamic range takes time, so it must divide that error by this much."""
LEAST_ROTATION_BENEFIT = 1.25
"""A rotation of a dynamic linear's input takes a few additions, and must divide its whole error by this much."""
_FEWEST_ROTATED = 64
"""Channels. With fewer, the parts that mix fill little of a vector."""

_LEAST_PEAK = 255 * LEAST_SCALE
"""The default observers give smaller tensors too coarse a grid."""
TOO_SMALL = "its weights are too small for a grid"
_OUTLIERS = "outliers in its input would ruin a static range"
_UNEVEN = "its samples differ too much in size for one range"
_FIRST_ATTENTION = "it starts a long sequence's residual stream, so it reads 16 bits"
_MAGNIFIED = "it is a filter bank or first layer, and a logarithm after it would magnify its rounding errors"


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
        elif scheme.mode == "auto" and name in decider.front_ends.magnified:
            layers[name] = LayerChoice("float", _MAGNIFIED)
        elif scheme.tunable and is_tiny(decider.calls[name].module.weight):
            layers[name] = LayerChoice("float", TOO_SMALL)
        else:
            layers[name] = LayerChoice(
                "dynamic" if scheme.mode == "dynamic" else "weight_only", None, scheme.known_gain
            )
    readers = {p.name: [name for name in p.layers if layers[name].mode != "float"] for p in plan.points}
    readers |= {point.name: [] for point in plan.points if point.scheme.mode == "dynamic"}
    quantized = {name: call for name, call in decider.calls.items() if layers[name].mode != "float"}
    repeated = repeated_layers(quantized)
    for linked in linked_inputs(readers, repeated) if repeated else ():
        decider.choose_common_gains({name: readers[name] for name in linked})
    for point in plan.points:
        names = readers[point.name]
        if point.scheme.mode == "dynamic":
            decider.choose_for_int16(point, {name for calls in repeated for name in calls})
        elif names and sites[point.name].has_range:
            decider.choose_with_range(point, names)
        else:
            decider.choose_without_range(point, names)
    for name in repairs.first_attention(list(readers.values()), decider.calls):
        if layers[name].mode == "dynamic" and decider.schemes[name].mode == "auto":
            layers[name] = replace(layers[name], reason=_FIRST_ATTENTION, wide=True)
    for names in repeated:
        call = decider.calls[names[0]]
        share_means(layers, names, call.op.rows(call.module).shape[1])
    return decider.decisions


@dataclass(frozen=True)
class _Input:
    """What the statistics say about one observed value and the layers that read it."""

    grid: ActivationQParams
    may_clip: bool
    channels: Channels | None
    readers: list[Reader]
    """Empty unless gains and modes are ours to choose."""

    def errors(self, dynamic: bool, gains: torch.Tensor) -> torch.Tensor:
        assert self.channels is not None
        return torch.add(*predicted_errors(self.channels, self.readers, dynamic, gains))


class _Decider:
    def __init__(self, plan: Plan, nodes: Mapping[str, Node], sites: Mapping[str, ObserverSite]) -> None:
        self.nodes, self.sites, self.decisions = nodes, sites, Decisions()
        self.schemes = {name: group.scheme for name, group in plan.groups.items()}
        self.calls = {name: layer_call(nodes[name]) for name in plan.groups}
        # The layers of a model that keeps its class stand side by side, and nothing reads them.
        is_whole = any(call.node.users for call in self.calls.values())
        self.front_ends = (
            FrontEnds.in_graph(nodes, self.calls) if is_whole else FrontEnds.by_weights(self.calls)
        )
        self.is_calibrated = any(site.has_data for site in sites.values())
        self.most_rows_seen = max(map(_rows_seen, sites.values()), default=0)
        self.points = {point.name: point for point in plan.points}
        self.gains: dict[str, Gain] = {}
        """By point, those that are settled for several points together."""

    def choose_common_gains(self, readers: Mapping[str, list[str]]) -> None:
        """For points whose layers, given in `readers`, have weights in common."""
        own, errors = {}, {}
        for name, names in readers.items():
            if self.sites[name].has_range and (known := self._input(self.points[name], names)).readers:
                choice = self._choose(self.points[name], names, known)[names[0]]
                assert known.channels is not None
                gain = choice.input_gain
                own[name] = torch.ones_like(known.channels.mean) if gain is None else gain.double()
                errors[name] = functools.partial(known.errors, choice.mode == "dynamic")
        self.gains.update(common_gains(own, errors, SAFE_INPUT_ERROR))
        # An input that tells nothing, such as a first state of zeros, goes along with the others.
        usual = next((self.gains[name] for name in own), None)
        for name, names in readers.items():
            if name not in own and all(self.schemes[layer].tunable for layer in names):
                self.gains[name] = usual

    def choose_for_int16(self, point: Point, repeated: Container[str]) -> None:
        """The layers find their own ranges, so the statistics serve only their weights.

        The calls of a `repeated` layer get no gain or rotation, so that they still share one weight.
        """
        layers, site = self.decisions.layers, self.sites[point.name]
        names = [name for name in point.layers if layers[name].mode == "dynamic"]
        if not names or (channels := channels_of(site, shape_of(self.nodes[point.value]), None)) is None:
            return
        channels = channels.read_by([self.calls[name] for name in names], 1.0)
        free = [name for name in names if name not in repeated and layers[name].input_gain is None]
        if readers := [Reader(self.calls[n], self.schemes[n].weight_bits or 8, channels) for n in free]:
            best = forecast_for(channels, readers, True, gain_for_weights(channels, readers, LEAST_BENEFIT))
            is_linear, width = self.calls[free[0]].op.can_be_dynamic_by_default, len(channels.mean)
            gain, turn = best.gain, 1
            if is_linear and width >= _FEWEST_ROTATED and (size := rotation.size_for(width)) > 2:
                turned = best_rotated(channels, readers, size)
                if turned.weight_error * LEAST_ROTATION_BENEFIT < best.weight_error:
                    gain, turn = turned.gain, size
            for name in free:
                layers[name] = replace(layers[name], input_gain=gain, input_rotation=turn)
        for name in names:
            mean = _column_means(self.calls[name], site, layers[name])
            layers[name] = replace(layers[name], input_mean=mean)

    def choose_without_range(self, point: Point, names: list[str]) -> None:
        decisions, reason = self.decisions, "calibration never reached it"
        for name in names:
            if self.schemes[name].mode == "auto" and self.calls[name].op.can_be_dynamic_by_default:
                decisions.layers[name] = LayerChoice("dynamic", reason, self.gains.get(point.name))
                decisions.unreached_dynamic.append(name_of(self.nodes[name]))
            elif self.is_calibrated:
                decisions.layers[name] = LayerChoice("float", reason)
                decisions.unreached.append(name_of(self.nodes[name]))
            else:
                decisions.layers[name] = LayerChoice("static", "it has no range yet")
        self._add_rounding(point, names, None, None)

    def choose_with_range(self, point: Point, names: list[str]) -> None:
        site, known = self.sites[point.name], self._input(point, names)
        grid, gain = known.grid, None
        choices = dict.fromkeys(names, LayerChoice("static"))
        if (channels := known.channels) is not None and known.readers:
            choices = self._choose(point, names, known)
            gain = next((choice.input_gain for choice in choices.values() if choice.mode == "static"), None)
            if gain is not None or not known.may_clip:
                grid = channels.grid(torch.ones_like(channels.mean) if gain is None else gain)
        elif site.has_data and (peak := peak_of(site)) < _LEAST_PEAK:
            reason = f"its input is too small for a static range: it reached {peak:.0e}"
            for name in names:
                if self.schemes[name].mode == "auto":
                    choices[name] = LayerChoice("dynamic", reason, self.gains.get(point.name))
                elif self.schemes[name].tunable and peak > 0:
                    choices[name] = LayerChoice("float", reason)
                elif self.schemes[name].tunable:
                    choices[name] = LayerChoice("static", input_gain=(gain := self.gains.get(point.name)))
        for name, choice in choices.items():
            is_corrected = channels is not None and self.schemes[name].tunable
            mean = _column_means(self.calls[name], site, choice) if is_corrected else None
            self.decisions.layers[name] = replace(choice, input_mean=mean)
        self._add_rounding(point, names, grid, gain)

    def _input(self, point: Point, names: list[str]) -> _Input:
        site = self.sites[point.name]
        grid, first, shape = site.qparams(), self.calls[names[0]], shape_of(self.nodes[point.value])
        headroom = self._headroom(site, positions_in(shape, first.op.channel_axis(first.module)))
        self.decisions.headroom[point.name] = headroom
        # What sticks out of a linear's input is often what the model relies on most, so none of it is clipped.
        may_clip = not first.op.can_be_dynamic_by_default and headroom == 1
        channels = channels_of(site, shape, grid if may_clip else None, headroom)
        if channels is None or not all(self.schemes[name].tunable for name in names):
            return _Input(grid, may_clip, channels, [])
        channels = channels.read_by([self.calls[name] for name in names], headroom)
        readers = [Reader(self.calls[n], self.schemes[n].weight_bits or 8, channels) for n in names]
        return _Input(grid, may_clip, channels, readers)

    def _choose(self, point: Point, names: list[str], known: _Input) -> dict[str, LayerChoice]:
        static = self._forecast(point, known, dynamic=False)
        choices = dict.fromkeys(names, LayerChoice("static", input_gain=static.gain))
        if automatic := [name for name in names if self.schemes[name].mode == "auto"]:
            choice = self._choose_mode(self.calls[automatic[0]], point, known, static)
            choices.update(dict.fromkeys(automatic, choice))
        return choices

    def _forecast(self, point: Point, known: _Input, dynamic: bool) -> Forecast:
        assert known.channels is not None
        if point.name in self.gains:
            return forecast_for(known.channels, known.readers, dynamic, self.gains[point.name])
        benefit = LEAST_COSTLY_BENEFIT if is_only_moved(self.nodes[point.value]) else LEAST_BENEFIT
        return best_gain(known.channels, known.readers, dynamic, benefit)

    def _choose_mode(self, call: LayerCall, point: Point, known: _Input, static: Forecast) -> LayerChoice:
        site, channels = self.sites[point.name], known.channels
        assert channels is not None
        is_linear = call.op.can_be_dynamic_by_default
        gain = torch.ones_like(channels.mean) if static.gain is None else static.gain
        scale = float(channels.static_scale(gain) / gain.median())
        if self.front_ends.may_be_first(call, site) and point.name not in self.gains:
            calls = [self.calls[name] for name in point.layers]
            if choice := repairs.for_raw_inputs(site, channels, calls, static):
                return choice
        reason = _UNEVEN if repairs.are_uneven(site.samples, static, is_linear) else None
        reason = _OUTLIERS if repairs.is_ruined(site, scale) else reason
        if not is_linear:
            if why := repairs.why_quiet(call, site, scale) or repairs.why_cheap_stem(
                call, self.calls.values()
            ):
                return self._wide(point, known, why)
            if reason is not None:
                return LayerChoice("dynamic", reason, static.gain)
        elif reason is not None or max(static.input_error, static.weight_error) > SAFE_INPUT_ERROR:
            dynamic, size = self._forecast(point, known, dynamic=True), rotation.size_for(len(gain))
            if static.input_error > max(dynamic.input_error * LEAST_DYNAMIC_BENEFIT, SAFE_INPUT_ERROR):
                reason = reason or _OUTLIERS
            if size > 2 and len(gain) >= _FEWEST_ROTATED and point.name not in self.gains:
                turned = best_rotated(channels, known.readers, size)
                if turned.error < (
                    dynamic.error / LEAST_ROTATION_BENEFIT if reason else static.error / LEAST_BENEFIT
                ):
                    return LayerChoice("dynamic", reason or _OUTLIERS, turned.gain, input_rotation=size)
            if reason is not None:
                return LayerChoice("dynamic", reason, dynamic.gain)
        evened = "" if static.gain is None else " once its channels are evened out"
        return LayerChoice("static", f"its input fits one range{evened}", static.gain)

    def _wide(self, point: Point, known: _Input, reason: str) -> LayerChoice:
        assert known.channels is not None
        is_settled = point.name in self.gains
        gain = (
            self.gains[point.name]
            if is_settled
            else gain_for_weights(known.channels, known.readers, LEAST_BENEFIT)
        )
        return LayerChoice("dynamic", reason, gain, wide=True)

    def _headroom(self, site: ObserverSite, positions: int) -> float:
        """The factor by which a range exceeds what was seen. Only a pooled value, as in a head or a gate, gets any.

        It has one number per channel and sample, so a few samples show little of its range.
        """
        seen = _rows_seen(site)
        return min(1 + 8 / seen, 2) if positions == 1 and 0 < seen < self.most_rows_seen else 1

    def _add_rounding(
        self, point: Point, names: list[str], grid: ActivationQParams | None, gain: torch.Tensor | None
    ) -> None:
        if static := tuple(name for name in names if self.decisions.layers[name].mode == "static"):
            self.decisions.roundings[point.name] = RoundingChoice(point, grid, static, gain)


def _rows_seen(site: ObserverSite) -> int:
    """How many pixels, tokens or vectors calibration showed to it."""
    return int(site.channels.count.max()) if site.has_data and site.channel_axis is not None else 0


def is_tiny(weight: torch.Tensor) -> bool:
    # One row is enough to clear nearly every weight.
    return bool(weight[0].abs().max() < _LEAST_PEAK and 0 < weight.abs().max() < _LEAST_PEAK)


def _column_means(call: LayerCall, site: ObserverSite, choice: LayerChoice) -> torch.Tensor:
    """Each mean is shrunk by the part of it that may be chance, or the work of one stray sample."""
    seen, shape = site.channels, shape_of(call["input"])
    draws = seen.count / (
        positions_in(shape, call.op.channel_axis(call.module)) if choice.mode == "dynamic" else 1
    )
    chance = seen.mean_square / (draws.clamp(min=1) * seen.mean.square())
    mean = seen.mean if choice.off_centre else seen.mean * (1 - chance).nan_to_num(0).clamp(min=0)
    if choice.mode == "dynamic" and call.module.bias is None and not choice.off_centre:
        mean = 0 * mean  # A new bias would drown the quiet samples.
    coverage = tap_coverage(call.module, shape, shape_of(call.node))
    return torch.outer(mean, coverage).view(call.op.groups(call.module), -1)
