"""Steps that torch does as views: reshapes, permutations and slices."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fxquant.program.checks import Checker
from fxquant.program.frame import Frame
from fxquant.program.mixing import Mixing
from fxquant.program.nan_masks import Mask, Reach, part
from fxquant.program.onnx.nodes import END
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Unary
from fxquant.program.shapes import broadcast, normal_axis
from fxquant.program.sizes import Dim, Shape, Shapes, Size, evaluate

__all__ = [
    "Expand",
    "Flatten",
    "Permute",
    "Regroup",
    "Reorder",
    "Reshape",
    "Select",
    "Slice",
    "Transpose",
    "ViewStep",
]


@dataclass(frozen=True, kw_only=True)
class ViewStep(Unary, abstract=True):
    def axis_after(self, axis: int, shapes: Shapes) -> int | None:
        """The axis of the output that one of the input becomes, if it stays whole. Both count from the end."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Regroup(ViewStep, abstract=True):
    """The same elements in the same order, in another shape."""

    def axis_after(self, axis: int, shapes: Shapes) -> int | None:
        before, after = shapes[self.source], shapes[self.output]
        place = math.prod(before[:axis]), before[axis]
        axes = range(-len(after), 0)
        return next((new for new in axes if (math.prod(after[:new]), after[new]) == place), None)

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return frame.real(self.source).reshape(frame.shapes[self.output])

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        """Axes are regrouped within runs of equal size. A run along which nothing varies stays of length 1."""
        old = list(zip(reach.shapes[self.source], mask.shape, strict=True))
        new = list(reach.shapes[self.output])
        before: list[int] = []
        after: list[int] = []
        while old and new:
            sources, targets = [old.pop(0)], [new.pop(0)]
            while (size := math.prod(length for length, _ in sources)) != math.prod(targets):
                if size < math.prod(targets):
                    sources.append(old.pop(0))
                else:
                    targets.append(new.pop(0))
            varies = any(kept > 1 for _, kept in sources)
            before += [length if varies else 1 for length, _ in sources]
            after += targets if varies else [1] * len(targets)
        return np.broadcast_to(mask, before + [1] * len(old)).reshape(after + new)


@dataclass(frozen=True, kw_only=True)
class Expand(ViewStep):
    shape: tuple[Size, ...]

    def axis_after(self, axis: int, shapes: Shapes) -> int | None:
        return axis if shapes[self.source][axis] == shapes[self.output][axis] else None

    def output_shape(self, shapes: Shapes) -> Shape:
        shape = tuple(evaluate(size, shapes) for size in self.shape)
        if any(n < 0 for n in shape) or broadcast(self, shapes[self.source], shape) != shape:
            raise self.misfit(f"a tensor of shape {shapes[self.source]} cannot be expanded to {shape}")
        return shape

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return frame.real(self.source).expand(frame.shapes[self.output])

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return mask.reshape((1,) * (len(self.shape) - mask.ndim) + mask.shape)

    def write_onnx(self, w: StepWriter) -> str:
        return w.op("Expand", w.real(self.source), w.lengths(self.shape))


@dataclass(frozen=True, kw_only=True)
class Reshape(Regroup):
    shape: tuple[Size, ...]
    """May hold one -1."""

    def output_shape(self, shapes: Shapes) -> Shape:
        wanted = [evaluate(size, shapes) for size in self.shape]
        count, lengths = math.prod(shapes[self.source]), list(wanted)
        free = [i for i, n in enumerate(wanted) if n == -1]
        known = math.prod(n for n in wanted if n != -1)
        if len(free) == 1 and known > 0:
            lengths[free[0]] = count // known
        if any(n < 0 for n in lengths) or math.prod(lengths) != count:
            raise self.misfit(f"a tensor of shape {shapes[self.source]} cannot be viewed as {tuple(wanted)}")
        return tuple(lengths)

    def write_onnx(self, w: StepWriter) -> str:
        allows_zero = int(-1 not in self.shape)
        return w.op("Reshape", w.real(self.source), w.lengths(self.shape), allowzero=allows_zero)


@dataclass(frozen=True, kw_only=True)
class Flatten(Regroup):
    start: int = 0
    end: int = -1

    def output_shape(self, shapes: Shapes) -> Shape:
        shape = shapes[self.source] or (1,)
        start, stop = normal_axis(self, self.start, shape), normal_axis(self, self.end, shape) + 1
        if start >= stop:
            raise self.misfit(f"cannot flatten axes {self.start} to {self.end} of the shape {shape}")
        return (*shape[:start], math.prod(shape[start:stop]), *shape[stop:])

    def write_onnx(self, w: StepWriter) -> str:
        rank = max(w.rank(self.source), 1)
        start, end = self.start % rank, self.end % rank
        if (start, end) == (1, rank - 1):
            return w.op("Flatten", w.real(self.source))
        shape: list[Size] = [*[0] * start, -1, *(Dim(self.source, axis) for axis in range(end + 1, rank))]
        return w.op("Reshape", w.real(self.source), w.lengths(shape))


@dataclass(frozen=True, kw_only=True)
class Reorder(ViewStep, abstract=True):
    """The same axes in another order."""

    def order(self, shape: Shape) -> list[int]:
        """For each axis of the output, the axis of the input that it is."""
        raise NotImplementedError

    def axis_after(self, axis: int, shapes: Shapes) -> int:
        order = self.order(shapes[self.source])
        return order.index(axis + len(order)) - len(order)

    def output_shape(self, shapes: Shapes) -> Shape:
        return tuple(shapes[self.source][axis] for axis in self.order(shapes[self.source]))

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return frame.real(self.source).permute(self.order(frame.shapes[self.source]))

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return mask.transpose(self.order(mask.shape))

    def write_onnx(self, w: StepWriter) -> str:
        return w.op("Transpose", w.real(self.source), perm=self.order(w.example_shape(self.source)))


@dataclass(frozen=True, kw_only=True)
class Permute(Reorder):
    axes: tuple[int, ...]

    def order(self, shape: Shape) -> list[int]:
        order = [normal_axis(self, axis, shape) for axis in self.axes]
        if sorted(order) != list(range(len(shape))):
            raise self.misfit(f"{self.axes} is not an order of the axes of the shape {shape}")
        return order


@dataclass(frozen=True, kw_only=True)
class Transpose(Reorder):
    first: int
    second: int

    def order(self, shape: Shape) -> list[int]:
        first, second = normal_axis(self, self.first, shape), normal_axis(self, self.second, shape)
        return [{first: second, second: first}.get(axis, axis) for axis in range(len(shape))]


@dataclass(frozen=True, kw_only=True)
class Slice(ViewStep):
    """Python's `start:stop:step` on one axis; the step is positive."""

    axis: int
    start: Size | None = None
    stop: Size | None = None
    step: int = 1

    @property
    def mixing(self) -> Mixing:
        return Mixing((self.axis,))

    def taken(self, shapes: Shapes) -> tuple[Any, Any]:
        """The first index that it takes, and how many it takes."""
        length = shapes[self.source][self.axis]

        def bounded(index: int) -> Any:
            return torch.sym_max(index + length, 0) if index < 0 else torch.sym_min(index, length)

        start = 0 if self.start is None else bounded(evaluate(self.start, shapes))
        stop = length if self.stop is None else bounded(evaluate(self.stop, shapes))
        return start, torch.sym_max((stop - start + self.step - 1) // self.step, 0)

    def axis_after(self, axis: int, shapes: Shapes) -> int | None:
        return axis if shapes[self.source][axis] == shapes[self.output][axis] else None

    def check_fields(self, check: Checker) -> None:
        check.lengths("step", (self.step,), 1, 1)

    def output_shape(self, shapes: Shapes) -> Shape:
        shape = shapes[self.source]
        axis = normal_axis(self, self.axis, shape)
        return (*shape[:axis], self.taken(shapes)[1], *shape[axis + 1 :])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        start, count = self.taken(frame.shapes)
        return frame.real(self.source).movedim(self.axis, 0)[start :: self.step][:count].movedim(0, self.axis)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        if mask.shape[self.axis] == 1:
            return mask
        start, count = self.taken(reach.shapes)
        return part(mask, self.axis, start, start + count * self.step, self.step)

    def write_onnx(self, w: StepWriter) -> str:
        w.absorb_gain(self)
        start, stop = w.lengths([self.start or 0]), w.lengths([END if self.stop is None else self.stop])
        return w.op("Slice", w.real(self.source), start, stop, [self.axis % w.rank(self.output)], [self.step])


@dataclass(frozen=True, kw_only=True)
class Select(ViewStep):
    axis: int
    index: int

    def axis_after(self, axis: int, shapes: Shapes) -> int | None:
        rank = len(shapes[self.source])
        dropped = self.axis % rank - rank
        return None if dropped == axis else axis + (dropped > axis)

    def output_shape(self, shapes: Shapes) -> Shape:
        shape = shapes[self.source]
        axis = normal_axis(self, self.axis, shape)
        if not -shape[axis] <= self.index < shape[axis]:
            raise self.misfit(f"index {self.index} is outside axis {self.axis} of the shape {shape}")
        return (*shape[:axis], *shape[axis + 1 :])

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return frame.real(self.source).select(self.axis, self.index)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return mask.take(self.index if mask.shape[self.axis] > 1 else 0, self.axis)

    def write_onnx(self, w: StepWriter) -> str:
        # With a scalar index, OpenVINO's Gather of a value with a gain keeps the axis.
        axis = self.axis % w.rank(self.source)
        return w.op("Squeeze", w.op("Gather", w.real(self.source), [self.index], axis=axis), [axis])
