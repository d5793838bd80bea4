"""Lets a layer finish its result before a pixel shuffle, which then moves bytes and not floats.

An upscaler doubles its image by a conv, a shuffle and an activation. The activation and the rounding after it treat
every pixel alike, so they can go into the conv's epilogue. Every backend runs the program in this form.
"""

from collections import Counter
from dataclasses import replace

import torch

from fxquant.program import dataflow
from fxquant.program.formats import Constants
from fxquant.program.program import Program, Step
from fxquant.steps import Activate, Activation, Conv, Convert, PixelShuffle, PRelu


def finished_early(program: Program, constants: Constants) -> tuple[Program, Constants]:
    """The steps keep their names and their order."""
    steps, formats, added = {step.output: step for step in program.steps}, dict(program.formats), {}
    reads = Counter((*program.outputs, *(name for step in program.steps for name in dataflow.reads(step))))
    for last in program.steps:
        shuffle = steps.get(last.inputs[0])
        if not isinstance(shuffle, PixelShuffle) or shuffle.inverse:
            continue
        conv, activation = steps.get(shuffle.source), _activation_of(last, constants)
        if not isinstance(conv, Conv) or conv.rank != 2 or conv.activation or not activation:
            continue
        if any(reads[name] > 1 or name in formats for name in (conv.output, shuffle.output)):
            continue
        steps[conv.output] = replace(conv, activation=activation)
        steps[last.output] = Convert(name=last.name, inputs=last.inputs, output=last.output)
        quant = formats.get(last.output)
        if quant is not None and (quant.gain is None or quant.axis == -3):
            formats[conv.output] = formats[shuffle.output] = quant
            if quant.gain is not None:
                name = f"{quant.gain}:times {shuffle.factor}"
                added[name] = constants[quant.gain].repeat_interleave(shuffle.factor**2)
                formats[conv.output] = replace(quant, gain=name)
    return replace(program, steps=tuple(steps.values()), formats=formats), {**constants, **added}


def _activation_of(step: Step, constants: Constants) -> Activation | None:
    if isinstance(step, PRelu) and len(slopes := constants[step.slopes]) == 1 and torch.isfinite(slopes):
        return Activation("leaky_relu", slope=slopes.item())
    return step.activation if isinstance(step, Activate) else None
