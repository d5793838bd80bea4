"""One pass that computes an expression for each element, with broadcasting and with sums along rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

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


class _Piece(NamedTuple):
    """Some vectors of one row."""

    row: Value
    starts: list[Value]
    """Each operand's address of that row."""
    column: Value
    vectors: int
    valid: Value | None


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

    def pieces(self) -> Iterator[_Piece]:
        """Rows of channels are often short. So what follows the last `WIDE` vectors is done for all rows in
        turn, which spreads the cost of its branches and masks."""
        k = self.k
        whole, pairs = (self.columns & -(vectors * k.lanes) for vectors in (WIDE, 2))
        with k.when(whole > 0), self.each() as row, k.loop(0, whole, WIDE * k.lanes, True) as at:
            yield _Piece(*row, self.first + at, WIDE, None)
        with k.when(whole < pairs), self.each() as row:
            yield _Piece(*row, self.first + whole, 2, None)
        for at, valid in k.vectors(self.columns - pairs):
            with self.each() as row:
                yield _Piece(*row, self.first + pairs + at, 1, valid)

    def evaluate(self, term: int, piece: _Piece) -> list[Value]:
        """As one long vector, so that its parts' instructions alternate, and one runs while another waits."""
        k, lanes = self.k, piece.vectors * self.k.lanes

        def known(index: int) -> Value | None:
            op, _, option = self.expression[index]
            if index in self.slots:
                return k.load(F32, self.slots[index] + piece.row * 4).splat(lanes)
            if op == "input":
                x, start = self.operands[1 + option], piece.starts[1 + option]
                return k.join(x.load_vectors(start, piece.column, piece.vectors, piece.valid))
            return self._number(index, lanes)

        return expressions.evaluate(k, self.expression, term, known).split(k.lanes)

    def _number(self, index: int, lanes: int) -> Value | None:
        op, _, option = self.expression[index]
        return self.k.real(f"number{option}").splat(lanes) if op == "number" else None

    def _of_all_rows(self, index: int) -> Value:
        number = self._number(index, self.k.lanes)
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
        floats = F32.x(k.lanes)
        first = k.stack(k.lanes * floats.size)
        totals = [first + row * floats.size for row in range(k.lanes)]
        for total in totals:
            k.store(k.value(0.0, floats), total)
        for piece in self.pieces():
            part, total = (
                _in_pairs(self.evaluate(arguments[0], piece), Value.__add__),
                first + piece.row * floats.size,
            )
            k.store(k.load(floats, total) + _within(k, part, piece.valid), total)
        sums = _in_pairs([k.load(floats, total) for total in totals], _fold_both)
        length = self.columns.to(F32)
        if op == "variance":
            length = k.maximum(length - self._of_all_rows(arguments[1]), 0.0)
        k.store(sums if op == "sum" else sums / length, self.slots[index])


def _within(k: Builder, vector: Value, valid: Value | None) -> Value:
    """With zeros past the row's end, where lanes may hold anything."""
    return vector if valid is None else k.where(k.first_lanes(valid, k.lanes), vector, 0.0)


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
            if repeated[0]:
                with some.each() as (row, starts):
                    alone = k.load(F32, some.slots[result] + row * 4).splat(k.lanes)
                    y.store(alone, starts[0], 0, k.value(1, row.type))
                return
            for piece in some.pieces():
                results = some.evaluate(result, piece)
                if makes_nan:
                    results = [_within(k, vector, piece.valid) for vector in results]
                place = piece.starts[0] + piece.column * y.itemsize
                y.store(results, place, piece.column, piece.valid, makes_nan or "float" in storages[1:])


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
