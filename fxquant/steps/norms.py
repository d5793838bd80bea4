"""Norms that take their statistics from the input."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fxquant.program import formulas
from fxquant.program.checks import FLOAT32, Checker
from fxquant.program.formats import along
from fxquant.program.formulas import Activation
from fxquant.program.frame import MATH, Frame
from fxquant.program.mixing import Mixing, by_rows
from fxquant.program.nan_masks import Mask, Reach, any_along, within_groups
from fxquant.program.onnx.activations import activated
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Unary
from fxquant.program.shapes import expect_channels, normal_axis
from fxquant.program.sizes import Dim, Shape, Shapes

__all__ = ["GroupNorm", "LayerNorm", "UnitLength", "Variance"]


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Unary):
    """Over the last axis."""

    width: int
    eps: float
    weight: str | None = None
    bias: str | None = None
    centred: bool = True
    """False leaves the mean in, which is RMS norm."""

    mixing = by_rows(-1)

    def check_fields(self, check: Checker) -> None:
        _check(self, check, self.width)

    def output_shape(self, shapes: Shapes) -> Shape:
        expect_channels(self, shapes[self.source], -1, self.width)
        return shapes[self.source]

    def run_portable(self, frame: Frame) -> torch.Tensor:
        norm = F.layer_norm if self.centred else F.rms_norm
        return _scaled(self, frame, norm(frame.real(self.source), [self.width], eps=self.eps), 0)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return any_along(mask, -1)

    def write_onnx(self, w: StepWriter) -> str:
        x, eps = w.real(self.source), float(self.eps)
        if self.centred:
            weight = torch.ones(self.width) if self.weight is None else w.constants[self.weight]
            bias = torch.zeros(self.width) if self.bias is None else w.constants[self.bias]
            return _kept_from_rounding(self, w, w.op("LayerNormalization", x, weight, bias, epsilon=eps))
        power = w.op("Add", w.op("ReduceMean", w.op("Mul", x, x), [-1]), eps)
        return _write_scaled(self, w, w.op("Div", x, w.op("Sqrt", power)), 0)


@dataclass(frozen=True, kw_only=True)
class GroupNorm(Unary):
    """With as many groups as channels, instance norm."""

    channels: int
    groups: int
    eps: float
    weight: str | None = None
    bias: str | None = None
    activation: Activation | None = None

    mixing = Mixing(None)

    def check_fields(self, check: Checker) -> None:
        check.require(self.groups >= 1 and self.channels % self.groups == 0, f"it has {self.groups} groups")
        _check(self, check, self.channels)

    def output_shape(self, shapes: Shapes) -> Shape:
        expect_channels(self, shapes[self.source], 1, self.channels)
        return shapes[self.source]

    def run_portable(self, frame: Frame) -> torch.Tensor:
        x = frame.real(self.source)
        rows = x.reshape(len(x) * self.groups, -1)
        y = _scaled(self, frame, F.layer_norm(rows, rows.shape[1:], eps=self.eps).view(x.shape), x.dim() - 2)
        return formulas.activate(MATH, y, self.activation)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return within_groups(any_along(mask, tuple(range(2, mask.ndim))), 1, self.groups, self.channels)

    def write_onnx(self, w: StepWriter) -> str:
        x, ones = w.real(self.source), torch.ones(self.groups)
        rows = w.op("Reshape", x, [0, self.groups, -1])
        normal = w.op("InstanceNormalization", rows, ones, 0 * ones, epsilon=float(self.eps))
        y = _write_scaled(self, w, w.op("Reshape", normal, w.op("Shape", x)), w.rank(self.output) - 2)
        return activated(w, self, y, self.activation)


@dataclass(frozen=True, kw_only=True)
class UnitLength(Unary):
    """Divides by the Euclidean norm along one axis, or by `eps` if that is more."""

    axis: int
    eps: float

    @property
    def mixing(self) -> Mixing:
        return Mixing((self.axis,))

    def check_fields(self, check: Checker) -> None:
        check.require(0 <= self.eps <= FLOAT32.max, f"its eps is {self.eps}")

    def output_shape(self, shapes: Shapes) -> Shape:
        normal_axis(self, self.axis, shapes[self.source])
        return shapes[self.source]

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return F.normalize(frame.real(self.source), 2.0, self.axis, self.eps)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return any_along(mask, self.axis)

    def write_onnx(self, w: StepWriter) -> str:
        x = w.fenced(w.real(self.source))
        length = w.op("ReduceL2", x, [self.axis % w.rank(self.source)])
        return w.op("Div", x, w.op("Max", length, float(self.eps)))


@dataclass(frozen=True, kw_only=True)
class Variance(Unary):
    """Along one axis, which stays with a length of one. With `root`, the standard deviation."""

    axis: int
    correction: float
    root: bool

    mixing = Mixing(None)

    def check_fields(self, check: Checker) -> None:
        check.require(0 <= self.correction <= FLOAT32.max, f"its correction is {self.correction}")

    def output_shape(self, shapes: Shapes) -> Shape:
        shape = shapes[self.source]
        axis = normal_axis(self, self.axis, shape)
        return (*shape[:axis], 1, *shape[axis + 1 :])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        x = frame.real(self.source).double()
        squares = (x - x.mean(self.axis, keepdim=True)).square().sum(self.axis, keepdim=True)
        variance = squares / max(x.shape[self.axis] - self.correction, 0.0)
        return (variance.sqrt() if self.root else variance).float()

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return any_along(mask, self.axis)

    def write_onnx(self, w: StepWriter) -> str:
        x, axes = w.fenced(w.real(self.source)), [self.axis % w.rank(self.source)]
        centred = w.op("Sub", x, w.op("ReduceMean", x, axes))
        count = w.op("Sub", w.float_length(Dim(self.source, axes[0])), float(self.correction))
        variance = w.op("Div", w.op("ReduceSum", w.op("Mul", centred, centred), axes), w.op("Relu", count))
        return w.op("Sqrt", variance) if self.root else variance


def _check(step: LayerNorm | GroupNorm, check: Checker, width: int) -> None:
    check.lengths("width", (width,), 1, 1)
    check.require(0 <= step.eps <= FLOAT32.max, f"its eps is {step.eps}")
    for name in (step.weight, step.bias):
        if name is not None:
            check.constant(name, (width,))


def _scaled(step: LayerNorm | GroupNorm, frame: Frame, y: torch.Tensor, trailing: int) -> torch.Tensor:
    y = y if step.weight is None else y * along(frame.constants[step.weight], trailing)
    return y if step.bias is None else y + along(frame.constants[step.bias], trailing)


def _write_scaled(step: LayerNorm | GroupNorm, w: StepWriter, y: str, trailing: int) -> str:
    for op, name in (("Mul", step.weight), ("Add", step.bias)):
        y = y if name is None else w.op(op, y, along(w.constants[name], trailing))
    return _kept_from_rounding(step, w, y)


def _kept_from_rounding(step: LayerNorm | GroupNorm, w: StepWriter, y: str) -> str:
    """OpenVINO loses the signs of a norm's weights where it folds them into a QuantizeLinear with no bias."""
    has_signs = step.weight is not None and (w.constants[step.weight] < 0).any()
    has_bias = step.bias is not None and w.constants[step.bias].any()
    return w.fenced(y) if has_signs and not has_bias and step.output in w.program.formats else y
