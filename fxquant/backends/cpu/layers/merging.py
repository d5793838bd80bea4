"""Layers with too few output channels to fill a vector: neighbouring output pixels become more channels."""

import dataclasses
from typing import Any

from fxquant.backends.cpu.layers.problem import Filter, block_channels
from fxquant.backends.cpu.targets import Target


def _taps(phases: list[Filter], pixel: int) -> range:
    """The input positions along w that one of the first output pixels reads."""
    window, phase = divmod(pixel, len(phases))
    filter = phases[phase]
    start = filter.start[2] + window * filter.stride[2]
    return range(start, start + filter.kernel[2] * filter.dilation[2], filter.dilation[2])


def _span(phases: list[Filter], pixels: int) -> range:
    taps = [_taps(phases, pixel) for pixel in range(pixels)]
    return range(min(own[0] for own in taps), max(own[-1] for own in taps) + 1)


def pixels_to_merge(filters: list[Filter], target: Target) -> int:
    """As many as fill a vector, unless that takes more products; or the phases, if they share their inputs."""
    phases, outputs = filters[: filters[0].step[2]], len(filters[0].weights)
    if filters[0].groups > 1:
        return 1
    pixels = target.lanes // outputs // len(phases) * len(phases)
    if pixels > 1 and len(_span(phases, pixels)) <= pixels * phases[0].kernel[2]:
        return pixels
    share_inputs = len(_span(phases, len(phases))) == phases[0].kernel[2]
    return len(phases) if share_inputs and outputs < block_channels(target) else 1


def merged(filters: list[Filter], pixels: int) -> list[Filter]:
    """Filters for an output whose every pixel is `pixels` of the real one's, side by side along w."""
    count = filters[0].step[2]
    return [_merge(filters[first : first + count], pixels) for first in range(0, len(filters), count)]


def _merge(phases: list[Filter], pixels: int) -> Filter:
    model, span = phases[0], _span(phases, pixels)
    weights = model.weights.new_zeros(pixels, *model.weights.shape[:-1], len(span))
    for pixel in range(pixels):
        taps, phase = _taps(phases, pixel), phases[pixel % len(phases)]
        weights[pixel, ..., taps.start - span.start : taps.stop - span.start : taps.step] = phase.weights
    stride = model.stride[2] * pixels // len(phases)
    along_w = {"stride": stride, "dilation": 1, "start": span.start, "first": 0, "step": 1}
    changes: dict[str, Any] = {name: (*getattr(model, name)[:2], value) for name, value in along_w.items()}
    return dataclasses.replace(model, weights=weights.flatten(0, 1), **changes)
