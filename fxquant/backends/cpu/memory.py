"""Where values live: addresses, strided views, and scratch that is reused."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxquant.program.sizes import Shape

LINE = 64
SLACK = 256
"""Bytes after every scratch buffer and constant that kernels may read, but not write."""

_SHAPES_KEPT = 256
"""A model has far fewer shapes than values, and planning is the whole cost of a new input size."""

ABSOLUTE, ARENA = 0, 2
"""Entries of a call's `roots`. The inputs and outputs come after the arena."""


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Address(NamedTuple):
    """Bytes from one of the call's roots, so that a plan serves every call and thread."""

    root: int
    offset: int = 0

    def moved(self, distance: int) -> "Address":
        return Address(self.root, self.offset + distance)


@dataclass(slots=True)
class Buffer:
    address: Address
    size: int
    last_use: int = 0
    """The index of the last step that needs it."""


class View(NamedTuple):
    """A tensor of the plan. Unlike torch's, `strides` are in bytes."""

    buffer: Buffer
    address: Address
    shape: Shape
    strides: tuple[int, ...]
    itemsize: int

    def pitch(self, axis: int) -> int | None:
        """The distance between rows, if `axis` is contiguous and the others, in order, list even rows."""
        return _pitch(self.shape, self.strides, self.itemsize, axis)

    def is_dense(self, axis: int) -> bool:
        _, _, shape, strides, itemsize = self
        return _pitch(shape, strides, itemsize, axis) == shape[axis] * itemsize

    def innermost_axis(self) -> int:
        """The axis, counted from the end, along which elements lie closest."""
        moving = [axis for axis in range(-len(self.shape), 0) if self.shape[axis] > 1 and self.strides[axis]]
        return min(moving, key=lambda axis: self.strides[axis], default=-1)

    def restrided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "View":
        return View(self.buffer, self.address.moved(offset), tuple(shape), tuple(strides), self.itemsize)

    def narrowed(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.restrided(shape, strides, start * self.strides[axis])

    def permuted(self, axes: Sequence[int]) -> "View":
        return self.restrided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def expanded(self, shape: Shape) -> "View":
        """Broadcast, with a stride of zero along the repeated axes."""
        kept = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.restrided(shape, [0] * (len(shape) - len(kept)) + kept)


@functools.lru_cache(maxsize=_SHAPES_KEPT)
def _pitch(shape: Shape, strides: tuple[int, ...], itemsize: int, axis: int) -> int | None:
    axis %= len(shape)
    if shape[axis] > 1 and strides[axis] != itemsize:
        return None
    pitch, rows = shape[axis] * itemsize, 1
    for other in range(len(shape) - 1, -1, -1):
        if other != axis and shape[other] > 1:
            if rows == 1:
                pitch = strides[other]
            elif strides[other] != pitch * rows:
                return None
            rows *= shape[other]
    return pitch


@functools.lru_cache(maxsize=_SHAPES_KEPT)
def dense_strides(shape: Shape, axis: int, itemsize: int) -> tuple[int, ...]:
    """Strides with `axis` innermost and the others in order."""
    if not shape:
        return ()
    axis %= len(shape)
    strides, stride = [itemsize] * len(shape), itemsize * shape[axis]
    for other in range(len(shape) - 1, -1, -1):
        if other != axis:
            strides[other] = stride
            stride *= shape[other]
    return tuple(strides)


def dense_view(buffer: Buffer, shape: Shape, axis: int, itemsize: int) -> View:
    return View(buffer, buffer.address, shape, dense_strides(shape, axis, itemsize), itemsize)


Places = dict[tuple[int, int], int]
"""Where earlier plans put a buffer, by the step that allocated it and its size."""


class Arena:
    """Gives each buffer the lowest place that is free, so that few cache lines are ever touched."""

    def __init__(self, places: Places) -> None:
        self._size, self._places = 0, places
        self._live: list[Buffer] = []

    def allocate(self, size: int, now: int, last_use: int, on_grid: bool = False) -> Buffer:
        """`on_grid` is for a buffer that should lie where it did in earlier plans, whatever the others' sizes.

        Its place is the first free multiple of `size` from the one that it had before.
        """
        size, live = -(-size // LINE) * LINE, []
        for buffer in self._live:
            if buffer.last_use >= now:
                live.append(buffer)
        offset, position = self._places.get((now, size), 0) if on_grid else 0, 0
        for buffer in live:
            start = buffer.address[1]
            if start - offset >= size:
                break
            if (end := start + buffer.size) > offset:
                offset = round_up(end, size) if on_grid else end
            position += 1
        if on_grid:
            self._places[now, size] = offset
        live.insert(position, new := Buffer(Address(ARENA, offset), size, last_use))
        self._live = live
        if (reach := offset + size + SLACK) > self._size:
            self._size = reach
        return new

    def take_size(self) -> int:
        """The bytes that the buffers allocated since the last such call reach to."""
        size, self._size = self._size, 0
        return size
