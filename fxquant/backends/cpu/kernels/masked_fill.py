"""`masked_fill` outside attention, as an expression for `row_map`."""

from typing import Any

from fxquant.backends.cpu.expressions import Terms
from fxquant.backends.cpu.formats import Storage
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import Operand, readable, writable
from fxquant.backends.cpu.kernels.row_map import launch_map
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.steps import MaskedFill


class _Bools(Operand):
    """A bool tensor, read as the numbers that its bytes are."""

    def arguments(self, plan: LaunchPlan, role: str) -> dict[str, Any]:
        return {role: self.view.address, f"{role}_zero": 0, f"{role}_scale": 1.0}

    def storage(self, plan: LaunchPlan) -> Storage:
        return "uint8"


@implements(MaskedFill)
class MaskedFillKernel(StepKernel[MaskedFill]):
    name = "masked fill"

    def plan(self, plan: LaunchPlan) -> None:
        step, terms, (name, mask) = self.step, Terms(), self.step.inputs
        axis = (
            plan.gain_axis(step.output)
            or plan.gain_axis(name)
            or plan.best_axis(step.output, plan.view(name))
        )
        inputs, x = [readable(plan, name, axis), _Bools(*readable(plan, mask, axis))], terms.input(name)
        result = terms(
            "where", terms.input(mask), terms.number(0.0), x, terms.number(step.value), option="eq"
        )
        with writable(plan, step.output, axis) as output:
            launch_map(plan, output, inputs, axis, terms.expression(result), terms.numbers)
