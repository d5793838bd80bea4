"""Choosing a range from a distribution whose true extremes are `low` and `high`."""

import numpy as np

from fxquant.observers.distribution import Distribution

# Limits to try, as shares of the extreme: close together near it, and down to 1/4096.
_SHARES = 2.0 ** (-12 * np.linspace(0, 1, 128) ** 2)

# Clipping has to pay for itself: the full range is exact for data that already lies on a grid.
_LEAST_GAIN = 0.02


class _Side:
    """The magnitudes of one sign, and what each candidate limit would clip off them."""

    def __init__(self, counts: np.ndarray, centres: np.ndarray, extreme: float) -> None:
        self.limits = extreme * _SHARES if extreme > 0 else np.zeros(1)
        occupied = np.flatnonzero(counts[1:]) + 1  # the lowest bin is zero, which is always exact
        values, counts = np.minimum(centres[occupied], extreme), counts[occupied]
        values[-1:] = extreme
        excess = values - self.limits[:, None]
        self.clipped = (excess >= 0) @ counts
        self.clipping_error = np.square(excess.clip(0)) @ counts
        self._values = values
        self._count_below = np.concatenate(([0], counts)).cumsum()
        self._energy_below = np.concatenate(([0], counts * values**2)).cumsum()

    def rounding_error(self, step: np.ndarray, clipped: np.ndarray) -> np.ndarray:
        """Rounding costs step^2 / 12 for each value in range, or the value's own square if that is less."""
        small = np.searchsorted(self._values, step / np.sqrt(12))
        rounded = (self._count_below[-1] - self._count_below[small] - clipped).clip(0)
        return self._energy_below[small] + rounded * step**2 / 12


def least_error_range(
    distribution: Distribution, low: float, high: float, steps: int, symmetric: bool = False
) -> tuple[float, float]:
    """The range whose grid of `steps` steps gives the least squared error, clipping included."""
    edges, counts = distribution.edges(), distribution.counts()
    centres = (edges[:-1] + edges[1:]) / 2
    if symmetric:
        side = _Side(counts.sum(0), centres, max(-low, high))
        error = side.clipping_error + side.rounding_error(2 * side.limits / steps, side.clipped)
        limit = float(side.limits[_best(error)])
        return max(low, -limit), min(high, limit)
    above, below = _Side(counts[0], centres, max(high, 0)), _Side(counts[1], centres, max(-low, 0))
    step = (above.limits + below.limits[:, None]) / steps
    error = above.clipping_error + above.rounding_error(step, above.clipped)
    error += below.clipping_error[:, None] + below.rounding_error(step, below.clipped[:, None])
    row, column = divmod(_best(error), len(above.limits))
    return -float(below.limits[row]), float(above.limits[column])


def _best(error: np.ndarray) -> int:
    return int(error.argmin()) if error.min() < (1 - _LEAST_GAIN) * error.flat[0] else 0


def percentile_range(
    distribution: Distribution, low: float, high: float, percentile: float
) -> tuple[float, float]:
    """The range that leaves out `100 - percentile` per cent of the values at each end."""
    edges, below = distribution.cumulative(low, high)
    outside = below[-1] * (100 - percentile) / 100
    if outside == 0:
        return low, high
    first, last = np.interp([outside, below[-1] - outside], below, edges)
    return float(first), float(last)
