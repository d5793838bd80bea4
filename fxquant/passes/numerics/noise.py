"""Predicts the error that rounding adds to a layer's output, from channel statistics and weights alone.

Rounding to a grid of scale s adds uniform noise of power s**2 / 12 to each value that is not exactly zero. The noise
of different inputs is taken as independent, so an output gets the sum of their powers times its squared weights;
rounding the weights does the same with the roles swapped. An input's own power is its variance plus a sixteenth of
its squared mean, as a constant part of an output says little but is not worth nothing.

Errors are shares of each output channel's power, averaged over the channels, so they do not change when
a channel is rescaled; but see `RowSample`. Gains come as (candidates, channels), and errors as one number per
candidate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from fxquant.core import rotation
from fxquant.core.qparams import ActivationQParams
from fxquant.observers.grids import SYMMETRIC
from fxquant.observers.site import ObserverSite
from fxquant.observers.statistics import ChannelStatistics
from fxquant.ops.layer import LayerCall

TINY = 1e-100
_SAMPLED_ROWS = 64
_COARSEST_ROWS = 8
_LOUDEST_ROW = 4.0
_MOST_EFFECT = 1.25
"""A channel is expected to move a layer's output by at most this many times what any was seen to."""
_TYPICAL_PEAK = 3.0
"""In standard deviations: how far the channels reach within one token."""
_NORMAL_REACH = 4.0
"""In standard deviations: the largest of some ten thousand normal draws."""
_TYPICAL_SPIKE = 0.7
"""As a share of the largest that was seen."""


@dataclass(frozen=True)
class Channels:
    """What is known of each channel of a value, as float64."""

    low: torch.Tensor
    high: torch.Tensor
    """With `low`, a range that should hold unseen data too."""
    mean: torch.Tensor
    variance: torch.Tensor
    inexact: torch.Tensor
    """An estimate of the share of values that are not zero, and so have a rounding error."""
    reach: torch.Tensor
    """(2, channels): how far the values that were seen went above the mean, and below it."""
    is_symmetric: bool = False
    """Whether a static grid must have its zero in the middle."""

    @classmethod
    def of(
        cls, seen: ChannelStatistics, grid: ActivationQParams | None, positions: int, headroom: float
    ) -> Self:
        """`positions` counts the pixels or tokens of one sample.

        No range exceeds `grid`, or `headroom` times all that was seen.
        """
        low, high, mean = seen.minimum.double(), seen.maximum.double(), seen.mean.double()
        power, peak = seen.mean_square.double(), torch.maximum(high, -low)
        spikes = seen.count * power / peak.square().clamp(min=TINY)
        room = torch.where(spikes > 0, peak * _unseen_share(seen.count, spikes, positions), math.inf)
        least, greatest = headroom * min(float(low.min()), 0), headroom * max(float(high.max()), 0)
        if grid is not None:
            # Its short side is no limit: what the large channels' grid drops there may be all of a small one.
            reach = max(grid.zero_point - grid.qmin, grid.qmax - grid.zero_point) * grid.scale
            least, greatest = max(least, -reach), min(greatest, reach)
        # Half of a rectified normal is not zero, and its mean**2 / power is 1 / pi: a factor of 1.6, rounded up.
        inexact = torch.where(low >= 0, (1.7 * mean.square() / power.clamp(min=TINY)).clamp(max=1), 1.0)
        variance = (power - mean.square()).clamp(min=0) + power.mean() / seen.count.clamp(min=1)
        limits = (low - room).clamp(least, 0), (high + room).clamp(0, greatest)
        return cls(*limits, mean, variance, inexact, torch.stack((high - mean, mean - low)))

    def read_by(self, calls: Sequence[LayerCall], headroom: float) -> Self:
        """Without the room in which a channel would move these layers' outputs more than any was seen to.

        A channel that is seldom active shows its size only by its weights: where they are large, it is small.
        """
        strength = torch.stack([_column_norms(call, len(self.mean)) for call in calls]).norm(dim=0)
        peak = torch.maximum(self.mean + self.reach[0], self.reach[1] - self.mean)
        effect = _MOST_EFFECT * headroom * float((strength * peak).max())
        if not 0 < effect < math.inf:
            return self
        limit = effect / strength
        return replace(self, low=self.low.maximum(-limit), high=self.high.minimum(limit))

    @property
    def width(self) -> torch.Tensor:
        return (self.high - self.low).clamp(min=TINY)

    @property
    def typical_width(self) -> torch.Tensor:
        """The width that counts for a dynamic range. It is kept above zero, as silent channels may wake."""
        width = self.mean.abs() + _TYPICAL_PEAK * self.variance.sqrt()
        return width.maximum(self.width / 16)

    def static_scale(self, gains: torch.Tensor) -> torch.Tensor:
        if self.is_symmetric:
            return (gains * self.high.maximum(-self.low)).amax(-1) / 127
        return ((gains * self.high).amax(-1) - (gains * self.low).amin(-1)) / 255

    def dynamic_scale(self, gains: torch.Tensor) -> torch.Tensor:
        """Its root mean square. A channel widens only the tokens in which it spikes, which its variance counts."""
        spikes = _TYPICAL_SPIKE * self.reach
        chance = (self.variance / spikes.square().sum(0).clamp(min=TINY)).clamp(max=1)
        resting = torch.stack((self.mean, -self.mean))[:, None]
        floor = (gains * resting).amax(-1, keepdim=True).clamp(min=0)
        heights, order = (gains * (resting + spikes[:, None])).maximum(floor).sort(descending=True)
        none_yet = (1 - chance[order]).cumprod(-1)
        is_highest = -none_yet.diff(prepend=torch.ones_like(floor))
        mean_square = (is_highest * heights.square()).sum(-1) + none_yet[..., -1] * floor[..., 0].square()
        return mean_square.sqrt().sum(0) / 255

    def rotated(self, gain: torch.Tensor, size: int) -> Self:
        """What `dynamic_scale` needs to know of the channels after a gain and a rotation that keeps their power.

        Each is a sum of `size` others, so nearly normal; a spike in one of those comes through over sqrt(size).
        """
        variance = (gain.square() * self.variance).view(size, -1).mean(0).repeat(size)
        spikes = (gain * self.reach.amax(0)).view(size, -1).amax(0).repeat(size) / math.sqrt(size)
        reach = torch.maximum(_NORMAL_REACH * variance.sqrt(), spikes + variance.sqrt())
        mean = rotation.rotated(gain * self.mean, size) / math.sqrt(size)
        return replace(self, mean=mean, variance=variance, reach=reach.expand(2, -1))

    def grid(self, gain: torch.Tensor) -> ActivationQParams:
        """The grid that holds every channel's range after `gain`."""
        scale = float(self.static_scale(gain).float())
        zero_point = 128 if self.is_symmetric else min(round(-float((gain * self.low).min()) / scale), 255)
        return ActivationQParams(scale, zero_point)


def _unseen_share(count: torch.Tensor, spikes: torch.Tensor, positions: int) -> torch.Tensor:
    """By what share of its peak a channel may exceed the range that `count` values showed.

    Each term covers one way of having seen too little, and its form follows from that. The factors 3, 4 and 16 are
    chosen margins. They err on the wide side, as a wider range costs a little precision and clipping costs a lot.

    - Few samples. The positions of one sample rise and fall together, so its peak is one draw, and an estimate from
      n draws is off by 1 / sqrt(n) of their spread. The room is a whole peak at 9 samples, and 30 % at 100.
    - Few spikes. `spikes` values of the peak's size would hold all the channel's power. Neighbours spike
      together, so only one in sqrt(positions) counts. With two such spikes the room is a whole peak; with 20 it is 1 %.
    - Few values, as after a global pool. The next one exceeds all that were seen with a chance of 1 / count.
    """
    samples, spikes = (count / positions).clamp(min=1), spikes / math.sqrt(positions)
    return 3 / samples.sqrt() + 4 / spikes.square() + 16 / count


def _column_norms(call: LayerCall, channels: int) -> torch.Tensor:
    rows, groups = call.op.rows(call.module), call.op.groups(call.module)
    by_channel = rows.reshape(groups, len(rows) // groups, -1).square().sum(1).view(channels, -1)
    return by_channel.sum(1).cpu().double().sqrt()


def positions_in(shape: Sequence[int], axis: int) -> int:
    """The pixels or tokens of one sample."""
    return max(math.prod(shape[1:]) // max(shape[axis], 1), 1)


def channels_of(
    site: ObserverSite, shape: Sequence[int], grid: ActivationQParams | None, headroom: float = 1.0
) -> Channels | None:
    """For a value of the example's `shape`. None if the statistics say nothing about single channels."""
    axis, seen = site.channel_axis, site.channels
    if axis is None or -axis > len(shape) or len(seen.count) != shape[axis]:
        return None
    channels = Channels.of(seen, grid, positions_in(shape, axis), headroom)
    channels = replace(channels, is_symmetric=getattr(site.observer, "qscheme", None) in SYMMETRIC)
    # Beyond these, float32 would not hold the squares, or the gains' products.
    return channels if 1e-12 < float(channels.width.max()) < 1e15 else None


def column_power(rows: torch.Tensor, power: torch.Tensor) -> torch.Tensor:
    """The error that a unit of noise causes in each input, given (groups, rows, inputs, taps) and each input's power.

    It takes every row: in a sparse weight, a sample would miss all that reads some input.
    """
    energy, unit = rows.square().sum(3), power.max().clamp(min=TINY)
    output = energy @ (power / unit).to(energy).view(len(rows), -1, 1)
    importance = torch.where(output > 1e-30, 1 / output, 0) / output.numel()
    return (importance.mT @ energy).flatten().cpu().double() / unit


class RowSample:
    """About `count` rows of each group, which stand for all the rows of a weight.

    A transformer's linears have a few rows with huge weights, whose coarse grids cause most of the error. It
    reaches every channel through the next norm. So those rows are always taken, and are not excused for being loud.
    """

    def __init__(self, call: LayerCall, count: int) -> None:
        rows, self._is_linear = call.op.rows(call.module), call.module.weight.dim() == 2
        every = torch.arange(len(rows), device=rows.device).view(call.op.groups(call.module), -1)
        self.indices = every[:, :: math.ceil(every.shape[1] / count)]
        """(groups, rows)."""
        self.shares = torch.full(self.indices.shape[1:], 1 / self.indices.shape[1], device=rows.device)
        """How much of the weight each stands for."""
        if self._is_linear and len(rows) > count:
            coarsest = torch.maximum(rows.amax(1), -rows.amin(1)).topk(_COARSEST_ROWS).indices
            others = self.indices[~torch.isin(self.indices, coarsest)]
            self.indices = torch.cat((coarsest, others))[None]
            self.shares = torch.full(self.indices.shape[1:], 1 / len(rows), device=rows.device)
            self.shares[_COARSEST_ROWS:] *= (len(rows) - _COARSEST_ROWS) / len(others)

    def importance(self, power: torch.Tensor) -> torch.Tensor:
        """What a unit of squared error counts in each row, given the (groups, rows) power of their outputs."""
        is_live = power > max(TINY, torch.finfo(power.dtype).tiny)
        if self._is_linear and is_live.any():
            power = power.minimum(_LOUDEST_ROW * power[is_live].median())
        return torch.where(is_live, self.shares.to(power) / power, 0)


class Reader:
    """What a layer's weight makes of errors in its input, and in itself."""

    def __init__(self, call: LayerCall, bits: int, channels: Channels) -> None:
        groups, self.channels = call.op.groups(call.module), channels
        rows, power = call.op.rows(call.module), channels.variance + channels.mean.square() / 16
        rows = rows.reshape(groups, len(rows) // groups, len(power) // groups, -1)
        self.column_power = column_power(rows, power)
        self._call = call
        sample = RowSample(call, _SAMPLED_ROWS)
        self._rows = rows.flatten(0, 1)[sample.indices].cpu().double()
        squares = self._rows.square()
        importance = sample.importance((squares.sum(3) @ power.view(groups, -1, 1))[..., 0])[..., None]
        self._per_peak_square = importance * (rows.shape[3] / (2 ** (bits - 1) - 1) ** 2)
        self._scale_squares = squares.amax(3) * self._per_peak_square

    @property
    def energy(self) -> torch.Tensor:
        """Of each input channel's weights. One without any counts as a weak one."""
        energy = _column_norms(self._call, len(self.column_power)).square()
        return energy.clamp(min=float(energy.mean()) / 1024)

    def input_error(self, gains: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        known = self.channels
        noise = known.inexact * (scales[:, None] / gains).square() / 12
        noise = noise.minimum(known.variance + known.mean.square())
        return noise @ self.column_power

    def weight_error(self, gains: torch.Tensor) -> torch.Tensor:
        """Bias correction takes away the part that is due to the input's mean."""
        squares = gains.square().unflatten(1, (len(self._scale_squares), 1, -1))
        scales = torch.stack([(self._scale_squares / square).amax(2).sum(1) for square in squares])
        power = (squares * self.channels.variance.view(squares.shape[1:])).sum((2, 3))
        return (scales * power).mean(1) / 12

    def rotated_errors(self, gain: torch.Tensor, size: int) -> tuple[float, float]:
        """Both errors of a dynamic linear with a rotation, after which no value is exactly zero."""
        scale = self.channels.rotated(gain, size).dynamic_scale(torch.ones_like(gain)[None])[0]
        peaks = rotation.rotated(self._rows.flatten(2) / gain, size).square().amax(2, keepdim=True) / size
        of_weight = (peaks * self._per_peak_square).sum() * (gain.square() @ self.channels.variance)
        return float((scale / gain).square() @ self.column_power) / 12, float(of_weight) / 12
