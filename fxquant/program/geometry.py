"""A step's windows, paddings and axes for the shapes of one call. Both backends read them from here."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fxquant import steps
from fxquant.core.errors import InputError
from fxquant.program.program import Step
from fxquant.program.sizes import OPERATORS, Shape, evaluate

_min, _max = OPERATORS["min"], OPERATORS["max"]

_SMALL_OUTPUT = 128
"""The greatest height plus width for which torch resizes any layout pixel by pixel."""


def misfit(step: Step, cause: str) -> InputError:
    return InputError(f"{step.name}: {cause}. Pass inputs of a shape that the float model takes.")


def normal_axis(step: Step, axis: int, shape: Shape) -> int:
    """`axis` counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise misfit(step, f"a tensor of shape {shape} has no axis {axis}")
    return axis % len(shape)


def window_count(padded_length: int, kernel: int, stride: int, dilation: int) -> int:
    return (padded_length - dilation * (kernel - 1) - 1) // stride + 1


def pooled_length(length: int, kernel: int, stride: int, dilation: int, padding: int, ceil_mode: bool) -> int:
    if not ceil_mode:
        return window_count(length + 2 * padding, kernel, stride, dilation)
    count = window_count(length + 2 * padding + stride - 1, kernel, stride, dilation)
    # No window may start in the padding on the right.
    return _min(count, (length + padding - 1) // stride + 1)


def conv_padding(step: steps.Conv, shapes: Mapping[str, Shape]) -> list[tuple[int, int]]:
    """Zeros before and after each spatial axis; a negative amount crops."""
    return [(evaluate(before, shapes), evaluate(after, shapes)) for before, after in step.padding]


def transposed_lengths(step: steps.ConvTranspose, shapes: Mapping[str, Shape]) -> list[int]:
    """The output's spatial lengths before output padding."""
    kernel = step.weight.shape[2:]
    lengths = shapes[step.inputs[0]][-len(kernel) :]
    axes = zip(lengths, kernel, step.stride, step.dilation, step.padding, strict=True)
    return [(n - 1) * s + d * (k - 1) + 1 - 2 * p for n, k, s, d, p in axes]


def output_padding(step: steps.ConvTranspose, shapes: Mapping[str, Shape]) -> tuple[int, ...]:
    if step.output_size is None:
        return step.output_padding
    least = transposed_lengths(step, shapes)
    wanted = [evaluate(size, shapes) for size in step.output_size]
    extra = tuple(size - n for size, n in zip(wanted, least, strict=True))
    if any(not 0 <= more < stride for more, stride in zip(extra, step.stride, strict=True)):
        most = [n + stride - 1 for n, stride in zip(least, step.stride, strict=True)]
        raise misfit(step, f"the output size {wanted} is not between {least} and {most}")
    return extra


def pad_amounts(step: steps.Pad, shapes: Mapping[str, Shape]) -> list[tuple[int, int]]:
    """The amounts before and after every axis of the input, first axis first."""
    amounts = [evaluate(amount, shapes) for amount in step.amounts]
    pairs = list(zip(amounts[0::2], amounts[1::2], strict=True))[::-1]
    return [(0, 0)] * (len(shapes[step.inputs[0]]) - len(pairs)) + pairs


class NearestRule(NamedTuple):
    """Output `i` copies input `floor(float32((i + shift) * ratio - lag) + lag)`, or else the last one.

    The product is not rounded, as in a fused multiply-add; the sum is float32.
    """

    ratios: list[float]
    """One for each spatial axis, to be rounded to float32."""
    shift: float
    lag: float


def nearest_rule(step: steps.Upsample, shapes: Mapping[str, Shape], channels_last: bool) -> NearestRule:
    """The sources that torch picks on a CPU. `channels_last` is the layout that its input would have.

    torch has two kernels, which disagree. One copies whole pixels: it takes channels-last inputs of more than
    three channels, and small 2-D outputs. It ignores the scale factor of mode "nearest" where a length stays
    or doubles. The other always goes by the factor, and takes half a pixel off before it rounds.
    """
    (_, channels, *before), after = shapes[step.inputs[0]], shapes[step.output][2:]
    is_small = len(after) == 2 and sum(after) <= _SMALL_OUTPUT
    by_pixel = is_small or (channels_last and len(after) > 1 and channels > 3)
    ratios = []
    for axis, (n, m) in enumerate(zip(before, after, strict=True)):
        if step.scale_factor is None or (by_pixel and not step.exact and m in (n, 2 * n)):
            ratios.append(n / m)
        else:
            ratios.append(1 / step.scale_factor[axis])
    shift = step.exact / 2
    return NearestRule(ratios, shift, 0.0 if by_pixel else shift)


def nearest_sources(
    step: steps.Upsample, shapes: Mapping[str, Shape], channels_last: bool
) -> list[np.ndarray]:
    """Per spatial axis, the input that each output copies."""
    ratios, shift, lag = nearest_rule(step, shapes, channels_last)
    sources = []
    for ratio, n, m in zip(ratios, shapes[step.inputs[0]][2:], shapes[step.output][2:], strict=True):
        places = (np.arange(m, dtype=np.float32) + shift).astype(np.float64)
        positions = (places * float(np.float32(ratio)) - lag).astype(np.float32) + lag
        sources.append(np.minimum(positions.astype(np.int64), n - 1))
    return sources


def linear_ratios(step: steps.Interpolate, shapes: Mapping[str, Shape]) -> list[float]:
    """Per spatial axis, the distance in the input between neighbouring outputs."""
    ratios = []
    for axis, (n, m) in enumerate(zip(shapes[step.inputs[0]][2:], shapes[step.output][2:], strict=True)):
        if step.align_corners:
            ratios.append((n - 1) / max(m - 1, 1))
        else:
            ratios.append(n / m if step.scale_factor is None or n == m else 1 / step.scale_factor[axis])
    return ratios


def value_group(step: steps.Attention, shapes: Mapping[str, Shape]) -> int:
    """How many neighbouring query heads share a value head. It is 1 where broadcasting says as much."""
    query, value = shapes[step.inputs[0]], shapes[step.inputs[2]]
    if min(len(query), len(value)) < 3 or query[-3] == value[-3] or not 1 < value[-3] < query[-3]:
        return 1
    return query[-3] // value[-3]


def axis_order(step: steps.Permute | steps.Transpose, shape: Shape) -> list[int]:
    """For each axis of the output, the axis of the input that it is."""
    if isinstance(step, steps.Transpose):
        first, second = normal_axis(step, step.first, shape), normal_axis(step, step.second, shape)
        return [{first: second, second: first}.get(axis, axis) for axis in range(len(shape))]
    order = [normal_axis(step, axis, shape) for axis in step.axes]
    if sorted(order) != list(range(len(shape))):
        raise misfit(step, f"{step.axes} is not an order of the axes of the shape {shape}")
    return order


def slice_range(step: steps.Slice, shapes: Mapping[str, Shape]) -> tuple[int, int]:
    """The first index that a slice takes, and how many it takes."""
    length = shapes[step.inputs[0]][step.axis]

    def bounded(index: int) -> int:
        return _max(index + length, 0) if index < 0 else _min(index, length)

    start = 0 if step.start is None else bounded(evaluate(step.start, shapes))
    stop = length if step.stop is None else bounded(evaluate(step.stop, shapes))
    return start, _max((stop - start + step.step - 1) // step.step, 0)
