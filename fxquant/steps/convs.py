"""Convs and transposed convs."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from fxquant.core.layouts import from_rows
from fxquant.program import nan_masks
from fxquant.program.checks import LARGEST, Checker
from fxquant.program.formats import Quant, along
from fxquant.program.mixing import Mixing
from fxquant.program.nan_masks import Mask, Reach
from fxquant.program.onnx import gates
from fxquant.program.onnx.conv_grids import has_own_grid, output_grid
from fxquant.program.onnx.nodes import END, FLOAT
from fxquant.program.onnx.writer import Amounts, StepWriter
from fxquant.program.shapes import expect_channels, image_shape, window_count, with_lengths
from fxquant.program.sizes import Arithmetic, Dim, Shape, Shapes, Size, evaluate
from fxquant.steps.layers import Layer
from fxquant.steps.weights import Rows

__all__ = ["Conv", "ConvTranspose"]


@dataclass(frozen=True, kw_only=True)
class _Convolution(Layer, abstract=True):
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    if TYPE_CHECKING:  # In the file format it comes after each subclass's padding.
        groups: int = 1

    mixing = Mixing(None, layout="weight")

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight.shape[2:]

    def check_fields(self, check: Checker) -> None:
        check.require(self.rank in (1, 2, 3), "its weight's rank is wrong")
        check.lengths("weight shape", self.weight.shape, self.rank + 2, 1)
        divides = self.groups >= 1 and self.weight.shape[0] % self.groups == 0
        check.require(divides, f"it has {self.groups} groups")
        for field, least in (("stride", 1), ("dilation", 1), ("padding", 0)):
            check.lengths(field, getattr(self, field), self.rank, least)
        super().check_fields(check)

    def sums_shape(self, shapes: Shapes) -> Shape:
        rank, (inputs, outputs) = self.rank, self.channels
        expect_channels(self, shape := image_shape(self, shapes, rank), -rank - 1, inputs)
        lengths = with_lengths(self, shape, self._output_lengths(shapes))[-rank:]
        return (*shape[: -rank - 1], outputs, *lengths)

    def _output_lengths(self, shapes: Shapes) -> list[int]:
        raise NotImplementedError

    def _reached(self, mask: Mask, reach: Reach, move: Callable[..., Mask], padding: Sequence[int]) -> Mask:
        before, after, axis = reach.shapes[self.inputs[0]], reach.shapes[self.output], -self.rank - 1
        mask = nan_masks.within_groups(mask, axis, self.groups, after[axis])
        mask = nan_masks.slide(mask, before, after, move, self.kernel, self.stride, self.dilation, padding)
        return super().nan_mask(mask, reach)

    def _write_weight(self, w: StepWriter, rows: Rows) -> str:
        shape, groups = self.weight.shape, self.transposed_groups
        # OpenVINO's transposed conv is wrong for weights with a zero point, and ONNX Runtime's is a float one.
        offsets = groups is None
        unsigned = self._is_unsigned(w) and offsets
        if rows.scale is None or (rows.group_size is None and groups in (None, 1)):
            values = from_rows(rows.values[:, : -rows.filler or None], shape, groups)
            return rows.write_onnx(w, values, int(groups == 1), unsigned, offsets)
        # No axis of torch's layout lists the scales, so the rows are dequantized and then rearranged.
        weight = w.padded(rows.write_onnx(w, rows.values, 0, unsigned, offsets), 2, [(0, -rows.filler)])
        if groups is not None:
            weight = w.op("Reshape", weight, [groups, shape[1], shape[0] // groups, -1])
            weight = w.op("Transpose", weight, perm=[0, 2, 1, 3])
        return w.op("Reshape", weight, list(shape))

    def _write_op(self, w: StepWriter, x: str, rows: Rows, bias: str | None, **padding: object) -> str:
        op, operands = type(self).__name__, [self._write_weight(w, rows), *([] if bias is None else [bias])]
        window = {"kernel_shape": self.kernel, "strides": self.stride, "dilations": self.dilation, **padding}
        return w.with_batch(
            self.inputs[0], self.rank, x, lambda x: w.op(op, x, *operands, group=self.groups, **window)
        )


@dataclass(frozen=True, kw_only=True)
class Conv(_Convolution):
    padding: tuple[tuple[Size, Size], ...]
    """Zeros before and after each spatial axis. A computed amount may be negative, which crops."""
    groups: int = 1

    @property
    def channels(self) -> tuple[int, int]:
        return self.weight.shape[1] * self.groups, self.weight.shape[0]

    def margins(self, shapes: Shapes) -> list[tuple[int, int]]:
        return [(evaluate(before, shapes), evaluate(after, shapes)) for before, after in self.padding]

    def check_fields(self, check: Checker) -> None:
        super().check_fields(check)
        check.lengths("padding", [n for pair in self.padding for n in pair], 2 * self.rank, -LARGEST)

    def _output_lengths(self, shapes: Shapes) -> list[int]:
        lengths, windows = shapes[self.inputs[0]][-self.rank :], []
        for axis, (before, after) in enumerate(self.padding):
            padded = lengths[axis] + evaluate(before, shapes) + evaluate(after, shapes)
            windows.append(
                window_count(padded, self.weight.shape[2 + axis], self.stride[axis], self.dilation[axis])
            )
        return windows

    def _sums(self, x: torch.Tensor, weight: torch.Tensor, shapes: Shapes) -> torch.Tensor:
        conv, padded = getattr(F, f"conv{self.rank}d"), _padded(x, self.margins(shapes))
        return conv(padded, weight, None, self.stride, 0, self.dilation, self.groups)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return self._reached(mask, reach, nan_masks.windows, [n for n, _ in self.margins(reach.shapes)])

    def _onnx_zeros(self, rows: Rows) -> Amounts:
        is_attribute = all(isinstance(n, int) and n >= 0 for pair in self.padding for n in pair)
        return () if is_attribute else self.padding

    def _write_sums(self, w: StepWriter, x: str, rows: Rows, bias: str | None = None) -> str:
        if self._onnx_zeros(rows):
            return self._write_op(w, x, rows, bias)
        return self._write_op(w, x, rows, bias, pads=[pair[side] for side in (0, 1) for pair in self.padding])

    def _write_centred_sums(self, w: StepWriter, whole: str, zero_point: str, rows: Rows) -> str:
        # The padding is zeros, so the input must be centred first.
        centred = w.padded(w.op("Sub", whole, zero_point), w.rank(self.inputs[0]), self._onnx_zeros(rows))
        return self._write_sums(w, centred, rows)

    def _write_weight(self, w: StepWriter, rows: Rows) -> str:
        if not (w.dialect.rounds_sums and self.mode == "dynamic" and self.has_byte_products):
            return super()._write_weight(w, rows)
        # It is no product, so it runs in float. ONNX Runtime's fast kernels need a weight that it folds on loading.
        assert rows.scale is not None
        whole = w.op("Cast", w.constant(rows.values.reshape(self.weight.shape), shared=False), to=FLOAT)
        return w.op("Mul", whole, along(rows.scale, self.rank + 1))

    def _may_be_product(self, w: StepWriter) -> bool:
        return w.dialect.rounds_sums and self.groups == 1 and w.rank(self.inputs[0]) == self.rank + 2

    def _is_product(self, w: StepWriter) -> bool:
        """Where no grid is known for the sums."""
        if not self._may_be_product(w) or has_own_grid(w, self, self.activation):
            return False
        return output_grid(w, self, self.activation) is None

    def _write_product(self, w: StepWriter, integers: str, grid: Quant, rows: Rows) -> str:
        """For ONNX Runtime, a MatMul of each window's bytes. Its own convs put the channels last too."""
        if not self._may_be_product(w):
            return super()._write_product(w, integers, grid, rows)
        axes = list(range(1, self.rank + 1))
        x = w.op("Transpose", integers, perm=[0, *(axis + 1 for axis in axes), 1])
        x, taps = w.padded_integers(x, grid, self.rank + 2, [*self.padding, (0, 0)]), []
        for tap in itertools.product(*map(range, self.kernel)):
            starts = [index * gap for index, gap in zip(tap, self.dilation, strict=True)]
            ends = [
                start - (k - 1) * gap or END
                for start, k, gap in zip(starts, self.kernel, self.dilation, strict=True)
            ]
            is_whole = max(*self.kernel, *self.stride) == 1
            taps.append(x if is_whole else w.op("Slice", x, starts, ends, axes, list(self.stride)))
        windows = w.op("Concat", *taps, axis=-1) if len(taps) > 1 else taps[0]
        columns = rows.values.unflatten(1, (-1, len(taps))).mT.flatten(1).T
        sums = w.op(
            "MatMul", w.dequantized(windows, grid), rows.write_onnx(w, columns, 1, self._is_unsigned(w))
        )
        return w.op("Transpose", sums, perm=[0, self.rank + 1, *axes])

    def _sums_grid(self, w: StepWriter) -> Quant | None:
        is_rounded = self.mode == "static" and not (w.dialect.symmetric or self._is_product(w))
        return output_grid(w, self, self.activation) if is_rounded else None

    def _write_rounded(self, w: StepWriter, sums: str) -> str:
        return sums if (grid := self._sums_grid(w)) is None else w.rounded(sums, grid)

    def _write_activated(self, w: StepWriter, y: str) -> str:
        is_hardswish = self.activation is not None and self.activation.kind == "hardswish"
        if is_hardswish and len(self.inputs) == 1 and self._sums_grid(w) and gates.may_round_gate(w, self, 3):
            return gates.hardswish(w, y)
        return super()._write_activated(w, y)


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(_Convolution):
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int = 1
    output_size: tuple[Size, ...] | None = None
    """Spatial sizes; they decide the output padding where given."""

    @property
    def channels(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1] * self.groups

    @property
    def transposed_groups(self) -> int:
        return self.groups

    def macs(self, shapes: Shapes) -> int:
        return math.prod(shapes[self.inputs[0]]) * math.prod(self.weight.shape[1:])

    def check_fields(self, check: Checker) -> None:
        super().check_fields(check)
        check.lengths("output padding", self.output_padding, self.rank, 0)
        if self.output_size is not None:
            check.lengths("output size", self.output_size, self.rank, 1)

    def _output_lengths(self, shapes: Shapes) -> list[int]:
        lengths = shapes[self.inputs[0]][-self.rank :]
        axes = zip(lengths, self.kernel, self.stride, self.dilation, self.padding, strict=True)
        least = [(n - 1) * s + d * (k - 1) + 1 - 2 * p for n, k, s, d, p in axes]
        if self.output_size is None:
            return [n + more for n, more in zip(least, self.output_padding, strict=True)]
        wanted = [evaluate(size, shapes) for size in self.output_size]
        most = [n + stride - 1 for n, stride in zip(least, self.stride, strict=True)]
        if any(not low <= n <= high for low, n, high in zip(least, wanted, most, strict=True)):
            raise self.misfit(f"the output size {wanted} is not between {least} and {most}")
        return wanted

    def _sums(self, x: torch.Tensor, weight: torch.Tensor, shapes: Shapes) -> torch.Tensor:
        # Cropping afterwards avoids torch's limits on padding, which differ between its algorithms.
        conv = getattr(F, f"conv_transpose{self.rank}d")
        full = conv(x, weight, None, self.stride, 0, 0, self.groups, self.dilation)
        axes = zip(self.padding, full.shape[-self.rank :], self._output_lengths(shapes), strict=True)
        return _padded(full, [(-cut, wanted + cut - length) for cut, length, wanted in axes])

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return self._reached(mask, reach, nan_masks.transposed_windows, self.padding)

    def _takes_bias(self, w: StepWriter) -> bool:
        """Only where ONNX's attributes can say the padding."""
        return self.output_size is None and all(map(int.__lt__, self.output_padding, self.stride))

    def _write_sums(self, w: StepWriter, x: str, rows: Rows, bias: str | None = None) -> str:
        if self._takes_bias(w):
            return self._write_op(w, x, rows, bias, pads=self.padding * 2, output_padding=self.output_padding)
        pairs = [(-cut, self._growth(axis)) for axis, cut in enumerate(self.padding)]
        return w.padded(self._write_op(w, x, rows, bias), w.rank(self.inputs[0]), pairs)

    def _write_centred_sums(self, w: StepWriter, whole: str, zero_point: str, rows: Rows) -> str:
        # OpenVINO reads the Sub as a zero point, which its transposed conv then gets wrong.
        return self._write_sums(w, w.fenced(w.op("Sub", whole, zero_point)), rows)

    def _growth(self, axis: int) -> Size:
        """What to add at the end of one axis of the unpadded result."""
        if self.output_size is None:
            return self.output_padding[axis] - self.padding[axis]
        stride, span = self.stride[axis], self.dilation[axis] * (self.kernel[axis] - 1) + 1
        strided = Arithmetic("mul", Dim(self.inputs[0], axis - self.rank), stride)
        full = Arithmetic("add", strided, span - stride - self.padding[axis])
        return Arithmetic("sub", self.output_size[axis], full)


def _padded(x: torch.Tensor, margins: Sequence[tuple[int, int]]) -> torch.Tensor:
    """`F.pad` with zeros, where a crop may reach into the other side's padding."""
    amounts = [amount for pair in reversed(margins) for amount in pair]
    for part in ([max(amount, 0) for amount in amounts], [min(amount, 0) for amount in amounts]):
        x = F.pad(x, part) if any(part) else x
    return x
