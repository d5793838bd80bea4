"""A step's windows, paddings and axes for the shapes of one call. Both backends read them from here."""

from collections.abc import Mapping

from fxquant.core.errors import InputError
from fxquant.kernels import steps
from fxquant.kernels.program import Step
from fxquant.kernels.sizes import OPERATORS, Shape, evaluate

_min, _max = OPERATORS["min"], OPERATORS["max"]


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


def nearest_ratios(step: steps.Upsample, shapes: Mapping[str, Shape]) -> list[float]:
    """Per spatial axis, `r` such that output `i` copies input `floor((i + exact / 2) * r)` in float32."""
    ratios = []
    for axis, (n, m) in enumerate(zip(shapes[step.inputs[0]][2:], shapes[step.output][2:], strict=True)):
        if step.scale_factor is None or (m in (n, 2 * n) and not step.exact):
            ratios.append(n / m)
        else:
            ratios.append(1 / step.scale_factor[axis])
    return ratios


def linear_ratios(step: steps.Interpolate, shapes: Mapping[str, Shape]) -> list[float]:
    """Per spatial axis, the distance in the input between neighbouring outputs."""
    ratios = []
    for axis, (n, m) in enumerate(zip(shapes[step.inputs[0]][2:], shapes[step.output][2:], strict=True)):
        if step.align_corners:
            ratios.append((n - 1) / max(m - 1, 1))
        else:
            ratios.append(n / m if step.scale_factor is None or n == m else 1 / step.scale_factor[axis])
    return ratios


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
