"""The values of one call, as portable kernels read them.

A uint8 value is held as whole numbers in a float32 tensor, so a NaN spreads just as it does in float.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fxquant.program import formulas
from fxquant.program.formats import Constants, Quant, rounding_of, scale_of
from fxquant.program.functions import ROOT_OF_HALF_BITS
from fxquant.program.sizes import Shapes


class TensorMath:
    """`formulas.Math` for tensors. Every operation passes a NaN on."""

    minimum = staticmethod(torch.clamp_max)
    maximum = staticmethod(torch.clamp_min)
    absolute = staticmethod(torch.abs)
    divide = staticmethod(torch.div)
    round = staticmethod(torch.round)
    where = staticmethod(torch.where)

    def constant(self, number: float, like: torch.Tensor) -> torch.Tensor:
        return torch.full_like(like, number)

    def power_of_two(self, exponent: torch.Tensor) -> torch.Tensor:
        return ((exponent.to(torch.int32) + 127) << 23).view(torch.float32)

    def sqrt(self, x: torch.Tensor) -> torch.Tensor:
        """Through float64, since torch's float32 roots are not always the nearest."""
        return x.double().sqrt().float()

    def split_exponent(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        exponent = (x.view(torch.int32) - ROOT_OF_HALF_BITS) >> 23
        return exponent.float(), (x.view(torch.int32) - (exponent << 23)).view(torch.float32)


MATH: Any = TensorMath()


@dataclass
class Frame:
    """What a portable kernel reads: earlier values by name, every value's shape, and the constants."""

    formats: Mapping[str, Quant]
    constants: Constants
    shapes: Shapes
    stored: dict[str, torch.Tensor]
    device: torch.device
    channels_last: Container[str] = ()
    """The values that the float model would hold channels-last."""

    def real(self, name: str) -> torch.Tensor:
        """A value as the float32 numbers that it stands for."""
        quant = self.formats.get(name)
        if quant is None:
            return self.stored[name]
        return formulas.dequantize(
            self.stored[name], float(quant.zero_point), scale_of(quant, self.constants)
        )

    def in_format(self, name: str, real: torch.Tensor) -> torch.Tensor:
        """`real` as the value `name` is stored."""
        quant = self.formats.get(name)
        if quant is None:
            return real
        rounding = rounding_of(quant, self.constants)
        return formulas.to_levels(MATH, real, rounding).round() + rounding.zero_point
