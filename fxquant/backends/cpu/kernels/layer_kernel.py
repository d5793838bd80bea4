"""What the kernels of integer and of weight-only layers have in common."""

import math
from typing import Any

from fxquant.backends.cpu.kernel import FLOAT_WORK, StepKernel
from fxquant.backends.cpu.memory import View
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources, UnsupportedCall
from fxquant.program.program import Program
from fxquant.program.sizes import Shapes
from fxquant.steps import Layer


def gains_follow_channels(step: Layer, program: Program) -> bool:
    """Whether any gains of the residual and the output lie along the layer's channels."""
    axis = -step.rank - 1
    quants = [program.formats.get(name) for name in (*step.inputs[1:], step.output)]
    return not any(quant and quant.gain and quant.axis != axis for quant in quants)


class BaseLayerKernel(StepKernel[Layer]):
    def __init__(self, step: Layer, resources: Resources) -> None:
        super().__init__(step, resources)
        self.rank = step.rank
        self.axis = -self.rank - 1

    @classmethod
    def gives_up_on_nan(cls, step: Layer) -> bool:
        return step.transposed_groups is not None  # its filler taps would carry a NaN too far

    def channel_axis(self) -> int:
        return self.axis

    def work(self, shapes: Shapes) -> int:
        products = self.step.macs(shapes) * (
            FLOAT_WORK // 4 if self.step.mode == "float" else 1 + self.step.is_wide
        )
        return products + FLOAT_WORK * math.prod(shapes[self.step.output])

    def result_arguments(self, plan: LaunchPlan) -> dict[str, Any]:
        """Where the output goes, and where the residual lies if there is one."""
        arguments: dict[str, Any] = {}
        replaceable = []
        if len(self.step.inputs) > 1:
            residual = self._residual(plan)
            arguments = {"residual": residual.address, "residual_pitch": residual.pitch(self.axis)}
            if residual.buffer is not plan.rows(self.step.inputs[0], self.axis).buffer:
                replaceable.append(residual)
        y = plan.output(self.step.output, self.axis, over=replaceable)
        return arguments | {"y": y.address, "y_pitch": y.pitch(self.axis)}

    def _residual(self, plan: LaunchPlan) -> View:
        name, shape = self.step.inputs[1], plan.shapes[self.step.output]
        if shape != plan.sums_shape(self.step):
            raise UnsupportedCall  # The residual broadcasts the layer's result.
        if plan.shapes[name] == shape:
            return plan.rows(name, self.axis)
        view = plan.temporary(shape, self.axis, plan.view(name).itemsize)
        plan.copy(plan.view(name).expanded(shape), view)
        return view
