"""Elementwise steps, alone or in chains: each becomes terms of an expression for `row_map`."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from fxquant import steps
from fxquant.backends.cpu.chains import KINDS, Chain, summed_axis
from fxquant.backends.cpu.expressions import Expression, Number, Terms
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.group_norm import GroupStatistics
from fxquant.backends.cpu.kernels.operands import FLOAT, Operand, constant_operand, readable, writable
from fxquant.backends.cpu.kernels.row_map import launch_map
from fxquant.backends.cpu.memory import Address
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.program.formats import rounding_of, scale_of
from fxquant.program.program import Step
from fxquant.program.shapes import output_shapes
from fxquant.program.sizes import Shape, Shapes

_ROOT = ("power", 0.5)


class _Vector(NamedTuple):
    """A constant with a number for each channel."""

    address: Address
    shape: Shape


class _Statistic(NamedTuple):
    """One of the three that `GroupStatistics` gives for a member."""

    member: str
    position: int


_Source = str | _Vector | _Statistic


class _Pass(NamedTuple):
    expression: Expression
    inputs: list[_Source]
    numbers: list[Number]


@implements(*KINDS, Chain)
class ElementwiseKernel(StepKernel[Step]):
    """Members with as many elements as the result, or with one for each row, are computed in the same pass. A
    smaller one, such as a gate for each channel, would be computed over and over, and gets a pass of its own."""

    name = "elementwise"
    keeps_layout = True

    def __init__(self, step: Step, resources: Resources) -> None:
        super().__init__(step, resources)
        members = step.members if isinstance(step, Chain) else (step,)
        self._members = {member.output: member for member in members}
        self._sums = {m.output: axis for m in members if (axis := summed_axis(m)) is not None}
        self._passes: dict[Hashable, _Pass] = {}
        self._vectors: dict[Hashable, Address] = {}
        self._norms = {
            m.output: GroupStatistics(m, resources) for m in members if isinstance(m, steps.GroupNorm)
        }
        self.name = ("group norm" if self._norms else self.name) + " chain" * (len(members) > 1)

    @property
    def step_names(self) -> list[str]:
        return [member.name for member in self._members.values()]

    def plan(self, plan: LaunchPlan) -> None:
        step, shapes = self.step, plan.shapes
        if isinstance(step, Chain):
            shapes = {name: shapes[name] for name in step.inputs}
            for member in step.members:
                shapes.update(output_shapes(member, self.resources.program, self.resources.constants, shapes))
        axis = self._lane_axis(plan, shapes)
        inputs, arguments = self._prepare(plan, shapes, step.output, axis)
        views = [operand.view for operand in inputs]
        read_once = [a for a in views if all(a.buffer is not b.buffer or a == b for b in views)]
        with writable(plan, step.output, axis, over=read_once) as output:
            launch_map(plan, output, inputs, axis, *arguments)

    def _lane_axis(self, plan: LaunchPlan, shapes: Shapes) -> int:
        step = self.step
        for name in reversed(self._sums):
            if name == step.output or shapes[self._members[name].inputs[0]] == shapes[step.output]:
                return self._axis_of(name, shapes)
        if any(shapes[name] == shapes[step.output] for name in self._norms):
            return 1 - len(shapes[step.output])
        largest = max(step.inputs, key=lambda name: math.prod(shapes[name]))
        gained = plan.gain_axis(step.output) or plan.gain_axis(largest)
        axis, shape = gained or plan.best_axis(step.output, plan.view(largest)), shapes[step.output]
        is_outer = math.prod(shapes[largest]) * plan.target.lanes <= math.prod(shape)
        if is_outer and not gained and 2 * shape[axis] <= plan.target.lanes:
            # All inputs are small, as with points plus offsets, so any layout is cheap. Vectors should be full.
            return shape.index(max(shape)) - len(shape)
        return axis

    def _axis_of(self, name: str, shapes: Shapes) -> int:
        return self._sums[name] % len(shapes[name]) - len(shapes[name])

    def _prepare(
        self, plan: LaunchPlan, shapes: Shapes, name: str, axis: int
    ) -> tuple[list[Operand], tuple[Any, ...]]:
        """The inputs of the pass for the member `name`, and the rest of `launch_map`'s arguments."""
        shape = shapes[self._members[name].inputs[0] if name in self._sums else name]
        row = (*shape[:axis], 1, *shape[axis:][1:])

        def fits(member: Step) -> bool:
            if member.output in self._sums:
                return shapes[member.inputs[0]] == shape and self._axis_of(member.output, shapes) == axis
            return shapes[member.output] == shape or shapes[member.output] == row

        key = name, len(shape), *map(fits, self._members.values())
        if key not in self._passes:
            inside = {member.output for member in self._members.values() if fits(member)}
            self._passes[key] = self._write(name, inside, len(shape))
        expression, sources, given = self._passes[key]
        numbers = [n if isinstance(n, int | float) else n(plan.shapes) for n in given]
        return [self._operand(plan, shapes, source, axis) for source in sources], (expression, numbers, shape)

    def _operand(self, plan: LaunchPlan, shapes: Shapes, source: _Source, axis: int) -> Operand:
        if isinstance(source, _Vector):
            return constant_operand(*source)
        if isinstance(source, _Statistic):
            return self._norms[source.member].plan(plan)[source.position]
        if source not in self._members:
            return readable(plan, source, axis)
        key = Chain, source, axis
        if key not in plan.shared:
            axis = axis if -axis <= len(shapes[source]) else -1
            plan.shared[key] = Operand(FLOAT, plan.temporary(shapes[source], axis, 4))
            axis = self._axis_of(source, shapes) if source in self._sums else axis
            inputs, arguments = self._prepare(plan, shapes, source, axis)
            launch_map(plan, plan.shared[key], inputs, axis, *arguments)
        return plan.shared[key]

    def _write(self, result: str, inside: set[str], rank: int) -> _Pass:
        terms, written = Terms(), {}

        def term(name: str) -> int:
            if name not in inside:
                return terms.input(name)
            if name not in written:
                member = self._members[name]
                x = self._terms_of(terms, member, [term(source) for source in member.inputs], rank)
                x = terms.activated(x, getattr(member, "activation", None))
                written[name] = x if name == self.step.output else self._rounded(terms, x, name)
            return written[name]

        return _Pass(terms.expression(term(result)), terms.inputs, terms.numbers)

    def _terms_of(self, terms: Terms, step: Step, inputs: list[int], rank: int) -> int:
        """The step's result, before its activation."""
        x = inputs[0]

        def per_channel(name: str) -> int:
            return self._vector(terms, name, self.resources.constants[name], rank - 2)

        match step:
            case steps.Binary(scalar=None) | steps.Extreme():
                return terms(step.op, *inputs)
            case steps.Binary():
                scalar = torch.tensor(step.scalar, dtype=torch.float64, device="cpu").float().item()
                return terms(step.op, x, terms.number(scalar))
            case steps.WithSize():
                return terms(step.op, x, terms.number(step.number))
            case steps.Affine():
                return terms("add", terms("mul", x, per_channel(step.scale)), per_channel(step.shift))
            case steps.PRelu():
                return terms("prelu", x, per_channel(step.slopes))
            case steps.Function():
                return terms("function", x, option=(step.kind, step.number))
            case steps.Where():
                return terms("where", *step.operands(inputs, terms.number), option=step.comparison)
            case steps.GroupNorm():
                mean, scale, shift = (terms.input(_Statistic(step.output, position)) for position in range(3))
                return terms("add", terms("mul", terms("sub", x, mean), scale), shift)
            case steps.Mean():
                return terms("mean", x)
            case steps.Reduce(op="sum"):
                return terms("sum", x)
            case steps.Reduce():
                return terms("function", terms("sum", terms("mul", x, x)), option=_ROOT)
            case steps.Variance():
                centred = terms("sub", x, terms("mean", x))
                variance = terms("variance", terms("mul", centred, centred), terms.number(step.correction))
                return terms("function", variance, option=_ROOT) if step.root else variance
        return x

    def _rounded(self, terms: Terms, x: int, name: str) -> int:
        """`x` as its readers would load it, had it been stored in the format of the value `name`."""
        quant, constants = self.resources.program.formats.get(name), self.resources.constants
        if quant is None:
            return x
        rounding = rounding_of(quant, constants)
        factors: list[Any] = [rounding.inverse, scale_of(quant, constants)]
        inverse, scale = (
            self._vector(terms, (name, role), factor.flatten(), -quant.axis - 1)
            for role, factor in enumerate(factors)
        )
        level = terms(
            "level", terms("mul", x, inverse), terms.number(rounding.low), terms.number(rounding.high)
        )
        # Adding zero turns -0 into the 0 that a byte would have given.
        return terms("mul", terms("add", level, terms.number(0.0)), scale)

    def _vector(self, terms: Terms, key: Hashable, vector: torch.Tensor, trailing: int) -> int:
        if len(vector) == 1:
            return terms.number(vector.item())
        if key not in self._vectors:
            self._vectors[key] = self.resources.constant(vector)
        return terms.input(_Vector(self._vectors[key], (len(vector), *(1,) * trailing)))
