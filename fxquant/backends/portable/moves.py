"""Steps that move elements about, or resize."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from fxquant import steps
from fxquant.backends.portable.frame import MATH, Frame, portable_kernel
from fxquant.program import coefficients, formulas, geometry
from fxquant.program.sizes import Shape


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
    x, channels_last = frame.real(step.inputs[0]), step.inputs[0] in frame.channels_last
    for axis, sources in enumerate(geometry.nearest_sources(step, frame.shapes, channels_last), 2):
        x = x.index_select(axis, torch.from_numpy(sources).to(x.device))
    return x


@portable_kernel(steps.Interpolate)
def _interpolate(step: steps.Interpolate, frame: Frame) -> torch.Tensor:
    x = frame.real(step.inputs[0])
    for axis, neighbours in reversed(list(enumerate(linear_neighbours(step, frame.shapes), 2))):
        before, after, weight = (part.to(x.device) for part in neighbours)
        weight = coefficients.along(weight, x.dim() - axis - 1)
        x = formulas.blend(x.index_select(axis, before), x.index_select(axis, after), 1.0 - weight, weight)
    return x


def linear_neighbours(step: steps.Interpolate, shapes: Mapping[str, Shape]) -> list[tuple[torch.Tensor, ...]]:
    """Per spatial axis, the inputs before and after each output, and the second one's weight."""
    shift, lengths = 0.0 if step.align_corners else 0.5, shapes[step.inputs[0]][2:]
    axes: list[tuple[torch.Tensor, ...]] = []
    for ratio, n, m in zip(
        geometry.linear_ratios(step, shapes), lengths, shapes[step.output][2:], strict=True
    ):
        places = torch.arange(m, device="cpu").float()
        position = formulas.source_position(MATH, places, ratio, shift, float(n - 1))
        before = position.long().clamp_max(n - 1)
        # Where a length stays, torch reads no neighbour, whose NaN a weight of zero would let through.
        axes.append((before, (before + (n != m)).clamp_max(n - 1), position - before.float()))
    return axes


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
