"""Resizing of images as one pass along the width and one along the height.

A bicubic output then takes eight taps, not sixteen. And the second pass, which writes most, can run along whole rows
of either layout, so its vectors are full however few the channels are.
"""

from fxquant.backends.cpu.codegen import F32, I64, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import FLOAT, Operand, readable, wide_vectors, writable
from fxquant.backends.cpu.memory import ceil_div, dense_view
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.program import formulas
from fxquant.steps import Bicubic, Interpolate

_TASK_ELEMENTS = 16384
_TASK_ROWS = 16
"""They share the weights of a place, and all stay in the cache until the next one."""

Neighbours = tuple[Value, Value, Value]
"""The offsets of the inputs before and after an output along one axis, and the second one's weight."""


def linear_neighbours(k: Builder, axis: int, place: Value) -> Neighbours:
    last, pitch = k.integer(f"length{axis}") - 1, k.integer(f"x_pitch{axis}")
    ratio, shift = k.real(f"ratio{axis}"), k.real("shift")
    position = formulas.source_position(k, place.to(F32), ratio, shift, last.to(F32))
    before = k.minimum(position.to(I64), last)
    after = k.minimum(before + k.integer(f"reach{axis}"), last)
    return before * pitch, after * pitch, position - before.to(F32)


def _taps(k: Builder, place: Value, is_cubic: bool) -> tuple[list[Value], list[Value]]:
    """Offsets and weights."""
    if not is_cubic:
        before, after, share = linear_neighbours(k, 0, place)
        return [before, after], [1.0 - share, share]
    first, weights = formulas.cubic_taps(k, place.to(F32), k.real("ratio0"), k.real("shift"))
    last, pitch = k.integer("length0") - 1, k.integer("x_pitch0")
    return [k.clamp(first.to(I64) + tap, 0, last) * pitch for tap in range(4)], weights


def resize_axis(k: Builder, is_cubic: bool, source: Storage, destination: Storage) -> None:
    """Resizes the axis `place` of a tensor with the axes sample, place, row and column, which is contiguous."""
    x, y = Stored(k, "x", source), Stored(k, "y", destination)
    block, block_rows, rows = k.integers("block block_rows rows")
    with k.tasks() as task:
        sample, row_block, run = k.unravel(task, *k.integers("row_blocks blocks"))
        x_sample, y_sample = (k.pointer(role) + sample * k.integer(f"{role}_sample") for role in "xy")
        with k.loop(run * block, k.minimum((run + 1) * block, k.integer("count"))) as place:
            offsets, weights = _taps(k, place, is_cubic)
            with k.loop(row_block * block_rows, k.minimum((row_block + 1) * block_rows, rows)) as row:
                starts = [x_sample + offset + row * k.integer("x_row") for offset in offsets]
                target = y_sample + place * k.integer("y_pitch0") + row * k.integer("y_row")
                for column, count, valid in wide_vectors(k, k.integer("columns"), 2):
                    taps = (x.load_vectors(start, column, count, valid) for start in starts)
                    results = [formulas.weighted_sum(each, weights) for each in zip(*taps, strict=True)]
                    y.store(results, target + column * y.itemsize, column, valid)


def is_wanted_planar(plan: LaunchPlan, step: Bicubic | Interpolate) -> bool:
    """Whether the result grows, and is read with its width innermost, as a model's output mostly is."""
    grows = plan.shapes[step.output][2] > plan.shapes[step.source][2]
    like = dense_view(plan.view(step.source).buffer, plan.shapes[step.output], -3, 4)
    return grows and plan.gain_axis(step.output) is None and plan.best_axis(step.output, like) == -1


def plan_passes(plan: LaunchPlan, step: Bicubic | Interpolate) -> None:
    x, lanes = readable(plan, step.source, -3), -1 if is_wanted_planar(plan, step) else -3
    shape = (*x.view.shape[:3], plan.shapes[step.output][3])
    wide = plan.temporary(shape, -3, 4)
    _launch(plan, step, x, Operand(FLOAT, wide), -1, -3)
    if lanes == -1:
        pixels, wide = wide, plan.temporary(shape, -1, 4)
        plan.copy(pixels, wide)
    with writable(plan, step.output, lanes) as y:
        _launch(plan, step, Operand(FLOAT, wide), y, -2, lanes)


def _launch(
    plan: LaunchPlan, step: Bicubic | Interpolate, x: Operand, y: Operand, axis: int, lanes: int
) -> None:
    (across,) = {-3, -2, -1} - {axis, lanes}
    batch, columns, count, rows = (y.view.shape[at] for at in (0, lanes, axis, across))
    if across == -1 and y.view.is_dense(-3) and y.storage(plan) != "gained":
        columns, rows = columns * rows, 1
    arguments = x.arguments(plan, "x") | y.arguments(plan, "y")
    for role, view in (("x", x.view), ("y", y.view)):
        for field, at in (("sample", 0), ("pitch0", axis), ("row", across)):
            arguments[f"{role}_{field}"] = view.strides[at]
    block_rows = 1 if lanes == -1 else min(rows, _TASK_ROWS)  # Planes are written one after the other.
    block = ceil_div(_TASK_ELEMENTS, block_rows * columns)
    blocks, row_blocks = ceil_div(count, block), ceil_div(rows, block_rows)
    plan.launch(
        plan.resources.routine(resize_axis, isinstance(step, Bicubic), x.storage(plan), y.storage(plan)),
        batch * row_blocks * blocks,
        block=block,
        blocks=blocks,
        block_rows=block_rows,
        row_blocks=row_blocks,
        rows=rows,
        columns=columns,
        count=count,
        length0=x.view.shape[axis],
        reach0=int(x.view.shape[axis] != count),
        ratio0=step.ratios(plan.shapes)[axis],
        shift=0.0 if step.align_corners else 0.5,
        **arguments,
    )


@implements(Bicubic)
class BicubicKernel(StepKernel[Bicubic]):
    name = "bicubic"

    def channel_axis(self) -> int:
        return -3

    def plan(self, plan: LaunchPlan) -> None:
        plan_passes(plan, self.step)
