"""What recurrent layers, stacked linears and bags have in common: weights that were rounded without statistics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fxquant.program import formulas
from fxquant.program.checks import FLOAT32, Checker
from fxquant.program.formats import Constants
from fxquant.program.frame import MATH
from fxquant.program.onnx.nodes import FLOAT, INT64, Int4
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Step
from fxquant.program.sizes import Shapes
from fxquant.steps.weights import Weight

__all__ = ["Matrix", "Weighted"]


@dataclass(frozen=True, kw_only=True)
class Weighted(Step, abstract=True):
    input_qmax: int | None = None
    """Each row that meets a weight is rounded to 0..`input_qmax` over its own range, as in a dynamic `Linear`.
    With None the rows stay float, and the weights are dequantized."""
    input_gain: str | None = None
    """A factor for each channel of the first input, which the weights that meet it divide out."""

    @property
    def mode(self) -> Literal["dynamic", "weight_only"]:
        return "weight_only" if self.input_qmax is None else "dynamic"

    @property
    def weights(self) -> tuple[Weight, ...]:
        raise NotImplementedError

    def macs(self, shapes: Shapes) -> int:
        raise NotImplementedError

    def check_gain(self, check: Checker) -> None:
        if self.input_gain is not None:
            check.require(self.input_qmax is not None, "it has a gain, and rounds no input")
            check.bounded(self.input_gain, self.weights[0].shape[1:], FLOAT32.tiny, FLOAT32.max)

    def gained(self, constants: Constants, x: torch.Tensor) -> torch.Tensor:
        return x if self.input_gain is None else x * constants[self.input_gain]

    def write_gained(self, w: StepWriter, x: str) -> str:
        return x if self.input_gain is None else w.op("Mul", x, w.constants[self.input_gain])

    def write_rounded_rows(self, w: StepWriter, x: str) -> str:
        """`x` as a product sees it, in float."""
        if self.input_qmax is None:
            return x
        scale, zero_point = w.dynamic_grid(x, [-1], qmax := float(self.input_qmax))
        return w.op(
            "Mul", w.op("Min", w.op("Round", w.op("Div", x, scale)), w.op("Sub", qmax, zero_point)), scale
        )


@dataclass(frozen=True)
class Matrix:
    """`x @ weight.T + bias`, as a part of a step."""

    weight: Weight
    bias: str | None = None

    def check(self, check: Checker, shape: tuple[int, ...], input_qmax: int | None) -> None:
        weight = self.weight
        check.lengths("weight shape", weight.shape, 2, 1)
        check.require(weight.shape == shape, f"a weight has the shape {weight.shape}, not {shape}")
        check.require(weight.scale is not None, "a weight has no scale")
        weight.check(check, shape[0], whole_zero_points=weight.group_size is None)
        if input_qmax is not None:
            check.lengths("input limit", (input_qmax, 256 - input_qmax), 2, 1)
            is_plain = weight.bits == 8 and weight.group_size is None
            check.require(is_plain, "a dynamic product needs int8 weights with one scale per channel")
        if self.bias is not None:
            check.constant(self.bias, shape[:1])

    def portable(
        self, constants: Constants, input_qmax: int | None, groups: int = 1
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """The function of `x`. With `groups`, that is (groups, rows, inputs), and each takes its share of outputs."""
        rows = self.weight.rows(constants)
        assert rows.scale is not None
        per_output = (groups, 1, -1) if groups > 1 else (-1,)
        bias = 0.0 if self.bias is None else constants[self.bias].reshape(per_output)
        # Integer sums are taken in float64, which holds them exactly.
        weight = rows.floats() if input_qmax is None else rows.values.double() - rows.zero_point[:, None]
        weight = (weight.unflatten(0, (groups, -1)) if groups > 1 else weight).mT
        if input_qmax is None:
            return lambda x: x @ weight + bias
        multiplier = rows.scale.reshape(per_output)

        def apply(x: torch.Tensor) -> torch.Tensor:
            finite = x.nan_to_num(0, 0, 0)
            least, most = finite.amin(-1, keepdim=True), finite.amax(-1, keepdim=True)
            scale, inverse, zero_point = formulas.dynamic_grid(MATH, least, most, input_qmax)
            centred = formulas.dynamic_quantize(MATH, x, inverse, zero_point, input_qmax) - zero_point
            return (centred.double() @ weight).round().float() * scale * multiplier + bias

        return apply

    def write_onnx(self, w: StepWriter, order: torch.Tensor | None = None) -> str:
        """The weight as floats, with its rows in that `order`.

        No integer kernel follows, so this is plain arithmetic, which runtimes do once on loading. They would run
        a DequantizeLinear in every call.
        """
        rows = self.weight.rows(w.constants, chosen=order)
        assert rows.scale is not None
        columns = torch.arange(rows.values.shape[1])

        def spread(numbers: torch.Tensor) -> Any:
            is_grouped = rows.group_size is not None
            return (
                w.op("Gather", numbers, columns // (rows.group_size or 1), axis=1)
                if is_grouped
                else numbers[:, None]
            )

        stored, zero = rows.values, torch.zeros((), dtype=torch.int8)
        operands = (Int4(stored), Int4(zero)) if rows.bits == 4 else (stored, zero)
        if w.dialect.symmetric:
            whole = w.op("DequantizeLinear", operands[0], 1.0, operands[1])
        else:
            # OpenVINO would keep bytes that go straight to float compressed, and its recurrent ops refuse that.
            whole = w.op("Cast", w.op("Max", w.op("Cast", operands[0], to=INT64), -128), to=FLOAT)
        whole = w.op("Sub", whole, spread(rows.zero_point)) if rows.zero_point.any() else whole
        return w.op("Mul", whole, spread(rows.scale))
