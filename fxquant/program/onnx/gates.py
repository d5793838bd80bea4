"""Products with a gate between 0 and 1, which ONNX Runtime takes in integers if the gate is rounded too.

Rounding a gate moves it by at most 1 / 510. It is done only where that moves the product by at most one level.
"""

import torch

from fxquant.program.formats import Quant
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Step

_GATE = Quant(1 / 255, 0)


def may_round_gate(w: StepWriter, step: Step, peak: float) -> bool:
    """`peak` is the largest magnitude that an inexact gate is multiplied by."""
    quant = w.program.formats.get(step.output)
    return w.dialect.rounds_sums and quant is not None and quant.gain is None and peak / 510 <= quant.scale


def hardswish(w: StepWriter, x: str) -> str:
    """Of a DQ node's result. The gate is x + 3 on a grid from 0 to 6, whose ends do the clamping, read as 0 to 1."""
    three = w.dequantized(w.constant(torch.tensor(1, dtype=torch.uint8)), Quant(3.0, 0))
    levels = w.op("QuantizeLinear", w.op("Add", x, three), *w.grid(Quant(6 / 255, 0)))
    return w.op("Mul", x, w.dequantized(levels, _GATE))


def gated(w: StepWriter, step: Step) -> str | None:
    """The product of a step's two inputs, if one is rounded and the other is a sigmoid that may be."""
    makers = {maker.output: maker for maker in w.program.steps}
    for gate, other in (step.inputs, step.inputs[::-1]):
        kind = getattr(getattr(makers.get(gate), "activation", None), "kind", None)
        quant = w.program.formats.get(other)
        is_gate = kind in ("sigmoid", "hardsigmoid") and gate not in w.program.formats
        if (
            is_gate
            and quant is not None
            and quant.gain is None
            and may_round_gate(w, step, 255 * quant.scale)
        ):
            return w.op("Mul", w.real(other), w.rounded(w.real(gate), _GATE))
    return None
