"""Stored weights: their constants, their checks, and the way back to numbers in torch and in ONNX."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F

from fxquant.core.errors import InputError
from fxquant.core.layouts import to_rows, unpack_int4
from fxquant.core.qparams import WeightQParams
from fxquant.program.checks import FLOAT32, Checker
from fxquant.program.formats import Constants
from fxquant.program.onnx.nodes import FLOAT, Int4
from fxquant.program.onnx.writer import StepWriter

_LARGEST_BIAS = 2.0**30
"""In units of the sums, which leaves as much again for the sums themselves."""
_LEAST_GROUP = 16
"""The smallest that ONNX Runtime has a kernel for."""


@dataclass(frozen=True)
class Weight:
    """Names of the constants behind a weight, whose value is `(values - zero_point) * scale`."""

    values: str
    """int8 in torch's layout for the layer; float32 if `scale` is None. With `bits=4`, uint8 of shape
    (rows, ceil(columns / 2)) that holds value + 8, the even column in the low half."""
    scale: str | None
    """float32, one per output channel (embedding row); with `group_size`, (rows, ceil(columns / size))."""
    shape: tuple[int, ...]
    """The float weight's shape."""
    zero_point: str | None = None
    """float32, shaped like `scale`; None for symmetric weights. Whole numbers except in embeddings."""
    bits: int = 8
    group_size: int | None = None
    """Only weight-only linears and embeddings have groups or 4 bits."""

    def check(self, check: Checker, rows: int, whole_zero_points: bool) -> None:
        check.require(self.bits in (4, 8), f"its weight has {self.bits} bits")
        if self.scale is None:
            check.require((self.zero_point, self.group_size, self.bits) == (None, None, 8), "it has no scale")
            check.constant(self.values, self.shape)
            return
        columns, per_row = math.prod(self.shape) // rows, [rows]
        if self.bits == 4:
            check.constant(self.values, (rows, (columns + 1) // 2), torch.uint8)
        else:
            check.constant(self.values, self.shape, torch.int8)
        if self.group_size is not None:
            check.lengths("group size", (self.group_size,), 1, 1)
            per_row.append(-(-columns // self.group_size))
        check.bounded(self.scale, per_row, 0.0, FLOAT32.max)
        if self.zero_point is None:
            return
        low, high = (-128.0, 127.0) if whole_zero_points else (FLOAT32.min, FLOAT32.max)
        zero_point = check.bounded(self.zero_point, per_row, low, high)
        if whole_zero_points and check.values:
            check.require(torch.equal(zero_point, zero_point.round()), "its zero points are not whole")

    def rows(
        self, constants: Constants, transposed_groups: int | None = None, chosen: torch.Tensor | None = None
    ) -> "Rows":
        """All the rows, or those whose indices are `chosen`."""
        stored, picked = constants[self.values].detach(), slice(None) if chosen is None else chosen
        if self.bits == 4:
            values = unpack_int4(stored[picked], math.prod(self.shape) // len(stored))
        else:
            values = to_rows(stored, transposed_groups)[picked]
        scale = None if self.scale is None else constants[self.scale][picked]
        zeros = values.new_zeros(len(values) if scale is None else scale.shape, dtype=torch.float32)
        zero_point = zeros if self.zero_point is None else constants[self.zero_point][picked]
        return Rows(values, scale, zero_point, self.bits, self.group_size)

    def look_up(self, constants: Constants, indices: torch.Tensor, layer: str) -> torch.Tensor:
        """A table's rows as floats, for a vector of indices that may be bad."""
        count = self.shape[0]
        outside = indices[(indices < 0) | (indices >= count)]
        if outside.numel():
            raise InputError(
                f"{layer}: index {int(outside[0])} is outside the table. Pass indices from 0 to {count - 1}."
            )
        return self.rows(constants, chosen=indices).floats()

    def write_look_up(self, w: StepWriter, indices: str, rank: int) -> str:
        """`rank` is that of the indices."""
        rows = self.rows(w.constants).filled_up()
        if rows.scale is None:
            return w.op("Gather", rows.values, indices)
        if rows.bits == 4 or rows.group_size is not None or w.dialect.symmetric:
            picked = w.op("Gather", rows.write_onnx(w, rows.values, axis=0), indices)
            return w.padded(picked, rank + 1, [(0, -rows.filler)])
        # Picking rows first spares each call the dequantizing of the whole table.
        picked = w.op("Cast", w.op("Gather", rows.values, indices), to=FLOAT)
        if rows.zero_point.any():
            picked = w.op("Sub", picked, w.op("Gather", rows.zero_point[:, None], indices))
        return w.op("Mul", picked, w.op("Gather", rows.scale[:, None], indices))


@dataclass(frozen=True)
class Rows:
    """A weight with one row per output channel, whose value is `(values - zero_point) * scale`."""

    values: torch.Tensor
    scale: torch.Tensor | None
    zero_point: torch.Tensor
    bits: int
    group_size: int | None
    filler: int = 0
    """How many of the columns are zeros from `filled_up`."""

    def floats(self) -> torch.Tensor:
        if self.scale is None:
            return self.values
        return WeightQParams(self.scale, self.zero_point, group_size=self.group_size).dequantize(self.values)

    def filled_up(self) -> Self:
        """With columns of zeros that complete the last group or byte, as OpenVINO takes only whole ones."""
        columns, size = self.values.shape[1], self.group_size
        # A group wider than its row need not be filled up, but ONNX Runtime's kernels want a power of two.
        size = size and min(size, max(_LEAST_GROUP, 1 << (columns - 1).bit_length()))
        filler = -columns % (size or 8 // self.bits)
        return replace(self, values=F.pad(self.values, (0, filler)), group_size=size, filler=filler)

    def times(self, per_row: torch.Tensor) -> Self:
        if self.scale is None:
            return replace(self, values=self.values * per_row[:, None])
        return replace(self, scale=self.scale * (per_row[:, None] if self.group_size else per_row))

    def with_room_for(self, bias: torch.Tensor) -> Self:
        """With scales on which `bias`, in units of the input's scale, is an int32 that is precise enough.

        A nearly dead channel gets a coarser scale; what it loses is far below its bias's last bit.
        """
        assert self.scale is not None
        centred, least = self.values - self.zero_point[:, None], bias.abs() / _LARGEST_BIAS
        scale = torch.where(centred.any(1), torch.maximum(self.scale, least), least).clamp(min=2.0**-100)
        values = (centred * (self.scale / scale)[:, None]).round() + self.zero_point[:, None]
        return replace(self, values=values.to(torch.int8), scale=scale.float())

    def write_onnx(
        self, w: StepWriter, values: torch.Tensor, axis: int, unsigned: bool = False, offsets: bool = True
    ) -> str:
        """An integer initializer behind DequantizeLinear. `values` are in a layout with the rows along `axis`.

        Without `offsets`, DequantizeLinear's zero points are 0, and the real ones are taken off in float.
        """
        if self.scale is None:
            return w.constant(values)
        scale, zero_point, options = self.scale, self.zero_point, {"axis": axis}
        if self.group_size is not None:
            scale, zero_point = scale.movedim(0, axis), zero_point.movedim(0, axis)
            options = {"axis": 1 - axis, "block_size": self.group_size}
        limit = 2 ** (self.bits - 1)
        whole = zero_point.round().clamp(-limit, limit - 1) * (offsets and not w.dialect.symmetric)
        stored = [self._initializer(w, tensor, unsigned) for tensor in (values, whole)]
        steps = scale.clamp(min=FLOAT32.tiny) if w.dialect.symmetric else scale  # TensorRT refuses a zero
        weight = w.op("DequantizeLinear", stored[0], steps, stored[1], **options)
        if torch.equal(whole, zero_point):
            return weight
        rest = (zero_point - whole) * scale
        if self.group_size is None:
            return w.op("Sub", weight, rest.reshape(-1, *[1] * (values.dim() - axis - 1)))
        groups = torch.arange(values.shape[1 - axis]) // self.group_size
        return w.op("Sub", weight, w.op("Gather", rest, groups, axis=1 - axis))

    def _initializer(self, w: StepWriter, whole: torch.Tensor, unsigned: bool) -> str:
        if self.bits == 4:
            return w.constant(Int4(whole.to(torch.int8)))
        if unsigned and not w.dialect.symmetric:
            return w.constant((whole.short() + 128).to(torch.uint8))
        # ONNX Runtime rewrites int8 weights and their zero points in place, and fails on any that are shared.
        return w.constant(whole.to(torch.int8), shared=w.dialect.symmetric)
