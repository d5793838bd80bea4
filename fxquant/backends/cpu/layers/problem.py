"""Every layer as one or more convs with three spatial axes."""

import functools
import itertools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from fxquant.backends.cpu.codegen import Builder, Value
from fxquant.backends.cpu.memory import ceil_div
from fxquant.backends.cpu.targets import Target
from fxquant.core.layouts import to_rows
from fxquant.program.formats import Constants
from fxquant.steps import Conv, ConvTranspose, Layer

AXES = "dhw"
BLOCK = 4
"""Vectors of output channels in a block: as many as pack into one vector of bytes."""

_PIECE = 1 << 20

Triple = tuple[int, ...]


def triple(numbers: tuple[int, ...] | list[int], fill: int) -> Triple:
    return (fill,) * (3 - len(numbers)) + tuple(numbers)


def block_channels(target: Target) -> int:
    return BLOCK * target.lanes


@dataclass(frozen=True)
class Filter:
    """A conv's weights, less their zero point. A transposed conv has one filter for each stride phase."""

    weights: torch.Tensor
    """(outputs, inputs per group, d, h, w): int8, or int16 if the zero point takes them beyond that."""
    groups: int = 1
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    start: Triple = (0, 0, 0)
    """The input position of the first window, not counting a conv's padding."""
    first: Triple = (0, 0, 0)
    step: Triple = (1, 1, 1)
    """Window `i` of an axis gives output position `first + i * step`."""

    @property
    def kernel(self) -> Triple:
        return tuple(self.weights.shape[2:])

    @property
    def placement(self) -> tuple[Triple, Triple, Triple]:
        return self.start, self.first, self.step


class Sizes(NamedTuple):
    """One filter's geometry at one input size."""

    batch: int
    input: Triple
    output: Triple
    windows: Triple
    start: Triple
    arguments: dict[str, int]


_SIZE_NAMES = [f"{kind}_{axis}" for kind in ("input", "output", "windows", "start") for axis in AXES]
LINE_SIZES = {name: int("start" not in name) for name in _SIZE_NAMES if name == "start_w" or name[-1] != "w"}
"""The arguments that are the same for every unpadded input of one line."""


@functools.lru_cache(maxsize=64)
def sizes_of(
    batch: int, input: Triple, output: Triple, before: Triple, placement: tuple[Triple, Triple, Triple]
) -> Sizes:
    """`placement` is a filter's `start`, `first` and `step`; `before` is the padding."""
    start, firsts, steps = placement
    windows = tuple(map(ceil_div, map(operator.sub, output, firsts), steps))
    start = tuple(map(operator.sub, start, before))
    arguments = dict(zip(_SIZE_NAMES, input + output + windows + start, strict=True))
    return Sizes(batch, input, output, windows, start, arguments)


def filter_arguments(filter: Filter) -> dict[str, int]:
    kinds = ("kernel", "stride", "dilation", "first", "step")
    return {
        f"{kind}_{axis}": getattr(filter, kind)[index] for kind in kinds for index, axis in enumerate(AXES)
    }


def per_axis(k: Builder, kind: str) -> list[Value]:
    return [k.integer(f"{kind}_{axis}") for axis in AXES]


def input_depth(k: Builder, window: Value, tap: Value | int) -> Value:
    """Where a tap of a window along d lies in the input."""
    return window * k.integer("stride_d") + k.integer("start_d") + tap * k.integer("dilation_d")


def output_plane(k: Builder, sample: Value, window: Value) -> Value:
    """The plane that a window along d goes to, counted through all samples."""
    return sample * k.integer("output_d") + k.integer("first_d") + window * k.integer("step_d")


def channel_sums(weights: torch.Tensor, absolute: bool = False) -> torch.Tensor:
    """Each output channel's sum, taken in pieces so that no wide copy of a large weight is made."""
    terms = math.prod(weights.shape[1:])
    dtype = np.int32 if terms * torch.iinfo(weights.dtype).min > -(2**31) else np.int64
    sums = []
    for piece in weights.split(max(1, _PIECE // terms)):  # NumPy is twice as fast here, and wakes no threads
        values = np.from_dlpack(piece)
        values = np.abs(values).view(f"u{values.itemsize}") if absolute else values
        sums.append(values.sum(tuple(range(1, values.ndim)), dtype))
    return torch.from_numpy(np.concatenate(sums)).long()


def centred_weights(layer: Layer, constants: Constants) -> torch.Tensor:
    """The weights as a `Filter` holds them, with all the taps of a transposed conv."""
    values = constants[layer.weight.values].detach()
    rows = to_rows(values, layer.transposed_groups)
    if layer.weight.zero_point is not None and constants[layer.weight.zero_point].any():
        rows = rows.to(torch.int16) - constants[layer.weight.zero_point].to(torch.int16)[:, None]
        if rows.min() >= -128 and rows.max() <= 127:
            rows = rows.to(torch.int8)
    return with_taps(layer, rows)


def with_taps(layer: Layer, rows: torch.Tensor) -> torch.Tensor:
    """One row for each output channel, as (outputs, inputs per group, d, h, w)."""
    return rows.reshape(len(rows), -1, *triple(layer.weight.shape[2:], 1))


def filters_of(layer: Layer, weights: torch.Tensor) -> list[Filter]:
    if isinstance(layer, Conv):
        return [Filter(weights, layer.groups, triple(layer.stride, 1), triple(layer.dilation, 1))]
    if isinstance(layer, ConvTranspose):
        phases = itertools.product(*map(range, triple(layer.stride, 1)))
        return [_phase(layer, weights, first) for first in phases]
    return [Filter(weights)]


def _phase(layer: ConvTranspose, weights: torch.Tensor, first: Triple) -> Filter:
    """The ordinary conv that gives every stride-th output from `first` on, from the taps that reach those."""
    strides, spacing, start = triple(layer.stride, 1), [], []
    axes = zip(first, strides, triple(layer.dilation, 1), triple(layer.padding, 0), strict=True)
    for axis, (position, stride, dilation, padding) in enumerate(axes, 2):
        reach = position + padding
        taps = [tap for tap in reversed(range(weights.shape[axis])) if (reach - tap * dilation) % stride == 0]
        if taps:
            weights = weights.index_select(axis, torch.tensor(taps, device="cpu"))
        else:
            weights = torch.zeros_like(weights.narrow(axis, 0, 1))
        start.append((reach - taps[0] * dilation) // stride if taps else 0)
        spacing.append(dilation // math.gcd(stride, dilation))
    return Filter(weights, layer.groups, (1, 1, 1), tuple(spacing), tuple(start), first, strides)
