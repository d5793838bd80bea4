"""The activations that steps end in."""

import torch

from fxquant.program.formulas import Activation
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Step


def commutes_with_gain(activation: Activation | None) -> bool:
    return activation is None or activation.kind in ("clamp", "leaky_relu")


def clamp_limits(w: StepWriter, step: Step, clamp: Activation) -> list[torch.Tensor | None]:
    """A clamp's limits times the gain. None stands for one that the step's output format enforces anyway."""
    least, most = w.limits(step.output)
    half_level = ((most - least) / 512).nan_to_num(posinf=0)
    low, high = (None if limit is None else limit * w.gain for limit in (clamp.low, clamp.high))
    return [
        None if low is None or bool((low <= least + half_level).all()) else low,
        None if high is None or bool((high >= most - half_level).all()) else high,
    ]


def activated(w: StepWriter, step: Step, x: str, activation: Activation | None) -> str:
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
