"""Which elements of each value a NaN in the inputs reaches, worked out from the steps' geometry alone.

A mask is a bool array of its value's rank that broadcasts against it: an axis along which nothing varies has
length 1. After one conv all channels of a pixel are alike, so a mask is usually far smaller than its value,
and following it costs far less than the step. They are NumPy arrays because most are tiny, and there an op's
overhead is its whole cost.
"""

import functools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fxquant.program.sizes import Shape, Shapes

Mask = np.ndarray


@dataclass
class Reach:
    """The masks of one call. A value that no NaN reaches has none."""

    shapes: Shapes
    channels_last: Container[str]
    """The values that the float model would hold channels-last."""
    masks: dict[str, Mask]

    def of(self, name: str) -> Mask:
        mask = self.masks.get(name)
        return np.zeros((1,) * len(self.shapes[name]), bool) if mask is None else mask

    def note(self, name: str, mask: Mask) -> None:
        if np.count_nonzero(mask):
            self.masks[name] = np.asarray(mask)


# One axis at a time. Windows, paddings and resizings are all separable.


def any_along(mask: Mask, axes: int | tuple[int, ...]) -> Mask:
    return np.logical_or.reduce(mask, axes, keepdims=True)


def part(mask: Mask, axis: int, start: int | None, stop: int | None, step: int = 1) -> Mask:
    return mask[(slice(None),) * (axis % mask.ndim) + (slice(start, stop, step),)]


def with_length(shape: Sequence[int], axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis:][1:])


def spread(mask: Mask, axis: int, length: int, move: Callable[..., Mask], *settings: Any) -> Mask:
    """`move(mask, axis, *settings)`, for a move that may leave some outputs without any input."""
    if mask.shape[axis] > 1:
        return move(mask, axis, *settings)
    fed = _fed(move, length, *settings)
    return mask if fed is None else mask & fed.reshape(with_length((1,) * mask.ndim, axis, -1))


@functools.lru_cache(maxsize=256)
def _fed(move: Callable[..., Mask], length: int, *settings: Any) -> Mask | None:
    """The outputs of a move that read any input, or None if all do."""
    fed = move(np.ones(length, bool), 0, *settings)
    return None if fed.all() else fed


def shifted(mask: Mask, axis: int, before: int, length: int) -> Mask:
    """`length` elements, of which the first `before` are new. A negative amount crops."""
    if before == 0 and length == mask.shape[axis]:
        return mask
    result = np.zeros(with_length(mask.shape, axis, length), bool)
    room = part(result, axis, max(before, 0), max(before + mask.shape[axis], 0))
    room[...] = part(mask, axis, max(-before, 0), max(-before, 0) + room.shape[axis])
    return result


def windows(mask: Mask, axis: int, count: int, kernel: int, stride: int, dilation: int, before: int) -> Mask:
    """Whether any tap of each of `count` windows is set. Each pass doubles the taps that an element covers."""
    mask, taps = shifted(mask, axis, before, (count - 1) * stride + (kernel - 1) * dilation + 1), 1
    while taps < kernel:
        more = min(taps, kernel - taps)
        mask = part(mask, axis, None, -more * dilation) | part(mask, axis, more * dilation, None)
        taps += more
    return part(mask, axis, None, None, stride)


def transposed_windows(
    mask: Mask, axis: int, count: int, kernel: int, stride: int, dilation: int, padding: int
) -> Mask:
    """A transposed conv is a plain one over an input whose elements are `stride` apart."""
    apart = np.zeros(with_length(mask.shape, axis, mask.shape[axis] * stride), bool)
    part(apart, axis, None, None, stride)[...] = mask
    return windows(apart, axis, count, kernel, 1, dilation, (kernel - 1) * dilation - padding)


def slide(
    mask: Mask, before: Shape, after: Shape, move: Callable[..., Mask], *settings: Sequence[int]
) -> Mask:
    """Applies `move` to each spatial axis, with the output's length and that axis's entry of each setting."""
    for axis in range(-len(settings[0]), 0):
        mask = spread(mask, axis, before[axis], move, after[axis], *(setting[axis] for setting in settings))
    # Deep in a network whole samples are reached, and from then on each step is trivial.
    if math.prod(mask.shape[-len(settings[0]) :]) == 1:
        return mask
    whole = any_along(mask, tuple(range(-len(settings[0]), 0)))
    return whole if np.count_nonzero(mask) == np.count_nonzero(whole) * (mask.size // whole.size) else mask


def within_groups(mask: Mask, axis: int, groups: int, outputs: int) -> Mask:
    """Every channel on `axis` reaches the `outputs // groups` channels of its group."""
    if groups == 1 or mask.shape[axis] == 1:
        return any_along(mask, axis)
    if groups == mask.shape[axis] == outputs:
        return mask
    grouped = mask.reshape(*mask.shape[:axis], groups, -1, *mask.shape[axis:][1:])
    return grouped.any(axis % mask.ndim + 1).repeat(outputs // groups, axis)
