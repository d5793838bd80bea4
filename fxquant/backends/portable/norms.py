"""Norms that take their statistics from the input."""

import torch
import torch.nn.functional as F

from fxquant.backends.portable.frame import MATH, Frame, portable_kernel
from fxquant.program import coefficients, formulas
from fxquant.steps import GroupNorm, LayerNorm


@portable_kernel(LayerNorm)
def _layer_norm(step: LayerNorm, frame: Frame) -> torch.Tensor:
    norm = F.layer_norm if step.centred else F.rms_norm
    return _scaled(step, frame, norm(frame.real(step.inputs[0]), [step.width], eps=step.eps), 0)


@portable_kernel(GroupNorm)
def _group_norm(step: GroupNorm, frame: Frame) -> torch.Tensor:
    x = frame.real(step.inputs[0])
    rows = x.reshape(len(x) * step.groups, -1)
    y = _scaled(step, frame, F.layer_norm(rows, rows.shape[1:], eps=step.eps).view(x.shape), x.dim() - 2)
    return formulas.activate(MATH, y, step.activation)


def _scaled(step: LayerNorm | GroupNorm, frame: Frame, y: torch.Tensor, trailing: int) -> torch.Tensor:
    if step.weight is not None:
        y = y * coefficients.along(frame.constants[step.weight], trailing)
    return y if step.bias is None else y + coefficients.along(frame.constants[step.bias], trailing)
