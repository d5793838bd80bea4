"""Bicubic resizing, as one pass along the width and one along the height: eight taps for an output, not sixteen."""

from fxquant.backends.cpu.codegen import F32, I64, Builder
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import FLOAT, Operand, as_rows, wide_vectors, writable
from fxquant.backends.cpu.memory import ceil_div
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.program import formulas
from fxquant.steps import Bicubic

_TASK_ELEMENTS = 16384
_TASK_ROWS = 16
"""They share the weights of a place, and all stay in the cache until the next one."""


def blend_four(k: Builder, source: Storage, destination: Storage) -> None:
    """Resizes the axis `place` of a tensor with the axes sample, place, row and column, which is contiguous."""
    x, y = Stored(k, "x", source), Stored(k, "y", destination)
    block, rows = k.integers("block rows")
    with k.tasks() as task:
        sample, row_block, run = k.unravel(task, *k.integers("row_blocks blocks"))
        x_sample, y_sample = (k.pointer(role) + sample * k.integer(f"{role}_sample") for role in "xy")
        with k.loop(run * block, k.minimum((run + 1) * block, k.integer("count"))) as place:
            first, weights = formulas.cubic_taps(k, place.to(F32), k.real("ratio"), k.real("shift"))
            taps = [k.clamp(first.to(I64) + tap, 0, k.integer("length") - 1) for tap in range(4)]
            with k.loop(row_block * _TASK_ROWS, k.minimum((row_block + 1) * _TASK_ROWS, rows)) as row:
                starts = [x_sample + tap * k.integer("x_place") + row * k.integer("x_row") for tap in taps]
                target = y_sample + place * k.integer("y_place") + row * k.integer("y_row")
                for column, count, valid in wide_vectors(k, k.integer("columns"), 2):
                    fours = zip(
                        *(x.load_vectors(start, column, count, valid) for start in starts), strict=True
                    )
                    results = [formulas.weighted_sum(four, weights) for four in fours]
                    y.store(results, target + column * y.itemsize, column, valid)


@implements(Bicubic)
class BicubicKernel(StepKernel[Bicubic]):
    name = "bicubic"

    def channel_axis(self) -> int:
        return -3

    def plan(self, plan: LaunchPlan) -> None:
        x = as_rows(plan, self.step.source, -3)
        shape = (*x.view.shape[:3], plan.shapes[self.step.output][3])
        wide = Operand(FLOAT, plan.temporary(shape, -3, 4))
        self._launch(plan, x, wide, 3)
        with writable(plan, self.step.output, -3) as y:
            self._launch(plan, wide, y, 2)

    def _launch(self, plan: LaunchPlan, x: Operand, y: Operand, axis: int) -> None:
        across = 5 - axis
        batch, columns, count, rows = (y.view.shape[at] for at in (0, 1, axis, across))
        if axis == 2 and y.view.is_dense(-3) and y.storage(plan) != "gained":
            columns, rows = columns * rows, 1  # However few the channels are, vectors are full.
        arguments = x.arguments(plan, "x") | y.arguments(plan, "y")
        for role, view in (("x", x.view), ("y", y.view)):
            for field, at in (("sample", 0), ("place", axis), ("row", across)):
                arguments[f"{role}_{field}"] = view.strides[at]
        block = ceil_div(_TASK_ELEMENTS, min(rows, _TASK_ROWS) * columns)
        blocks, row_blocks = ceil_div(count, block), ceil_div(rows, _TASK_ROWS)
        plan.launch(
            plan.resources.routine(blend_four, x.storage(plan), y.storage(plan)),
            batch * row_blocks * blocks,
            block=block,
            blocks=blocks,
            row_blocks=row_blocks,
            rows=rows,
            columns=columns,
            count=count,
            length=x.view.shape[axis],
            ratio=self.step.ratios(plan.shapes)[axis - 2],
            shift=0.0 if self.step.align_corners else 0.5,
            **arguments,
        )
