"""From a range of values to an integer grid, with torch.ao's arithmetic."""

from typing import Any

import torch

from fxquant.core.errors import ConfigError
from fxquant.core.qparams import WORD_MAX, ActivationQParams

EPS = torch.finfo(torch.float32).eps

PER_TENSOR = (torch.per_tensor_affine, torch.per_tensor_symmetric)
PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric, torch.per_channel_affine_float_qparams)
SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)

# The quantized dtypes serve only as labels here: no tensor ever has one.
DTYPE_LIMITS = {
    torch.quint8: (0, 255),
    torch.uint8: (0, 255),
    torch.qint8: (-128, 127),
    torch.int8: (-128, 127),
    torch.quint4x2: (0, 15),
    torch.int16: (-(2**15), 2**15 - 1),
    torch.uint16: (0, 2**16 - 1),
    torch.qint32: (-(2**31), 2**31 - 1),
    torch.int32: (-(2**31), 2**31 - 1),
}


def integer_limits(
    dtype: torch.dtype, quant_min: int | None = None, quant_max: int | None = None, reduce_range: bool = False
) -> tuple[int, int]:
    """The least and greatest integer of a grid."""
    if dtype not in DTYPE_LIMITS:
        raise ConfigError(f"An observer cannot quantize to {dtype!r}. Use torch.quint8 or torch.qint8.")
    least, greatest = DTYPE_LIMITS[dtype]
    low = least if quant_min is None else quant_min
    high = greatest if quant_max is None else quant_max
    if not (isinstance(low, int) and isinstance(high, int) and low <= 0 <= high and low < high):
        raise ConfigError(f"quant_min={low!r} and quant_max={high!r} must be integers around zero, in order.")
    if high - low > greatest - least:
        raise ConfigError(f"{low}..{high} does not fit {dtype}. Narrow quant_min and quant_max.")
    return (low // 2, high // 2) if reduce_range else (low, high)


def _limits(observer: Any) -> tuple[int, int]:
    name, dtype = type(observer).__name__, getattr(observer, "dtype", None)
    low, high = getattr(observer, "quant_min", None), getattr(observer, "quant_max", None)
    if low is None or high is None:
        if dtype not in DTYPE_LIMITS:
            raise ConfigError(f"{name} has dtype {dtype}, which is no integer grid. Use quint8 or qint8.")
        low, high = integer_limits(dtype, low, high, getattr(observer, "reduce_range", False))
    return int(low), int(high)


def byte_limits(observer: Any) -> tuple[int, int]:
    """The limits of a weight observer's grid, which must fit a signed or an unsigned byte."""
    low, high = _limits(observer)
    if not (0 <= low < high <= 255 or -128 <= low < high <= 127):
        raise ConfigError(
            f"{type(observer).__name__} quantizes to {low}..{high}, but the kernels hold 8 bits of a weight. "
            "Use torch.qint8, or None as the QConfig to keep a layer in float."
        )
    return low, high


def word_limits(observer: Any) -> tuple[int, int]:
    """The limits of any observer's grid, which must fit 16 bits."""
    low, high = _limits(observer)
    if not (low < high and high - min(low, 0) <= WORD_MAX):
        raise ConfigError(
            f"{type(observer).__name__} quantizes to {low}..{high}, but the kernels hold 8 bits of a weight "
            f"and 8 or 16 of an activation. Use torch.quint8, or quant_min=0 and quant_max={WORD_MAX}, or None "
            "as the QConfig to keep a layer in float."
        )
    return low, high


def unsigned_grid(scale: float, zero_point: int, low: int, high: int) -> ActivationQParams:
    """The same real values on levels that are not negative. A signed byte moves by 128, whatever its limits."""
    shift = 128 if -128 <= low < 0 and high <= 127 else max(-low, 0)
    return ActivationQParams(scale, zero_point + shift, low + shift, high + shift)


def affine_grid(
    low: torch.Tensor, high: torch.Tensor, qmin: int, qmax: int, eps: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The grid over `low..high`, widened so that zero is exact."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = _step(low, high, qmax - qmin).maximum(eps)
    return scale, (qmin - (low / scale).round().long()).clamp(qmin, qmax).int()


def symmetric_scale(
    low: torch.Tensor, high: torch.Tensor, qmin: int, qmax: int, eps: torch.Tensor
) -> torch.Tensor:
    return (torch.maximum(-low, high).clamp(min=0) / ((qmax - qmin) / 2)).maximum(eps)


def float_offset_grid(
    low: torch.Tensor, high: torch.Tensor, qmin: int, qmax: int, eps: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The grid over exactly `low..high`, whose zero point need not be a whole number."""
    scale = _step(low, high, qmax - qmin)
    scale = torch.where(scale > eps, scale, 1.0)
    return scale, qmin - low / scale


def _step(low: torch.Tensor, high: torch.Tensor, steps: int) -> torch.Tensor:
    step = (high - low) / float(steps)
    return torch.where(step.isinf(), high / float(steps) - low / float(steps), step)
