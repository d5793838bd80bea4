"""Powers, roots, exponentials and logarithms, and choices between values."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from fxquant import steps
from fxquant.graph.facts import facts
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.activations import clamp, plain_number
from fxquant.ops.base import KernelOp
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample, each, random_weight
from fxquant.program.checks import FLOAT32
from fxquant.program.functions import LARGEST_EXPONENT

aten = torch.ops.aten


def _targets(name: str, *others: Any) -> tuple[Any, ...]:
    return getattr(torch, name), name, getattr(aten, name), *others


def _positive(x: torch.Tensor) -> torch.Tensor:
    return x.sigmoid() + 0.5


def _on_positive(spelling: Spelling, *args: Any) -> Iterator[Sample]:
    """Samples of a function that takes no negative numbers."""
    for sample in each(spelling):
        yield Sample(lambda x, f=sample.target: _apply(f, _positive(x), *args))


def _apply(target: Any, x: torch.Tensor, *args: Any) -> torch.Tensor:
    return getattr(x, target)(*args) if isinstance(target, str) else target(x, *args)


class _Function(KernelOp):
    """Each has its own name, as reports show that."""

    kind: Any

    def step(self, call: Call, build: StepBuilder) -> steps.Function:
        return steps.Function(**build.common(call["input"]), kind=self.kind)

    def samples(self) -> Iterator[Sample]:
        yield from _on_positive(self.spellings[0])


@register_op
class Abs(_Function):
    name = kind = "abs"
    spellings = (Spelling(_targets("abs", operator.abs)),)

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0])


@register_op
class Exp(_Function):
    name = kind = "exp"
    spellings = (Spelling(_targets("exp")),)


@register_op
class Log(_Function):
    name = kind = "log"
    spellings = (Spelling(_targets("log")),)


@register_op
class LogOfOnePlus(_Function):
    name = kind = "log1p"
    spellings = (Spelling(_targets("log1p")),)


@register_op
class Power(KernelOp):
    name = "pow"
    spellings = (
        Spelling(_targets("pow", operator.pow), ("input", "exponent")),
        *(
            Spelling(_targets(name), implied={"exponent": exponent})
            for name, exponent in (("square", 2), ("sqrt", 0.5), ("rsqrt", -0.5), ("reciprocal", -1))
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Function:
        common, exponent = build.common(call["input"]), plain_number(call, "exponent")
        if not exponent or abs(exponent) > LARGEST_EXPONENT:
            raise Unsupported(f"its exponent is zero, or beyond {LARGEST_EXPONENT}")
        return steps.Function(**common, kind="power", number=exponent)

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], 2)
        yield from (Sample(lambda x: _positive(x) ** -1.5), Sample(torch.pow, 0, in_float=True))
        for spelling in self.spellings[1:]:
            yield from _on_positive(spelling)


@register_op
class NumberOver(KernelOp):
    """`1 / x`, for which `Div` has no step."""

    name = "reciprocal"
    spellings = (
        Spelling(
            (operator.truediv,),
            ("number", "input"),
            only_if=lambda args: isinstance(args["number"], int | float),
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Function:
        if not abs(call["number"]) <= FLOAT32.max:
            raise Unsupported("its numerator is not finite")
        return steps.Function(**build.common(call["input"]), kind="quotient", number=float(call["number"]))

    def samples(self) -> Iterator[Sample]:
        yield Sample(lambda x: 3 / _positive(x))


@register_op
class OneSidedClamp(KernelOp):
    name = "clamp"
    spellings = (
        Spelling(_targets("clamp_min"), ("input", "min"), implied={"max": None}),
        Spelling(_targets("clamp_max"), ("input", "max"), implied={"min": None}),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Activate:
        activation = clamp(plain_number(call, "min"), plain_number(call, "max"))
        return steps.Activate(**build.common(call["input"]), activation=activation)

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], -0.2) + each(self.spellings[1], 0.3)


class _Extreme(KernelOp):
    def step(self, call: Call, build: StepBuilder) -> steps.Extreme:
        op: Any = self.name[:3]
        return steps.Extreme(**build.common(call["input"], call["other"]), op=op)

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], torch.tanh) + each(self.spellings[0], random_weight(4, 1, 1))


@register_op
class Maximum(_Extreme):
    name = "maximum"
    spellings = (Spelling(_targets(name), ("input", "other")),)


@register_op
class Minimum(_Extreme):
    name = "minimum"
    spellings = (Spelling(_targets(name), ("input", "other")),)


_COMPARISONS: dict[Any, Any] = {
    target: name
    for name in ("lt", "le", "gt", "ge", "eq", "ne")
    for target in _targets(name, getattr(operator, name))
}


@register_op
class Where(KernelOp):
    """Its step makes the comparison too, since programs hold no booleans."""

    name = "where"
    spellings = (
        Spelling((torch.where, aten.where), ("condition", "input", "other")),
        Spelling(("where",), ("input", "condition", "other")),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Where:
        test = call["condition"]
        is_plain = isinstance(test, Node) and test.op.startswith("call_") and not facts(test).effect
        is_plain = is_plain and test.op != "call_module" and len(test.args) == 2 and not test.kwargs
        comparison = (
            _COMPARISONS.get(getattr(test.target, "overloadpacket", test.target)) if is_plain else None
        )
        if comparison is None:
            raise Unsupported("its condition is not one comparison")
        operands = (*test.args, call["input"], call["other"])
        numbers = tuple(None if isinstance(x, Node) else float(x) for x in operands)
        if not all(n is None or abs(n) <= FLOAT32.max or math.isinf(n) for n in numbers):
            raise Unsupported("one of its numbers is NaN, or beyond float32")
        tensors = (x for x in operands if isinstance(x, Node))
        return steps.Where(**build.common(*tensors), comparison=comparison, numbers=numbers)

    def samples(self) -> Iterator[Sample]:
        yield Sample(lambda x: torch.where(x > 0, x, x.exp() - 1))
        yield Sample(lambda x: x.where(x.le(x.tanh()), 0.0))
        yield Sample(lambda x: torch.where(x.relu() != 0, 0.0, x))
        yield Sample(lambda x: torch.where((x > 0) & (x < 9), x, 0.0), in_float=True)
