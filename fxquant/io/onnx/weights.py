"""Weights as integer initializers behind DequantizeLinear."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from fxquant import steps
from fxquant.core.layouts import from_rows, to_rows, unpack_int4
from fxquant.core.qparams import WeightQParams
from fxquant.io.onnx.builder import Int4
from fxquant.io.onnx.writer import StepWriter

_LARGEST_BIAS = 2.0**30
"""In steps of the sums, which leaves as much again for the sums themselves."""
_LEAST_GROUP = 16
"""The smallest that ONNX Runtime has a kernel for."""


@dataclass(frozen=True)
class Rows:
    """A weight with one row per output channel, whose value is `(values - zero_point) * scale`."""

    values: torch.Tensor
    scale: torch.Tensor | None
    zero_point: torch.Tensor
    bits: int
    group_size: int | None
    filler: int = 0
    """How many columns of zeros complete the last group or byte, as OpenVINO takes only whole ones."""

    @classmethod
    def of(cls, weight: steps.Weight, w: StepWriter, transposed_groups: int | None = None) -> "Rows":
        values = w.constants[weight.values]
        if weight.bits == 4:
            values = unpack_int4(values, math.prod(weight.shape) // len(values))
        else:
            values = to_rows(values, transposed_groups)
        scale = None if weight.scale is None else w.constants[weight.scale]
        zeros = torch.zeros(len(values) if scale is None else scale.shape)
        zero_point = zeros if weight.zero_point is None else w.constants[weight.zero_point]
        if weight.group_size is None:
            filler = values.shape[1] % 2 if weight.bits == 4 else 0
            return cls(F.pad(values, (0, filler)), scale, zero_point, weight.bits, None, filler)
        # A group wider than its row need not be filled up, but ONNX Runtime's kernels want a power of two.
        size = min(weight.group_size, max(_LEAST_GROUP, 1 << (values.shape[1] - 1).bit_length()))
        filler = -values.shape[1] % size
        return cls(F.pad(values, (0, filler)), scale, zero_point, weight.bits, size, filler)

    def times(self, per_row: torch.Tensor) -> "Rows":
        if self.scale is None:
            return replace(self, values=self.values * per_row[:, None])
        return replace(self, scale=self.scale * (per_row[:, None] if self.group_size else per_row))

    def floats(self) -> torch.Tensor:
        if self.scale is None:
            return self.values
        return WeightQParams(self.scale, self.zero_point, group_size=self.group_size).dequantize(self.values)

    def with_room_for(self, bias: torch.Tensor) -> "Rows":
        """With scales on which `bias`, in steps of the input, is an int32 that is precise enough.

        A nearly dead channel gets a coarser scale; what it loses is far below its bias's last bit.
        """
        assert self.scale is not None
        centred, least = self.values - self.zero_point[:, None], bias.abs() / _LARGEST_BIAS
        scale = torch.where(centred.any(1), torch.maximum(self.scale, least), least).clamp(min=2.0**-100)
        values = (centred * (self.scale / scale)[:, None]).round() + self.zero_point[:, None]
        return replace(self, values=values.to(torch.int8), scale=scale.float())


def dequantized(
    w: StepWriter, rows: Rows, values: torch.Tensor, axis: int, unsigned: bool = False, offsets: bool = True
) -> str:
    """`values` are those of `rows` in another layout, in which the rows run along `axis`.

    Without `offsets`, DequantizeLinear's zero points are 0, and the real ones are taken off in float.
    """
    assert rows.scale is not None
    scale, zero_point, options = rows.scale, rows.zero_point, {"axis": axis}
    if rows.group_size is not None:
        scale, zero_point = scale.movedim(0, axis), zero_point.movedim(0, axis)
        options = {"axis": 1 - axis, "block_size": rows.group_size}
    limit = 2 ** (rows.bits - 1)
    whole = zero_point.round().clamp(-limit, limit - 1) if offsets else torch.zeros_like(zero_point)
    stored = [_stored(w, tensor, rows.bits, unsigned) for tensor in (values, whole)]
    weight = w.op("DequantizeLinear", stored[0], scale, stored[1], **options)
    if torch.equal(whole, zero_point):
        return weight
    rest = (zero_point - whole) * scale
    if rows.group_size is None:
        return w.op("Sub", weight, rest.reshape(-1, *[1] * (values.dim() - axis - 1)))
    return w.op(
        "Sub",
        weight,
        w.op("Gather", rest, torch.arange(values.shape[1 - axis]) // rows.group_size, axis=1 - axis),
    )


def _stored(w: StepWriter, whole: torch.Tensor, bits: int, unsigned: bool) -> str:
    if bits == 4:
        return w.constant(Int4(whole.to(torch.int8)))
    if unsigned:
        return w.constant((whole.short() + 128).to(torch.uint8))
    # ONNX Runtime rewrites int8 weights and their zero points in place, and fails on any that are shared.
    return w.constant(whole.to(torch.int8), shared=False)


def layer_weight(w: StepWriter, step: steps.Layer, rows: Rows) -> str:
    """The weight as MatMul, Conv or ConvTranspose takes it."""
    shape, groups = step.weight.shape, step.groups if isinstance(step, steps.ConvTranspose) else None
    is_linear = isinstance(step, steps.Linear)
    values = rows.values.T if is_linear else from_rows(rows.values[:, : -rows.filler or None], shape, groups)
    if rows.scale is None:
        return w.constant(values)
    # OpenVINO's transposed conv is wrong for weights with a zero point, and ONNX Runtime's is a float one.
    offsets = groups is None
    unsigned = w.unsigned_weights and offsets
    if is_linear or (rows.group_size is None and groups in (None, 1)):
        return dequantized(w, rows, values, int(is_linear or groups == 1), unsigned, offsets)
    # No axis of torch's layout lists the scales, so the rows are dequantized and then rearranged.
    weight = w.padded(dequantized(w, rows, rows.values, 0, unsigned, offsets), 2, [(0, -rows.filler)])
    if groups is not None:
        weight = w.op("Reshape", weight, [groups, shape[1], shape[0] // groups, -1])
        weight = w.op("Transpose", weight, perm=[0, 2, 1, 3])
    return w.op("Reshape", weight, list(shape))
