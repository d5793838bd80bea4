"""Pools, means and other reductions: one kernel that reduces a window, with lanes along the channels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple

from fxquant.backends.cpu.codegen import F32, I8, I32, Builder, Value
from fxquant.backends.cpu.codegen.values import F64
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import WIDE, Operand, as_float, readable, wide_vectors, writable
from fxquant.backends.cpu.memory import ceil_div
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.steps import AdaptiveAvgPool, AvgPool, MaxPool, Mean, Pool, Reduce

Windows = Literal["none", "sliding", "adaptive"]
"""How an axis of the output maps to the input: one to one, by kernel and stride, or in equal shares."""

Reduction = Literal["max_bytes", "max", "mean", "long_mean", "sum", "norm"]
"""A long mean is summed in float64: that of floats, or of more bytes than float32 can add exactly."""

_TASK_ELEMENTS = 16384
_EXACT_TAPS = 2**24 // 255


class Window(NamedTuple):
    """The taps along one axis, in bytes, and how many of them an average counts."""

    start: Value
    stop: Value
    step: Value
    taps: Value
    counted: Value


def window_along(k: Builder, axis: int, kind: Windows, place: Value) -> Window:
    length, count, pitch = (k.integer(f"{field}{axis}") for field in ("length", "count", "x_pitch"))
    if kind == "adaptive":
        start, stop = place * length // count, ((place + 1) * length + count - 1) // count
        return Window(start * pitch, stop * pitch, pitch, stop - start, stop - start)
    stride, padding, reach, dilation = (
        k.integer(f"{field}{axis}") for field in ("stride", "padding", "reach", "dilation")
    )
    first = place * stride - padding
    inside = k.variable(first)
    with k.when(first < 0):
        inside.value = first + (dilation - 1 - first) // dilation * dilation
    start, stop = inside.value, k.minimum(first + reach, length)
    padded = k.minimum(first + reach, length + padding) - first
    counted = k.where(k.integer("counts_padding") > 0, padded, stop - start)
    return Window(start * pitch, stop * pitch, dilation * pitch, stop - start, counted)


@contextmanager
def _taps(k: Builder, corner: Value, windows: Sequence[Window]) -> Iterator[Value]:
    with ExitStack() as loops:
        for window in windows:
            corner = corner + loops.enter_context(k.loop(window.start, window.stop, window.step))
        yield corner


def _largest_bytes(
    k: Builder, x: Stored, row: Value, windows: list[Window], out: Value, count: Value
) -> None:
    least = (k.real("x_low").to(I32) + k.integer("x_zero").to(I32)).to(I8)
    for column, valid in k.vectors(count, 4 * k.lanes):
        best = k.variable(least.splat(4 * k.lanes))
        with _taps(k, row + column, windows) as tap:
            stored = x.load_stored(tap, 4 * k.lanes, valid)
            best.value = k.intrinsic(f"llvm.umax.{stored.type.suffix}", stored.type, best.value, stored)
        k.store_first(best.value, out + column, valid)


class Piece(NamedTuple):
    """Some of the channels, as `wide_vectors` gives them."""

    column: Value
    vectors: int
    valid: Value | None


def _largest(k: Builder, x: Stored, row: Value, windows: list[Window], piece: Piece) -> list[Value]:
    best = [k.variable(-math.inf, F32.x(k.lanes)) for _ in range(piece.vectors)]
    with _taps(k, row, windows) as tap:
        for variable, vector in zip(best, x.load_vectors(tap, *piece), strict=True):
            k.flag_nan(vector)
            variable.value = k.maximum(variable.value, vector)
    return [variable.value for variable in best]


def _total(
    k: Builder, x: Stored, row: Value, windows: list[Window], piece: Piece, is_norm: bool
) -> list[Value]:
    totals = [k.variable(0.0, F64.x(k.lanes)) for _ in range(piece.vectors)]
    with _taps(k, row, windows) as tap:
        for total, vector in zip(totals, x.load_vectors(tap, *piece), strict=True):
            wide = vector.to(F64)
            total.value += wide * wide if is_norm else wide
    return [(k.sqrt(total.value) if is_norm else total.value).to(F32) for total in totals]


def _mean(k: Builder, x: Stored, row: Value, windows: list[Window], piece: Piece, long: bool) -> list[Value]:
    column, count, valid = piece
    summed, divided = (F64, F64) if long else (I32, F32)
    totals = [k.variable(0, summed.x(k.lanes)) for _ in range(count)]
    with _taps(k, row + column * x.itemsize, windows) as tap:
        for index, total in enumerate(totals):
            stored = x.load_stored(tap + index * k.lanes * x.itemsize, k.lanes, valid)
            total.value += stored.to(summed, signed=False)
    taps = math.prod((window.taps for window in windows), start=k.value(1, column.type))
    counted = math.prod((window.counted for window in windows), start=k.value(1, column.type))
    divisor = k.where(k.integer("divisor").differs(0), k.integer("divisor"), counted).to(divided)
    if x.storage == "float":
        return [(total.value / divisor).to(F32) for total in totals]
    zeros = (taps * k.integer("x_zero")).to(summed)
    means = [((total.value - zeros).to(divided) / divisor).to(F32) for total in totals]
    if x.storage == "uint8":
        return [mean * k.real("x_scale") for mean in means]
    scales = k.load(F32.x(count * k.lanes), k.pointer("x_scale") + column * 4).split(k.lanes)
    return [mean * step for mean, step in zip(means, scales, strict=True)]


def reduce_windows(
    k: Builder, reduction: Reduction, kinds: tuple[Windows, ...], source: Storage, destination: Storage
) -> None:
    """A task is a block of channels, at a run of places along the last of the other axes."""
    x, y = Stored(k, "x", source), Stored(k, "y", destination)
    last = len(kinds) - 1
    channels, block_channels, block_places = k.integers("channels block_channels block_places")
    with k.tasks() as task:
        counts = [k.integer(f"count{axis}") for axis in range(last)]
        blocks = k.integers("place_blocks channel_blocks")
        *places, place_block, channel_block = k.unravel(task, *counts, *blocks)[1:]
        first, first_place = channel_block * block_channels, place_block * block_places
        width = k.minimum(block_channels, channels - first)

        def enter(axis: int, place: Value, row: Value, out: Value) -> tuple[Value, Value, list[Window]]:
            out = out + place * k.integer(f"y_pitch{axis}")
            if kinds[axis] == "none":
                return row + place * k.integer(f"x_pitch{axis}"), out, []
            return row, out, [window_along(k, axis, kinds[axis], place)]

        row, out, windows = x.pointer, y.pointer, []
        for axis, place in enumerate(places):
            row, out, more = enter(axis, place, row, out)
            windows += more
        with k.loop(first_place, k.minimum(first_place + block_places, k.integer(f"count{last}"))) as place:
            row, out, more = enter(last, place, row, out)
            windows += more
            if reduction == "max_bytes":
                return _largest_bytes(k, x, row + first, windows, out + first, width)
            for index, count, valid in wide_vectors(k, width):
                column = first + index
                piece = Piece(column, count, valid)
                if reduction == "max":
                    results = _largest(k, x, row, windows, piece)
                elif reduction in ("sum", "norm"):
                    results = _total(k, x, row, windows, piece, reduction == "norm")
                else:
                    results = _mean(k, x, row, windows, piece, reduction == "long_mean")
                y.store(results, out + column * y.itemsize, column, valid, may_be_nan=source == "float")


Reducer = MaxPool | AvgPool | AdaptiveAvgPool | Mean | Reduce


@implements(MaxPool, AvgPool, AdaptiveAvgPool, Mean, Reduce)
class PoolKernel(StepKernel[Reducer]):
    name = "pool"

    @classmethod
    def gives_up_on_nan(cls, step: Reducer) -> bool:
        return isinstance(step, MaxPool | Reduce)

    def channel_axis(self) -> int | None:
        pooled = self.step.mixing.axes
        return None if pooled is None else -1 - len(pooled)

    def plan(self, plan: LaunchPlan) -> None:
        step, axis = self.step, self.channel_axis()
        if isinstance(step, Mean | Reduce):
            return self._plan_axes(plan, step)
        assert axis is not None
        source = self._source(plan, axis)
        with writable(plan, step.output, axis) as output:
            self._launch(plan, source, output, axis, range(axis + 1, 0))

    def _source(self, plan: LaunchPlan, axis: int) -> Operand:
        """Windows are walked in scales of a stride, so an expanded input is copied."""
        source = readable(plan, self.step.inputs[0], axis)
        if all(stride > 0 for stride in source.view.strides):
            return source
        copy = plan.temporary(source.view.shape, axis, source.view.itemsize)
        plan.copy(source.view, copy)
        return source._replace(view=copy)

    def _plan_axes(self, plan: LaunchPlan, step: Mean | Reduce) -> None:
        name, view = step.inputs[0], plan.view(step.inputs[0])
        rank = len(view.shape)
        reduced = [axis % rank - rank for axis in step.axes]
        kept = [axis for axis in range(-rank, 0) if axis not in reduced]
        if not kept:
            return self._plan_total(plan, name)
        gained = plan.gain_axis(name)
        axis = min(kept, key=lambda axis: (axis != gained, view.shape[axis] == 1, view.strides[axis]))
        source = self._source(plan, axis)
        with writable(plan, step.output, axis if step.keepdim else kept.index(axis) - len(kept)) as output:
            if not step.keepdim:
                strides = dict(zip(kept, output.view.strides, strict=True))
                shape = [view.shape[axis] if axis in kept else 1 for axis in range(-rank, 0)]
                spread = output.view.restrided(shape, [strides.get(axis, 0) for axis in range(-rank, 0)])
                output = output._replace(view=spread)
            self._launch(plan, source, output, axis, reduced)

    def _plan_total(self, plan: LaunchPlan, name: str) -> None:
        """Reduces everything, as one channel."""
        if plan.gain_axis(name) is None:
            source = Operand(name, plan.rows(name, -1, dense=True))
        else:
            source = as_float(plan, name, -1)
        flat = source.view.restrided((math.prod(source.view.shape), 1), (source.view.itemsize,) * 2)
        with writable(plan, self.step.output, -1) as output:
            single = output._replace(view=output.view.restrided((1, 1), (0, 0)))
            self._launch(plan, source._replace(view=flat), single, -1, [-2])

    def _launch(
        self, plan: LaunchPlan, x: Operand, y: Operand, lane_axis: int, pooled: Sequence[int]
    ) -> None:
        step = self.step
        axes = [axis for axis in range(-len(x.view.shape), 0) if axis != lane_axis]
        arguments = x.arguments(plan, "x") | y.arguments(plan, "y")
        kinds: list[Windows] = []
        taps = 1
        for index, axis in enumerate(axes):
            fields = {"length": x.view.shape[axis], "count": y.view.shape[axis]}
            fields |= {"x_pitch": x.view.strides[axis], "y_pitch": y.view.strides[axis]}
            if axis not in pooled:
                kinds.append("none")
            elif isinstance(step, Pool):
                kinds.append("sliding")
                dilation = step.window.dilation[axis]
                fields |= {"stride": step.stride[axis], "padding": step.padding[axis], "dilation": dilation}
                fields["reach"] = dilation * (step.kernel[axis] - 1) + 1
                taps *= step.kernel[axis]
            else:
                kinds.append("adaptive")
                taps *= ceil_div(fields["length"], fields["count"]) + (fields["length"] % fields["count"] > 0)
            arguments |= {f"{field}{index}": number for field, number in fields.items()}

        channels, unit = x.view.shape[lane_axis], WIDE * plan.target.lanes
        *counts, places = (y.view.shape[axis] for axis in axes)
        block_channels = min(channels, unit * max(1, _TASK_ELEMENTS // (taps * unit)))
        block_places = max(1, _TASK_ELEMENTS // (taps * block_channels))
        place_blocks, channel_blocks = ceil_div(places, block_places), ceil_div(channels, block_channels)
        options = self._reduction(plan, x, y, taps), tuple(kinds), x.storage(plan), y.storage(plan)
        plan.launch(
            plan.resources.routine(reduce_windows, *options),
            math.prod(counts) * place_blocks * channel_blocks,
            channels=channels,
            block_channels=block_channels,
            block_places=block_places,
            place_blocks=place_blocks,
            channel_blocks=channel_blocks,
            counts_padding=isinstance(step, AvgPool) and step.count_include_pad,
            divisor=(step.divisor or 0) if isinstance(step, AvgPool) else 0,
            **arguments,
        )

    def _reduction(self, plan: LaunchPlan, x: Operand, y: Operand, taps: int) -> Reduction:
        quant = plan.formats.get(x.name)
        if isinstance(self.step, Reduce):
            return self.step.op
        if isinstance(self.step, MaxPool):
            return "max_bytes" if quant is not None and quant == plan.formats.get(y.name) else "max"
        return "long_mean" if quant is None or taps > _EXACT_TAPS else "mean"
