"""Products of two activations, and the fill that hides scores between two of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxquant.program.checks import FLOAT32, Checker
from fxquant.program.frame import Frame
from fxquant.program.mixing import ELEMENTWISE
from fxquant.program.nan_masks import Mask, Reach, any_along
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Step
from fxquant.program.shapes import broadcast
from fxquant.program.sizes import Shape, Shapes

__all__ = ["MaskedFill", "MatMul"]


def whole_order(last_axes: Sequence[int], rank: int) -> list[int]:
    """An order of all axes, from one of the last few."""
    leading = rank - len(last_axes)
    return [*range(leading), *(leading + axis for axis in last_axes)]


@dataclass(frozen=True, kw_only=True)
class MatMul(Step):
    """`torch.matmul` in float. For an Einstein sum, the operands are permuted before it, and the result after it."""

    orders: tuple[tuple[int, ...], ...] = ((), (), ())
    """For each of those three, an order of its last few axes. Others stay in front, however many they are."""

    input_counts = range(2, 3)

    def check_fields(self, check: Checker) -> None:
        are_orders = all(sorted(order) == list(range(len(order))) for order in self.orders)
        check.require(len(self.orders) == 3 and are_orders, f"{self.orders} are not three orders of axes")

    def _ordered(self, shape: Shape, position: int) -> Shape:
        if len(shape) < max(len(self.orders[position]), position < 2):
            raise self.misfit(f"a tensor of shape {shape} has too few axes")
        return tuple(shape[axis] for axis in whole_order(self.orders[position], len(shape)))

    def operand_shapes(self, shapes: Shapes) -> list[Shape]:
        """As they are multiplied."""
        return [self._ordered(shapes[name], position) for position, name in enumerate(self.inputs)]

    def output_shape(self, shapes: Shapes) -> Shape:
        left, right = self.operand_shapes(shapes)
        lengths = left[-1], right[-min(len(right), 2)]
        # An Einstein sum broadcasts along the axis that it sums, too.
        if lengths[0] != lengths[1] and not (self.orders[0] and 1 in lengths):
            raise self.misfit(f"matrices of shapes {left} and {right} cannot be multiplied")
        columns = right[-1:] if len(right) > 1 else ()
        return self._ordered((*broadcast(self, left[:-2], right[:-2]), *left[-2:-1], *columns), 2)

    def run_portable(self, frame: Frame) -> torch.Tensor:
        operands = zip(map(frame.real, self.inputs), self.orders, strict=False)
        left, right = (x.permute(whole_order(order, x.dim())) for x, order in operands)
        if self.orders[0]:
            length = left.shape[-1] if right.shape[-2] == 1 else right.shape[-2]
            left, right = left.expand(*left.shape[:-1], length), right.expand(*right.shape[:-2], length, -1)
        y = left @ right
        return y.permute(whole_order(self.orders[2], y.dim()))

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        operands = zip(map(reach.of, self.inputs), self.orders, strict=False)
        left, right = (x.transpose(whole_order(order, x.ndim)) for x, order in operands)
        if min(left.ndim, right.ndim) < 2:
            raise NotImplementedError
        y = any_along(left, -1) | any_along(right, -2)
        return y.transpose(whole_order(self.orders[2], y.ndim))

    def write_onnx(self, w: StepWriter) -> str:
        def ordered(x: str, name: str, order: Sequence[int]) -> str:
            return (
                x
                if list(order) == sorted(order)
                else w.op("Transpose", x, perm=whole_order(order, w.rank(name)))
            )

        operands = (
            ordered(w.real(name), name, order) for name, order in zip(self.inputs, self.orders, strict=False)
        )
        return ordered(w.op("MatMul", *operands), self.output, self.orders[2])


@dataclass(frozen=True, kw_only=True)
class MaskedFill(Step):
    """The first input, with `value` where the second, a bool tensor, is true."""

    value: float

    input_counts = range(2, 3)
    mixing = ELEMENTWISE

    def accepted_dtypes(self, position: int) -> tuple[torch.dtype, ...]:
        return (torch.bool,) if position else (torch.float32,)

    def check_fields(self, check: Checker) -> None:
        check.require(self.inputs[1] in check.inputs, "its mask is not an input")
        check.require(abs(self.value) <= FLOAT32.max or math.isinf(self.value), f"it fills with {self.value}")

    def output_shape(self, shapes: Shapes) -> Shape:
        return broadcast(self, *(shapes[name] for name in self.inputs))

    def run_portable(self, frame: Frame) -> torch.Tensor:
        return torch.where(frame.stored[self.inputs[1]], self.value, frame.real(self.inputs[0]))

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        raise NotImplementedError  # Whether a NaN is hidden follows from values, not from shapes.

    def write_onnx(self, w: StepWriter) -> str:
        value = torch.tensor(self.value, dtype=torch.float32)
        return w.op("Where", w.real(self.inputs[1]), value, w.real(self.inputs[0]))
