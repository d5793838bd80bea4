"""Arithmetic between a tensor and a number that depends on shapes, as in `x / (width - 1)` or `x / sqrt(depth)`."""

import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxquant import steps
from fxquant.graph.edits import is_constant
from fxquant.graph.facts import facts, is_float32, tensor_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample, each
from fxquant.program.checks import LARGEST
from fxquant.program.sizes import Size

aten = torch.ops.aten
_TARGETS = {
    "add": (operator.add, torch.add, "add", aten.add),
    "sub": (operator.sub, torch.sub, "sub", aten.sub),
    "mul": (operator.mul, torch.mul, "mul", aten.mul),
    "truediv": (operator.truediv, torch.div, "div", aten.div),
}


class _Monomial(NamedTuple):
    size: Size
    power: float = 1.0
    coefficient: float = 1.0

    def raised(self, exponent: float) -> "_Monomial":
        if self.coefficient <= 0 or not abs(exponent) <= steps.WithSize.LARGEST_POWER >= abs(
            self.power * exponent
        ):
            raise Unsupported("its factor is a high power of a size, or a power of a negative number")
        return _Monomial(self.size, self.power * exponent).times(self.coefficient**exponent)

    def times(self, number: float) -> "_Monomial":
        if not 1 / LARGEST <= abs(self.coefficient * number) <= LARGEST:
            raise Unsupported("its factor is all but zero or infinite")
        return self._replace(coefficient=self.coefficient * number)


def _monomial(number: Any, build: StepBuilder) -> _Monomial:
    if isinstance(number, Node) and not number.kwargs and not facts(number).effect:
        match number.target, number.args:
            case ((math.sqrt | torch.sym_sqrt), (inner,)):
                return _monomial(inner, build).raised(0.5)
            case torch.sym_float, (inner,):
                return _monomial(inner, build)
            case ((operator.pow | math.pow), (inner, int(exponent) | float(exponent))):
                return _monomial(inner, build).raised(exponent)
            case operator.mul, (inner, float(factor)) | (float(factor), inner):
                return _monomial(inner, build).times(factor)
            case operator.truediv, (int(factor) | float(factor), inner):
                return _monomial(inner, build).raised(-1).times(factor)
            case operator.truediv, (inner, int(divisor) | float(divisor)) if divisor:
                return _monomial(inner, build).times(1 / divisor)
    return _Monomial(build.size(number))


def _has_size(args: Mapping[str, Any]) -> bool:
    size = args["size"]
    if not (isinstance(size, Node) and tensor_of(size) is None and is_float32(args["input"])):
        return False
    try:
        _monomial(size, StepBuilder(size))
    except Unsupported:
        return False
    return not is_constant(size)


@register_op
class WithSize(KernelOp):
    name = "size_arithmetic"
    spellings = (
        *(
            Spelling(targets, ("input", "size"), {}, {"op": op}, _has_size)
            for op, targets in _TARGETS.items()
        ),
        *(Spelling(_TARGETS[op][:1], ("size", "input"), {}, {"op": op}, _has_size) for op in ("add", "mul")),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.WithSize:
        return steps.WithSize(
            **build.common(call["input"]), op=call["op"], **_monomial(call["size"], build)._asdict()
        )

    def samples(self) -> Iterator[Sample]:
        for targets in _TARGETS.values():
            yield from each(targets, lambda x: x.size(2) - 4)
        yield Sample(lambda x: x.size(1) * x + x.size(3))
        yield Sample(lambda x: x * x.size(2) ** -0.5)
        yield Sample(lambda x: (0.5 / math.sqrt(x.size(3) // 2)) * x / math.sqrt(x.size(2) * 1.5))
