"""How loud single samples were, which statistics over a whole batch hide."""

import math
from typing import Any, ClassVar, Self

import numpy as np
import torch

from fxquant.observers.statistics import Arrays, Reading, Statistic

_OCTAVES = 255
"""float32's exponents, that of infinity aside."""
_MOST_SAMPLES, _MOST_VALUES = 61, 1021
"""How many of a tensor's samples are looked at, and how many of each one's values. That finds a power to about 10 %."""


class SampleSizes(Statistic):
    """How many samples had a mean square in each octave. A sample is what one dynamic range covers.

    Those of all zeros are left out. So is the whole statistic from a state, while it is empty, as in version 1.
    """

    dtypes: ClassVar = {"counts": torch.int64}
    is_optional = True

    def __init__(self) -> None:
        super().__init__()
        self.arrays = {"counts": np.zeros(_OCTAVES, np.int64)}

    def update(self, reading: Reading, samples: int) -> None:
        rows = reading.values.view(samples, -1)
        stride = max(rows.shape[1] // _MOST_VALUES, 1)
        while math.gcd(stride, rows.shape[1]) > 1:  # Or whole channels or columns would be skipped.
            stride += 1
        some = rows[:: -(-samples // _MOST_SAMPLES), ::stride].numpy(force=True).astype(float)
        self._defer(len(some), np.square(some).mean(1))

    def _absorb(self, updates: list[tuple[Any, ...]]) -> None:
        powers = np.concatenate([powers for (powers,) in updates])
        octaves = np.frexp(powers[powers > 0])[1] + _OCTAVES // 2
        self.arrays["counts"] += np.bincount(octaves.clip(0, _OCTAVES - 1), minlength=_OCTAVES)

    def merge(self, other: Self) -> None:
        self.arrays["counts"] += other.arrays["counts"]

    @staticmethod
    def consistent(arrays: Arrays) -> bool:
        return arrays["counts"].shape == (_OCTAVES,) and bool(arrays["counts"].min() >= 0)

    @property
    def has_data(self) -> bool:
        return bool(self.arrays["counts"].any())

    def quantile(self, share: float) -> float:
        """The mean square that this share of the samples stays within, to the middle of its octave."""
        below = self.arrays["counts"].cumsum()
        return 2.0 ** (int(below.searchsorted(max(share * below[-1], 1))) - _OCTAVES // 2 - 0.5)

    def mean(self) -> float:
        counts = self.arrays["counts"]
        return float(counts @ 2.0 ** (np.arange(_OCTAVES) - _OCTAVES // 2 - 0.5) / counts.sum())
