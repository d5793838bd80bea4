"""Steps that compute each element from the elements in the same place."""

import operator
from dataclasses import dataclass
from typing import Literal

import torch

from fxquant.program import formulas
from fxquant.program.checks import LARGEST, Checker
from fxquant.program.formats import Constants, along
from fxquant.program.formulas import Activation
from fxquant.program.frame import MATH, Frame
from fxquant.program.mixing import ELEMENTWISE, Mixing
from fxquant.program.nan_masks import Mask, Reach
from fxquant.program.onnx import gates
from fxquant.program.onnx.activations import activated, commutes_with_gain
from fxquant.program.onnx.writer import NO_GAIN, StepWriter
from fxquant.program.program import Unary
from fxquant.program.shapes import broadcast, expect_channels, normal_axis
from fxquant.program.sizes import Shape, Shapes, Size, evaluate

__all__ = ["Activate", "Affine", "Binary", "Convert", "PRelu", "WithSize"]


@dataclass(frozen=True, kw_only=True)
class _Pointwise(Unary, abstract=True):
    mixing = ELEMENTWISE

    def output_shape(self, shapes: Shapes) -> Shape:
        return shapes[self.source]

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return mask


@dataclass(frozen=True, kw_only=True)
class Convert(_Pointwise):
    """The same numbers in the output's format."""

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return frame.real(self.source)

    def write_onnx(self, w: StepWriter) -> str:
        w.absorb_gain(self)
        return w.real(self.source)


@dataclass(frozen=True, kw_only=True)
class Activate(_Pointwise):
    activation: Activation

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return formulas.activate(MATH, frame.real(self.source), self.activation)

    def write_onnx(self, w: StepWriter) -> str:
        if commutes_with_gain(self.activation):
            w.absorb_gain(self)
        return activated(w, self, w.real(self.source), self.activation)


@dataclass(frozen=True, kw_only=True)
class Binary(_Pointwise):
    """Two inputs, broadcast; or one input and `scalar` on the right."""

    op: Literal["add", "sub", "mul", "truediv"]
    scalar: float | None = None
    activation: Activation | None = None

    @property
    def input_counts(self) -> range:
        return range(2, 3) if self.scalar is None else range(1, 2)

    def output_shape(self, shapes: Shapes) -> Shape:
        return broadcast(self, shapes[self.source], shapes[self.inputs[-1]])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        left = frame.real(self.source)
        # Some devices would divide by a Python number through its reciprocal.
        right = frame.real(self.inputs[1]) if self.scalar is None else left.new_tensor(self.scalar)
        return formulas.activate(MATH, getattr(operator, self.op)(left, right), self.activation)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return mask | reach.of(self.inputs[-1])

    def write_onnx(self, w: StepWriter) -> str:
        if commutes_with_gain(self.activation):
            w.absorb_gain(self)
        if self.op == "mul" and self.scalar is None and (product := gates.gated(w, self)):
            return activated(w, self, product, self.activation)
        gain = w.gain if self.op in ("add", "sub") else NO_GAIN
        right = w.real(self.inputs[1], gain) if self.scalar is None else self.scalar * gain
        y = w.op(self.op.removeprefix("true").capitalize(), w.real(self.source), right)
        return activated(w, self, y, self.activation)


@dataclass(frozen=True, kw_only=True)
class WithSize(_Pointwise):
    """The input, and on its right a number that depends on shapes: `coefficient * size ** power`."""

    op: Literal["add", "sub", "mul", "truediv"]
    size: Size
    power: float = 1.0
    coefficient: float = 1.0

    LARGEST_POWER = 2

    def check_fields(self, check: Checker) -> None:
        is_sane = abs(self.power) <= self.LARGEST_POWER and abs(self.coefficient) <= LARGEST
        check.require(is_sane, f"its number is {self.coefficient} times a size to the power {self.power}")

    def number(self, shapes: Shapes) -> float:
        size = evaluate(self.size, shapes)
        if (size == 0 and self.power < 0) or (size < 0 and self.power % 1):
            raise self.misfit(f"the model takes a size of {size} to the power {self.power}")
        return self.coefficient * float(size) ** self.power

    def run_portable(self, frame: Frame) -> torch.Tensor:
        x = frame.real(self.source)
        return getattr(operator, self.op)(x, x.new_tensor(self.number(frame.shapes)))

    def write_onnx(self, w: StepWriter) -> str:
        number = w.float_length(self.size)
        if (self.power, self.coefficient) != (1, 1):
            number = w.op("Mul", w.op("Pow", number, float(self.power)), float(self.coefficient))
        return w.op(self.op.removeprefix("true").capitalize(), w.real(self.source), number)


@dataclass(frozen=True, kw_only=True)
class PRelu(_Pointwise):
    slopes: str
    """One for each channel of axis 1, or one for all."""

    mixing = Mixing((1,))

    def check_fields(self, check: Checker) -> None:
        check.constant(self.slopes, None)

    def check_channels(self, shape: Shape, constants: Constants) -> None:
        normal_axis(self, 0, shape)
        if (slopes := constants[self.slopes].shape[0]) > 1:
            expect_channels(self, shape, 1, slopes)

    def run_portable(self, frame: Frame) -> torch.Tensor:
        x = frame.real(self.source)
        return formulas.prelu(MATH, x, along(frame.constants[self.slopes], x.dim() - 2))

    def write_onnx(self, w: StepWriter) -> str:
        w.absorb_gain(self, mixed_axes=())
        return w.op("PRelu", w.real(self.source), along(w.constants[self.slopes], w.rank(self.source) - 2))


@dataclass(frozen=True, kw_only=True)
class Affine(_Pointwise):
    """`x * scale + shift` along axis 1: a batch norm that no layer absorbed."""

    scale: str
    shift: str
    activation: Activation | None = None

    mixing = Mixing((1,))

    def check_fields(self, check: Checker) -> None:
        check.constant(self.shift, check.constant(self.scale, None).shape)

    def check_channels(self, shape: Shape, constants: Constants) -> None:
        expect_channels(self, shape, 1, constants[self.scale].shape[0])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        x = frame.real(self.source)
        scale, shift = (along(frame.constants[name], x.dim() - 2) for name in (self.scale, self.shift))
        return formulas.activate(MATH, x * scale + shift, self.activation)

    def write_onnx(self, w: StepWriter) -> str:
        if commutes_with_gain(self.activation):
            w.absorb_gain(self, mixed_axes=())
        trailing, own_gain = w.rank(self.source) - 2, w.gain_of(self.source)
        scale, shift = (along(w.constants[name], trailing) * w.gain for name in (self.scale, self.shift))
        y = w.op("Add", w.op("Mul", w.real(self.source, own_gain), scale / own_gain), shift)
        return activated(w, self, y, self.activation)
