"""A histogram that any two tensors can share, whatever their ranges."""

import math
from collections import defaultdict
from typing import Any, ClassVar, Self

import numpy as np
import torch

from fxquant.core.errors import FxQuantError
from fxquant.observers.statistics import Arrays, Reading, Statistic

OCTAVES = 32
"""How far below the greatest magnitude values are told apart. Smaller ones count as zero."""

_MANTISSA_BITS = 23
_GREATEST_EXPONENT = 254
_LEAST_SAMPLE = 2048
_WIDEST_STRIDE = 100


class Distribution(Statistic):
    """Counts of values by sign (row 0 is positive) and magnitude.

    A bin is a run of consecutive float32 numbers, so bins are equally wide within an octave and their
    edges never depend on the data. A wider range only slides the window: no count is ever split, and
    merging is exact in any order.
    """

    dtypes: ClassVar = {"counts": torch.int64, "peaks": torch.int64, "lowest_octave": torch.int64}

    def __init__(self, bins: int = 2048) -> None:
        super().__init__()
        per_octave = 2 ** min(max(math.ceil(math.log2(bins / OCTAVES)), 4), 12)
        self.arrays = {
            "counts": np.zeros((2, OCTAVES * per_octave), np.int64),
            "peaks": np.zeros((2, OCTAVES * per_octave), np.int64),
            "lowest_octave": np.zeros((), np.int64),
        }

    @property
    def per_octave(self) -> int:
        return self.arrays["counts"].shape[1] // OCTAVES

    def add_all(self, values: torch.Tensor, magnitude: float) -> None:
        """Count each of the flat, finite `values`, of which none is larger than `magnitude`."""
        self._make_room(magnitude)
        self.arrays["counts"] += self._count(values.cpu().numpy())

    def add_sample(self, reading: Reading) -> None:
        """Count an evenly spaced sample of a large tensor, which costs far less than counting it all.

        A sample misses rare large values, so the extremes of each channel are counted too, as `peaks`.
        """
        size = reading.values.numel()
        stride = min(max(size // _LEAST_SAMPLE, 1), _WIDEST_STRIDE)
        while math.gcd(stride, size) > 1:  # else whole channels or columns would be skipped
            stride += 1
        if reading.values.is_cpu:
            sample = reading.values.numpy().reshape(-1)[::stride].copy()
        else:
            sample = reading.values.flatten()[::stride].numpy(force=True)
        self._defer(len(sample), sample, stride, reading.reduced, max(-reading.low, reading.high))

    def _absorb(self, updates: list[tuple[Any, ...]]) -> None:
        self._make_room(max(magnitude for *_, magnitude in updates))
        samples, peaks = defaultdict(list), []
        for sample, stride, reduced, _ in updates:
            samples[stride].append(sample)
            if stride > 1:
                peaks.append(reduced[:2] if reduced.shape[1] == 1 else (reduced[0].min(0), reduced[1].max(0)))
        for stride, group in samples.items():
            self.arrays["counts"] += self._count(np.concatenate(group)) * stride
        if peaks:
            extremes = np.concatenate(peaks, None, dtype=np.float32)
            self.arrays["peaks"] += self._count(extremes[np.isfinite(extremes)])

    def merge(self, other: Self) -> None:
        if other.per_octave != self.per_octave:
            raise FxQuantError("the histograms have different numbers of bins")
        self._slide_to(int(other.arrays["lowest_octave"]))
        octaves = int(self.arrays["lowest_octave"] - other.arrays["lowest_octave"])
        for name in ("counts", "peaks"):
            self.arrays[name] += _slid(other.arrays[name], octaves * self.per_octave)

    def counts(self) -> np.ndarray:
        """The best estimate of how many values fell in each bin, as (2, bins)."""
        return np.maximum(self.arrays["counts"], self.arrays["peaks"]).astype(float)

    def edges(self) -> np.ndarray:
        """The bins' edges as magnitudes, from zero up."""
        octave, step = np.divmod(np.arange(OCTAVES * self.per_octave + 1), self.per_octave)
        exponent = octave + int(self.arrays["lowest_octave"])
        edges = np.ldexp((exponent > 0) + step / self.per_octave, np.maximum(exponent, 1) - 127)
        edges[0] = 0
        return edges

    def cumulative(self, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
        """Signed edges, cut to the data's true range, and how many values lie below each."""
        edges, (positive, negative) = self.edges(), self.counts()
        edges[1] = 0  # the lowest bin is mostly exact zeros
        signed = np.concatenate((-edges[:0:-1], edges)).clip(low, high)
        return signed, np.concatenate(([0], negative[::-1], positive)).cumsum()

    @staticmethod
    def consistent(arrays: Arrays) -> bool:
        counts, peaks, lowest = arrays["counts"], arrays["peaks"], arrays["lowest_octave"]
        return bool(
            counts.shape == peaks.shape
            and counts.shape in [(2, OCTAVES << bits) for bits in range(4, 13)]
            and min(counts.min(), peaks.min()) >= 0
            and lowest.shape == ()
            and 0 <= lowest <= _GREATEST_EXPONENT + 1 - OCTAVES
        )

    def _make_room(self, magnitude: float) -> None:
        if magnitude > 0:
            exponent = math.frexp(magnitude)[1] + 126
            self._slide_to(exponent + 1 - OCTAVES)

    def _slide_to(self, lowest_octave: int) -> None:
        octaves = lowest_octave - int(self.arrays["lowest_octave"])
        if octaves > 0:
            self.arrays["lowest_octave"] += octaves
            for name in ("counts", "peaks"):
                self.arrays[name] = _slid(self.arrays[name], octaves * self.per_octave)

    def _count(self, values: np.ndarray) -> np.ndarray:
        bits, per_octave = np.ascontiguousarray(values).view(np.int32), self.per_octave
        size = OCTAVES * per_octave
        index = (bits & 0x7FFFFFFF) >> (_MANTISSA_BITS + 1 - per_octave.bit_length())
        index -= int(self.arrays["lowest_octave"]) * per_octave
        index &= ~index >> 31  # max(index, 0)
        index += (bits >> 31) & size
        return np.bincount(index, minlength=2 * size).reshape(2, size)


def _slid(counts: np.ndarray, bins: int) -> np.ndarray:
    """`counts` in a window that starts `bins` higher. What falls out of it joins the lowest bin."""
    result = np.zeros_like(counts)
    kept = counts[:, bins:]
    result[:, : kept.shape[1]] = kept
    result[:, 0] += counts[:, :bins].sum(1)
    return result
