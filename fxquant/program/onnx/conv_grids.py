"""Grids for the Q nodes straight after convs. ONNX Runtime runs a conv in integers only where one follows."""

import math

import torch

from fxquant.program.formats import Quant
from fxquant.program.formulas import Activation
from fxquant.program.onnx.activations import clamp_limits
from fxquant.program.onnx.writer import NO_GAIN, Range, StepWriter
from fxquant.program.program import Step

# Arguments beyond which an activation is flat, to a tenth of a typical scale.
_FLAT_BEYOND = {
    "hardsigmoid": (-3.0, 3.0),
    "sigmoid": (-8.0, 8.0),
    "tanh": (-4.0, 4.0),
    "hardswish": (-3.0, math.inf),
    "silu": (-8.0, math.inf),
    "gelu": (-4.0, math.inf),
    "gelu_tanh": (-4.0, math.inf),
}
_RAMP_LAG = 0.375
"""The most by which hardswish, SiLU or GELU falls short of its argument."""


def has_own_grid(w: StepWriter, step: Step, activation: Activation | None) -> bool:
    """Whether at most a clamp lies between the sums and the output's grid. Rounding before it changes nothing."""
    is_clamp = activation is None or activation.kind == "clamp"
    is_rounded = step.output in w.program.formats and torch.equal(w.gain, w.gain_of(step.output))
    return is_clamp and is_rounded and len(step.inputs) == 1


def output_grid(w: StepWriter, step: Step, activation: Activation | None) -> Quant | None:
    """The grid to round a static conv's sums to, before its residual and activation, if there is one."""
    if has_own_grid(w, step, activation):
        quant = w.program.formats[step.output]
        clamps = activation is not None and any(
            limit is not None for limit in clamp_limits(w, step, activation)
        )
        return quant if clamps or (quant.qmin, quant.qmax) != (0, 255) else None
    if w.conv_ranges is None:
        return None
    low, high = _range_that_matters(w, step, activation or Activation("clamp"))
    if step.output in w.conv_ranges:
        least, most = (end * w.gain for end in w.conv_ranges[step.output])
        low, high = torch.maximum(low, least), torch.minimum(high, most)
    bottom, top = min(float(low.min()), 0.0), max(float(high.max()), 0.0)
    if not 1e-30 < top - bottom < 1e30:
        return None
    scale = (top - bottom) / 255
    return Quant(scale, round(-bottom / scale))


def _range_that_matters(w: StepWriter, step: Step, activation: Activation) -> Range:
    """Sums outside this range give the same output as its ends do, so clipping them is harmless."""
    low, high = w.limits(step.output)
    if activation.kind == "clamp":
        low = low if activation.low is None else torch.maximum(low, activation.low * w.gain)
        high = high if activation.high is None else torch.minimum(high, activation.high * w.gain)
    elif activation.kind == "leaky_relu":
        low = low / activation.slope if activation.slope > 0 else -math.inf * NO_GAIN
    else:
        first, last = _FLAT_BEYOND.get(activation.kind, (-math.inf, math.inf))
        is_ramp = math.isfinite(first) and math.isinf(last)
        low, high = first * NO_GAIN, high + _RAMP_LAG if is_ramp else last * NO_GAIN
    if len(step.inputs) == 1:
        return low, high
    least, most = w.limits(step.inputs[1])
    return low - most, high - least
