"""Observers that follow the least and the greatest value."""

import math
from typing import Any, ClassVar

import torch

from fxquant.core.errors import ConfigError, warn
from fxquant.observers import grids
from fxquant.observers.base import ObserverBase, take_saved_shapes
from fxquant.observers.grids import EPS
from fxquant.observers.statistics import Reading, finite_values


class UniformQuantizationObserverBase(ObserverBase):
    """The settings of an evenly spaced grid, and the way from a range to its scale and zero point."""

    qschemes: ClassVar[tuple[torch.qscheme, ...]] = grids.PER_TENSOR + grids.PER_CHANNEL
    eps: torch.Tensor

    def __init__(
        self,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_tensor_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        factory_kwargs: dict[str, Any] | None = None,
        eps: float = EPS,
        is_dynamic: bool = False,
    ) -> None:
        super().__init__(dtype, is_dynamic)
        name = type(self).__name__
        if qscheme not in self.qschemes:
            raise ConfigError(f"{name} cannot use qscheme={qscheme}. It takes one of {self.qschemes}.")
        if not 0 < eps < math.inf:
            raise ConfigError(f"{name}: eps is the least scale, so it must be positive, not {eps}.")
        self.qscheme = qscheme
        self.reduce_range = reduce_range
        self.quant_min, self.quant_max = grids.integer_limits(dtype, quant_min, quant_max, reduce_range)
        self.has_customized_qrange = quant_min is not None or quant_max is not None
        if qscheme in grids.SYMMETRIC and reduce_range and self.quant_min == 0:
            raise ConfigError(f"{name}: a symmetric unsigned grid cannot have reduce_range. Use torch.qint8.")
        device = (factory_kwargs or {}).get("device")
        self.register_buffer("eps", torch.tensor([eps], dtype=torch.float32, device=device))
        self.register_load_state_dict_pre_hook(take_saved_shapes)
        self._register_statistics()

    def _register_statistics(self) -> None:
        """Add the buffers in which a subclass keeps what it has seen."""

    def _calculate_qparams(
        self, min_val: torch.Tensor, max_val: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The grid for a range. Subclasses written for torch.ao call it by this name."""
        low, high = torch.atleast_1d(min_val.float(), max_val.float())
        seen = low <= high
        if not seen.any():
            warn(f"{type(self).__name__} has seen no data, so it gives scale 1 and zero point 0.")
            return low.new_ones(1), low.new_zeros(1, dtype=torch.int64)
        low, high = torch.where(seen, low, 0), torch.where(seen, high, 0)
        eps = self.eps.to(low).clamp(min=torch.finfo(torch.float32).tiny)  # .half() flushes a small one
        arguments = (low, high, self.quant_min, self.quant_max, eps)
        if self.qscheme in grids.SYMMETRIC:
            return grids.symmetric_scale(*arguments), torch.full_like(low, self._middle(), dtype=torch.int64)
        if self.qscheme == torch.per_channel_affine_float_qparams:
            return grids.float_offset_grid(*arguments)
        return grids.affine_grid(*arguments)

    def _middle(self) -> int:
        if grids.DTYPE_LIMITS[self.dtype][0] < 0:
            return 0
        return (self.quant_min + self.quant_max + (not self.has_customized_qrange)) // 2


class RangeObserver(UniformQuantizationObserverBase):
    """Keeps `min_val` and `max_val`, for the whole tensor or for each channel."""

    min_val: torch.Tensor
    max_val: torch.Tensor

    def _register_statistics(self) -> None:
        self.register_buffer("min_val", None)
        self.register_buffer("max_val", None)
        self._forget_range()

    def reset_min_max_vals(self) -> None:
        """Forget all data."""
        self._forget_range()

    def choose_range(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The range that the grid will cover."""
        return self.min_val, self.max_val

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._calculate_qparams(*self.choose_range())

    def extra_repr(self) -> str:
        return f"min_val={self.min_val}, max_val={self.max_val}"

    def _forget_range(self) -> None:
        shape = () if self.qscheme in grids.PER_TENSOR else (0,)
        self.min_val = self.eps.new_full(shape, math.inf)
        self.max_val = self.eps.new_full(shape, -math.inf)

    def _is_settled(self, low: float, high: float) -> bool:
        """Whether including this range would change nothing, as it mostly does not."""
        return self.min_val.item() <= low and high <= self.max_val.item()

    def _include(self, low: torch.Tensor, high: torch.Tensor) -> None:
        # Never in place: a buffer made under inference_mode could not be written outside it.
        if self.min_val.numel():
            low, high = low.minimum(self.min_val.to(low)), high.maximum(self.max_val.to(high))
        self.min_val, self.max_val = low, high


class MinMaxObserver(RangeObserver):
    """One range for the whole tensor, from the least value seen to the greatest."""

    qschemes = grids.PER_TENSOR

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = finite_values(x)
        if values.numel():
            self._observe_all(values)
        return x

    def observe(self, reading: Reading) -> None:
        """`forward` for a tensor that is already reduced."""
        if not self._is_settled(reading.low, reading.high):
            self._include(*self.eps.new_tensor([reading.low, reading.high], dtype=torch.float32))

    def _observe_all(self, values: torch.Tensor) -> None:
        self._include(*values.aminmax())


class PerChannelMinMaxObserver(RangeObserver):
    """A range for each index along `ch_axis`."""

    qschemes = grids.PER_CHANNEL

    def __init__(
        self,
        ch_axis: int = 0,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_channel_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        factory_kwargs: dict[str, Any] | None = None,
        eps: float = EPS,
        is_dynamic: bool = False,
    ) -> None:
        super().__init__(dtype, qscheme, reduce_range, quant_min, quant_max, factory_kwargs, eps, is_dynamic)
        self.ch_axis = ch_axis

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel() == 0:
            return x
        parts = self._split(x.detach().float())
        if self.min_val.numel() and self.min_val.shape != parts.shape[:-1]:
            raise ConfigError(
                f"{type(self).__name__} has ranges of shape {list(self.min_val.shape)}, which a tensor of "
                f"shape {list(x.shape)} does not fit. Check ch_axis, or call reset_min_max_vals()."
            )
        low, high = parts.amin(-1), parts.amax(-1)
        if not (high - low).isfinite().all():
            finite = parts.isfinite()
            low, high = parts.where(finite, math.inf).amin(-1), parts.where(finite, -math.inf).amax(-1)
        self._include(low, high)
        return x

    def _split(self, x: torch.Tensor) -> torch.Tensor:
        """`x` with the values that share a range along its last axis."""
        return x.movedim(self.ch_axis, 0).reshape(x.shape[self.ch_axis], -1)


class GroupedMinMaxObserver(PerChannelMinMaxObserver):
    """A range for each run of `group_size` weights in an output channel. The default grid is int4."""

    def __init__(
        self,
        group_size: int = 32,
        dtype: torch.dtype = torch.qint8,
        qscheme: torch.qscheme = torch.per_channel_affine,
        quant_min: int = -8,
        quant_max: int = 7,
        eps: float = EPS,
    ) -> None:
        if not isinstance(group_size, int) or group_size < 1:
            raise ConfigError(f"group_size must be a positive integer, not {group_size!r}.")
        super().__init__(0, dtype, qscheme, quant_min=quant_min, quant_max=quant_max, eps=eps)
        self.group_size = group_size

    def _split(self, x: torch.Tensor) -> torch.Tensor:
        rows = super()._split(x)
        size = min(self.group_size, rows.shape[1])
        filler = rows[:, -1:].expand(-1, -rows.shape[1] % size)
        return torch.cat((rows, filler), 1).unflatten(1, (-1, size))
