"""Max pools with indices, and unpools. Lanes run along the channels, and indices are held as int32."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fxquant.backends.cpu.codegen import F32, I8, I32, I64, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import (
    Operand,
    as_rows,
    constant_operand,
    wide_vectors,
    writable,
)
from fxquant.backends.cpu.kernels.pools import Window, window_along
from fxquant.backends.cpu.kernels.resize import in_format_of
from fxquant.backends.cpu.kernels.row_map import launch_map
from fxquant.backends.cpu.memory import LINE, View, ceil_div
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources, UnsupportedCall
from fxquant.program.checks import LARGEST
from fxquant.program.program import Program
from fxquant.program.sizes import Shape
from fxquant.steps import IndexedMaxPool, MaxUnpool

_TASK_ELEMENTS = 4096


def _windows(k: Builder, rank: int) -> Iterator[tuple[Value, Value, list[Window]]]:
    """Loops over a task, which is a run of pooled pixels along the last axis.

    Gives the sample, the pixel's number in the whole pooled tensor, and its windows, which count in pixels.
    """
    block, width = k.integer("block"), k.integer(f"count{rank - 1}")
    with k.tasks() as task:
        row, run = k.unravel(task, k.integer("blocks"))
        sample, *places = k.unravel(row, *(k.integer(f"count{axis}") for axis in range(rank - 1)))
        outer = [window_along(k, axis, "sliding", place) for axis, place in enumerate(places)]
        with k.loop(run * block, k.minimum((run + 1) * block, width)) as place:
            yield sample, row * width + place, [*outer, window_along(k, rank - 1, "sliding", place)]


@contextmanager
def _indices(k: Builder, windows: Sequence[Window]) -> Iterator[Value]:
    with ExitStack() as loops:
        yield _total([loops.enter_context(k.loop(w.start, w.stop, w.step)) for w in windows])


def _total(terms: Sequence[Value]) -> Value:
    return sum(terms[1:], terms[0])


def find_maxima(k: Builder, rank: int, source: Storage, destination: Storage) -> None:
    x, y, channels = Stored(k, "x", source), Stored(k, "y", destination), k.integer("channels")
    for sample, pixel, windows in _windows(k, rank):
        image = x.pointer + sample * k.integer("places") * k.integer("x_pitch")
        first = _total([window.start for window in windows])
        for column, count, valid in wide_vectors(k, channels, 2):
            best = [k.variable(-math.inf, F32.x(k.lanes)) for _ in range(count)]
            found = [k.variable(first.to(I32), I32.x(k.lanes)) for _ in range(count)]
            with _indices(k, windows) as index:
                vectors = x.load_vectors(image + index * k.integer("x_pitch"), column, count, valid)
                for largest, place, vector in zip(best, found, vectors, strict=True):
                    k.flag_nan(vector)
                    place.value = k.where(vector > largest.value, index.to(I32), place.value)
                    largest.value = k.maximum(largest.value, vector)
            target = y.pointer + pixel * k.integer("y_pitch") + column * y.itemsize
            y.store([largest.value for largest in best], target, column, valid, may_be_nan=False)
            places = k.join([place.value for place in found])
            k.store_first(places, k.pointer("indices") + (pixel * channels + column) * 4, valid)


def fill_windows(k: Builder, rank: int, storage: Storage) -> None:
    """Unpools by the windows of the pool that gave the indices. They must not overlap."""
    x, channels = Stored(k, "x", storage), k.integer("channels")
    zero = 0.0 if storage == "float" else k.integer("zero").to(I8)
    for sample, pixel, windows in _windows(k, rank):
        image = k.pointer("y") + sample * k.integer("places") * k.integer("y_pitch")
        for column, count, valid in wide_vectors(k, channels, 4 // x.itemsize):
            lanes, offset = count * k.lanes, column * x.itemsize
            values = x.load_stored(x.pointer + pixel * k.integer("x_pitch") + offset, lanes, valid)
            found = k.load_first(I32.x(lanes), k.pointer("indices") + (pixel * channels + column) * 4, valid)
            with _indices(k, windows) as index:
                kept = k.where(found.equals(index.to(I32)), values, zero)
                k.store_first(kept, image + index * k.integer("y_pitch") + offset, valid)


def scatter(k: Builder, rank: int, itemsize: int, index_size: int) -> None:
    """Unpools by any indices. A task is a block of one sample's channels, whose pixels it takes in order."""
    element, block = F32 if itemsize == 4 else I8, k.integer("block")
    with k.tasks() as task, ExitStack() as loops:
        sample, run = k.unravel(task, k.integer("blocks"))
        counts = [k.integer(f"count{axis}") for axis in range(rank)]
        places = [sample, *(loops.enter_context(k.loop(0, count)) for count in counts)]
        x, indices = (
            sum((at * k.integer(f"{role}_pitch{axis}") for axis, at in enumerate(places)), k.pointer(role))
            for role in ("x", "indices")
        )
        image = k.pointer("y") + sample * k.integer("places") * k.integer("y_pitch")
        with k.loop(run * block, k.minimum((run + 1) * block, k.integer("channels"))) as channel:
            index = k.load(
                I32 if index_size == 4 else I64, indices + channel * k.integer("indices_stride")
            ).to(I64)
            for is_inside in k.either(index.within(k.integer("places"))):
                if is_inside:
                    offset = channel * itemsize
                    k.store(k.load(element, x + offset), image + index * k.integer("y_pitch") + offset)
                else:
                    k.give_up()


def _window_arguments(pool: IndexedMaxPool, fine: View, pooled: View) -> dict[str, Any]:
    """Those of `_windows`, with the number of tasks."""
    rank, channels = len(pool.kernel), fine.shape[-1 - len(pool.kernel)]
    lengths, counts = fine.shape[-rank:], pooled.shape[-rank:]
    if math.prod(lengths) > LARGEST:
        raise UnsupportedCall
    block = ceil_div(_TASK_ELEMENTS, channels)
    blocks = ceil_div(counts[-1], block)
    arguments = {"channels": channels, "places": math.prod(lengths), "block": block, "blocks": blocks}
    for axis, dilation in enumerate(pool.dilation):
        fields = {"length": lengths[axis], "count": counts[axis], "x_pitch": math.prod(lengths[axis + 1 :])}
        fields |= {"stride": pool.stride[axis], "padding": pool.padding[axis], "dilation": dilation}
        fields["reach"] = dilation * (pool.kernel[axis] - 1) + 1
        arguments |= {f"{field}{axis}": number for field, number in fields.items()}
    tasks = math.prod(pooled.shape[:-1]) // channels * blocks
    return arguments | {"tasks": tasks, "counts_padding": 0}


def _with_pitch(plan: LaunchPlan, role: str, operand: Operand, axis: int) -> dict[str, Any]:
    return operand.arguments(plan, role) | {f"{role}_pitch": operand.view.pitch(axis)}


@implements(IndexedMaxPool)
class IndexedPoolKernel(StepKernel[IndexedMaxPool]):
    name = "pool with indices"

    @classmethod
    def gives_up_on_nan(cls, step: IndexedMaxPool) -> bool:
        return True

    def channel_axis(self) -> int:
        return -1 - len(self.step.kernel)

    def plan(self, plan: LaunchPlan) -> None:
        step, axis = self.step, self.channel_axis()
        x, indices = as_rows(plan, step.source, axis), plan.output(step.indices, axis, dense=True)
        with writable(plan, step.output, axis) as y:
            plan.launch(
                plan.resources.routine(find_maxima, len(step.kernel), x.storage(plan), y.storage(plan)),
                indices=indices.address,
                **_window_arguments(step, x.view, y.view),
                **_with_pitch(plan, "x", x, axis),
                **_with_pitch(plan, "y", y, axis),
            )


def _pool_before(step: MaxUnpool, program: Program) -> IndexedMaxPool | None:
    pools = (pool for pool in program.steps if isinstance(pool, IndexedMaxPool))
    return next((pool for pool in pools if pool.indices == step.inputs[1]), None)


@implements(MaxUnpool)
class UnpoolKernel(StepKernel[MaxUnpool]):
    name = "unpool"

    def __init__(self, step: MaxUnpool, resources: Resources) -> None:
        super().__init__(step, resources)
        self._pool = _pool_before(step, resources.program)
        self._zero = constant_operand(
            resources.constant(torch.zeros(1, dtype=torch.float32, device="cpu")), (1,)
        )

    def channel_axis(self) -> int:
        return -1 - len(self.step.size)

    def plan(self, plan: LaunchPlan) -> None:
        step, axis, pool = self.step, self.channel_axis(), self._pool
        indices, shape = plan.view(step.inputs[1]), plan.shapes[step.output]
        source = as_rows(plan, step.inputs[0], axis)
        with writable(plan, step.output, axis) as y:
            x = in_format_of(plan, y, source, axis)
            by_windows = pool is not None and _is_undone(pool, plan, shape, len(step.size))
            if not (pool and by_windows and _tiles(pool, shape, indices.shape)):
                launch_map(plan, y, [self._zero], axis)
            if pool and by_windows:
                quant = plan.formats.get(y.name)
                plan.launch(
                    plan.resources.routine(fill_windows, len(step.size), "uint8" if quant else "float"),
                    indices=indices.address,
                    zero=min(max(quant.zero_point, quant.qmin), quant.qmax) if quant else 0,
                    **_window_arguments(pool, y.view, x.view),
                    **_with_pitch(plan, "x", x, axis),
                    **_with_pitch(plan, "y", y, axis),
                )
            else:
                self._scatter(plan, x.view, indices, y.view)

    def _scatter(self, plan: LaunchPlan, x: View, indices: View, y: View) -> None:
        rank, axis = len(self.step.size), self.channel_axis()
        indices = indices.restrided(x.shape, (*indices.strides, 0)[: len(x.shape)])
        arguments: dict[str, Any] = {f"count{at}": count for at, count in enumerate(x.shape[-rank:])}
        for role, view in (("x", x), ("indices", indices)):
            pitches = (view.strides[0], *view.strides[-rank:])
            arguments |= {role: view.address, **{f"{role}_pitch{at}": p for at, p in enumerate(pitches)}}
        # Workers that wrote to one cache line would keep taking it from each other.
        block = LINE // y.itemsize
        blocks = ceil_div(y.shape[axis], block)
        plan.launch(
            plan.resources.routine(scatter, rank, y.itemsize, indices.itemsize),
            math.prod(y.shape[:axis]) * blocks,
            y=y.address,
            y_pitch=y.pitch(axis),
            indices_stride=indices.strides[axis],
            channels=y.shape[axis],
            places=math.prod(y.shape[-rank:]),
            block=block,
            blocks=blocks,
            **arguments,
        )


def _is_undone(pool: IndexedMaxPool, plan: LaunchPlan, shape: Shape, rank: int) -> bool:
    """Whether an unpool to `shape` finds each index in the pool's own window, and no two windows overlap."""
    axes = zip(pool.kernel, pool.stride, pool.dilation, strict=True)
    are_apart = all(dilation == 1 and kernel <= stride for kernel, stride, dilation in axes)
    return are_apart and len(pool.kernel) == rank and plan.shapes[pool.source] == shape


def _tiles(pool: IndexedMaxPool, fine: Shape, pooled: Shape) -> bool:
    """Whether the windows leave no pixel out."""
    axes = range(-len(pool.kernel), 0)
    reach_the_end = all(pooled[at] * pool.stride[at] - pool.padding[at] >= fine[at] for at in axes)
    return reach_the_end and pool.kernel == pool.stride
