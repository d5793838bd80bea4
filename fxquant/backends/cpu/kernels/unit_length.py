"""`F.normalize`, as an expression for `row_map`."""

from fxquant.backends.cpu.expressions import Terms
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import readable, writable
from fxquant.backends.cpu.kernels.row_map import launch_map
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.steps import UnitLength


@implements(UnitLength)
class UnitLengthKernel(StepKernel[UnitLength]):
    name = "unit length"

    def plan(self, plan: LaunchPlan) -> None:
        step, terms = self.step, Terms()
        rank, x = len(plan.shapes[step.source]), terms.input(step.source)
        length = terms("function", terms("sum", terms("mul", x, x)), option=("power", 0.5))
        result = terms("truediv", x, terms("max", length, terms.number(step.eps)))
        axis = step.axis % rank - rank
        source = readable(plan, step.source, axis)
        with writable(plan, step.output, axis) as output:
            launch_map(plan, output, [source], axis, terms.expression(result), terms.numbers)
