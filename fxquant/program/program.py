"""A program: what one int8 region computes, as plain data.

Values have torch's logical shapes (channels on axis 1); memory layout is a backend's own business.
A value is stored as float32, or as uint8 if `Program.formats` lists it. Every step takes and gives
either, and means `quantize(f(dequantize(inputs)))`. Tensors such as weights are named, not held, so a
program is run with a mapping of constants.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

Constants = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Quant:
    """A uint8 format: `q = clamp(round(x * gain / scale) + zero_point, qmin, qmax)`, ties to even."""

    scale: float
    zero_point: int
    qmin: int = 0
    qmax: int = 255
    gain: str | None = None
    """A positive float32 constant with one factor per channel, which evens out the channels' ranges."""
    axis: int = -1
    """The channel axis for `gain`, counted from the end."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One operation. `name` is the user's name for the layer, for errors and reports."""

    name: str
    inputs: tuple[str, ...]
    output: str

    @property
    def outputs(self) -> tuple[str, ...]:
        """The values that it gives. A step with more than one adds fields for the others."""
        return (self.output,)


@dataclass(frozen=True)
class Program:
    """Steps in running order. Inputs and outputs are never uint8-formatted.

    Inputs are float32, except indices, attention masks and those read only for their shape.
    Outputs are fresh float32 tensors. They are contiguous, or channels-last where torch's would be:
    when the first image input is, or when `channels_last` says that the float weights were.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Step, ...]
    formats: Mapping[str, Quant]
    channels_last: bool = False
