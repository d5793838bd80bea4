"""A linear with a weight for each group or expert."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fxquant.program.checks import Checker
from fxquant.program.frame import Frame
from fxquant.program.nan_masks import Mask, Reach, any_along
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.sizes import Shape, Shapes
from fxquant.steps.weighted import Matrix, Weighted
from fxquant.steps.weights import Weight

__all__ = ["StackedLinear"]


@dataclass(frozen=True, kw_only=True)
class StackedLinear(Weighted):
    """`einsum("...gi,goi->...go")`, between two permutations. The weight's rows go group by group.

    An input with one group meets every weight. So does one that lacks its first axis.
    """

    weight: Weight
    groups: int
    axes: tuple[int, ...]
    """The input's, in the order `...gi`."""
    order: tuple[int, ...]
    """For each axis of the output, the axis of `...go` that it is."""

    input_counts = range(1, 2)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.weight,)

    def macs(self, shapes: Shapes) -> int:
        return math.prod(shapes[self.output]) * self.weight.shape[1]

    def check_fields(self, check: Checker) -> None:
        Matrix(self.weight).check(check, self.weight.shape, self.input_qmax)
        check.require(self.groups > 1 and self.weight.shape[0] % self.groups == 0, "its groups do not fit")
        are_orders = sorted(self.axes) == sorted(self.order) == list(range(len(self.axes)))
        check.require(are_orders and len(self.axes) >= 2, "its axes are not in any order")
        self.check_gain(check)

    def full_shape(self, shape: Shape) -> Shape:
        """The input's, with all its axes."""
        return (1, *shape) if len(shape) + 1 == len(self.axes) and self.axes[-2] == 0 else shape

    def output_shape(self, shapes: Shapes) -> Shape:
        shape, (outputs, inputs) = self.full_shape(shapes[self.inputs[0]]), self.weight.shape
        if len(shape) != len(self.axes):
            raise self.misfit(
                f"expected {len(self.axes)} dimensions, as in the example, but the shape is {shape}"
            )
        *rows, groups, width = (shape[axis] for axis in self.axes)
        if width != inputs or not (groups == self.groups or groups == 1):
            raise self.misfit(f"expected {self.groups} groups of {inputs} channels, but the shape is {shape}")
        result = (*rows, self.groups, outputs // self.groups)
        return tuple(result[axis] for axis in self.order)

    def run_portable(self, frame: Frame) -> torch.Tensor:
        x = frame.real(self.inputs[0])
        x = self.gained(frame.constants, x.reshape(self.full_shape(tuple(x.shape))).permute(self.axes))
        product = Matrix(self.weight).portable(frame.constants, self.input_qmax, self.groups)
        y = product(x.reshape(-1, *x.shape[-2:]).transpose(0, 1)).transpose(0, 1)
        return y.reshape(*x.shape[:-2], *y.shape[1:]).permute(self.order)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        rows = any_along(mask.reshape(self.full_shape(mask.shape)).transpose(self.axes), -1)
        return np.transpose(rows, self.order)

    def write_onnx(self, w: StepWriter) -> str:
        """A float product of the rounded rows and the dequantized weight."""
        x, rank = w.real(self.inputs[0]), len(self.axes)
        x = x if w.rank(self.inputs[0]) == rank else w.op("Unsqueeze", x, [0])
        weight = w.op("Reshape", Matrix(self.weight).write_onnx(w), [self.groups, -1, self.weight.shape[1]])
        x = self.write_gained(w, w.op("Transpose", x, perm=list(self.axes)))
        # MatMul takes the groups before the rows, and needs one axis of those.
        x = w.op("Unsqueeze", self.write_rounded_rows(w, x), [0])
        swap = [*range(rank - 2), rank - 1, rank - 2, rank]
        y = w.op("MatMul", w.op("Transpose", x, perm=swap), w.op("Transpose", weight, perm=[0, 2, 1]))
        return w.op("Transpose", w.op("Squeeze", w.op("Transpose", y, perm=swap), [0]), perm=list(self.order))
