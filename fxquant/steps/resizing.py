"""Resizing and pixel shuffle.

ONNX's Resize picks other sources than torch where the ratio is inexact; those cases use Gather.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from fxquant.program import formulas
from fxquant.program.checks import LARGEST, Checker
from fxquant.program.formats import along
from fxquant.program.frame import MATH, Frame
from fxquant.program.mixing import Mixing, sliding
from fxquant.program.nan_masks import Mask, Reach
from fxquant.program.onnx.nodes import DOUBLE, FLOAT, INT64
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Unary
from fxquant.program.shapes import image_shape, with_lengths
from fxquant.program.sizes import Arithmetic, Dim, Shape, Shapes, Size, evaluate

__all__ = ["Bicubic", "Interpolate", "PixelShuffle", "Upsample"]

_SMALL_OUTPUT = 128
"""The greatest height plus width for which torch resizes any layout pixel by pixel."""


@dataclass(frozen=True, kw_only=True)
class _Resize(Unary, abstract=True):
    """`F.interpolate`, by `size` or by `scale_factor`."""

    size: tuple[Size, ...] | None = None
    scale_factor: tuple[float, ...] | None = None

    @property
    def rank(self) -> int:
        return len(self.size or self.scale_factor or ())

    @property
    def mixing(self) -> Mixing:
        return sliding(self.rank)

    def lengths(self, shapes: Shapes) -> list[tuple[int, int]]:
        """Of each spatial axis, before and after."""
        return list(zip(shapes[self.source][2:], shapes[self.output][2:], strict=True))

    def check_fields(self, check: Checker) -> None:
        check.require((self.size is None) != (self.scale_factor is None), "it needs a size or a factor")
        check.require(1 <= self.rank <= 3, "it needs 1 to 3 axes")
        check.require(all(0 < f <= LARGEST for f in self.scale_factor or ()), "its factor is out of range")

    def output_shape(self, shapes: Shapes) -> Shape:
        shape = image_shape(self, shapes, self.rank)
        if len(shape) != self.rank + 2:
            raise self.misfit(f"expected {self.rank + 2} dimensions, but the shape is {shape}")
        if self.size is not None:
            return with_lengths(self, shape, [evaluate(size, shapes) for size in self.size])
        factors = zip(shape[2:], self.scale_factor or (), strict=True)
        lengths = [n * int(f) if f == int(f) else math.floor(n * f) for n, f in factors]
        return with_lengths(self, shape, lengths)

    def _write_lengths(self, w: StepWriter, axis: int) -> tuple[str, str]:
        n = w.float_length(Dim(self.source, axis))
        if self.scale_factor is None:
            return n, w.float_length((self.size or ())[axis - 2])
        # A little more, so that float32 does not fall short of a product that is whole in float64.
        return n, w.op("Floor", w.op("Mul", n, self.scale_factor[axis - 2] * (1 + 2**-22)))

    def _write_ratio(self, w: StepWriter, axis: int, n: str, m: str, simple: tuple[str, ...]) -> str:
        """torch goes by the scale factor, unless `m` is one of the `simple` lengths."""
        by_lengths = w.op("Div", n, m)
        ratio = by_lengths if self.scale_factor is None else w.constant(1 / self.scale_factor[axis - 2])
        for length in () if self.scale_factor is None else simple:
            ratio = w.op("Where", w.op("Equal", m, length), by_lengths, ratio)
        return ratio


class NearestRule(NamedTuple):
    """Output `i` copies input `floor(float32((i + shift) * ratio - lag) + lag)`, or else the last one.

    The product is not rounded, as in a fused multiply-add; the sum is float32.
    """

    ratios: list[float]
    """One for each spatial axis, to be rounded to float32."""
    shift: float
    lag: float


@dataclass(frozen=True, kw_only=True)
class Upsample(_Resize):
    """By nearest neighbours."""

    exact: bool = False
    """Mode "nearest-exact"."""

    depends_on_layout = True

    def rule(self, shapes: Shapes, channels_last: bool) -> NearestRule:
        """The sources that torch picks on a CPU. `channels_last` is the layout that its input would have.

        torch has two kernels, which disagree. One copies whole pixels: it takes channels-last inputs of more than
        three channels, and small 2-D outputs. It ignores the scale factor of mode "nearest" where a length stays
        or doubles. The other always goes by the factor, and takes half a pixel off before it rounds.
        """
        _, channels, *after = shapes[self.output]
        is_small = self.rank == 2 and sum(after) <= _SMALL_OUTPUT
        by_pixel = is_small or (channels_last and self.rank > 1 and channels > 3)
        ratios = []
        for axis, (n, m) in enumerate(self.lengths(shapes)):
            if self.scale_factor is None or (by_pixel and not self.exact and m in (n, 2 * n)):
                ratios.append(n / m)
            else:
                ratios.append(1 / self.scale_factor[axis])
        shift = self.exact / 2
        return NearestRule(ratios, shift, 0.0 if by_pixel else shift)

    def _sources(self, call: Frame | Reach) -> list[np.ndarray]:
        """Per spatial axis, the input that each output copies."""
        ratios, shift, lag = self.rule(call.shapes, self.source in call.channels_last)
        sources = []
        for ratio, (n, m) in zip(ratios, self.lengths(call.shapes), strict=True):
            places = (np.arange(m, dtype=np.float32) + shift).astype(np.float64)
            positions = (places * float(np.float32(ratio)) - lag).astype(np.float32) + lag
            sources.append(np.minimum(positions.astype(np.int64), n - 1))
        return sources

    def run_portable(self, frame: Frame) -> torch.Tensor:
        x = frame.real(self.source)
        for axis, sources in enumerate(self._sources(frame), 2):
            x = x.index_select(axis, torch.from_numpy(sources).to(x.device))
        return x

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        for axis, sources in enumerate(self._sources(reach), 2):
            mask = mask.take(sources, axis) if mask.shape[axis] > 1 else mask
        return mask

    def write_onnx(self, w: StepWriter) -> str:
        w.absorb_gain(self)
        x = w.real(self.source)
        if self.scale_factor is not None and all(factor in (1, 2, 4, 8) for factor in self.scale_factor):
            mapping = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return w.op("Resize", x, None, [1.0, 1.0, *map(float, self.scale_factor)], **mapping)
        lengths = [self._write_lengths(w, axis) for axis in range(2, self.rank + 2)]
        by_pixel = self._copies_pixels(w, [m for _, m in lengths])
        for axis, (n, m) in enumerate(lengths, 2):
            outputs, ratio = w.op("Range", 0.0, m, 1.0), self._write_ratio(w, axis, n, m, ())
            if self.exact:
                centres = w.op("Add", outputs, 0.5)
                # The other kernel takes the half off again in a fused multiply-add, which float64 stands in for.
                wide = [w.op("Cast", value, to=DOUBLE) for value in (centres, ratio, 0.5)]
                lagging = w.op("Cast", w.op("Sub", w.op("Mul", *wide[:2]), wide[2]), to=FLOAT)
                places = w.op("Where", by_pixel, w.op("Mul", centres, ratio), w.op("Add", lagging, 0.5))
            else:
                simple = self._write_ratio(w, axis, n, m, (n, w.op("Add", n, n)))
                places = w.op("Mul", outputs, w.op("Where", by_pixel, simple, ratio))
            x = _picked(w, x, places, n, axis)
        return x

    def _copies_pixels(self, w: StepWriter, lengths: list[str]) -> str:
        """Whether torch would take the first of the two kernels that `rule` describes."""
        if w.program.channels_last and self.rank > 1 and w.example_shape(self.output)[1] > 3:
            return w.constant(True)
        if self.rank != 2:
            return w.constant(False)
        return w.op("LessOrEqual", w.op("Add", *lengths), float(_SMALL_OUTPUT))


@dataclass(frozen=True, kw_only=True)
class _Blend(_Resize, abstract=True):
    """A resize that weighs the inputs around each output."""

    align_corners: bool = False

    keeps_same_length: ClassVar[bool]
    """Whether torch copies along an axis whose length stays, whatever the scale factor."""

    def ratios(self, shapes: Shapes) -> list[float]:
        """Per spatial axis, the distance in the input between neighbouring outputs."""
        ratios = []
        for axis, (n, m) in enumerate(self.lengths(shapes)):
            if self.align_corners:
                ratios.append((n - 1) / max(m - 1, 1))
            else:
                is_copied = self.keeps_same_length and n == m
                ratios.append(
                    n / m if self.scale_factor is None or is_copied else 1 / self.scale_factor[axis]
                )
        return ratios

    def _write_resize(self, w: StepWriter, x: str, mode: str) -> str | None:
        """ONNX's Resize, if that finds the same positions as torch."""
        if not (self.align_corners or all(factor == int(factor) for factor in self.scale_factor or ())):
            return None
        lengths = (w.op("Unsqueeze", self._write_lengths(w, axis + 2)[1], [0]) for axis in range(self.rank))
        kept = Dim(self.source, 0), Dim(self.source, 1)
        sizes = w.lengths([*kept, *(w.op("Cast", m, to=INT64) for m in lengths)])
        mapping = "align_corners" if self.align_corners else "half_pixel"
        return w.op("Resize", x, None, None, sizes, mode=mode, coordinate_transformation_mode=mapping)

    def _write_positions(self, w: StepWriter, axis: int) -> tuple[str, str]:
        """The input's length, and where each output lies in it."""
        n, m = self._write_lengths(w, axis)
        if self.align_corners:
            gap = w.op("Div", w.op("Sub", n, 1.0), w.op("Max", w.op("Sub", m, 1.0), 1.0))
            return n, w.op("Mul", w.op("Range", 0.0, m, 1.0), gap)
        ratio = self._write_ratio(w, axis, n, m, (n,) * self.keeps_same_length)
        return n, w.op("Sub", w.op("Mul", w.op("Add", w.op("Range", 0.0, m, 1.0), 0.5), ratio), 0.5)


@dataclass(frozen=True, kw_only=True)
class Interpolate(_Blend):
    """Linear, bilinear or trilinear."""

    keeps_same_length = True

    def _neighbours(self, shapes: Shapes) -> list[tuple[torch.Tensor, ...]]:
        """Per spatial axis, the inputs before and after each output, and the second one's weight."""
        axes: list[tuple[torch.Tensor, ...]] = []
        for ratio, (n, m) in zip(self.ratios(shapes), self.lengths(shapes), strict=True):
            places, shift = torch.arange(m, device="cpu").float(), 0.0 if self.align_corners else 0.5
            position = formulas.source_position(MATH, places, ratio, shift, float(n - 1))
            before = position.long().clamp_max(n - 1)
            # Where a length stays, torch reads no neighbour, whose NaN a weight of zero would let through.
            axes.append((before, (before + (n != m)).clamp_max(n - 1), position - before.float()))
        return axes

    def run_portable(self, frame: Frame) -> torch.Tensor:
        x = frame.real(self.source)
        for axis, neighbours in reversed(list(enumerate(self._neighbours(frame.shapes), 2))):
            before, after, weight = (part.to(x.device) for part in neighbours)
            weight = along(weight, x.dim() - axis - 1)
            first, second = x.index_select(axis, before), x.index_select(axis, after)
            x = formulas.blend(first, second, 1.0 - weight, weight)
        return x

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        for axis, (before, after, _) in enumerate(self._neighbours(reach.shapes), 2):
            if mask.shape[axis] > 1:
                mask = mask.take(before.numpy(), axis) | mask.take(after.numpy(), axis)
        return mask

    def write_onnx(self, w: StepWriter) -> str:
        w.absorb_gain(self)
        x, rank = w.real(self.source), self.rank + 2
        if resized := self._write_resize(w, x, "linear"):
            return resized
        for axis in range(2, rank):
            n, positions = self._write_positions(w, axis)
            places = w.op("Relu", positions)
            first = w.op("Floor", places)
            share = w.op("Reshape", w.op("Sub", places, first), [-1, *[1] * (rank - axis - 1)])
            before, after = (_picked(w, x, at, n, axis) for at in (places, w.op("Add", first, 1.0)))
            x = w.op("Add", before, w.op("Mul", w.op("Sub", after, before), share))
        return x


@dataclass(frozen=True, kw_only=True)
class Bicubic(_Blend):
    keeps_same_length = False

    def check_fields(self, check: Checker) -> None:
        super().check_fields(check)
        check.require(self.rank == 2, "it needs 2 axes")

    def _taps(self, shapes: Shapes) -> list[tuple[torch.Tensor, list[torch.Tensor]]]:
        """Per spatial axis, the four inputs of each output, and their weights."""
        axes, shift = [], 0.0 if self.align_corners else 0.5
        for ratio, (n, m) in zip(self.ratios(shapes), self.lengths(shapes), strict=True):
            first, weights = formulas.cubic_taps(MATH, torch.arange(m, device="cpu").float(), ratio, shift)
            axes.append(((first.long() + torch.arange(4, device="cpu")[:, None]).clamp(0, n - 1), weights))
        return axes

    def run_portable(self, frame: Frame) -> torch.Tensor:
        x = frame.real(self.source)
        for axis, (taps, weights) in reversed(list(enumerate(self._taps(frame.shapes), 2))):
            fours = [x.index_select(axis, tap) for tap in taps.to(x.device)]
            x = formulas.weighted_sum(fours, [along(weight.to(x.device), 3 - axis) for weight in weights])
        return x

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        for axis, (taps, _) in enumerate(self._taps(reach.shapes), 2):
            if mask.shape[axis] > 1:
                mask = np.logical_or.reduce(mask.take(taps.numpy(), axis), axis)
        return mask

    def write_onnx(self, w: StepWriter) -> str:
        w.absorb_gain(self)
        x = w.fenced(
            w.real(self.source)
        )  # Its results overshoot the input's grid, on which OpenVINO would keep them.
        # TensorRT has no cubic Resize, and ONNX Runtime none with the channels last, as its integer convs put them.
        has_resize = not (w.dialect.symmetric or w.dialect.rounds_sums)
        if has_resize and (resized := self._write_resize(w, x, "cubic")):
            return resized
        for axis in (3, 2):
            n, places = self._write_positions(w, axis)
            before, terms = w.op("Floor", places), []
            share = w.op("Reshape", w.op("Sub", places, before), [-1, *[1] * (3 - axis)])
            for shift, (leading, *coefficients) in enumerate(formulas.CUBIC, -1):
                weight = w.constant(leading)
                for coefficient in coefficients:
                    weight = w.op("Add", w.op("Mul", weight, share), coefficient)
                tap = _picked(w, x, w.op("Relu", w.op("Add", before, float(shift))), n, axis)
                terms.append(w.op("Mul", tap, weight))
            x = w.op("Sum", *terms)
        return x


@dataclass(frozen=True, kw_only=True)
class PixelShuffle(Unary):
    """Each `factor ** 2` channels become one, with a square of pixels for each of theirs."""

    factor: int
    inverse: bool = False
    """Pixel unshuffle."""

    mixing = Mixing((-3, -2, -1))

    def check_fields(self, check: Checker) -> None:
        check.lengths("factor", (self.factor,), 1, 1)

    def output_shape(self, shapes: Shapes) -> Shape:
        shape, r = shapes[self.source], self.factor
        if len(shape) < 3 or (shape[-2] % r + shape[-1] % r if self.inverse else shape[-3] % r**2) != 0:
            raise self.misfit(f"a tensor of shape {shape} cannot be shuffled by a factor of {r}")
        *batch, channels, height, width = shape
        if self.inverse:
            return (*batch, channels * r**2, height // r, width // r)
        return (*batch, channels // r**2, height * r, width * r)

    def _apply(self, x: torch.Tensor) -> torch.Tensor:
        return (F.pixel_unshuffle if self.inverse else F.pixel_shuffle)(x.contiguous(), self.factor)

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return self._apply(frame.real(self.source))

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        channels, *sides = reach.shapes[self.source][-3:]
        if mask.shape[-3] == 1 and not self.inverse:  # as after a conv: one square stands for all channels
            channels = self.factor**2
        return self._apply(torch.tensor(mask).expand(*mask.shape[:-3], channels, *sides)).numpy()

    def write_onnx(self, w: StepWriter) -> str:
        """As a reshape, since DepthToSpace takes only four axes, and SpaceToDepth orders channels otherwise."""
        r, rank = self.factor, w.rank(self.source) - 3
        batch: list[Size] = [Dim(self.source, axis) for axis in range(rank)]
        channels = Arithmetic("mul" if self.inverse else "floordiv", Dim(self.source, -3), r**2)
        height, width = (
            Arithmetic("floordiv" if self.inverse else "mul", Dim(self.source, axis), r) for axis in (-2, -1)
        )
        parts: list[Size] = [channels, r, r, Dim(self.source, -2), Dim(self.source, -1)]
        if self.inverse:
            parts = [Dim(self.source, -3), height, r, width, r]
        order = (0, 2, 4, 1, 3) if self.inverse else (0, 3, 1, 4, 2)
        x = w.op("Reshape", w.real(self.source), w.lengths([*batch, *parts]))
        x = w.op("Transpose", x, perm=[*range(rank), *(rank + axis for axis in order)])
        return w.op("Reshape", x, w.lengths([*batch, channels, height, width]))


def _picked(w: StepWriter, x: str, places: str, n: str, axis: int) -> str:
    return w.op("Gather", x, w.op("Cast", w.op("Min", places, w.op("Sub", n, 1.0)), to=INT64), axis=axis)
