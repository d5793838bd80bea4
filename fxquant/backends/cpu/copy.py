"""Copies between any two layouts and formats."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fxquant.backends.cpu.blocks import block_arguments, outer_offsets
from fxquant.backends.cpu.codegen import F32, I8, I32, I64, Builder, Type, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.launches import Launches
from fxquant.backends.cpu.memory import ABSOLUTE, ARENA, View, ceil_div, round_up
from fxquant.backends.cpu.resources import UnsupportedCall

_TASK_ELEMENTS = 8192


class Axis(NamedTuple):
    size: int
    source: int
    destination: int


class Conversion(NamedTuple):
    source: Storage
    destination: Storage
    changes: bool

    @property
    def element(self) -> Type:
        return F32 if self.source == "float" else I8

    def operands(self, k: Builder) -> tuple[Stored, Stored]:
        return Stored(k, "x", self.source), Stored(k, "y", self.destination)

    def apply(self, k: Builder, vectors: list[Value], channel: Value | int = 0) -> Value:
        """Consecutive vectors as they are stored in the source, as one for the destination."""
        if not self.changes:
            return k.join(vectors)
        x, y = self.operands(k)
        lanes = vectors[0].type.lanes
        real = [x.dequantize(vector, channel + index * lanes) for index, vector in enumerate(vectors)]
        return y.quantize(real, channel, may_be_nan=self.source == "float")


@contextmanager
def _blocks(k: Builder) -> Iterator[tuple[Value, Value, Value, Value, Value]]:
    """A task is a block of rows and columns. Columns are contiguous in the destination.

    Gives the block's address in both tensors, its first column, and its numbers of rows and columns.
    """
    rows, columns, block_rows, block_columns = k.integers("rows columns block_rows block_columns")
    with k.tasks() as task:
        outer, row_block, column_block = k.unravel(task, *k.integers("row_blocks column_blocks"))
        row, column = row_block * block_rows, column_block * block_columns
        x, y = (
            k.pointer(role) + offset + row * k.integer(f"{role}_pitch") + column * k.integer(f"{role}_stride")
            for role, offset in zip("xy", outer_offsets(k, outer, 2), strict=True)
        )
        yield x, y, column, k.minimum(block_rows, rows - row), k.minimum(block_columns, columns - column)


def copy_rows(k: Builder, conversion: Conversion, gathers: bool) -> None:
    (source, destination), vector = conversion.operands(k), conversion.element.x(k.lanes)
    with _blocks(k) as (x, y, first, rows, columns), k.loop(0, rows) as row:
        x_row, y_row = x + row * k.integer("x_pitch"), y + row * k.integer("y_pitch")
        for column, valid in k.vectors(columns):
            if gathers:
                stored = k.value(0, vector)
                for lane in range(k.lanes):
                    at = column + (lane if valid is None else k.minimum(valid - 1, lane))
                    stored = stored.with_lane(lane, k.load(vector.x(0), x_row + at * k.integer("x_stride")))
            else:
                stored = k.load_first(vector, x_row + column * source.itemsize, valid)
            converted = conversion.apply(k, [stored], first + column)
            k.store_first(converted, y_row + column * destination.itemsize, valid)


def interleave(k: Builder, conversion: Conversion, planes: int) -> None:
    """From a few planes to pixels, as an image is on its way in."""
    (source, destination), vector = conversion.operands(k), conversion.element.x(k.lanes)
    with _blocks(k) as (x, y, _, rows, _):
        for row, valid in k.vectors(rows):
            starts = [x + plane * k.integer("x_stride") + row * source.itemsize for plane in range(planes)]
            converted = conversion.apply(k, [k.load_first(vector, start, valid) for start in starts])
            pixels = converted.shuffle([i % planes * k.lanes + i // planes for i in range(planes * k.lanes)])
            count = None if valid is None else valid * planes
            k.store_first(pixels, y + row * (planes * destination.itemsize), count)


def deinterleave(k: Builder, conversion: Conversion, planes: int) -> None:
    """From pixels to a few planes, as an image is on its way out."""
    (source, destination), pixels = conversion.operands(k), conversion.element.x(planes * k.lanes)
    with _blocks(k) as (x, y, _, _, columns):
        for column, valid in k.vectors(columns):
            start = x + column * (planes * source.itemsize)
            stored = k.load_first(pixels, start, None if valid is None else valid * planes)
            for plane in range(planes):
                converted = conversion.apply(k, [stored.shuffle(range(plane, pixels.lanes, planes))])
                place = y + plane * k.integer("y_pitch") + column * destination.itemsize
                k.store_first(converted, place, valid)


def transpose(k: Builder, conversion: Conversion) -> None:
    """For a source whose rows are contiguous, in square tiles.

    Lines that lie far apart often share a set of the cache, and only a tile's worth of them stay there. So
    tiles follow one another along the lines of whichever tensor has them further apart.
    """
    (source, destination), side = conversion.operands(k), min(k.lanes, 8)
    down = k.integer("x_stride") > k.integer("y_pitch")
    with (
        _blocks(k) as (x, y, first, rows, columns),
        k.loop(0, k.where(down, columns, rows), side) as outer,
        k.loop(0, k.where(down, rows, columns), side) as inner,
    ):
        row, column = k.where(down, inner, outer), k.where(down, outer, inner)
        height, width = k.minimum(rows - row, side), k.minimum(columns - column, side)
        corner = x + row * source.itemsize + column * k.integer("x_stride")
        tile = k.stack(side * side * source.itemsize)
        vector = conversion.element.x(side)
        for whole in k.either((height + width).equals(2 * side)):
            places = (i if whole else k.minimum(width - 1, i) for i in range(side))
            starts = [corner + place * k.integer("x_stride") for place in places]
            lines = transposed([k.load_first(vector, start, None if whole else height) for start in starts])
            target = y + row * k.integer("y_pitch") + column * destination.itemsize
            for index, line in enumerate(lines):
                if whole:
                    converted = conversion.apply(k, [line], first + column)
                    k.store(converted, target + index * k.integer("y_pitch"))
                else:
                    k.store(line, tile + index * vector.size)
            if not whole:
                with k.loop(0, height) as left:
                    line = k.load(vector, tile + left * vector.size)
                    converted = conversion.apply(k, [line], first + column)
                    k.store_first(converted, target + left * k.integer("y_pitch"), width)


def transposed(vectors: list[Value]) -> list[Value]:
    """Swaps ever larger blocks across the diagonal."""
    side, vectors = len(vectors), list(vectors)
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        for upper in (index for index in range(side) if not index & bit):
            a, b = vectors[upper], vectors[upper + bit]
            vectors[upper] = a.shuffle([side + i - bit if i & bit else i for i in range(side)], b)
            vectors[upper + bit] = a.shuffle([side + i if i & bit else i + bit for i in range(side)], b)
    return vectors


def widen(k: Builder) -> None:
    """From int32 to int64."""
    with k.tasks() as task:
        first = task * _TASK_ELEMENTS
        for index, valid in k.vectors(k.minimum(k.integer("count") - first, _TASK_ELEMENTS)):
            narrow = k.load_first(I32.x(k.lanes), k.pointer("x") + (first + index) * 4, valid)
            k.store_first(narrow.to(I64), k.pointer("y") + (first + index) * 8, valid)


def _plan_widening(plan: Launches, source: View, result: View) -> None:
    """For indices on their way out. Copies move their bits as they would those of floats."""
    count = math.prod(source.shape)
    narrow = plan.temporary((count,), -1, 4).restrided(
        result.shape, [stride // 2 for stride in result.strides]
    )
    plan_copy(plan, source, narrow, None)
    tasks = ceil_div(count, _TASK_ELEMENTS)
    plan.launch(plan.resources.routine(widen), tasks, x=narrow.address, y=result.address, count=count)


def _merged_axes(source: View, destination: View, pinned: int | None) -> list[Axis]:
    """The axes from the destination's innermost outwards, joined where both views allow it.

    The `pinned` axis comes first and stays whole.
    """
    axes = list(map(Axis, source.shape, source.strides, destination.strides))
    merged = [] if pinned is None else [axes.pop(pinned)]
    fixed = len(merged)
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: axis.destination):
        last = merged[-1] if len(merged) > fixed else None
        if last and axis[1:] == (last.size * last.source, last.size * last.destination):
            merged[-1] = last._replace(size=last.size * axis.size)
        else:
            merged.append(axis)
    return merged


def plan_copy(plan: Launches, source: View, destination: View, names: tuple[str, str] | None) -> None:
    if (source.itemsize, destination.itemsize) == (4, 8):
        return _plan_widening(plan, source, destination)
    quants = [plan.formats.get(name) for name in names or ()]
    converts = bool(quants) and quants[0] != quants[1]
    if not converts and source[1:] == destination[1:]:
        return
    gain_axes = {quant.axis for quant in quants if converts and quant and quant.gain}
    if len(gain_axes) > 1 or source.itemsize not in (1, 4):
        raise UnsupportedCall
    pinned = gain_axes.pop() if gain_axes else None
    axes = _merged_axes(source, destination, pinned)
    if not axes or (axes[0].size > 1 and axes[0].destination != destination.itemsize):
        if pinned is not None:
            between = plan.temporary(source.shape, pinned, destination.itemsize)
            plan_copy(plan, source, between, names)
            return plan_copy(plan, between, destination, None)
        axes.insert(0, Axis(1, source.itemsize, destination.itemsize))
    columns, *outer = axes if len(axes) > 1 else [*axes, Axis(1, 0, 0)]
    has_slack = source.itemsize == 4 or source.address.root in (ABSOLUTE, ARENA)
    contiguous = [axis for axis in outer if axis.source == source.itemsize]
    turns = has_slack and columns.source != source.itemsize and contiguous
    rows = contiguous[0] if turns else outer[0]
    outer.remove(rows)

    arguments: dict[str, Any] = {"x": source.address, "y": destination.address}
    storage: Storage = "float" if source.itemsize == 4 else "uint8"
    conversion = Conversion(storage, storage, False)
    if names and converts:
        arguments = plan.operand("x", names[0], source) | plan.operand("y", names[1], destination)
        conversion = Conversion(plan.storage(names[0]), plan.storage(names[1]), True)
    block_columns = min(columns.size, _TASK_ELEMENTS)
    if not turns:
        gathers = columns.source != source.itemsize or not has_slack
        routine = plan.resources.routine(copy_rows, conversion, gathers)
    elif columns.size <= 4 and rows.destination == columns.size * destination.itemsize and pinned is None:
        routine = plan.resources.routine(interleave, conversion, columns.size)
    elif rows.size <= 4 and columns.source == rows.size * source.itemsize and pinned is None:
        routine = plan.resources.routine(deinterleave, conversion, rows.size)
    else:
        routine = plan.resources.routine(transpose, conversion)
        block_columns = min(columns.size, max(64, _TASK_ELEMENTS // rows.size // 64 * 64))
    block_rows = _TASK_ELEMENTS // block_columns
    block_rows = round_up(block_rows, 16) if turns else block_rows
    arguments |= block_arguments(outer, rows.size, columns.size, block_rows, block_columns)
    arguments |= {"x_stride": columns.source, "y_stride": destination.itemsize}
    plan.launch(routine, x_pitch=rows.source, y_pitch=rows.destination, **arguments)
