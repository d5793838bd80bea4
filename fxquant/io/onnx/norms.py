"""Norms that take their statistics from the input."""

import torch

from fxquant import steps
from fxquant.io.onnx.pointwise import activated
from fxquant.io.onnx.writer import StepWriter, onnx_form
from fxquant.program.coefficients import along


@onnx_form(steps.LayerNorm)
def _layer_norm(step: steps.LayerNorm, w: StepWriter) -> str:
    x = w.real(step.inputs[0])
    if step.centred:
        weight = torch.ones(step.width) if step.weight is None else w.constants[step.weight]
        bias = torch.zeros(step.width) if step.bias is None else w.constants[step.bias]
        return _kept_from_rounding(
            step, w, w.op("LayerNormalization", x, weight, bias, epsilon=float(step.eps))
        )
    power = w.op("Add", w.op("ReduceMean", w.op("Mul", x, x), [-1]), float(step.eps))
    return _scaled(step, w, w.op("Div", x, w.op("Sqrt", power)), 0)


@onnx_form(steps.GroupNorm)
def _group_norm(step: steps.GroupNorm, w: StepWriter) -> str:
    x, ones = w.real(step.inputs[0]), torch.ones(step.groups)
    rows = w.op("Reshape", x, [0, step.groups, -1])
    normal = w.op("InstanceNormalization", rows, ones, 0 * ones, epsilon=float(step.eps))
    y = _scaled(step, w, w.op("Reshape", normal, w.op("Shape", x)), w.rank(step.output) - 2)
    return activated(w, step, y, step.activation)


def _scaled(step: steps.LayerNorm | steps.GroupNorm, w: StepWriter, y: str, trailing: int) -> str:
    for op, name in (("Mul", step.weight), ("Add", step.bias)):
        y = y if name is None else w.op(op, y, along(w.constants[name], trailing))
    return _kept_from_rounding(step, w, y)


def _kept_from_rounding(step: steps.LayerNorm | steps.GroupNorm, w: StepWriter, y: str) -> str:
    """OpenVINO loses the signs of a norm's weights where it folds them into a QuantizeLinear with no bias."""
    has_signs = step.weight is not None and (w.constants[step.weight] < 0).any()
    has_bias = step.bias is not None and w.constants[step.bias].any()
    return w.fenced(y) if has_signs and not has_bias and step.output in w.program.formats else y
