"""Observers that choose a range from the distribution of the values."""

from typing import Any

import numpy as np
import torch

from fxquant.core.errors import ConfigError
from fxquant.observers import grids, ranges
from fxquant.observers.distribution import Distribution
from fxquant.observers.grids import EPS
from fxquant.observers.minmax import MinMaxObserver
from fxquant.observers.statistics import Reading


class HistogramObserver(MinMaxObserver):
    """The range that gives the least squared error, counting both rounding and clipping."""

    def __init__(
        self,
        bins: int = 2048,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_tensor_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        factory_kwargs: dict[str, Any] | None = None,
        eps: float = EPS,
        is_dynamic: bool = False,
    ) -> None:
        super().__init__(dtype, qscheme, reduce_range, quant_min, quant_max, factory_kwargs, eps, is_dynamic)
        if not isinstance(bins, int) or bins < 1:
            raise ConfigError(f"bins must be a positive integer, not {bins!r}.")
        if is_dynamic:
            raise ConfigError(f"{type(self).__name__} cannot be dynamic. Use default_dynamic_quant_observer.")
        self.bins = bins
        self.distribution = Distribution(bins)

    @property
    def histogram(self) -> torch.Tensor:
        """The counts in `bins` equal bins from `min_val` to `max_val`, for plotting."""
        low, high = float(self.min_val), float(self.max_val)
        if low > high:
            return torch.zeros(self.bins)
        edges, below = self.distribution.cumulative(low, high)
        inner = np.interp(np.linspace(low, high, self.bins + 1)[1:-1], edges, below)
        return torch.from_numpy(np.diff(inner, prepend=0, append=below[-1])).float()

    def observe(self, reading: Reading) -> None:
        super().observe(reading)
        self.distribution.add_sample(reading)

    def reset_min_max_vals(self) -> None:
        super().reset_min_max_vals()
        self.distribution = Distribution(self.bins)

    def choose_range(self) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = float(self.min_val), float(self.max_val)
        if low >= high:
            return self.min_val, self.max_val
        low, high = self._clip(low, high)
        return self.min_val.new_tensor(low), self.max_val.new_tensor(high)

    def _clip(self, low: float, high: float) -> tuple[float, float]:
        steps = self.quant_max - self.quant_min
        return ranges.least_error_range(self.distribution, low, high, steps, self.qscheme in grids.SYMMETRIC)

    def _observe_all(self, values: torch.Tensor) -> None:
        super()._observe_all(values)
        self.distribution.add_all(values, max(-float(self.min_val), float(self.max_val)))


class PercentileObserver(HistogramObserver):
    """The range from the `100 - percentile`th percentile to the `percentile`th."""

    def __init__(
        self,
        percentile: float = 99.99,
        bins: int = 2048,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_tensor_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        factory_kwargs: dict[str, Any] | None = None,
        eps: float = EPS,
    ) -> None:
        super().__init__(bins, dtype, qscheme, reduce_range, quant_min, quant_max, factory_kwargs, eps)
        if not 50 < percentile <= 100:
            raise ConfigError(
                f"percentile is in per cent, above 50 and up to 100, as in 99.99: not {percentile}."
            )
        self.percentile = percentile

    def _clip(self, low: float, high: float) -> tuple[float, float]:
        return ranges.percentile_range(self.distribution, low, high, self.percentile)
