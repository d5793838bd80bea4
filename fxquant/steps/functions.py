"""Elementwise functions that are no activations, and choices between values."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fxquant.program import functions
from fxquant.program.checks import FLOAT32, Checker
from fxquant.program.frame import MATH, Frame
from fxquant.program.mixing import ELEMENTWISE
from fxquant.program.nan_masks import Mask, Reach
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Step, Unary
from fxquant.program.shapes import broadcast
from fxquant.program.sizes import Shape, Shapes

__all__ = ["Extreme", "Function", "Where"]

Comparison = Literal["lt", "le", "gt", "ge", "eq", "ne"]

_ONNX_COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


@dataclass(frozen=True, kw_only=True)
class Function(Unary):
    kind: functions.FunctionKind
    number: float = 0.0

    mixing = ELEMENTWISE

    def check_fields(self, check: Checker) -> None:
        fits = 0 < abs(self.number) <= functions.LARGEST_EXPONENT
        check.require(
            fits if self.kind == "power" else abs(self.number) <= FLOAT32.max, f"it has {self.number}"
        )

    def output_shape(self, shapes: Shapes) -> Shape:
        return shapes[self.source]

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return functions.apply_function(MATH, frame.real(self.source), self.kind, self.number)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return mask

    def write_onnx(self, w: StepWriter) -> str:
        x, number = w.real(self.source), float(self.number)
        match self.kind:
            case "power":
                return w.op("Sqrt", x) if number == 0.5 else w.op("Pow", x, number)
            case "quotient":
                return w.op("Div", number, x)
            case "log1p":
                return w.op("Log", w.op("Add", x, 1.0))
        return w.op(self.kind.capitalize(), x)


@dataclass(frozen=True, kw_only=True)
class _Choice(Step, abstract=True):
    mixing = ELEMENTWISE

    def output_shape(self, shapes: Shapes) -> Shape:
        return functools.reduce(functools.partial(broadcast, self), (shapes[name] for name in self.inputs))


@dataclass(frozen=True, kw_only=True)
class Extreme(_Choice):
    """The larger or the smaller of two inputs, broadcast."""

    op: Literal["max", "min"]

    @property
    def input_counts(self) -> range:
        return range(2, 3)

    def run_portable(self, frame: Frame) -> torch.Tensor:
        choose = functions.larger if self.op == "max" else functions.smaller
        return choose(MATH, *map(frame.real, self.inputs))

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return mask | reach.of(self.inputs[1])

    def write_onnx(self, w: StepWriter) -> str:
        return w.op(self.op.capitalize(), *map(w.real, self.inputs))


@dataclass(frozen=True, kw_only=True)
class Where(_Choice):
    """`yes if left <comparison> right else no`, broadcast."""

    comparison: Comparison
    numbers: tuple[float | None, ...]
    """Left, right, yes and no. Each None stands for the next input."""

    @property
    def input_counts(self) -> range:
        count = max(self.numbers.count(None), 1)
        return range(count, count + 1)

    def check_fields(self, check: Checker) -> None:
        fit = all(n is None or abs(n) <= FLOAT32.max or math.isinf(n) for n in self.numbers)
        check.require(len(self.numbers) == 4 and None in self.numbers and fit, f"it has {self.numbers}")

    def operands(self, inputs: list[Any], number: Any) -> list[Any]:
        """All four, given one item for each input, and a function that makes one from a number."""
        rest = iter(inputs)
        return [next(rest) if n is None else number(float(n)) for n in self.numbers]

    def run_portable(self, frame: Frame) -> torch.Tensor:
        inputs = [frame.real(name) for name in self.inputs]
        left, right, yes, no = self.operands(inputs, inputs[0].new_tensor)
        return torch.where(getattr(operator, self.comparison)(left, right), yes, no)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        raise NotImplementedError  # Whether a NaN is picked follows from values, not from shapes.

    def write_onnx(self, w: StepWriter) -> str:
        left, right, yes, no = self.operands([w.real(name) for name in self.inputs], float)
        holds = w.op(_ONNX_COMPARISONS.get(self.comparison, "Equal"), left, right)
        return w.op("Where", holds, *((no, yes) if self.comparison == "ne" else (yes, no)))
