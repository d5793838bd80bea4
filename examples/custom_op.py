"""Teach fxquant an op in one file: `flip`, as in a network that reads a mirrored copy of its features.

Without this file the op runs in float, and splits the model into two int8 regions.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import fxquant
from fxquant.extend import KernelOp, Mixing, Operands, Sample, Spelling, Step, register_op, setting


@dataclass(frozen=True, kw_only=True)
class Reverse(Step):
    """The op in a kernel program. Its fields are plain data, so converted models can be saved."""

    axes: tuple[int, ...]

    @property
    def mixing(self) -> Mixing:
        return Mixing(self.axes)

    def output_shape(self, shapes: Any) -> tuple[int, ...]:
        return shapes[self.inputs[0]]

    def run_portable(self, frame: Any) -> torch.Tensor:
        return frame.real(self.inputs[0]).flip(self.axes)

    def write_onnx(self, w: Any) -> str:
        last, before_first = [-1] * len(self.axes), [-(2**30)] * len(self.axes)
        return w.op("Slice", w.real(self.inputs[0]), last, before_first, list(self.axes), last)


@register_op
class Flip(KernelOp):
    name = "flip"
    spellings = (Spelling((torch.flip, "flip", torch.ops.aten.flip), ("input", "*dims")),)
    # It only moves values, so it needs no observer: the next layer's rounding moves up to the layer before.
    # The reference is the float op itself, between the roundings that this placement gives.
    operands = Operands.COMMUTE

    def step(self, call: Any, build: Any) -> Reverse:
        dims = setting(call, "dims")
        return Reverse(**build.common(call["input"]), axes=(dims,) if isinstance(dims, int) else tuple(dims))

    def samples(self) -> list[Sample]:
        return [Sample(torch.flip, (2, 3)), Sample("flip", -1)]


class Mirrored(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 3, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x).relu().flip(-1))


if __name__ == "__main__":
    print(fxquant.summary(fxquant.quantize(Mirrored().eval(), [torch.rand(4, 3, 32, 32)])))
