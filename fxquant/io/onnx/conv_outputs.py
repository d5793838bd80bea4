"""Grids for the Q nodes straight after convs. ONNX Runtime runs a conv in integers only where one follows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fxquant import steps
from fxquant.backends.executor import Executable
from fxquant.io.onnx.pointwise import clamp_limits
from fxquant.io.onnx.writer import NO_GAIN, Range, StepWriter
from fxquant.program.coefficients import along, spatial_rank
from fxquant.program.program import Constants, Program, Quant

# Arguments beyond which an activation is flat, to a tenth of a typical step.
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


def _is_static_conv(step: steps.Step) -> bool:
    return isinstance(step, steps.Conv) and step.mode == "static"


def output_grid(step: steps.Layer, w: StepWriter) -> Quant | None:
    """The grid to round a layer's sums to, before its residual and activation. None for no such rounding."""
    if not _is_static_conv(step):
        return None
    quant, activation = w.program.formats.get(step.output), step.activation
    is_clamp = activation is None or activation.kind == "clamp"
    if (
        quant is not None
        and len(step.inputs) == 1
        and is_clamp
        and torch.equal(w.gain, w.gain_of(step.output))
    ):
        # Rounding to the output's own grid before a clamp changes nothing.
        clamps = activation is not None and any(
            limit is not None for limit in clamp_limits(w, step, activation)
        )
        return quant if clamps or (quant.qmin, quant.qmax) != (0, 255) else None
    if w.conv_ranges is None:
        return None
    low, high = _range_that_matters(step, w)
    if step.output in w.conv_ranges:
        least, most = (end * w.gain for end in w.conv_ranges[step.output])
        low, high = torch.maximum(low, least), torch.minimum(high, most)
    bottom, top = min(float(low.min()), 0.0), max(float(high.max()), 0.0)
    if not 1e-30 < top - bottom < 1e30:
        return None
    scale = (top - bottom) / 255
    return Quant(scale, round(-bottom / scale))


def _range_that_matters(step: steps.Layer, w: StepWriter) -> Range:
    """Sums outside this range give the same output as its ends do, so clipping them is harmless."""
    low, high = w.limits(step.output)
    activation = step.activation or steps.Activation("clamp")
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


class RangeMeter:
    """Measures each channel's range straight after the convs of a program."""

    def __init__(self, program: Program, constants: Constants) -> None:
        self.ranges: dict[str, Range] = {}
        self._convs = [
            step for step in program.steps if isinstance(step, steps.Conv) and _is_static_conv(step)
        ]
        probes = [
            replace(conv, inputs=conv.inputs[:1], output=f"{conv.output} sums", activation=None)
            for conv in self._convs
        ]
        outputs = (*(probe.output for probe in probes), *program.outputs)
        self._probed = Executable(
            replace(program, steps=(*program.steps, *probes), outputs=outputs), constants
        )

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The program's outputs."""
        results = self._probed(inputs)
        for conv, sums in zip(self._convs, results, strict=False):
            if sums.numel():
                rank = spatial_rank(conv)
                channels = sums.nan_to_num(0.0).movedim(-rank - 1, 0).flatten(1).cpu()
                low, high = along(channels.amin(1), rank), along(channels.amax(1), rank)
                least, most = self.ranges.get(conv.output, (low, high))
                self.ranges[conv.output] = torch.minimum(least, low), torch.maximum(most, high)
        return results[len(self._convs) :]
