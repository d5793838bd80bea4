"""Linears with a weight for each group."""

import math
from typing import Any

from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import FLOAT, float_rows
from fxquant.backends.cpu.layers.row_product import RowProduct, sums_fit
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.program.formats import Constants
from fxquant.program.program import Program
from fxquant.steps import Matrix, StackedLinear


@implements(StackedLinear)
class StackedKernel(StepKernel[StackedLinear]):
    name = "stacked"

    @classmethod
    def supports(cls, step: StackedLinear, program: Program, constants: Constants) -> bool:
        return sums_fit(step)

    @classmethod
    def gives_up_on_nan(cls, step: StackedLinear) -> bool:
        return step.input_qmax is not None

    def __init__(self, step: StackedLinear, resources: Resources) -> None:
        super().__init__(step, resources)
        self._product = RowProduct(
            [Matrix(step.weight)], step.groups, step.input_qmax, resources, step.input_gain
        )

    def plan(self, plan: LaunchPlan) -> None:
        step, product = self.step, self._product
        if len(plan.shapes[step.inputs[0]]) == len(step.axes):
            x = float_rows(plan, step.inputs[0], step.axes, free_axis=-2)
        else:  # It lacks its first axis, that of the groups.
            x = float_rows(plan, step.inputs[0], [axis - 1 for axis in step.axes if axis])
            x = x.restrided((*x.shape[:-1], 1, x.shape[-1]), (*x.strides[:-1], 0, x.strides[-1]))
        x = x.expanded((*x.shape[:-2], step.groups, x.shape[-1]))
        y = plan.temporary((*x.shape[:-1], product.panels * product.width), itemsize=4)
        places: dict[str, Any] = {}
        for role, view in (("x", x), ("y", y)):
            pitch = view.narrowed(-2, 0, 1).pitch(-1)
            places |= {role: view.address, f"{role}_pitch": pitch, f"{role}_group": view.strides[-2]}
        product.launch(plan, math.prod(x.shape[:-2]), step.groups, **places)
        result = y.narrowed(-1, 0, step.weight.shape[0] // step.groups).permuted(step.order)
        plan.copy(result, plan.output(step.output, plan.best_axis(step.output, result)), (FLOAT, step.output))
