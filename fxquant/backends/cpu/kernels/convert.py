"""A change of format, which also gives the value the layout that its readers want."""

from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.steps import Convert


@implements(Convert)
class ConvertKernel(StepKernel[Convert]):
    name = "convert"
    keeps_layout = True

    def plan(self, plan: LaunchPlan) -> None:
        names = self.step.inputs[0], self.step.output
        source = plan.view(names[0])
        if plan.formats.get(names[0]) == plan.formats.get(names[1]):
            plan.alias(names[1], source)
            return
        plan.copy(source, plan.output(names[1], plan.best_axis(names[1], source)), names)
