"""Steps that compute each element from the elements in the same place."""

import operator

import torch

from fxquant.backends.portable.frame import MATH, Frame, portable_kernel
from fxquant.program import coefficients, formulas
from fxquant.steps import Activate, Affine, Binary, Convert, PRelu


@portable_kernel(Convert)
def _convert(step: Convert, frame: Frame) -> torch.Tensor:
    return frame.real(step.inputs[0])


@portable_kernel(Activate)
def _activate(step: Activate, frame: Frame) -> torch.Tensor:
    return formulas.activate(MATH, frame.real(step.inputs[0]), step.activation)


@portable_kernel(Binary)
def _binary(step: Binary, frame: Frame) -> torch.Tensor:
    left = frame.real(step.inputs[0])
    # Some devices would divide by a Python number through its reciprocal.
    right = frame.real(step.inputs[1]) if step.scalar is None else left.new_tensor(step.scalar)
    y = getattr(operator, step.op)(left, right)
    return formulas.activate(MATH, y, step.activation)


@portable_kernel(PRelu)
def _prelu(step: PRelu, frame: Frame) -> torch.Tensor:
    x = frame.real(step.inputs[0])
    return formulas.prelu(MATH, x, coefficients.along(frame.constants[step.slopes], x.dim() - 2))


@portable_kernel(Affine)
def _affine(step: Affine, frame: Frame) -> torch.Tensor:
    x = frame.real(step.inputs[0])
    scale, shift = (
        coefficients.along(frame.constants[name], x.dim() - 2) for name in (step.scale, step.shift)
    )
    return formulas.activate(MATH, x * scale + shift, step.activation)
