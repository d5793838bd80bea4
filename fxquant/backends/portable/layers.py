"""Convs, transposed convs and linears. Integer sums are taken in float64, which holds them exactly."""

import torch
import torch.nn.functional as F

from fxquant.backends.portable import weights
from fxquant.backends.portable.frame import MATH, Frame, portable_kernel
from fxquant.program import coefficients, formulas, geometry
from fxquant.steps import Conv, ConvTranspose, Layer, Linear

_CONVS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED_CONVS = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


@portable_kernel(Linear, Conv, ConvTranspose, rounds=True)
def _layer(step: Layer, frame: Frame) -> torch.Tensor:
    source, input_step = step.inputs[0], None
    if step.mode == "float":
        sums = _sums(step, frame, frame.real(source), weights.dequantized(step, frame.constants))
    else:
        if step.mode == "static":
            centred = frame.stored[source] - frame.formats[source].zero_point
        else:
            centred, input_step = _quantize_over_own_range(step, frame)
        # Rounding undoes the error of any transform-based algorithm that a device may pick.
        sums = _sums(step, frame, centred.double(), weights.centred(step, frame.constants)).round().float()
    epilogue = coefficients.epilogue(step, frame.formats, frame.constants)
    residual = frame.stored[step.inputs[1]] if len(step.inputs) > 1 else None
    y = formulas.finish(MATH, sums, epilogue, residual, input_step)
    return y if epilogue.rounding is None else y.round() + epilogue.rounding.zero_point


def _quantize_over_own_range(step: Layer, frame: Frame) -> tuple[torch.Tensor, torch.Tensor]:
    """The input's integers less their zero point, and the step of each row or sample."""
    x, trailing = frame.real(step.inputs[0]), coefficients.spatial_rank(step)
    if step.input_gain is not None:
        x = x * coefficients.along(frame.constants[step.input_gain], trailing)
    axes, finite = tuple(range(-trailing - 1, 0)), x.nan_to_num(0, 0, 0)
    least, most = finite.amin(axes, keepdim=True), finite.amax(axes, keepdim=True)
    input_step, inverse, zero_point = formulas.dynamic_grid(MATH, least, most, step.input_qmax)
    return formulas.dynamic_quantize(MATH, x, inverse, zero_point, step.input_qmax) - zero_point, input_step


def _sums(step: Layer, frame: Frame, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    rank = coefficients.spatial_rank(step)
    if isinstance(step, Conv):
        amounts = [amount for pair in reversed(geometry.conv_padding(step, frame.shapes)) for amount in pair]
        return _CONVS[rank - 1](_padded(x, amounts), weight, None, step.stride, 0, step.dilation, step.groups)
    if isinstance(step, ConvTranspose):
        # Cropping afterwards avoids torch's limits on padding, which differ between its algorithms.
        full = _TRANSPOSED_CONVS[rank - 1](x, weight, None, step.stride, 0, 0, step.groups, step.dilation)
        sides = list(zip(step.padding, geometry.output_padding(step, frame.shapes), strict=True))
        return _padded(full, [amount for cut, extra in reversed(sides) for amount in (-cut, extra - cut)])
    return F.linear(x, weight)


def _padded(x: torch.Tensor, amounts: list[int]) -> torch.Tensor:
    """`F.pad` with zeros, where a crop may reach into the other side's padding."""
    for part in ([max(amount, 0) for amount in amounts], [min(amount, 0) for amount in amounts]):
        x = F.pad(x, part) if any(part) else x
    return x
