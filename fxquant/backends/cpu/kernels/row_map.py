"""One pass that computes an expression for each element, with broadcasting and with sums along rows."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fxquant.backends.cpu import expressions
from fxquant.backends.cpu.blocks import block_arguments, outer_offsets
from fxquant.backends.cpu.codegen import F32, Builder, Value
from fxquant.backends.cpu.expressions import COPY, REDUCTIONS, Expression
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernels.operands import WIDE, Operand
from fxquant.backends.cpu.memory import View
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.program.sizes import Shape

_TASK_ELEMENTS = 8192


def _pieces(k: Builder, count: Value) -> Iterator[tuple[Value, int, Value | None]]:
    """Like `wide_vectors`, with a turn for two whole vectors, as rows of channels are often that short."""
    whole, pairs = (count & -(vectors * k.lanes) for vectors in (WIDE, 2))
    with k.loop(0, whole, WIDE * k.lanes) as index:
        yield index, WIDE, None
    with k.when(whole < pairs):
        yield whole, 2, None
    with k.loop(pairs, count, k.lanes) as index:
        yield index, 1, k.minimum(count - index, k.lanes)


class _Rows:
    """Up to a vector's worth of rows.

    A term that is the same all along a row is computed for all these rows at once, one in each lane, and kept on
    the stack. That also breaks the long chain from a row's sum through a root and a quotient to its results, so
    the CPU can overlap neighbouring rows.
    """

    def __init__(
        self, k: Builder, expression: Expression, operands: list[Stored], repeated: tuple[bool, ...]
    ) -> None:
        self.k, self.expression, self.operands = k, expression, operands
        self.slots: dict[int, Value] = {}
        same: list[bool] = []
        for index, (op, arguments, option) in enumerate(expression):
            is_same = op in REDUCTIONS or all(same[argument] for argument in arguments)
            same.append(repeated[1 + option] if op == "input" else is_same)
            if same[-1] and op != "number":
                self.slots[index] = k.stack(4 * k.lanes)
                with k.at_entry():  # Lanes without a row must not hold subnormals, which are slow.
                    k.store(k.value(1.0, F32.x(k.lanes)), self.slots[index])

    def move_to(self, corners: list[Value], count: Value, first: Value, columns: Value) -> None:
        """`corners` has each operand's address of the first row."""
        self.corners, self.count, self.first, self.columns = corners, count, first, columns

    @contextmanager
    def each(self) -> Iterator[tuple[Value, list[Value]]]:
        """A row, and each operand's address of it."""
        with self.k.loop(0, self.count, at_least_once=True) as row:
            pitches = (self.k.integer(f"{x.name}_pitch") for x in self.operands)
            yield row, [corner + row * pitch for corner, pitch in zip(self.corners, pitches, strict=True)]

    def vectors(
        self, term: int, row: Value, starts: list[Value]
    ) -> Iterator[tuple[Value, list[Value], Value | None]]:
        """A term's values all along a row."""
        k = self.k

        def known(index: int, column: Value, valid: Value | None) -> Value | None:
            op, _, option = self.expression[index]
            if index in self.slots:
                return k.load(F32, self.slots[index] + row * 4).splat(k.lanes)
            if op == "input":
                x, start = self.operands[1 + option], starts[1 + option]
                return x.load(start + column * x.itemsize, column, valid)
            return self._number(index)

        for at, count, valid in _pieces(k, self.columns):
            columns = (self.first + at + vector * k.lanes for vector in range(count))
            loaders = (functools.partial(known, column=column, valid=valid) for column in columns)
            yield self.first + at, [expressions.evaluate(k, self.expression, term, f) for f in loaders], valid

    def _number(self, index: int) -> Value | None:
        op, _, option = self.expression[index]
        return self.k.real(f"number{option}").splat(self.k.lanes) if op == "number" else None

    def _of_all_rows(self, index: int) -> Value:
        number = self._number(index)
        return self.k.load(F32.x(self.k.lanes), self.slots[index]) if number is None else number

    def fill_slots(self) -> None:
        k = self.k
        for index, slot in self.slots.items():
            op, arguments, option = self.expression[index]
            if op == "input":
                position = 1 + option
                with self.each() as (row, starts):
                    one = self.operands[position].load(starts[position], 0, k.value(1, row.type))
                    k.store(one.lane(0), slot + row * 4)
            elif op in REDUCTIONS:
                self._reduce(index)
            else:
                k.store(expressions.OPERATIONS[op](k, option, *map(self._of_all_rows, arguments)), slot)

    def _reduce(self, index: int) -> None:
        k, (op, arguments, _) = self.k, self.expression[index]
        lanes = k.stack(4 * k.lanes * k.lanes)
        floats = F32.x(k.lanes)
        with self.each() as (row, starts):
            total = k.variable(0.0, floats)
            for _, vectors, valid in self.vectors(arguments[0], row, starts):
                part = _in_pairs(vectors, Value.__add__)
                total.value += part if valid is None else k.where(k.first_lanes(valid, k.lanes), part, 0.0)
            k.store(total.value, lanes + row * floats.size)
        with k.loop(self.count, k.lanes) as missing:
            k.store(k.value(1.0, floats), lanes + missing * floats.size)
        sums = _in_pairs([k.load(floats, lanes + row * floats.size) for row in range(k.lanes)], _fold_both)
        length = self.columns.to(F32)
        if op == "variance":
            length = k.maximum(length - self._of_all_rows(arguments[1]), 0.0)
        k.store(sums if op == "sum" else sums / length, self.slots[index])


def _in_pairs(values: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    while len(values) > 1:
        values = list(map(combine, values[::2], values[1::2]))
    return values[0]


def _fold_both(first: Value, second: Value) -> Value:
    """The sums of neighbouring lanes of both. Done in pairs, it leaves each vector's total in a lane of its own."""
    even, odd = (first.shuffle(range(start, 2 * first.type.lanes, 2), second) for start in (0, 1))
    return even + odd


def map_rows(
    k: Builder, expression: Expression, storages: tuple[Storage, ...], repeated: tuple[bool, ...]
) -> None:
    """A task is a block of rows and columns. Operand 0 is the output; `repeated` ones vary only by row."""
    operands = [Stored(k, f"x{index}", storage) for index, storage in enumerate(storages)]
    rows, columns, block_rows, block_columns = k.integers("rows columns block_rows block_columns")
    some, y, result = _Rows(k, expression, operands, repeated), operands[0], len(expression) - 1
    makes_nan = expressions.may_make_nan(expression)
    with k.tasks() as task:
        index, row_block, column_block = k.unravel(task, *k.integers("row_blocks column_blocks"))
        offsets = outer_offsets(k, index, len(operands))
        first_row, first = row_block * block_rows, column_block * block_columns
        end = k.minimum(first_row + block_rows, rows)
        with k.loop(first_row, end, k.lanes) as top:
            corners = [
                x.pointer + offset + top * k.integer(f"{x.name}_pitch")
                for x, offset in zip(operands, offsets, strict=True)
            ]
            some.move_to(
                corners, k.minimum(end - top, k.lanes), first, k.minimum(block_columns, columns - first)
            )
            some.fill_slots()
            with some.each() as (row, starts):
                if repeated[0]:
                    alone = k.load(F32, some.slots[result] + row * 4).splat(k.lanes)
                    y.store(alone, starts[0], 0, k.value(1, row.type))
                for column, results, valid in () if repeated[0] else some.vectors(result, row, starts):
                    if makes_nan and valid is not None:
                        # Lanes past the end hold anything, and their NaN must not count.
                        results = [k.where(k.first_lanes(valid, k.lanes), results[0], 0.0)]
                    place = starts[0] + column * y.itemsize
                    y.store(results, place, column, valid, makes_nan or "float" in storages[1:])


def _merged_axes(views: Sequence[View], axis: int, keep_columns: bool) -> list[list[int]]:
    """A size and each view's stride for `axis`, then for the others, joined where all views allow it."""
    axes = [list(entry) for entry in zip(views[0].shape, *(v.strides for v in views), strict=True)]
    merged = [axes.pop(axis)]
    for size, *strides in sorted((entry for entry in axes if entry[0] > 1), key=lambda entry: entry[1]):
        last, joinable = merged[-1], len(merged) > 1 or not keep_columns
        if joinable and strides == [last[0] * stride for stride in last[1:]]:
            last[0] *= size
        else:
            merged.append([size, *strides])
    return merged if len(merged) > 1 else [*merged, [1] + [0] * len(views)]


def launch_map(
    plan: LaunchPlan,
    output: Operand,
    inputs: Sequence[Operand],
    axis: int,
    expression: Expression = COPY,
    numbers: Sequence[float] = (),
    shape: Shape | None = None,
) -> None:
    """`output = expression(*inputs)`. All are contiguous along `axis`, or broadcast along it.

    Sums go along `axis`. If the result is one for each row, `shape` is that of what is summed.
    """
    operands, shape = [output, *inputs], shape or output.view.shape or (1,)
    views = [operand.view.expanded(shape) for operand in operands]
    if shape[axis] == 1:
        # A stride that is never used may be the one that lets the axis join the next.
        strides = [[*v.strides[:axis], v.itemsize, *v.strides[len(shape) + axis + 1 :]] for v in views]
        views = [view.restrided(shape, new) for view, new in zip(views, strides, strict=True)]
    storages, whole_rows = (
        tuple(operand.storage(plan) for operand in operands),
        expressions.reduces(expression),
    )
    (columns, *column_strides), (rows, *pitches), *outer = _merged_axes(
        views, axis, whole_rows or "gained" in storages
    )
    block_columns = columns if whole_rows else min(columns, _TASK_ELEMENTS)
    arguments = block_arguments(outer, rows, columns, _TASK_ELEMENTS // block_columns or 1, block_columns)
    arguments |= {f"x{index}_pitch": pitch for index, pitch in enumerate(pitches)}
    arguments |= {f"number{index}": number for index, number in enumerate(numbers)}
    for index, operand in enumerate(operands):
        arguments |= operand.arguments(plan, f"x{index}")
    repeated = tuple(stride == 0 for stride in column_strides)
    plan.launch(plan.resources.routine(map_rows, expression, storages, repeated), **arguments)
