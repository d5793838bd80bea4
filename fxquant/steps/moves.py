"""Concatenation, padding and rolling."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F

from fxquant.program.checks import LARGEST, Checker
from fxquant.program.frame import Frame
from fxquant.program.mixing import Mixing, sliding
from fxquant.program.nan_masks import Mask, Reach, shifted, spread, with_length
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Step, Unary
from fxquant.program.shapes import image_shape, normal_axis, with_lengths
from fxquant.program.sizes import Arithmetic, Dim, Shape, Shapes, Size, evaluate

__all__ = ["Cat", "Pad", "Roll"]


@dataclass(frozen=True, kw_only=True)
class Cat(Step):
    axis: int

    @property
    def mixing(self) -> Mixing:
        return Mixing((self.axis,))

    def output_shape(self, shapes: Shapes) -> Shape:
        # torch lets a one-dimensional empty tensor join anything.
        parts = [shapes[name] for name in self.inputs if shapes[name] != (0,)] or [(0,)]
        axis = normal_axis(self, self.axis, parts[0])
        before, after = parts[0][:axis], parts[0][axis + 1 :]
        if any(len(p) != len(parts[0]) or (p[:axis], p[axis + 1 :]) != (before, after) for p in parts):
            raise self.misfit(f"shapes {parts} cannot be joined on axis {self.axis}")
        return (*before, sum(part[axis] for part in parts), *after)

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return torch.cat([frame.real(name) for name in self.inputs], self.axis)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        masks = [reach.of(name) for name in self.inputs]
        common = np.broadcast_shapes(*(with_length(mask.shape, self.axis, 1) for mask in masks))
        shapes = (with_length(common, self.axis, reach.shapes[name][self.axis]) for name in self.inputs)
        return np.concatenate(list(map(np.broadcast_to, masks, shapes)), self.axis)

    def write_onnx(self, w: StepWriter) -> str:
        w.absorb_gain(self, mixed_axes=())  # each part takes its own piece of the gain
        rank = w.rank(self.output)
        axis = self.axis % rank - rank
        parts = [name for name in self.inputs if w.rank(name) == rank]  # not torch's bare empties
        gains = [w.gain] * len(parts)
        if w.gain.dim() == -axis:
            gains = list(w.gain.split([w.example_shape(name)[axis] for name in parts]))
        return w.op("Concat", *map(w.real, parts, gains), axis=axis + rank)


@dataclass(frozen=True, kw_only=True)
class Pad(Unary):
    amounts: tuple[Size, ...]
    """In `F.pad`'s order: last axis first."""
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant"
    value: float = 0.0

    @property
    def mixing(self) -> Mixing:
        return sliding(len(self.pairs))

    @property
    def pairs(self) -> list[tuple[Size, Size]]:
        """The amounts before and after each padded axis, first axis first."""
        return list(zip(self.amounts[0::2], self.amounts[1::2], strict=True))[::-1]

    def margins(self, shapes: Shapes) -> list[tuple[int, int]]:
        """`pairs` in one call, for every axis of the input."""
        pairs = [(evaluate(before, shapes), evaluate(after, shapes)) for before, after in self.pairs]
        return [(0, 0)] * (len(shapes[self.source]) - len(pairs)) + pairs

    def check_fields(self, check: Checker) -> None:
        check.lengths("padding", self.amounts, len(self.amounts) // 2 * 2, -LARGEST)
        check.require(self.mode == "constant" or len(self.amounts) in (2, 4, 6), "it pads too many axes")

    def output_shape(self, shapes: Shapes) -> Shape:
        rank = len(self.pairs)
        shape = shapes[self.source] if self.mode == "constant" else image_shape(self, shapes, rank)
        if rank > len(shape):
            raise self.misfit(f"cannot pad {rank} axes of a tensor of shape {shape}")
        lengths = []
        for n, (before, after) in zip(shape, self.margins(shapes), strict=True):
            widest = {"reflect": n - 1, "circular": n}.get(self.mode)
            too_wide = widest is not None and (before > widest or after > widest)
            if too_wide or n + before < 0 or n + after < 0 or n + before + after < 0:
                raise self.misfit(f"{self.mode} padding of {(before, after)} does not fit the shape {shape}")
            lengths.append(n + before + after)
        return tuple(lengths) if self.mode == "constant" else with_lengths(self, shape, lengths[-rank:])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        amounts = [evaluate(amount, frame.shapes) for amount in self.amounts]
        value = self.value if self.mode == "constant" else None
        return F.pad(frame.real(self.source), amounts, self.mode, value)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        lengths = reach.shapes[self.source]
        for axis, (before, after) in enumerate(self.margins(reach.shapes)):
            if self.mode == "constant":
                mask = spread(mask, axis, lengths[axis], shifted, before, before + lengths[axis] + after)
            elif (before or after) and mask.shape[axis] > 1:
                places = torch.arange(lengths[axis], dtype=torch.float64, device="cpu")
                mask = mask.take(F.pad(places[None], (before, after), self.mode)[0].long().numpy(), axis)
        return mask

    def write_onnx(self, w: StepWriter) -> str:
        if self.value == 0:
            w.absorb_gain(self)
        source, rank = self.source, w.rank(self.output)
        if self.mode != "constant":
            return w.padded(w.real(source), rank, self.pairs, self.mode)
        if self.value == 0:
            return w.real(source, zeros=self.pairs)
        x = w.fenced(w.real(source)) if source in w.program.formats else w.real(source)
        return w.padded(x, rank, self.pairs, fill=float(self.value))


@dataclass(frozen=True, kw_only=True)
class Roll(Unary):
    shifts: tuple[Size, ...]
    axes: tuple[int, ...]

    @property
    def mixing(self) -> Mixing:
        return Mixing(self.axes, layout="contiguous")

    def check_fields(self, check: Checker) -> None:
        check.require(self.axes, "it has no axes")
        check.lengths("shifts", self.shifts, len(self.axes), -LARGEST)

    def amounts(self, shapes: Shapes) -> list[int]:
        """For every axis, how many of its last elements come first."""
        shape, amounts = shapes[self.source], [0] * len(shapes[self.source])
        for shift, axis in zip(self.shifts, self.axes, strict=True):
            amounts[axis] = (amounts[axis] + evaluate(shift, shapes)) % max(shape[axis], 1)
        return amounts

    def output_shape(self, shapes: Shapes) -> Shape:
        for axis in self.axes:
            normal_axis(self, axis, shapes[self.source])
        return shapes[self.source]

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return frame.real(self.source).roll(
            [evaluate(shift, frame.shapes) for shift in self.shifts], self.axes
        )

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return np.roll(mask, self.amounts(reach.shapes), tuple(range(mask.ndim)))

    def write_onnx(self, w: StepWriter) -> str:
        w.absorb_gain(self)
        x = w.real(self.source)
        for shift, axis in zip(self.shifts, self.axes, strict=True):
            axis %= w.rank(self.source)
            length = Dim(self.source, axis)
            cut = w.lengths([Arithmetic("mod", Arithmetic("sub", 0, shift), length)])
            ends = w.op("Slice", x, cut, w.lengths([length]), [axis]), w.op("Slice", x, [0], cut, [axis])
            x = w.op("Concat", *ends, axis=axis)
        return x
