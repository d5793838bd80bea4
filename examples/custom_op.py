"""Teach fxquant an op in one file: pixel shuffle, the upsampler of super-resolution networks.

Without this file the op runs in float, and splits the model into two int8 regions.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.extend import (
    KernelOp,
    Operands,
    Sample,
    Spelling,
    Step,
    onnx_form,
    portable_kernel,
    register_op,
    setting,
    shape_rule,
)


@dataclass(frozen=True, kw_only=True)
class Shuffle(Step):
    """The op in a kernel program. Its fields are plain data, so converted models can be saved."""

    factor: int


@register_op
class PixelShuffle(KernelOp):
    name = "pixel_shuffle"
    spellings = (
        Spelling(
            (nn.PixelShuffle, F.pixel_shuffle, torch.ops.aten.pixel_shuffle), ("input", "upscale_factor")
        ),
    )
    # It only moves values, so it needs no observer: the next layer's rounding moves up to the layer before.
    # The reference is the float op itself, between the roundings that this placement gives.
    operands = Operands.COMMUTE

    def step(self, call: Any, build: Any) -> Shuffle:
        return Shuffle(**build.common(call["input"]), factor=setting(call, "upscale_factor"))

    def samples(self) -> list[Sample]:
        return [Sample(nn.PixelShuffle, 2), Sample(F.pixel_shuffle, upscale_factor=2)]


@shape_rule(Shuffle)
def shuffled_shape(step: Shuffle, shapes: Any) -> tuple[int, ...]:
    *batch, channels, height, width = shapes[step.inputs[0]]
    return (*batch, channels // step.factor**2, height * step.factor, width * step.factor)


@portable_kernel(Shuffle)
def shuffle(step: Shuffle, frame: Any) -> torch.Tensor:
    return F.pixel_shuffle(frame.real(step.inputs[0]), step.factor)


@onnx_form(Shuffle)
def depth_to_space(step: Shuffle, writer: Any) -> Any:
    return writer.op("DepthToSpace", writer.real(step.inputs[0]), blocksize=step.factor, mode="CRD")


def upscaler() -> nn.Module:
    layers = (nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.PixelShuffle(2), nn.Conv2d(8, 3, 3, padding=1))
    return nn.Sequential(*layers).eval()


if __name__ == "__main__":
    print(fxquant.summary(fxquant.quantize(upscaler(), [torch.rand(4, 3, 32, 32)])))
