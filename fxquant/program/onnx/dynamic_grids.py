"""A dynamic range with a fixed zero point, which leaves runtimes no correction to make after the product."""

from collections.abc import Sequence

import torch

from fxquant.program.formats import Quant
from fxquant.program.formulas import Activation
from fxquant.program.onnx.writer import StepWriter

FEWEST_LEVELS = 16
"""A narrower grid has none to spare for a fixed zero point."""
_RAMPS = ("gelu", "gelu_tanh", "silu", "hardswish")
_RAMP_SHARE = 1 / 8
"""Of the levels, those below zero after a ramp, whose dip of 0.17 to 0.38 then fits once the peak is about 2."""


def share_below_zero(w: StepWriter, name: str) -> float:
    """How much of the range of a value's rows is expected there. It is 0 only if that is certain."""
    maker = next((step for step in w.program.steps if step.output == name), None)
    if not isinstance(activation := getattr(maker, "activation", None), Activation):
        return 0.5
    if activation.kind == "clamp" and activation.low == 0 and (activation.high or 0) >= 0:
        return 0.0
    return _RAMP_SHARE if activation.kind in _RAMPS else 0.5


def rounded_by_rows(
    w: StepWriter, x: str, axes: Sequence[int], qmax: int, share: float
) -> tuple[str, Quant, str]:
    """`x` as integers, their grid, and the factor for each row. `share` of the levels lie below zero.

    The factor makes both ends of a row fit, so a zero point that suits the row badly costs levels and clips nothing.
    """
    below = (qmax + 1) // 2 if w.dialect.symmetric else round(share * (qmax + 1))
    scale = w.op("Mul", w.op("ReduceMax", x, axes), 1 / max(qmax - below, 1))
    if below:
        scale = w.op("Max", scale, w.op("Mul", w.op("ReduceMin", x, axes), -1 / below))
    scale = w.op("Max", scale, torch.finfo(torch.float32).tiny)
    grid = Quant(1.0, 128 if w.dialect.symmetric else below)
    return w.op("QuantizeLinear", w.op("Div", x, scale), *w.grid(grid)), grid, scale
