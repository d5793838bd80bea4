"""Steps that move elements about, or resize."""

import torch
import torch.nn.functional as F

from fxquant.kernels import coefficients, formulas, geometry, steps
from fxquant.kernels.portable.frame import MATH, Frame, portable_kernel


@portable_kernel(steps.Cat)
def _cat(step: steps.Cat, frame: Frame) -> torch.Tensor:
    return torch.cat([frame.real(name) for name in step.inputs], step.axis)


@portable_kernel(steps.Pad)
def _pad(step: steps.Pad, frame: Frame) -> torch.Tensor:
    pairs = geometry.pad_amounts(step, frame.shapes)[::-1][: len(step.amounts) // 2]
    value = step.value if step.mode == "constant" else None
    return F.pad(frame.real(step.inputs[0]), [amount for pair in pairs for amount in pair], step.mode, value)


@portable_kernel(steps.Upsample)
def _upsample(step: steps.Upsample, frame: Frame) -> torch.Tensor:
    # `F.interpolate` picks different sources for different memory layouts, so they are listed here.
    x = frame.real(step.inputs[0])
    for axis, ratio in enumerate(geometry.nearest_ratios(step, frame.shapes), 2):
        places = torch.arange(frame.shapes[step.output][axis], device=x.device).float() + step.exact / 2
        x = x.index_select(axis, (places * ratio).long().clamp_max(x.shape[axis] - 1))
    return x


@portable_kernel(steps.Interpolate)
def _interpolate(step: steps.Interpolate, frame: Frame) -> torch.Tensor:
    x, shift = frame.real(step.inputs[0]), 0.0 if step.align_corners else 0.5
    for axis, ratio in reversed(list(enumerate(geometry.linear_ratios(step, frame.shapes), 2))):
        places, last = (
            torch.arange(frame.shapes[step.output][axis], device=x.device).float(),
            x.shape[axis] - 1,
        )
        position = formulas.source_position(MATH, places, ratio, shift, float(last))
        before = position.long().clamp_max(last)
        weight = coefficients.along(position - before.float(), x.dim() - axis - 1)
        neighbours = x.index_select(axis, before), x.index_select(axis, (before + 1).clamp_max(last))
        x = formulas.blend(*neighbours, 1.0 - weight, weight)
    return x


@portable_kernel(steps.Reshape, steps.Flatten)
def _reshape(step: steps.Reshape | steps.Flatten, frame: Frame) -> torch.Tensor:
    return frame.real(step.inputs[0]).reshape(frame.shapes[step.output])


@portable_kernel(steps.Permute, steps.Transpose)
def _permute(step: steps.Permute | steps.Transpose, frame: Frame) -> torch.Tensor:
    return frame.real(step.inputs[0]).permute(geometry.axis_order(step, frame.shapes[step.inputs[0]]))


@portable_kernel(steps.Slice)
def _slice(step: steps.Slice, frame: Frame) -> torch.Tensor:
    x = frame.real(step.inputs[0]).movedim(step.axis, 0)
    start, count = geometry.slice_range(step, frame.shapes)
    return x[start :: step.step][:count].movedim(0, step.axis)


@portable_kernel(steps.Select)
def _select(step: steps.Select, frame: Frame) -> torch.Tensor:
    return frame.real(step.inputs[0]).select(step.axis, step.index)
