"""Gains: a factor per channel that evens out a value before it is rounded, and is divided out of the weights.

A depthwise reader loses nothing by that. A dense one gets a coarser weight for a finer input.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxquant.passes.numerics.noise import TINY, Channels, Reader

_STRENGTHS = (0.5, 0.75, 1.0)
_RESTING_SHARE = 1 / 16
"""A channel that was all but silent may wake, so it counts as at least this share of the usual power."""
_WIDEST_SPREAD = 2.0**20


@dataclass(frozen=True)
class Forecast:
    gain: torch.Tensor | None
    input_error: float
    weight_error: float

    @property
    def error(self) -> float:
        return self.input_error + self.weight_error


def bounded(gains: torch.Tensor) -> torch.Tensor:
    """Gains from 1 up, so that the grid stays about as wide as it was, and few channels can stray far."""
    gains = gains.clamp(min=TINY)
    return (gains / gains.amin(-1, keepdim=True)).clamp(max=_WIDEST_SPREAD)


def smoothing_gains(
    width: torch.Tensor, column_power: torch.Tensor, strengths: Sequence[float]
) -> torch.Tensor:
    """SmoothQuant's family: strength 1 evens out the input's channels, and 0 the weight's columns."""
    # A column that hardly counts must not be given a range that swamps the rest of its channel's use.
    relevance = column_power * width.square()
    columns = relevance.clamp(min=max(float(relevance.median()) / 64, TINY)).sqrt() / width
    return bounded(torch.stack([columns ** (1 - strength) / width**strength for strength in strengths]))


def best_gain(channels: Channels, readers: Sequence[Reader], dynamic: bool, least_benefit: float) -> Forecast:
    """The gain with the least predicted error, or none unless it divides the error by `least_benefit`."""
    width = channels.typical_width if dynamic else channels.width
    column_power = torch.stack([reader.column_power for reader in readers]).sum(0)
    smoothing = smoothing_gains(width, column_power, _STRENGTHS)
    gains = torch.cat((torch.ones_like(width)[None], bounded(width[None] ** -0.5), smoothing))
    of_input, of_weight = predicted_errors(channels, readers, dynamic, gains)
    errors = of_input + of_weight
    best = int(errors.argmin())
    if not errors[best] * least_benefit < errors[0]:
        best = 0
    return Forecast(gains[best].float() if best else None, float(of_input[best]), float(of_weight[best]))


def gain_for_weights(
    channels: Channels, readers: Sequence[Reader], least_benefit: float
) -> torch.Tensor | None:
    """For an input of 16 bits, whose own error no longer counts."""
    power, energy = (
        channels.variance + channels.mean.square(),
        torch.stack([each.energy for each in readers]).sum(0),
    )
    gains = bounded(
        torch.stack((torch.ones_like(power), energy.sqrt(), (energy / power.clamp(min=TINY)) ** 0.25))
    )
    # `energy` has a floor, so it cannot even out columns that differ more than thirtyfold.
    column_power = torch.stack([each.column_power for each in readers]).sum(0)
    gains = torch.cat((gains, smoothing_gains(channels.typical_width, column_power, (0.0,))))
    errors = torch.stack([reader.weight_error(gains) for reader in readers]).mean(0)
    best = int(errors.argmin())
    return gains[best].float() if errors[best] * least_benefit < errors[0] else None


def best_rotated(channels: Channels, readers: Sequence[Reader], size: int) -> Forecast:
    """With a rotation, both errors go with sum(gain**2 * power) * sum(energy / gain**2), where `energy` is that of the
    weight's columns. That is least at gain**4 = energy / power. It may make a channel spike, so no gain is tried too.

    Loud rows count in full here. Excusing them lets their huge weights grow, and cost MiniLM 15 dB.
    """
    power, energy = (
        channels.variance + channels.mean.square(),
        torch.stack([each.energy for each in readers]).sum(0),
    )
    even, forecasts = bounded((energy / (power + _RESTING_SHARE * power.median())) ** 0.25), []
    for gain, factors in ((None, torch.ones_like(even)), (even.float(), even)):
        errors = torch.tensor(
            [reader.rotated_errors(factors, size) for reader in readers], device="cpu"
        ).mean(0)
        forecasts.append(Forecast(gain, *errors.tolist()))
    return min(forecasts, key=lambda forecast: forecast.error)


def forecast_for(
    channels: Channels, readers: Sequence[Reader], dynamic: bool, gain: torch.Tensor | None
) -> Forecast:
    factors = torch.ones_like(channels.mean) if gain is None else gain.double()
    return Forecast(gain, *map(float, predicted_errors(channels, readers, dynamic, factors[None])))


def predicted_errors(
    channels: Channels, readers: Sequence[Reader], dynamic: bool, gains: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of `gains`, the errors from rounding the input and from rounding the weights."""
    scales = channels.dynamic_scale(gains) if dynamic else channels.static_scale(gains)
    of_input = torch.stack([reader.input_error(gains, scales) for reader in readers]).mean(0)
    return of_input, torch.stack([reader.weight_error(gains) for reader in readers]).mean(0)
