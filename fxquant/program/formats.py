"""How a program's values are stored, and the factors that `formulas` needs for that.

A value is float32, or uint8 if it has a `Quant`. Tensors such as weights are named, not held, so a program is
run with a mapping of constants. Each factor is a float32 tensor that broadcasts against its value.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fxquant.program.formulas import Rounding

Constants = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Quant:
    """A uint8 format: `q = clamp(round(x * gain / scale) + zero_point, qmin, qmax)`, ties to even."""

    scale: float
    zero_point: int
    qmin: int = 0
    qmax: int = 255
    gain: str | None = None
    """The constant with the smoothing scales: a positive float32 per channel, which evens out their ranges."""
    axis: int = -1
    """The channel axis for `gain`, counted from the end."""


def exact_scale(quant: Quant, constants: Constants) -> torch.Tensor:
    """The distance between a format's levels, as float64."""
    if quant.gain is None:
        return torch.tensor(quant.scale, dtype=torch.float64, device="cpu")
    return along(quant.scale / constants[quant.gain].double(), -quant.axis - 1)


def scale_of(quant: Quant, constants: Constants) -> torch.Tensor:
    return exact_scale(quant, constants).float()


def rounding_of(quant: Quant, constants: Constants) -> Rounding:
    low, high = float(quant.qmin - quant.zero_point), float(quant.qmax - quant.zero_point)
    return Rounding(exact_scale(quant, constants).reciprocal().float(), low, high, quant.zero_point)


def along(per_channel: torch.Tensor, trailing: int) -> torch.Tensor:
    """A vector, shaped to broadcast along the axis that `trailing` more axes follow."""
    return per_channel.reshape(-1, *(1,) * trailing)
