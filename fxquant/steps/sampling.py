"""Reading an image at the places that a grid gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F

from fxquant.program import formulas
from fxquant.program.frame import MATH, Frame
from fxquant.program.mixing import UNKNOWN
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Step
from fxquant.program.sizes import Shape, Shapes

__all__ = ["GridSample"]

FARTHEST = 2.0**30
"""Coordinates beyond this, and NaN, are left to torch's own op, which has its own ways with them."""


class Tap(NamedTuple):
    """One of the inputs that a point reads along one axis."""

    place: Any
    """A whole float. It may lie outside the axis, where the image is zero."""
    weight: Any


class Sampling(NamedTuple):
    """The formulas of `F.grid_sample`, for tensors and for generated code."""

    mode: str
    padding: str
    align_corners: bool

    def taps(self, m: formulas.Math, coordinate: Any, length: Any) -> list[Tap]:
        """A coordinate runs from -1 to 1 along the axis, whose `length` is a float."""
        if self.align_corners:
            position = (coordinate + 1.0) * ((length - 1.0) * 0.5)
        else:
            position = (coordinate + 1.0) * (length * 0.5) - 0.5
        if self.mode == "bicubic":
            first = formulas.floor(m, position)
            weights = enumerate(formulas.cubic_weights(position - first), -1)
            return [Tap(self._padded(m, first + float(shift), length), weight) for shift, weight in weights]
        position = self._padded(m, position, length)
        if self.mode == "nearest":
            return [Tap(m.round(position), None)]
        first = formulas.floor(m, position)
        share = position - first
        return [Tap(first, 1.0 - share), Tap(first + 1.0, share)]

    def _padded(self, m: formulas.Math, position: Any, length: Any) -> Any:
        if self.padding == "zeros":
            return position
        if self.padding == "reflection":
            # The mirrors stand at the outer pixels' centres, or else at their edges.
            start, span = (0.0, length - 1.0) if self.align_corners else (-0.5, length)
            period, distance = m.maximum(span * 2.0, 1.0), m.absolute(position - start)
            rest = distance - formulas.floor(m, m.divide(distance, period)) * period
            position = m.minimum(rest, period - rest) + start
        return formulas.clamp(m, position, 0.0, length - 1.0)


def blended(weights: Sequence[Sequence[Any]], read: Callable[[tuple[int, ...]], Any]) -> Any:
    """The weighted sum over all corners, one axis at a time. `read` takes the number of a tap on each axis."""

    def along(chosen: tuple[int, ...]) -> Any:
        if len(chosen) == len(weights):
            return read(chosen)
        own = weights[len(chosen)]
        if len(own) == 1:
            return along((*chosen, 0))
        return formulas.weighted_sum([along((*chosen, tap)) for tap in range(len(own))], own)

    return along(())


@dataclass(frozen=True, kw_only=True)
class GridSample(Step):
    """The inputs are an image or a volume, and the grid.

    The grid's values decide where a NaN goes, so there is no `nan_mask`.
    """

    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear"
    padding: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    mixing = UNKNOWN

    @property
    def input_counts(self) -> range:
        return range(2, 3)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.mode, self.padding, self.align_corners)

    def output_shape(self, shapes: Shapes) -> Shape:
        image, grid = (shapes[name] for name in self.inputs)
        ranks = (4,) if self.mode == "bicubic" else (4, 5)
        fits = len(image) == len(grid) in ranks and grid[0] == image[0] and grid[-1] == len(image) - 2
        if not fits or any(length == 0 for length in image[2:]):
            raise self.misfit(f"an input of shape {image} cannot be sampled on a grid of shape {grid}")
        return (*image[:2], *grid[1:-1])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        image, grid = map(frame.real, self.inputs)
        is_tame = (grid.abs() <= FARTHEST).all(-1, keepdim=True)
        coordinates = grid.where(is_tame, 0.0).flatten(1, -2)[:, None].unbind(-1)[::-1]
        lengths, pixels = image.shape[2:], image.flatten(2)
        axes = [
            self.sampling.taps(MATH, x, grid.new_tensor(n)) for x, n in zip(coordinates, lengths, strict=True)
        ]

        def read(corner: tuple[int, ...]) -> torch.Tensor:
            index: Any = 0
            is_inside: Any = True
            for taps, tap, length in zip(axes, corner, lengths, strict=True):
                place = taps[tap].place.clamp(-1, length).long()
                index, is_inside = index * length + place, is_inside & (place >= 0) & (place < length)
            return pixels.gather(2, (index * is_inside).expand(-1, image.shape[1], -1)).where(is_inside, 0.0)

        result = blended([[tap.weight for tap in taps] for taps in axes], read).unflatten(2, grid.shape[1:-1])
        if grid.is_meta or is_tame.all():
            return result
        return result.where(is_tame.movedim(-1, 1), F.grid_sample(image, grid, *self.sampling))

    def write_onnx(self, w: StepWriter) -> str:
        mode = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}[self.mode]
        settings = {"mode": mode, "padding_mode": self.padding, "align_corners": int(self.align_corners)}
        return w.op("GridSample", *map(w.real, self.inputs), **settings)
