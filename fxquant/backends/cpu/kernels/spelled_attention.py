"""Attention's kernel for the steps that it is spelled out in."""

import itertools
import math
import operator
from collections.abc import Iterable

from fxquant import steps
from fxquant.backends.cpu.kernel import StepKernel, implements, kernel_for
from fxquant.backends.cpu.kernels.attention import Settings, attention_result, launch_attention, mask_rows
from fxquant.backends.cpu.kernels.attention_code import Mask
from fxquant.backends.cpu.kernels.matmul import undoing
from fxquant.backends.cpu.kernels.operands import FLOAT, Operand, float_matrices, writable
from fxquant.backends.cpu.kernels.views import reshaped
from fxquant.backends.cpu.memory import View
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.backends.cpu.spelled_attention import SpelledAttention, is_added_mask, is_scale
from fxquant.program.sizes import Shape, Shapes
from fxquant.steps.products import whole_order


def _finest(shapes: Iterable[Shape]) -> Shape | None:
    """Axes that each of these shapes, which have equally many elements, can be split into, if there are any."""
    cuts = sorted({1, *(size for shape in shapes for size in itertools.accumulate(shape, operator.mul))})
    pairs = list(itertools.pairwise(cuts))
    return (
        None
        if any(after % before for before, after in pairs)
        else tuple(after // before for before, after in pairs)
    )


@implements(SpelledAttention)
class SpelledAttentionKernel(StepKernel[SpelledAttention]):
    name = "attention, spelled out"

    def __init__(self, step: SpelledAttention, resources: Resources) -> None:
        super().__init__(step, resources)
        first, *self._between, last = step.members
        assert isinstance(first, steps.MatMul) and isinstance(last, steps.MatMul)
        self._first, self._last = first, last
        kinds = (kernel_for(member, resources.program, resources.constants) for member in step.members)
        self._apart = [
            kind(member, resources) for kind, member in zip(kinds, step.members, strict=True) if kind
        ]

    @classmethod
    def gives_up_on_nan(cls, step: SpelledAttention) -> bool:
        return True

    @property
    def step_names(self) -> list[str]:
        return [member.name for member in self.step.members]

    def plan(self, plan: LaunchPlan) -> None:
        heads, scale = self._heads(plan.shapes), self._scale(plan.shapes)
        if heads is None or not 1e-30 < abs(scale) < 1e30:
            for name in self.step.inputs:  # Or one member could write over what a later one reads.
                plan.view(name).buffer.last_use += 1
            for kernel in self._apart:
                kernel.plan(plan)
            return
        name, order = self.step.output, self._last.orders[2]
        if list(order) == sorted(order):
            with attention_result(plan, name) as output:
                self._launch(plan, heads, scale, output)
        else:
            axes = undoing(whole_order(order, len(plan.shapes[name])))
            with writable(plan, name, axes[-1] - len(axes)) as output:
                self._launch(plan, heads, scale, output._replace(view=output.view.permuted(axes)))

    def _heads(self, shapes: Shapes) -> Shape | None:
        """The axes that list the heads. None if the steps do something else than attention at these shapes."""
        scores, weights = shapes[self._first.output], shapes[self._last.inputs[0]]
        operands = (*self._first.operand_shapes(shapes), *self._last.operand_shapes(shapes))
        if min(map(len, operands)) < 2 or any(a[-1] != b[-2] for a, b in (operands[:2], operands[2:])):
            return None
        for step in self._between:
            shape = shapes[step.output]
            if math.prod(shape) != math.prod(scores):
                return None
            if isinstance(step, steps.Softmax) and (
                step.axis % len(shape) != len(shape) - 1 or shape[-1] != scores[-1]
            ):
                return None
        features = operands[3][-1]
        if (
            weights[-2:] != scores[-2:]
            or math.prod(shapes[self.step.output]) != math.prod(weights[:-1]) * features
        ):
            return None
        seen = (scores, *(shapes[step.output] for step in self._between))
        return _finest(shape[:-2] for shape in seen if shape[-2:] == scores[-2:])

    def _scale(self, shapes: Shapes) -> float:
        scale = 1.0
        for step in filter(is_scale, self._between):
            number = step.number(shapes) if isinstance(step, steps.WithSize) else step.scalar  # type: ignore[attr-defined]
            scale = scale * number if step.op == "mul" else scale / number if number else math.inf  # type: ignore[attr-defined]
        return scale

    def _launch(self, plan: LaunchPlan, heads: Shape, scale: float, output: Operand) -> None:
        first, last, shapes = self._first, self._last, plan.shapes
        scores = shapes[first.output]

        def by_head(view: View, batch: Shape) -> View:
            split = reshaped(view.expanded((*batch, *view.shape[-2:])), (*heads, *view.shape[-2:]))
            assert split is not None
            return split

        def matrices(product: steps.MatMul, position: int, batch: Shape, turned: bool = False) -> Operand:
            name = product.inputs[position]
            *leading, row, column = whole_order(product.orders[position], len(shapes[name]))
            order = [*leading, column, row] if turned else [*leading, row, column]
            return Operand(FLOAT, by_head(float_matrices(plan, name, order), batch))

        batch = output.view.shape[:-2]
        operands = [
            matrices(first, 0, scores[:-2]),
            matrices(first, 1, scores[:-2], True),
            matrices(last, 1, batch),
        ]
        operands.append(output._replace(view=by_head(output.view, batch)))
        kinds: list[Mask] = []
        settings = Settings(scale, spelled_out=True)
        for before, step in zip(self.step.members, self._between, strict=False):
            if isinstance(step, steps.MaskedFill):
                settings = settings._replace(fill=step.value)
            elif not is_added_mask(step):
                continue
            kinds.append("float" if is_added_mask(step) else "fill")
            (name,) = set(step.inputs) - {before.output}
            shape, mask = shapes[step.output], plan.view(name)
            if shape[-2:] != scores[-2:]:  # As where rows and columns of an image have a bias each.
                whole = plan.temporary(shape, -1, mask.itemsize)
                plan.copy(mask.expanded(shape), whole)
                mask, shape = reshaped(whole, scores) or whole, scores
            operands.append(Operand(FLOAT, by_head(mask_rows(plan, mask, shape), shape[:-2])))
        launch_attention(plan, heads, operands, tuple(kinds), settings)
