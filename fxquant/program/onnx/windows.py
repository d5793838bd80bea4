"""Pools' windows without `ceil_mode`, which means something else to each runtime."""

import math
from typing import Any

from fxquant.program.onnx.nodes import Op
from fxquant.program.onnx.padding import Pairs, padded
from fxquant.program.shapes import Window


def _attributes(window: Window, pairs: Pairs) -> dict[str, Any]:
    before, after = zip(*pairs, strict=True)
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": (*before, *after)}


def max_pool_operands(op: Op, x: Any, window: Window) -> tuple[Any, dict[str, Any]]:
    """MaxPool's input and attributes. ONNX Runtime wants less padding than the kernel, even a dilated one."""
    ends = [min(end, k - 1) for end, k in zip(window.ends, window.kernel, strict=True)]
    rest = [(0, end - within) for end, within in zip(window.ends, ends, strict=True)]
    attributes = _attributes(window, list(zip(window.padding, ends, strict=True)))
    return padded(op, x, len(ends) + 2, rest, fill=-math.inf), {**attributes, "dilations": window.dilation}


def indexed_max_pool(op: Op, max_pool: Op, x: Any, window: Window) -> list[Any]:
    """The maxima and torch's indices. `max_pool(x, **attributes)` adds a MaxPool with both of its outputs."""
    (source, attributes), rank = max_pool_operands(op, x, window), len(window.kernel)
    y, places = max_pool(source, **attributes)
    # ONNX counts from the start of the tensor, and torch from the start of the channel.
    _, own = max_pool(source, kernel_shape=[1] * rank)
    places = op("Sub", places, op("Slice", own, [0] * rank, [1] * rank, list(range(2, rank + 2))))
    return [y, places if source is x else _without_padding(op, places, source, x, rank)]


def _without_padding(op: Op, places: Any, source: Any, x: Any, rank: int) -> Any:
    """Flat indices into a channel of `x`, from those into `source`, which is `x` with padding at the ends."""
    flat, stride = op("Mul", places, [0]), [1]
    for axis in reversed(range(2, rank + 2)):
        length, own = (op("Shape", tensor, start=axis, end=axis + 1) for tensor in (source, x))
        flat = op("Add", flat, op("Mul", op("Mod", places, length), stride))
        places, stride = op("Div", places, length), op("Mul", own, stride)
    return flat


def counted_padding(window: Window, count_include_pad: bool, divisor: int | None) -> Pairs:
    """The padding that an average takes for zeros. It leaves the rest out."""
    if divisor is not None:
        return list(zip(window.padding, window.ends, strict=True))
    return [(p, p) if count_include_pad else (0, 0) for p in window.padding]


def average_pool(
    op: Op, x: Any, window: Window, zeros: Pairs, divisor: int | None, *, is_padded: bool = False
) -> Any:
    """`zeros` comes from `counted_padding`, and `is_padded` says that `x` has them already."""
    axes = zip(window.padding, window.ends, zeros, strict=True)
    left_out = [(p - before, end - after) for p, end, (before, after) in axes]
    if not is_padded and any(map(any, zeros)) and not any(map(any, left_out)):
        y = op("AveragePool", x, count_include_pad=1, **_attributes(window, zeros))
    else:
        x = x if is_padded else padded(op, x, len(zeros) + 2, zeros)
        y = op("AveragePool", x, count_include_pad=0, **_attributes(window, left_out))
    return y if divisor is None else op("Mul", y, math.prod(window.kernel) / divisor)
