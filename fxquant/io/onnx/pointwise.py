"""Elementwise steps, and the activations that steps end in."""

import torch

from fxquant import steps
from fxquant.io.onnx.writer import NO_GAIN, StepWriter, onnx_form
from fxquant.program.coefficients import along

_BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div"}


def commutes_with_gain(activation: steps.Activation | None) -> bool:
    return activation is None or activation.kind in ("clamp", "leaky_relu")


def clamp_limits(w: StepWriter, step: steps.Step, clamp: steps.Activation) -> list[torch.Tensor | None]:
    """A clamp's limits times the gain. None stands for one that the step's output format enforces anyway."""
    least, most = w.limits(step.output)
    half_step = ((most - least) / 512).nan_to_num(posinf=0)
    low, high = (None if limit is None else limit * w.gain for limit in (clamp.low, clamp.high))
    return [
        None if low is None or bool((low <= least + half_step).all()) else low,
        None if high is None or bool((high >= most - half_step).all()) else high,
    ]


def activated(w: StepWriter, step: steps.Step, x: str, activation: steps.Activation | None) -> str:
    if activation is None:
        return x
    match activation.kind:
        case "clamp":
            low, high = clamp_limits(w, step, activation)
            if low is not None:
                x = w.op("Max", x, low) if low.any() else w.op("Relu", x)
            return x if high is None else w.op("Min", x, high)
        case "leaky_relu":
            return w.op("LeakyRelu", x, alpha=float(activation.slope))
        case "elu":
            return w.op("Elu", x, alpha=float(activation.slope))
        case "hardsigmoid":
            return w.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)
        case "silu":
            return w.op("Mul", x, w.op("Sigmoid", x))
        case "gelu_tanh":
            return w.op("Gelu", x, approximate="tanh")
    return w.op({"hardswish": "HardSwish"}.get(activation.kind, activation.kind.capitalize()), x)


@onnx_form(steps.Convert)
def _convert(step: steps.Convert, w: StepWriter) -> str:
    w.absorb_gain(step)
    return w.real(step.inputs[0])


@onnx_form(steps.Activate)
def _activate(step: steps.Activate, w: StepWriter) -> str:
    if commutes_with_gain(step.activation):
        w.absorb_gain(step)
    return activated(w, step, w.real(step.inputs[0]), step.activation)


@onnx_form(steps.Binary)
def _binary(step: steps.Binary, w: StepWriter) -> str:
    if commutes_with_gain(step.activation):
        w.absorb_gain(step)
    gain = w.gain if step.op in ("add", "sub") else NO_GAIN
    right = w.real(step.inputs[1], gain) if step.scalar is None else step.scalar * gain
    return activated(w, step, w.op(_BINARY[step.op], w.real(step.inputs[0]), right), step.activation)


@onnx_form(steps.PRelu)
def _prelu(step: steps.PRelu, w: StepWriter) -> str:
    w.absorb_gain(step)
    source = step.inputs[0]
    return w.op("PRelu", w.real(source), along(w.constants[step.slopes], w.rank(source) - 2))


@onnx_form(steps.Affine)
def _affine(step: steps.Affine, w: StepWriter) -> str:
    if commutes_with_gain(step.activation):
        w.absorb_gain(step)
    source, own_gain = step.inputs[0], w.gain_of(step.inputs[0])
    scale, shift = (
        along(w.constants[name], w.rank(source) - 2) * w.gain for name in (step.scale, step.shift)
    )
    y = w.op("Add", w.op("Mul", w.real(source, own_gain), scale / own_gain), shift)
    return activated(w, step, y, step.activation)
