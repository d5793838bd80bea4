"""Gains that are fitted channel by channel to the error in the model's outputs.

Rounding to a step s costs s**2 / 12 times the `Influence` of what is rounded, and a step goes with the largest number
in a token or a row. So the cost of both roundings is a function of the gain, which gradient descent lowers.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from fxquant.accuracy.compensation import COMPENSATED_SHARE
from fxquant.accuracy.influence import Influence
from fxquant.accuracy.refinement import Refinement, SharedInput
from fxquant.core.qparams import ActivationQParams
from fxquant.core.rotation import rotated
from fxquant.passes.numerics.decisions import LayerChoice
from fxquant.passes.numerics.noise import TINY
from fxquant.passes.numerics.operands import is_only_moved
from fxquant.passes.numerics.smoothing import bounded

Cost = Callable[[torch.Tensor], torch.Tensor]

_DESCENTS = 60
_RATE = 0.1
"""Of the gain's logarithm, at the first step."""
_POWER = 8
"""A norm of this order stands in for the largest number. It also counts those that other data may make the largest."""
_FLOOR = 0.1
"""Each channel is taken to cost this share of the usual one's cost more than was seen, as a quiet one may wake."""
_LEAST_IMPROVEMENT = 0.05
_LEAST_COSTLY_IMPROVEMENT = 0.4
"""After a view or a join, a static layer's gain keeps the value in float for longer."""
_CLIPPED_TOGETHER = 30
"""Neighbours clip together and in one direction, so their errors add up before they are squared."""
_TAIL = 1.5
"""A margin on the length of a tail: the peak of a normal channel, over twice the logarithm of its count."""
_ROOM_SHARE = 1 / 3
_STEP = "fitted gains"


def fit_gains(refinement: Refinement, influences: Mapping[str, Influence]) -> None:
    """The factors that are fitted multiply the present gain, on the present grids. So they fit static ranges too."""
    for inputs in refinement.inputs_by_gain(_STEP):
        layers = [layer for shared in inputs for layer in shared.layers]
        if any(layer.name not in influences or refinement.choice(layer).off_centre for layer in layers):
            continue
        present, grids = (
            refinement.setting(inputs[0])[0],
            [refinement.setting(shared)[1] for shared in inputs],
        )
        start = torch.ones_like(inputs[0].channels.mean) if present is None else present.double()
        costs = [_weight_cost(influences[layer.name], refinement.choice(layer), start) for layer in layers]
        caps = torch.full_like(start, torch.inf)
        for shared, grid in zip(inputs, grids, strict=True):
            own = [influences[layer.name] for layer in shared.layers]
            if grid is None:
                costs.append(_dynamic_cost(shared, own, refinement.choice(shared.layers[0]), start))
            else:
                costs.append(_static_cost(shared, own, start, grid))
                caps = caps.minimum(_unclipped(shared, start, grid))
        factors, before, after = _least(costs, caps)
        is_costly = present is None and any(
            each.point and is_only_moved(each.call["input"]) for each in inputs
        )
        if after < (1 - (_LEAST_COSTLY_IMPROVEMENT if is_costly else _LEAST_IMPROVEMENT)) * before:
            least, gain = float((start * factors).min()), bounded(start * factors).float()
            settings = [(gain, grid and replace(grid, scale=grid.scale / least)) for grid in grids]
            refinement.adopt_settings(_STEP, inputs, settings, before, after)


def rounding_cost(refinement: Refinement, shared: SharedInput, influences: Mapping[str, Influence]) -> float:
    """That of the input as it is rounded now, clipping aside."""
    (present, grid), own = refinement.setting(shared), [influences[layer.name] for layer in shared.layers]
    ones = torch.ones_like(shared.channels.mean)
    gain = ones if present is None else present.double()
    if grid is not None:
        return float(_input_cost(own, gain).sum()) * grid.scale**2 / 12
    return float(_dynamic_cost(shared, own, refinement.choice(shared.layers[0]), gain)(ones))


def _least(costs: list[Cost], caps: torch.Tensor) -> tuple[torch.Tensor, float, float]:
    """The factors up to `caps` with the least total cost; and that cost before and after."""
    logarithm = torch.zeros_like(caps, requires_grad=True)
    speed, size, totals = torch.zeros_like(logarithm), torch.zeros_like(logarithm), []
    for step in range(_DESCENTS):
        with torch.enable_grad():
            factors = logarithm.exp()
            total = torch.stack([cost(factors) for cost in costs]).sum()
            (slope,) = torch.autograd.grad(total.log(), logarithm)
        totals.append(float(total.detach()))
        # Adam, spelled out, as torch's own imports the compiler.
        speed, size = speed.lerp(slope, 0.3), size.lerp(slope.square(), 1 / min(step + 1, 10))
        logarithm.data -= _RATE * (1 - step / _DESCENTS) * speed / (size.sqrt() + 0.05 / len(caps))
        logarithm.data.clamp_(max=caps.log())
    return logarithm.detach().exp(), totals[0], totals[-1]


def _input_cost(influences: list[Influence], gain: torch.Tensor) -> torch.Tensor:
    return _floored(torch.stack([each.input_cost for each in influences]).sum(0).cpu() / gain.square())


def _dynamic_cost(
    shared: SharedInput, influences: list[Influence], choice: LayerChoice, gain: torch.Tensor
) -> Cost:
    if influences[0].is_linear:
        drawn = zip(*(each.tokens() for each in influences), strict=True)
        tokens, shares = (torch.cat(parts).cpu().double() for parts in drawn)
        high, low, shares = tokens.clamp(min=0), tokens.clamp(max=0), shares / len(influences)
    else:
        high, low, shares = shared.channels.high[None], shared.channels.low[None], torch.ones_like(gain[:1])
    size, levels = choice.input_rotation, choice.input_qmax(shared.layers[0].scheme)
    cost = _input_cost(influences, gain) / (12 * levels**2)
    sides = (
        [_peaks(high * gain), _peaks(low * gain)]
        if size == 1
        else [_rotated_peaks((high + low) * gain, size)] * 2
    )
    return lambda factors: ((sides[0](factors) + sides[1](factors)).square() @ shares) * (cost @ factors**-2)


def _limits(gain: torch.Tensor, grid: ActivationQParams) -> torch.Tensor:
    """(2, channels): how far above zero the grid reaches, and how far below."""
    return gain.new_tensor([[grid.qmax - grid.zero_point], [grid.zero_point - grid.qmin]]) * grid.scale / gain


def _unclipped(shared: SharedInput, gain: torch.Tensor, grid: ActivationQParams) -> torch.Tensor:
    """The largest factors that clip nothing that was seen, and leave some of the defaults' room for other data.

    Many values may lie at a peak, as white pixels do. Held-out batches cannot judge the room: they were seen.
    """
    seen = torch.stack((shared.site.channels.maximum, -shared.site.channels.minimum)).double()
    needed = seen + _ROOM_SHARE * (torch.stack((shared.channels.high, -shared.channels.low)) - seen).relu()
    limits = _limits(gain, grid)
    return torch.where((needed > 0) & (limits > 0), limits / needed, torch.inf).amin(0)


def _static_cost(
    shared: SharedInput, influences: list[Influence], gain: torch.Tensor, grid: ActivationQParams
) -> Cost:
    """Rounding and clipping. A channel's tail is taken to fall exponentially, through the extreme that was seen.

    Beyond the range that the defaults think possible, nothing is lost.
    """
    cost, seen, channels = _input_cost(influences, gain), shared.site.channels, shared.channels
    if not influences[0].is_linear:  # an add may read the value rounded too
        cost = cost.maximum(_floored(influences[0].value_cost.cpu() / gain.square()))
    possible = torch.stack((channels.high, -channels.low))
    peaks = torch.stack((seen.maximum, -seen.minimum)).maximum(possible / 4).clamp(min=TINY)
    spikes = (seen.count * seen.mean_square / peaks.square()).clamp(1, 1e12)
    tails = _TAIL * peaks / (2 + 2 * spikes.log())
    limits, last = _limits(gain, grid), (peaks - possible) / tails
    at_peak = (
        cost * (tails * gain).square() * _CLIPPED_TOGETHER * 2 / (seen.count * channels.inexact).clamp(min=1)
    )
    at_peak *= (possible > 0) & (limits > 0)

    def total(factors: torch.Tensor) -> torch.Tensor:
        beyond = (peaks - limits / factors) / tails
        chance = (beyond.clamp(max=0).exp() + beyond.relu() - last.clamp(max=0).exp()).relu()
        return (cost @ factors**-2) * grid.scale**2 / 12 + (at_peak * chance).sum()

    return total


def _weight_cost(influence: Influence, choice: LayerChoice, gain: torch.Tensor) -> Cost:
    call, groups, size = influence.layer.call, influence.groups, choice.input_rotation
    rows = call.op.rows(call.module).cpu()
    if size == 1:
        by_channel = rows.abs().reshape(groups, len(rows) // groups, len(gain) // groups, -1).amax(3)
        peaks = _peaks(by_channel / gain.view(groups, 1, -1))
    else:
        peaks = _rotated_peaks(rows / gain, size)
    shares = _floored(influence.row_cost.cpu().double()).view(groups, -1)
    shares = shares / shares.sum(1, keepdim=True)
    cost = (influence.variance * influence.weight).cpu().double().view(len(gain), -1).sum(1)
    qmax = 2 ** ((influence.layer.scheme.weight_bits or 8) - 1) - 1
    cost = _floored(cost * gain.square()).view(groups, -1) * (COMPENSATED_SHARE / (12 * qmax**2))

    def total(factors: torch.Tensor) -> torch.Tensor:
        factors = factors.view(groups, -1)
        return (peaks(1 / factors).square() * shares).sum(1) @ (cost * factors.square()).sum(1)

    return total


def _peaks(rows: torch.Tensor) -> Cost:
    """The function from factors on the columns of (..., rows, columns) to each row's largest magnitude."""
    largest = rows.abs().amax(-1)
    powers = (rows / largest[..., None]).nan_to_num(0) ** _POWER

    def norms(factors: torch.Tensor) -> torch.Tensor:
        return ((powers @ factors[..., None] ** _POWER)[..., 0] + TINY) ** (1 / _POWER)

    units = largest / norms(rows.new_ones(rows.shape[-1]))
    return lambda factors: norms(factors) * units


def _rotated_peaks(rows: torch.Tensor, size: int) -> Cost:
    """The same after a rotation that keeps the power. Each set of channels that mix is then as large as its norm."""
    largest = rotated(rows, size).abs().amax(1) / size**0.5
    squares = (rows / largest[:, None]).nan_to_num(0).float().square().view(len(rows), size, -1)
    squares = squares.permute(2, 1, 0).contiguous()

    def norms(factors: torch.Tensor) -> torch.Tensor:
        powers = (factors.view(size, 1, -1).float().square().permute(2, 1, 0) @ squares)[:, 0]
        return ((powers ** (_POWER // 2)).sum(0).double() + TINY) ** (1 / _POWER)

    units = largest / norms(rows.new_ones(rows.shape[1]))
    return lambda factors: norms(factors) * units


def _floored(cost: torch.Tensor) -> torch.Tensor:
    return cost + _FLOOR * cost[cost > 0].median().nan_to_num(0)
