"""Quantization parameters of weights and activations, and the rounding that they stand for."""

from dataclasses import dataclass

import torch

BYTE_MAX, WORD_MAX = 255, 65535
"""The greatest levels of 8-bit and of 16-bit activations."""


@dataclass(frozen=True)
class WeightQParams:
    """A grid for a weight seen as a matrix with one row per output channel (see `core.layouts`)."""

    scale: torch.Tensor
    """float32: (rows,), or (rows, groups) with `group_size`."""
    zero_point: torch.Tensor
    """float32, shaped like `scale`, in the signed domain of `qmin` and `qmax`."""
    qmin: int = -127
    qmax: int = 127
    group_size: int | None = None

    def quantize(self, rows: torch.Tensor) -> torch.Tensor:
        """The int8 values nearest to `rows`."""
        scale, zero_point = self._per_element(rows.shape[1])
        whole = zero_point.round()
        steps = (rows / scale + (zero_point - whole)).round() + whole
        return steps.clamp(self.qmin, self.qmax).to(torch.int8)

    def dequantize(self, values: torch.Tensor) -> torch.Tensor:
        scale, zero_point = self._per_element(values.shape[1])
        return (values.to(scale.dtype) - zero_point) * scale

    def times(self, factors: torch.Tensor) -> "WeightQParams":
        """The grid on which rows that were multiplied by `factors` have the same integers, but for their signs."""
        factors = factors[:, None] if self.group_size else factors
        scale = (self.scale * factors.abs()).clamp(min=torch.finfo().tiny)
        zero_point = (self.zero_point * factors.sign()).clamp(self.qmin, self.qmax)
        return WeightQParams(scale, zero_point, self.qmin, self.qmax, self.group_size)

    def _per_element(self, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
        if self.group_size is None:
            return self.scale[:, None], self.zero_point[:, None]
        group = torch.arange(columns, device=self.scale.device) // self.group_size
        return self.scale[:, group], self.zero_point[:, group]


@dataclass(frozen=True)
class ActivationQParams:
    """A uint8 or uint16 grid. Signed grids are shifted up, which leaves their real values as they were."""

    scale: float
    zero_point: int
    qmin: int = 0
    qmax: int = 255

    @property
    def is_wide(self) -> bool:
        """Whether it needs 16 bits. Only layers read such a grid, and they round their own input to it."""
        return self.qmax > BYTE_MAX
