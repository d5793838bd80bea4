"""Products of two activations, in float32."""

from collections.abc import Sequence

from fxquant.backends.cpu.blocks import block_arguments, outer_offsets
from fxquant.backends.cpu.codegen import F32, Builder
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.float_product import TILE_ROWS, panel_product, panel_width
from fxquant.backends.cpu.kernels.operands import float_matrices, writable
from fxquant.backends.cpu.layers.algorithm import band_rows, scratch_layout, scratch_parts
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import UnsupportedCall
from fxquant.steps import MatMul
from fxquant.steps.products import whole_order

_PANEL_BYTES = 16 << 10
"""Of the right operand at a time, so that it stays in the first-level cache."""
_MOST_ROWS = 32 * TILE_ROWS


def multiply_matrices(k: Builder, result: Storage) -> None:
    """A task is a band of rows times one panel of columns, which it copies piece by piece."""
    y, (panel, sums) = Stored(k, "y", result), scratch_parts(k, "panel sums")
    rows, columns, depth, band = k.integers("rows columns depth block_rows")
    width, vector = panel_width(k.target), F32.x(k.lanes)
    pitch, piece = 4 * width, _PANEL_BYTES // (4 * width)
    with k.tasks() as task:
        index, row_block, column_block = k.unravel(task, *k.integers("row_blocks column_blocks"))
        left_at, right_at, y_at = outer_offsets(k, index, 3)
        first_row, first = row_block * band, column_block * width
        height, count = k.minimum(rows - first_row, band), k.minimum(columns - first, width)
        left = k.pointer("left") + left_at + first_row * k.integer("left_pitch")
        with k.loop(0, height + (TILE_ROWS - 1)) as row:
            k.store(k.value(0.0, F32.x(width)), sums + row * pitch)
        with k.loop(0, depth, piece) as start:
            steps = k.minimum(depth - start, piece)
            with k.loop(0, steps) as step:
                line = k.pointer("right") + right_at + (start + step) * k.integer("right_pitch") + first * 4
                for column, valid in k.vectors(count):
                    k.store(k.load_first(vector, line + column * 4, valid), panel + step * pitch + column * 4)
            rows_of_left = left + start * 4, k.integer("left_pitch"), 4, height
            k.routine("product")(*rows_of_left, panel, steps, count, sums, pitch)
        with k.loop(0, height) as row:
            line = y.pointer + y_at + (first_row + row) * k.integer("y_pitch") + first * y.itemsize
            for column, valid in k.vectors(count):
                total = k.load_first(vector, sums + row * pitch + column * 4, valid)
                y.store(total, line + column * y.itemsize, first + column, valid)


def undoing(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@implements(MatMul)
class MatMulKernel(StepKernel[MatMul]):
    name = "matmul"

    def plan(self, plan: LaunchPlan) -> None:
        step, width = self.step, panel_width(plan.target)
        left_shape, right_shape = step.operand_shapes(plan.shapes)
        if min(len(left_shape), len(right_shape)) < 2 or left_shape[-1] != right_shape[-2]:
            raise UnsupportedCall
        left, right = (
            float_matrices(plan, name, whole_order(order, len(plan.shapes[name])))
            for name, order in zip(step.inputs, step.orders, strict=False)
        )
        order = undoing(whole_order(step.orders[2], len(plan.shapes[step.output])))
        with writable(plan, step.output, order[-1] - len(order)) as output:
            y = output.view.permuted(order)
            *batch, rows, columns = y.shape
            strides = (view.expanded((*batch, *view.shape[-2:])).strides for view in (left, right, y))
            outer = list(zip(batch, *strides, strict=False))[::-1]
            panels = block_arguments(outer, 1, columns, 1, width)["tasks"]
            band = band_rows(rows, _MOST_ROWS, TILE_ROWS, plan.threads, panels)
            plan.launch(
                plan.resources.routine(multiply_matrices, output.storage(plan)),
                product=plan.resources.routine(panel_product, "added floats").bind({}),
                left=left.address,
                right=right.address,
                left_pitch=left.strides[-2],
                right_pitch=right.strides[-2],
                y_pitch=y.strides[-2],
                depth=left_shape[-1],
                **block_arguments(outer, rows, columns, band, width),
                **scratch_layout(panel=_PANEL_BYTES, sums=4 * width * (band + TILE_ROWS)),
                **output.arguments(plan, "y"),
            )
