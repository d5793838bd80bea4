"""The inputs on which a static range of 8 bits collapses, though the layer's own average error is small."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxquant.graph.facts import shape_of
from fxquant.observers.samples import SampleSizes
from fxquant.observers.site import ObserverSite
from fxquant.ops.layer import LayerCall
from fxquant.passes.numerics.decisions import LayerChoice
from fxquant.passes.numerics.noise import TINY, Channels, Reader, positions_in
from fxquant.passes.numerics.smoothing import Forecast, bounded, forecast_for

_CHEAP_SHARE, _LEAST_PATCH = 0.015, 64
"""A stem's share of the multiply-adds, and its pixels in a patch. With fewer, 16 bits cost more than that share."""
_FEWEST_LEVELS = 3.0
"""A static grid is ruined if nine in ten values lie within so many levels of zero."""
_QUIET_LEVELS = 6.0
"""Along time, 8 bits are too few if half of the values do, and so get under 26 dB. Those are a recording's quiet
stretches, which a norm over each frame brings up to the size of the rest."""
_FIRST_SHARE = 1 / 12
"""Attention's linears are a third of a block's multiply-adds, so this is their share in a stack of four."""
_POOR = 10**-3.0
"""One layer that errs by this share of the power that matters leaves a whole model under 30 dB."""
_QUIET, _LOUD = 16.0, 32.0
"""Ratios of powers. A sample 12 dB below the mean has lost two of its eight bits."""
_EVEN = 2.0
"""Samples of one size may lie in neighbouring octaves."""
_FAR = 8.0
"""Standard deviations. A channel that is nearer to zero than this uses at least a third of its range."""
_FARTHEST = 2000.0
"""Standard deviations too. Over this range, 16 bits round a channel to 41 dB."""
_FEWEST_VALUES = 16
_LEVELS_GAINED = 257


def _bulk_magnitude(site: ObserverSite, share: float) -> float:
    """The magnitude that this share of the values stays below, zeros aside. Outliers have no say in it."""
    distribution = site.observer.distribution
    below = distribution.arrays["counts"].sum(0)[1:].cumsum()
    return float(distribution.edges()[2 + below.searchsorted(share * below[-1])]) if below[-1] else math.inf


def is_ruined(site: ObserverSite, scale: float) -> bool:
    """Whether outliers leave a static grid of this `scale` too few levels for the rest."""
    return _bulk_magnitude(site, 0.9) < _FEWEST_LEVELS * scale


def why_quiet(call: LayerCall, site: ObserverSite, scale: float) -> str | None:
    """Quiet samples do not count, as a dynamic range serves them: the scale is that of a usual sample."""
    if site.samples.has_data:
        scale *= math.sqrt(min(_EVEN * site.samples.quantile(0.5) / site.samples.quantile(1.0), 1))
    is_quiet = call.module.weight.dim() == 3 and _bulk_magnitude(site, 0.5) < _QUIET_LEVELS * scale
    return "half of its input is too quiet for 8 bits, so it reads 16" if is_quiet else None


def _macs(call: LayerCall) -> int:
    shape = shape_of(call.node)
    return call.module.weight.numel() * positions_in(shape, call.op.channel_axis(call.module))


def why_cheap_stem(call: LayerCall, layers: Iterable[LayerCall]) -> str | None:
    """For a conv that cuts an image into patches, or a waveform into frames. Its filters pass little of a smooth signal
    and all of the rounding noise, which made a third of DINOv2's error. So little work costs little in 16 bits."""
    conv: Any = call.module
    cuts_patches = (
        conv.in_channels <= 4 and conv.kernel_size == conv.stride and math.prod(conv.stride) >= _LEAST_PATCH
    )
    reads_waveform = conv.in_channels <= 2 and len(conv.stride) == 1 < conv.stride[0]
    is_cheap = (cuts_patches or reads_waveform) and _macs(call) <= _CHEAP_SHARE * sum(map(_macs, layers))
    return "it is a small first layer, so it reads its input in 16 bits" if is_cheap else None


def first_attention(inputs: Sequence[Sequence[str]], layers: Mapping[str, LayerCall]) -> list[str]:
    """The linears around the first attention over a long sequence, given each input's layers in running order.

    Its result makes up most of the residual stream, which is still small there, and the errors of like tokens add up
    in it: they were a third of Whisper's. Over more tokens than twice the width, attention itself takes longer than
    these linears, so 16 bits for them cost little.
    """
    linears = [names for names in inputs if names and layers[names[0]].module.weight.dim() == 2]
    first = [name for names in linears[:2] for name in names]
    shapes = [shape_of(layers[name]["input"]) for name in first]
    is_long = all(len(shape) == 3 and shape[1] >= 2 * shape[2] for shape in shapes)
    work = sum(_macs(layers[name]) for name in first)
    return first if is_long and work <= _FIRST_SHARE * sum(map(_macs, layers.values())) else []


def are_uneven(sizes: SampleSizes, static: Forecast, is_linear: bool) -> bool:
    """Whether each sample needs a range of its own.

    A tenth of the samples may be so far below the mean that they get only a few levels. Or the loudest may be so far
    above the usual one that the tail is long, and a louder one will come. A conv pays more for a dynamic range, so it
    takes one only if the forecast for the quiet samples is poor.
    """
    if not sizes.has_data:
        return False
    below = sizes.mean() / sizes.quantile(0.1)
    is_uneven = below >= _QUIET or sizes.quantile(1.0) >= _LOUD * sizes.quantile(0.5)
    return is_uneven and (is_linear or static.input_error * below > _POOR)


def for_raw_inputs(
    site: ObserverSite, channels: Channels, calls: Sequence[LayerCall], static: Forecast
) -> LayerChoice | None:
    """For a first layer with inputs far from zero, such as years or pressures, which a bias or a norm then centres.

    Only what varies is of use, so errors are judged against that. With a gain that standardises the channels, the
    weight's columns are alike again; 16 bits then hold the offsets, and the bias takes off what they do to its errors.
    """
    seen = site.channels.arrays
    count, low, high = (torch.tensor(seen[name]) for name in ("count", "minimum", "maximum"))
    if count.min() < _FEWEST_VALUES:
        return None
    # Sums were taken in float32, which loses the variance of a far channel. Its extremes then bound it.
    spread = (torch.tensor(seen["total_square"]) / count - channels.mean.square()).clamp(min=0).sqrt()
    spread = spread.clamp((high - low) / (2 * _FAR), (high - low) / 2).where(low * high > 0, spread)
    if not ((channels.mean.abs() > _FAR * spread) & (spread > 0)).any():
        return None
    centred = replace(channels, mean=0 * spread, variance=spread.square(), inexact=torch.ones_like(spread))
    readers = [Reader(call, 8, centred) for call in calls]
    if forecast_for(centred, readers, False, static.gain).error < _POOR:
        return None
    peak = torch.maximum(high, -low)
    size = torch.maximum(spread, peak / _FARTHEST)
    gain = bounded(1 / size.where(size > 0, size.max()).clamp(min=TINY))
    scale = ((gain * high).max().clamp(min=0) - (gain * low).min().clamp(max=0)) / (255 * _LEVELS_GAINED)
    errors = (
        reader.input_error(gain[None], scale[None]) + reader.weight_error(gain[None]) for reader in readers
    )
    if not max(map(float, errors)) < _POOR:
        return LayerChoice(
            "float", "its inputs vary too little, for their distance from zero, even for 16 bits"
        )
    reason = "its inputs lie far from zero, so it reads them in 16 bits"
    return LayerChoice("dynamic", reason, gain.float(), wide=True, off_centre=True)
