"""Reshapes, permutations and slices, which move nothing unless strides or formats force a copy."""

import math
from dataclasses import replace

from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import Operand, as_float
from fxquant.backends.cpu.memory import View, dense_view
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.program.formats import Quant
from fxquant.program.sizes import Shape
from fxquant.steps import Expand, Flatten, Permute, Reorder, Reshape, Select, Slice, Transpose, ViewStep


def reshaped(view: View, shape: Shape) -> View | None:
    """`view` with another shape, if its strides allow that."""
    # Runs of evenly spaced elements, as [length, stride], outermost first.
    runs: list[list[int]] = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if runs and size > 1 and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size > 1:
            runs.append([size, stride])
    strides = []
    for size in shape:
        if size == 1:
            strides.append(view.itemsize)
            continue
        if runs[0][0] % size:
            return None
        runs[0][0] //= size
        strides.append(runs[0][0] * runs[0][1])
        if runs[0][0] == 1:
            del runs[0]
    return view.restrided(shape, strides)


def same_bytes(source: Quant | None, output: Quant | None, axis_after: int | None) -> bool:
    """Whether two formats store a number alike, when the first one's gain axis moves to `axis_after`."""
    if source is None or output is None:
        return source == output
    return replace(source, axis=output.axis) == output and (source.gain is None or axis_after == output.axis)


@implements(Expand, Reshape, Flatten, Permute, Transpose, Slice, Select)
class ViewKernel(StepKernel[ViewStep]):
    name = "view"

    def plan(self, plan: LaunchPlan) -> None:
        name, output = self.step.inputs[0], self.step.output
        source, gained = Operand(name, plan.view(name)), plan.gain_axis(name)
        moved_to = None if gained is None else self.step.axis_after(gained, plan.shapes)
        alike = same_bytes(plan.formats.get(name), plan.formats.get(output), moved_to)
        if gained is not None and not alike and not gained == moved_to == (plan.gain_axis(output) or gained):
            source = as_float(plan, name, gained)
        view = self._apply(plan, source.view)
        if view is None:
            view = self._copied(plan, source.view, alike)
        if alike:
            plan.alias(output, view)
        else:
            plan.copy(view, plan.output(output, plan.best_axis(output, view)), (source.name, output))

    def _apply(self, plan: LaunchPlan, view: View) -> View | None:
        step = self.step
        if isinstance(step, Reorder):
            return view.permuted(step.order(view.shape))
        if isinstance(step, Expand):
            return view.expanded(plan.shapes[step.output])
        if isinstance(step, Slice):
            start, count = step.taken(plan.shapes)
            return view.narrowed(step.axis, start, count, step.step)
        if isinstance(step, Select):
            view = view.narrowed(step.axis, step.index % view.shape[step.axis], 1)
        return reshaped(view, plan.shapes[step.output])

    def _copied(self, plan: LaunchPlan, source: View, is_output: bool) -> View:
        """A reshape's result in new memory, laid out as its readers want it if that takes one copy."""
        output = self.step.output
        shape = plan.shapes[output]
        row_major = source.restrided(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        axis = plan.best_axis(output, row_major)
        if reshaped(dense_view(source.buffer, shape, axis, 1), source.shape) is None:
            axis = -1
        size = source.itemsize
        result = plan.output(output, axis, dense=True) if is_output else plan.temporary(shape, axis, size)
        as_source = reshaped(result, source.shape)
        assert as_source is not None
        plan.copy(source, as_source)
        return result
