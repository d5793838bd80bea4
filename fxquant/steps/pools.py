"""Pools and reductions. Integers are averaged exactly and scaled afterwards, so no order of summing shows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
import torch.nn.functional as F

from fxquant.program.checks import LARGEST, Checker
from fxquant.program.formats import scale_of
from fxquant.program.frame import Frame
from fxquant.program.mixing import Mixing, sliding
from fxquant.program.nan_masks import Mask, Reach, any_along, slide, windows
from fxquant.program.onnx.nodes import FLOAT
from fxquant.program.onnx.windows import average_pool, counted_padding, max_pool_operands
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Unary
from fxquant.program.shapes import Window, image_shape, normal_axis, window_count, with_lengths
from fxquant.program.sizes import Dim, Shape, Shapes, Size, evaluate

__all__ = ["AdaptiveAvgPool", "AvgPool", "MaxPool", "Mean", "Pool", "Reduce"]


@dataclass(frozen=True, kw_only=True)
class Pool(Unary, abstract=True):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool = False

    @property
    def mixing(self) -> Mixing:
        return sliding(len(self.kernel))

    @property
    def window(self) -> Window:
        dilation = getattr(self, "dilation", (1,) * len(self.kernel))
        return Window(self.kernel, self.stride, self.padding, dilation, self.ceil_mode)

    def check_fields(self, check: Checker) -> None:
        check.require(1 <= len(self.kernel) <= 3, "it needs 1 to 3 axes")
        for field, least in (("kernel", 1), ("stride", 1), ("padding", 0), ("dilation", 1)):
            check.lengths(field, getattr(self.window, field), len(self.kernel), least)
        halves = zip(self.padding, self.kernel, strict=True)
        check.require(all(2 * p <= k for p, k in halves), "its padding is more than half its kernel")

    def output_shape(self, shapes: Shapes) -> Shape:
        shape, window = image_shape(self, shapes, len(self.kernel)), self.window
        axes = zip(shape[-len(self.kernel) :], self.padding, window.ends, strict=True)
        padded = (before + n + after for n, before, after in axes)
        lengths = list(map(window_count, padded, self.kernel, self.stride, window.dilation))
        return with_lengths(self, shape, lengths)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        settings = self.kernel, self.stride, self.window.dilation, self.padding
        return slide(mask, reach.shapes[self.source], reach.shapes[self.output], windows, *settings)


@dataclass(frozen=True, kw_only=True)
class MaxPool(Pool):
    dilation: tuple[int, ...]

    def run_portable(self, frame: Frame) -> torch.Tensor:
        # Some of torch's pools refuse unusual strides.
        pool, x = getattr(F, f"max_pool{len(self.kernel)}d"), frame.real(self.source).contiguous()
        return pool(x, self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode)

    def write_onnx(self, w: StepWriter) -> str:
        def pool(x: str) -> str:
            x, attributes = max_pool_operands(w.op, x, self.window)
            return w.op("MaxPool", x, **attributes)

        w.absorb_gain(self)
        return w.with_batch(self.source, len(self.kernel), w.real(self.source), pool)


@dataclass(frozen=True, kw_only=True)
class AvgPool(Pool):
    count_include_pad: bool = True
    divisor: int | None = None

    def check_fields(self, check: Checker) -> None:
        super().check_fields(check)
        is_in_range = self.divisor is None or 0 < abs(self.divisor) <= LARGEST
        check.require(is_in_range, f"its divisor is {self.divisor}")

    def run_portable(self, frame: Frame) -> torch.Tensor:
        def pool(x: torch.Tensor) -> torch.Tensor:
            options = (self.ceil_mode, self.count_include_pad, self.divisor)
            if len(self.kernel) == 1:
                window = ((1, *self.kernel), (1, *self.stride), (0, *self.padding))
                return F.avg_pool2d(x.unsqueeze(-2), *window, *options).squeeze(-2)
            pool = F.avg_pool2d if len(self.kernel) == 2 else F.avg_pool3d
            return pool(x, self.kernel, self.stride, self.padding, *options)

        return _average(self.source, frame, range(-len(self.kernel), 0), pool)

    def write_onnx(self, w: StepWriter) -> str:
        def pool(x: str) -> str:
            return average_pool(w.op, x, self.window, zeros, self.divisor, is_padded=is_padded)

        w.absorb_gain(self)
        zeros = counted_padding(self.window, self.count_include_pad, self.divisor)
        # OpenVINO's integer pool pads with the integer 0, whatever the zero point.
        quant = w.program.formats.get(self.source)
        is_padded = quant is not None and quant.zero_point != 0
        x = w.real(self.source, zeros=zeros if is_padded else ())
        return w.with_batch(self.source, len(self.kernel), x, pool)


@dataclass(frozen=True, kw_only=True)
class AdaptiveAvgPool(Unary):
    size: tuple[Size | None, ...]
    """One entry per pooled (trailing) axis; None keeps its length."""

    @property
    def mixing(self) -> Mixing:
        return sliding(len(self.size))

    def check_fields(self, check: Checker) -> None:
        check.require(1 <= len(self.size) <= 3, "it needs 1 to 3 axes")

    def output_shape(self, shapes: Shapes) -> Shape:
        shape = image_shape(self, shapes, len(self.size))
        axes = zip(shape[-len(self.size) :], self.size, strict=True)
        return with_lengths(self, shape, [n if size is None else evaluate(size, shapes) for n, size in axes])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        rank = len(self.size)
        pool, size = getattr(F, f"adaptive_avg_pool{rank}d"), frame.shapes[self.output][-rank:]
        return _average(self.source, frame, range(-rank, 0), lambda x: pool(x, size))

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        for axis in range(-len(self.size), 0):
            length, count = mask.shape[axis], reach.shapes[self.output][axis]
            if length > 1:
                # A window runs to the next one's start, and takes that too unless the border falls between them.
                borders = np.arange(count + 1) * length
                starts, lasts = borders[:-1] // count, (borders[1:] - 1) // count
                mask = np.logical_or.reduceat(mask, starts, axis) | mask.take(lasts, axis)
        return mask

    def write_onnx(self, w: StepWriter) -> str:
        def whole(x: str) -> str:
            return w.with_batch(self.source, len(self.size), x, lambda x: w.op("GlobalAveragePool", x))

        w.absorb_gain(self)
        x, rank = w.real(self.source), w.rank(self.source)
        if all(size == 1 for size in self.size):
            return _reduced(self, w, x, whole)
        for axis, size in enumerate(self.size, rank - len(self.size)):
            if size is not None:
                swap = [{axis: rank - 1, rank - 1: axis}.get(i, i) for i in range(rank)]
                averages = _averaging_matrix(w, w.float_length(Dim(self.source, axis)), w.float_length(size))
                x = w.op("Transpose", w.op("MatMul", w.op("Transpose", x, perm=swap), averages), perm=swap)
        return x


@dataclass(frozen=True, kw_only=True)
class _AlongAxes(Unary, abstract=True):
    if TYPE_CHECKING:  # In the file format they come after each subclass's own fields.
        axes: tuple[int, ...]
        keepdim: bool = False

    def check_fields(self, check: Checker) -> None:
        check.require(self.axes, "it has no axes")

    def output_shape(self, shapes: Shapes) -> Shape:
        shape = shapes[self.source]
        axes = {normal_axis(self, axis, shape) for axis in self.axes}
        if len(axes) != len(self.axes):
            raise self.misfit(f"axes {self.axes} name one axis of the shape {shape} twice")
        return tuple(1 if i in axes else n for i, n in enumerate(shape) if self.keepdim or i not in axes)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return any_along(mask, self.axes) if self.keepdim else any_along(mask, self.axes).squeeze(self.axes)


@dataclass(frozen=True, kw_only=True)
class Mean(_AlongAxes):
    axes: tuple[int, ...]
    keepdim: bool = False

    def run_portable(self, frame: Frame) -> torch.Tensor:
        rank = len(frame.shapes[self.source])
        axes = [axis % rank - rank for axis in self.axes]
        mean = _average(self.source, frame, axes, lambda x: x.mean(axes, keepdim=True))
        return mean.reshape(frame.shapes[self.output])

    def write_onnx(self, w: StepWriter) -> str:
        rank = w.rank(self.source)
        axes = sorted(axis % rank for axis in self.axes)
        if self.keepdim:
            w.absorb_gain(self, axes)
        x = w.real(self.source)
        if axes == list(range(2, rank)):  # runtimes have integer kernels for this one
            pooled = _reduced(self, w, x, lambda x: w.op("GlobalAveragePool", x))
            return pooled if self.keepdim else w.op("Flatten", pooled)
        return _reduced(self, w, x, lambda x: w.op("ReduceMean", x, axes, keepdims=self.keepdim))


@dataclass(frozen=True, kw_only=True)
class Reduce(_AlongAxes):
    op: Literal["sum", "norm", "max"]
    """The norm is the Euclidean one."""
    axes: tuple[int, ...]
    keepdim: bool = False

    def output_shape(self, shapes: Shapes) -> Shape:
        result, shape = super().output_shape(shapes), shapes[self.source]
        if self.op == "max" and any(shape[axis] == 0 for axis in self.axes):
            raise self.misfit(f"the shape {shape} has no maximum along axes {self.axes}")
        return result

    def run_portable(self, frame: Frame) -> torch.Tensor:
        x = frame.real(self.source)
        if self.op == "max":
            return x.amax(self.axes, self.keepdim)
        if self.op == "sum":
            return x.double().sum(self.axes, self.keepdim).float()
        return x.double().square().sum(self.axes, self.keepdim).sqrt().float()

    def write_onnx(self, w: StepWriter) -> str:
        kind = {"sum": "ReduceSum", "norm": "ReduceL2", "max": "ReduceMax"}[self.op]
        axes = sorted(axis % w.rank(self.source) for axis in self.axes)
        y = _reduced(self, w, w.real(self.source), lambda x: w.op(kind, x, axes, keepdims=self.keepdim))
        # OpenVINO is wrong where it fuses a later Q node into a maximum.
        return w.fenced(y) if self.op == "max" else y


def _average(
    source: str, frame: Frame, axes: Iterable[int], average: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Apply `average`, which works along `axes` (counted from the end) and keeps the rank."""
    quant = frame.formats.get(source)
    if quant is None or (quant.gain is not None and quant.axis in axes):
        return average(frame.real(source).contiguous().double()).float()
    mean = average(frame.stored[source].contiguous().double() - quant.zero_point).float()
    return mean * scale_of(quant, frame.constants)


def _averaging_matrix(w: StepWriter, n: str, m: str) -> str:
    """(n, m). Output j averages the inputs i that overlap it: i * m < (j + 1) * n and j * n < (i + 1) * m."""
    inputs = w.op("Unsqueeze", w.op("Mul", w.op("Range", 0.0, n, 1.0), m), [1])
    offsets = w.op("Sub", inputs, w.op("Mul", w.op("Range", 0.0, m, 1.0), n))
    is_inside = w.op("And", w.op("Less", offsets, n), w.op("Greater", offsets, w.op("Neg", m)))
    overlaps = w.op("Cast", is_inside, to=FLOAT)
    return w.op("Div", overlaps, w.op("ReduceSum", overlaps, [0]))


def _reduced(step: Unary, w: StepWriter, x: str, reduce: Callable[[str], str]) -> str:
    """`reduce(x)`. OpenVINO fuses gains into a reduction, and gets them right only between batches of images."""
    if w.rank(step.source) == w.rank(step.output) == 4:
        return reduce(x)
    y = reduce(x if torch.equal(w.gain, w.gain_of(step.source)) else w.fenced(x))
    return y if torch.equal(w.gain, w.gain_of(step.output)) else w.fenced(y)
