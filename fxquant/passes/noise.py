"""Predicts the error that rounding adds to a layer's output, from channel statistics and weights alone.

Errors are shares of each output channel's power, averaged over the channels, so they do not change when
a channel is rescaled. Gains come as (candidates, channels), and errors as one number per candidate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from fxquant.core.qparams import ActivationQParams
from fxquant.graph.registry import Call
from fxquant.observers.site import ObserverSite
from fxquant.observers.statistics import ChannelStatistics

TINY = 1e-100
_SAMPLED_ROWS = 64
_TYPICAL_PEAK = 3.0
"""In standard deviations: how far the channels reach within one token."""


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

    @classmethod
    def of(cls, seen: ChannelStatistics, grid: ActivationQParams | None, positions: int) -> Self:
        """`positions` counts the pixels or tokens of one sample. No range exceeds `grid`, or all that was seen."""
        low, high, mean = seen.minimum.double(), seen.maximum.double(), seen.mean.double()
        power, peak = seen.mean_square.double(), torch.maximum(high, -low)
        # A channel whose power lies in a few spikes, or that was seen on few samples, may go much further.
        # Neighbouring positions rise together, so they count for less.
        spikes = seen.count * power / peak.square().clamp(min=TINY) / math.sqrt(positions)
        samples = (seen.count / positions).clamp(min=1)
        room = peak * (3 / samples.sqrt() + 4 / spikes.square() + 16 / seen.count)
        room = torch.where(spikes > 0, room, math.inf)
        least, greatest = min(float(low.min()), 0), max(float(high.max()), 0)
        if grid is not None:
            # Its short side is no limit: what the large channels' grid drops there may be all of a small one.
            reach = max(grid.zero_point - grid.qmin, grid.qmax - grid.zero_point) * grid.scale
            least, greatest = max(least, -reach), min(greatest, reach)
        inexact = torch.where(low >= 0, (1.7 * mean.square() / power.clamp(min=TINY)).clamp(max=1), 1.0)
        variance = (power - mean.square()).clamp(min=0) + power.mean() / seen.count.clamp(min=1)
        return cls((low - room).clamp(least, 0), (high + room).clamp(0, greatest), mean, variance, inexact)

    @property
    def width(self) -> torch.Tensor:
        return (self.high - self.low).clamp(min=TINY)

    @property
    def typical_width(self) -> torch.Tensor:
        """The width that counts for a dynamic range. It is kept above zero, as silent channels may wake."""
        width = self.mean.abs() + _TYPICAL_PEAK * self.variance.sqrt()
        return width.maximum(self.width / 16)

    def static_step(self, gains: torch.Tensor) -> torch.Tensor:
        return ((gains * self.high).amax(-1) - (gains * self.low).amin(-1)) / 255

    def dynamic_step(self, gains: torch.Tensor) -> torch.Tensor:
        reach = _TYPICAL_PEAK * self.variance.sqrt()
        low, high = (self.mean - reach).clamp(min=self.low), (self.mean + reach).clamp(max=self.high)
        return ((gains * high).amax(-1).clamp(min=0) - (gains * low).amin(-1).clamp(max=0)) / 255

    def grid(self, gain: torch.Tensor) -> ActivationQParams:
        """The grid that holds every channel's range after `gain`."""
        scale = float(self.static_step(gain).float())
        return ActivationQParams(scale, min(round(-float((gain * self.low).min()) / scale), 255))


def positions_in(shape: Sequence[int], axis: int) -> int:
    """The pixels or tokens of one sample."""
    return max(math.prod(shape[1:]) // max(shape[axis], 1), 1)


def channels_of(site: ObserverSite, shape: Sequence[int], grid: ActivationQParams | None) -> Channels | None:
    """For a value of the example's `shape`. None if the statistics say nothing about single channels."""
    axis, seen = site.channel_axis, site.channels
    if axis is None or -axis > len(shape) or len(seen.count) != shape[axis]:
        return None
    channels = Channels.of(seen, grid, positions_in(shape, axis))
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


class Reader:
    """What a layer's weight makes of errors in its input, and in itself."""

    def __init__(self, call: Call, bits: int, channels: Channels) -> None:
        groups, self.channels = call.op.groups(call.module), channels
        rows, power = call.op.rows(call.module), channels.variance + channels.mean.square() / 16
        rows = rows.reshape(groups, len(rows) // groups, len(power) // groups, -1)
        self.column_power = column_power(rows, power)
        squares = rows[:, :: math.ceil(rows.shape[1] / _SAMPLED_ROWS)].cpu().double().square()
        output = squares.sum(3) @ power.view(groups, -1, 1)
        importance = torch.where(output > TINY, rows.shape[3] / (2 ** (bits - 1) - 1) ** 2 / output, 0)
        self._step_squares = squares.amax(3) * importance

    def input_error(self, gains: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        known = self.channels
        noise = known.inexact * (steps[:, None] / gains).square() / 12
        noise = noise.minimum(known.variance + known.mean.square())
        return noise @ self.column_power

    def weight_error(self, gains: torch.Tensor) -> torch.Tensor:
        """Bias correction takes away the part that is due to the input's mean."""
        squares = gains.square().unflatten(1, (len(self._step_squares), 1, -1))
        steps = torch.stack([(self._step_squares / square).amax(2).mean(1) for square in squares])
        power = (squares * self.channels.variance.view(squares.shape[1:])).sum((2, 3))
        return (steps * power).mean(1) / 12
