"""Reducing a tensor to a few numbers per channel, and adding those up over many tensors.

Only the reductions run on the tensor's device. The bookkeeping is in numpy, whose small
operations cost a fraction of torch's: calibration does them for every site and batch.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import nn

from fxquant.backends.moments import channel_moments
from fxquant.core.errors import FxQuantError

Arrays = Mapping[str, np.ndarray]

_QUEUED_VALUES = 2**16
_QUEUED_UPDATES = 16


@dataclass
class Reading:
    """The finite values of one tensor, reduced."""

    values: torch.Tensor
    """All of them, as contiguous float32."""
    reduced: np.ndarray
    """The minimum, maximum, sum and norm, as (4, parts of the tensor, channels)."""
    count: np.ndarray | int
    """How many there are in each channel."""
    low: float
    high: float
    complete: bool = True
    """Whether every value was finite."""


def finite_values(x: torch.Tensor) -> torch.Tensor:
    """The values of `x` that are finite as float32, flat."""
    flat = x.detach().float().reshape(-1)
    return flat if math.isfinite(flat.sum()) else flat[flat.isfinite()]


def read(x: torch.Tensor, channel_axis: int | None) -> Reading | None:
    """Reduce `x` along every axis but `channel_axis`. None if it holds no finite value."""
    if x.numel() == 0:
        return None
    blocks = _as_blocks(x.detach().float(), channel_axis)
    (outer, _, inner), reduced = blocks.shape, channel_moments(blocks)
    _, high, _, norm = reduced.max((1, 2)).tolist()
    if not math.isfinite(norm):
        return _read_with_care(blocks)
    return Reading(blocks, reduced, outer * inner, float(reduced[0].min()), high)


def _as_blocks(x: torch.Tensor, channel_axis: int | None) -> torch.Tensor:
    """`x` as contiguous (outer, channels, inner), without a copy if it is dense in either usual layout."""
    if channel_axis is None or not -x.dim() <= channel_axis < x.dim():
        return x.contiguous().view(1, 1, -1)
    if not x.is_contiguous() and (last := x.movedim(channel_axis, -1)).is_contiguous():
        return last.view(-1, last.shape[-1], 1)
    return x.contiguous().view(math.prod(x.shape[:channel_axis]), x.shape[channel_axis], -1)


def _read_with_care(blocks: torch.Tensor) -> Reading | None:
    """The slow way, for NaN, infinity, and values whose squares overflow float32."""
    values = blocks.cpu().numpy()
    finite = np.isfinite(values)
    if not finite.any():
        return None
    kept = np.where(finite, values, 0).astype(float)
    minimum = kept.min((0, 2), initial=np.inf, where=finite)
    maximum = kept.max((0, 2), initial=-np.inf, where=finite)
    reduced = np.stack((minimum, maximum, kept.sum((0, 2)), np.sqrt(np.square(kept).sum((0, 2)))))[:, None]
    low, high, complete = float(minimum.min()), float(maximum.max()), bool(finite.all())
    return Reading(torch.from_numpy(values[finite]), reduced, finite.sum((0, 2)), low, high, complete)


class Statistic(nn.Module):
    """Numbers gathered from data, as named arrays.

    They appear in `state_dict` like buffers, but `.half()` and `.to()` leave them alone.
    """

    dtypes: ClassVar[dict[str, torch.dtype]]
    is_optional = False
    """Whether a state may lack it, which then means that it is all zeros."""

    def __init__(self) -> None:
        super().__init__()
        self._arrays: dict[str, np.ndarray] = {}
        self._pending: list[tuple[Any, ...]] = []
        self.register_state_dict_post_hook(_add_to_state)
        self.register_load_state_dict_pre_hook(_take_from_state)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        self._catch_up()
        return self._arrays

    @arrays.setter
    def arrays(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays, self._pending = arrays, []

    def _defer(self, size: int, *update: Any) -> None:
        """Queue an update of `size` numbers. Between two layers, with cold caches, it would cost far more."""
        self._pending.append(update)
        if len(self._pending) >= min(_QUEUED_VALUES // size, _QUEUED_UPDATES):
            self._catch_up()

    def _catch_up(self) -> None:
        if self._pending:
            updates, self._pending = self._pending, []
            self._absorb(updates)

    def _absorb(self, updates: list[tuple[Any, ...]]) -> None:
        """The result must not depend on how updates are grouped, or a resumed run would differ."""
        raise NotImplementedError

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> Self:
        statistic = cls()
        statistic.arrays = cls.checked_arrays(tensors)
        return statistic

    @classmethod
    def checked_arrays(cls, tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
        for name, dtype in cls.dtypes.items():
            if getattr(tensors.get(name), "dtype", None) != dtype:
                raise FxQuantError(f"{name!r} must be a tensor of {dtype}")
        arrays = {name: tensors[name].detach().cpu().numpy().copy() for name in cls.dtypes}
        if not cls.consistent(arrays):
            raise FxQuantError(f"the values of {', '.join(cls.dtypes)} contradict each other")
        return arrays

    @staticmethod
    def consistent(arrays: Arrays) -> bool:
        """Whether some data could have given these arrays."""
        raise NotImplementedError

    def merge(self, other: Self) -> None:
        """Add what `other` has seen."""
        raise NotImplementedError


def _add_to_state(statistic: Statistic, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    if not statistic.is_optional or any(array.any() for array in statistic.arrays.values()):
        state.update({prefix + name: torch.tensor(array) for name, array in statistic.arrays.items()})


def _take_from_state(
    statistic: Statistic,
    state: dict[str, Any],
    prefix: str,
    _metadata: Any,
    _strict: bool,
    missing: list[str],
    _unexpected: list[str],
    errors: list[str],
) -> None:
    found = {name: state.pop(prefix + name) for name in statistic.dtypes if prefix + name in state}
    if statistic.is_optional and not found:
        return
    if len(found) < len(statistic.dtypes):
        missing.extend(prefix + name for name in statistic.dtypes if name not in found)
        return
    try:
        statistic.arrays = statistic.checked_arrays(found)
    except FxQuantError as error:
        errors.append(f"{prefix.rstrip('.')}: {error}")


class ChannelStatistics(Statistic):
    """The extremes, mean and mean square of each channel. All are empty before the first data.

    Tensors that disagree on the number of channels are pooled into one channel.
    """

    dtypes: ClassVar = {
        "minimum": torch.float64,
        "maximum": torch.float64,
        "total": torch.float64,
        "total_square": torch.float64,
        "count": torch.int64,
    }
    _JOINS: ClassVar[dict[str, np.ufunc]] = dict(
        dict.fromkeys(dtypes, np.add), minimum=np.minimum, maximum=np.maximum
    )

    def __init__(self) -> None:
        super().__init__()
        self.arrays = {name: np.zeros(0, np.int64 if name == "count" else float) for name in self.dtypes}

    def update(self, reading: Reading) -> None:
        self._defer(reading.reduced.size, reading.reduced, reading.count)

    def _absorb(self, updates: list[tuple[Any, ...]]) -> None:
        for _, alike in itertools.groupby(updates, lambda update: update[0].shape[2]):
            reductions, counts = zip(*alike, strict=True)
            minimum, maximum, total, norm = np.concatenate(reductions, 1)
            count = np.full((1, norm.shape[1]), sum(counts), np.int64)
            self._add((minimum, maximum, total, np.square(norm, dtype=float), count))

    def merge(self, other: Self) -> None:
        if other.has_data:
            self._add([other.arrays[name][None] for name in self.dtypes])

    def _add(self, new: Sequence[np.ndarray]) -> None:
        """Join arrays of (parts, channels), given in the order of `dtypes`, to those that are held."""
        arrays = self.arrays
        for (name, join), parts in zip(self._JOINS.items(), new, strict=True):
            held = arrays[name]
            if len(held) not in (0, parts.shape[1]):
                held = join.reduce(held, keepdims=True)
                parts = join.reduce(parts, 1, held.dtype, keepdims=True)
            rows = np.concatenate((held.reshape(-1, parts.shape[1]), parts))
            # Rows are joined one by one, except that numpy would sum a single column pairwise.
            arrays[name] = join.reduce(rows) if rows.shape[1] > 1 else join.accumulate(rows)[-1]

    @staticmethod
    def consistent(arrays: Arrays) -> bool:
        if any(array.shape != (arrays["count"].size,) for array in arrays.values()):
            return False
        seen = arrays["count"] > 0
        low, high = arrays["minimum"][seen], arrays["maximum"][seen]
        limit = np.finfo(np.float32).max
        return bool(
            (arrays["count"] >= 0).all()
            and (seen.any() or seen.size == 0)
            and ((-limit <= low) & (low <= high) & (high <= limit)).all()
            and np.isfinite(arrays["total"]).all()
            and (np.isfinite(arrays["total_square"]) & (arrays["total_square"] >= 0)).all()
        )

    @property
    def has_data(self) -> bool:
        return len(self.arrays["count"]) > 0

    @property
    def count(self) -> torch.Tensor:
        """How many finite values each channel has had. Where that is none, the others are zero."""
        return torch.tensor(self.arrays["count"])

    @property
    def minimum(self) -> torch.Tensor:
        return self._where_seen(self.arrays["minimum"])

    @property
    def maximum(self) -> torch.Tensor:
        return self._where_seen(self.arrays["maximum"])

    @property
    def mean(self) -> torch.Tensor:
        return self._where_seen(self.arrays["total"] / self.arrays["count"].clip(1))

    @property
    def mean_square(self) -> torch.Tensor:
        """Like the others float32, so it stops at that type's greatest number."""
        mean_square = self.arrays["total_square"] / self.arrays["count"].clip(1)
        return self._where_seen(mean_square.clip(max=np.finfo(np.float32).max))

    def _where_seen(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.where(self.arrays["count"] > 0, values, 0)).float()
