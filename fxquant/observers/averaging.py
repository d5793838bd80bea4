"""Observers whose range is a moving average of each batch's extremes."""

from typing import Any

import torch

from fxquant.core.errors import ConfigError
from fxquant.observers.grids import EPS
from fxquant.observers.minmax import MinMaxObserver, PerChannelMinMaxObserver, RangeObserver


class MovingAverage(RangeObserver):
    """Moves the range towards each batch's by the share `averaging_constant`."""

    def _start_averaging(self, averaging_constant: float) -> None:
        if not 0 <= averaging_constant <= 1:
            raise ConfigError(f"averaging_constant must be from 0 to 1, not {averaging_constant}.")
        if self.is_dynamic and averaging_constant != 1:
            raise ConfigError("A dynamic range follows each input, so it needs averaging_constant=1.")
        self.averaging_constant = averaging_constant

    def _is_settled(self, low: float, high: float) -> bool:
        return False

    def _include(self, low: torch.Tensor, high: torch.Tensor) -> None:
        if self.min_val.numel():
            low, high = self._towards(self.min_val.to(low), low), self._towards(self.max_val.to(high), high)
        self.min_val, self.max_val = low, high

    def _towards(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        moved = old + self.averaging_constant * (new - old)
        # Infinity stands for no data. It also comes from an overflow in new - old.
        return moved.where(moved.isfinite(), new.where(new.isfinite(), old))


class MovingAverageMinMaxObserver(MovingAverage, MinMaxObserver):
    def __init__(
        self,
        averaging_constant: float = 0.01,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_tensor_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        eps: float = EPS,
        is_dynamic: bool = False,
        factory_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(dtype, qscheme, reduce_range, quant_min, quant_max, factory_kwargs, eps, is_dynamic)
        self._start_averaging(averaging_constant)


class MovingAveragePerChannelMinMaxObserver(MovingAverage, PerChannelMinMaxObserver):
    def __init__(
        self,
        averaging_constant: float = 0.01,
        ch_axis: int = 0,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_channel_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        eps: float = EPS,
        is_dynamic: bool = False,
        factory_kwargs: dict[str, Any] | None = None,
    ) -> None:
        grid = (dtype, qscheme, reduce_range, quant_min, quant_max)
        super().__init__(ch_axis, *grid, factory_kwargs, eps, is_dynamic)
        self._start_averaging(averaging_constant)
