"""Bags of a quantized table's rows. The table is read where it lies, so nothing may be read past its end."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from fxquant.backends.cpu.codegen import F32, I32, I64, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.growing import bound_of, layout_words
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.embedding import table_arguments, table_integers
from fxquant.backends.cpu.kernels.operands import float_rows, writable
from fxquant.backends.cpu.memory import LINE, ceil_div
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.steps import EmbeddingBag

_TASK_ELEMENTS = 16384
_AHEAD = 16
"""Rows are prefetched so many indices before their turn: about a miss to memory, at a few nanoseconds a row."""
_WIDE = 4
"""Vectors of a bag's sums that stay in registers while its rows go by."""


def reduce_bags(
    k: Builder,
    reduction: str,
    sizes: tuple[int, ...],
    bits: int,
    has_zero_points: bool,
    has_factors: bool,
    destination: Storage,
) -> None:
    """`sizes` are the bytes of an index, and of an offset if there are any. Without, all bags are `length` long."""
    y = Stored(k, "y", destination)
    bags, block, width, group, groups = k.integers("bags block width group groups")
    count, stride = layout_words(k, "indices", 1)
    factors, factors_stride = layout_words(k, "factors", 1) if has_factors else (count, stride)
    rows, pitch, padding = k.integers("rows pitch padding")

    def integer(start: Value, size: int, offset: Value) -> Value:
        return k.load(I64 if size == 8 else I32, start + offset).to(I64)

    def index_at(bag: Value, position: Value) -> Value:
        """`gap` is how much further than one stride it is from a row's last index to the next row's first."""
        return integer(k.pointer("indices"), sizes[0], position * stride * sizes[0] + bag * k.integer("gap"))

    def bound(bag: Value) -> Value:
        if len(sizes) == 1:
            return bag * k.integer("length")
        listed = k.integer("listed")
        place = k.minimum(bag, listed - 1) * k.integer("offsets_stride")
        return k.where(bag < listed, integer(k.pointer("offsets"), sizes[1], place), count)

    def prefetch(position: Value) -> None:
        if len(sizes) == 1:
            further = k.minimum(k.integer("bags_ahead"), bags - 1 - bag)
            index = index_at(bag + further, position + further * k.integer("length"))
        else:
            index = index_at(bag, k.minimum(position + _AHEAD, count - 1))
        row = k.pointer("table") + index * pitch
        with k.loop(0, pitch, LINE, at_least_once=True) as offset:
            k.prefetch(row + offset)
        k.prefetch(row + (pitch - 1))
        for name in ("scales", "zero_points")[: 1 + has_zero_points]:
            k.prefetch(k.pointer(name) + index * groups * 4)

    @contextmanager
    def members(first: Value, end: Value, prefetches: Value) -> Iterator[tuple[Value, Value]]:
        with k.loop(first, end) as position:
            with k.when(prefetches):
                prefetch(position)
            index = index_at(bag, position)
            for is_inside in k.either(index.within(rows)):
                if is_inside:
                    with k.when(index.differs(padding)):
                        yield position, index
                else:
                    k.give_up()

    def reduce_columns(number: Value, column: Value, vectors: int, lanes: int) -> None:
        start = -math.inf if reduction == "max" else 0.0
        totals, taken = [k.variable(start, F32.x(lanes)) for _ in range(vectors)], k.variable(0)
        with members(first, end, column.equals(0)) as (position, index):
            entry, row = (index * groups + number) * 4, k.pointer("table") + index * pitch
            scale = k.load(F32, k.pointer("scales") + entry)
            zero_point = k.load(F32, k.pointer("zero_points") + entry) if has_zero_points else None
            for vector, total in enumerate(totals):
                real = table_integers(k, row, column + vector * lanes, bits, lanes).to(F32)
                real = (real if zero_point is None else real - zero_point) * scale
                if has_factors:
                    real *= k.load(F32, k.pointer("factors") + position * factors_stride * 4)
                total.value = k.maximum(total.value, real) if reduction == "max" else total.value + real
            taken.value += 1
        for vector, total in enumerate(totals):
            real, at = total.value, column + vector * lanes
            if reduction == "max":
                real = k.where(taken.value > 0, real, 0.0)
            elif reduction == "mean":
                real = real / k.maximum(taken.value, 1).to(F32)
            y.store(real, y.pointer + bag * k.integer("y_pitch") + at * y.itemsize, at)

    with k.tasks() as task, k.loop(task * block, k.minimum((task + 1) * block, bags)) as bag:
        first, end = bound(bag), bound(bag + 1)
        is_fit = end.within(count + 1) & first.within(end + 1) & ((bag > 0) | first.equals(0))
        is_fit &= factors.equals(count)
        with k.when(~is_fit):
            k.give_up()
        with k.when(is_fit), k.loop(0, groups) as number:
            column, stop = k.variable(number * group), k.minimum((number + 1) * group, width)
            is_aligned = (column.value & 1).equals(0)  # Two 4-bit values share a byte.
            for vectors, lanes in dict.fromkeys(((_WIDE, k.lanes), (1, k.lanes), (1, 4), (1, 1))):
                limit = (
                    stop - vectors * lanes if lanes == 1 else k.where(is_aligned, stop - vectors * lanes, -1)
                )
                with k.repeat_while(lambda limit=limit: column.value <= limit):  # type: ignore[misc]
                    reduce_columns(number, column.value, vectors, lanes)
                    column.value += vectors * lanes


@implements(EmbeddingBag)
class BagKernel(StepKernel[EmbeddingBag]):
    name = "bag"

    def __init__(self, step: EmbeddingBag, resources: Resources) -> None:
        super().__init__(step, resources)
        self._table = table_arguments(step.weight, resources)

    def growing_axes(self) -> dict[int, int]:
        """With offsets, nearly every call has another number of indices."""
        return {} if self.step.offsets is None else {0: 0, 2: 0}

    def plan(self, plan: LaunchPlan) -> None:
        step, weight = self.step, self.step.weight
        indices, *offsets = map(plan.view, step.integers)
        count, (bags, width) = math.prod(indices.shape), plan.shapes[step.output]
        length, stride = indices.shape[-1], indices.strides[-1]
        arguments = plan.layout_arguments(
            "indices", step.inputs[0], indices.restrided((count,), (stride,)), 0
        )
        arguments["length"] = length
        arguments["gap"] = 0 if offsets else indices.strides[0] - length * stride
        arguments["bags_ahead"] = ceil_div(_AHEAD, length)
        for view in offsets:
            arguments |= {"offsets": view.address, "offsets_stride": view.strides[0], "listed": view.shape[0]}
        if (name := step.factors) is not None:
            factors = plan.view(name)
            if not plan.is_unplanned(name):
                factors = float_rows(plan, name, dense=True).restrided((count,), (4,))
            arguments |= plan.layout_arguments("factors", name, factors, 0)
        block = ceil_div(_TASK_ELEMENTS * bags, (bound_of(count) // 2 if offsets else count) * width)
        sizes = tuple(view.itemsize for view in (indices, *offsets))
        options = step.reduction, sizes, weight.bits, weight.zero_point is not None, step.factors is not None
        with writable(plan, step.output, -1) as output:
            plan.launch(
                plan.resources.routine(reduce_bags, *options, output.storage(plan)),
                ceil_div(bags, block),
                bags=bags,
                block=block,
                padding=-1 if step.padding_index is None else step.padding_index,
                y_pitch=output.view.pitch(-1),
                **arguments,
                **output.arguments(plan, "y"),
                **self._table,
            )
