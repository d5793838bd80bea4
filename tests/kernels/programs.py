"""A small program with one of most things in it."""

import torch

from fxquant.program.formats import Quant
from fxquant.program.program import Program
from fxquant.program.sizes import Arithmetic, Dim
from fxquant.steps import Activation, Conv, Convert, Linear, MaxPool, Mean, Weight


def classifier():
    """A conv, a pool and a head. Returns the program and its constants; outputs are features and logits."""
    generator = torch.Generator().manual_seed(0)
    constants = {
        "conv.w": torch.randint(-127, 128, (8, 3, 3, 3), dtype=torch.int8, generator=generator),
        "conv.s": torch.full((8,), 0.002),
        "conv.b": torch.randn(8, generator=generator),
        "fc.w": torch.randint(-127, 128, (5, 8), dtype=torch.int8, generator=generator),
        "fc.s": torch.full((5,), 0.01),
        "gain": torch.linspace(0.5, 2, 8),
    }
    conv = Conv(
        name="conv",
        inputs=("q",),
        output="c",
        mode="static",
        weight=Weight("conv.w", "conv.s", (8, 3, 3, 3)),
        bias="conv.b",
        activation=Activation("clamp", 0.0, float("inf")),
        stride=(1, 1),
        dilation=(1, 1),
        padding=((1, Arithmetic("mod", Dim("x", -2), 2)), (1, 1)),
    )
    window = {"kernel": (2, 2), "stride": (2, 2), "padding": (0, 0), "dilation": (1, 1)}
    steps = (
        Convert(name="input", inputs=("x",), output="q"),
        conv,
        MaxPool(name="pool", inputs=("c",), output="p", **window),
        Convert(name="features", inputs=("p",), output="features"),
        Mean(name="mean", inputs=("p",), output="m", axes=(-2, -1)),
        Linear(
            name="fc", inputs=("m",), output="logits", mode="static", weight=Weight("fc.w", "fc.s", (5, 8))
        ),
    )
    relu = Quant(0.03, 0, gain="gain", axis=-3)
    formats = {"q": Quant(0.03, 128), "c": relu, "p": relu, "m": Quant(0.02, 0)}
    return Program(("x",), ("features", "logits"), steps, formats), constants
