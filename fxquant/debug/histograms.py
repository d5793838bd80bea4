"""The values at one place in a model, against the range that they are rounded to."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from fxquant.core.qparams import ActivationQParams
from fxquant.observers.statistics import finite_values
from fxquant.program.formats import Quant

BINS = 96
MARGIN = 0.25
"""How far the bins reach beyond each end of the range, as a share of it."""


@dataclass
class Histogram:
    """Equal bins from `start` to `stop`. Those at the ends also count whatever lies further out."""

    name: str
    low: float
    high: float
    """The ends of the chosen range."""
    step: float
    start: float
    stop: float
    least: float = math.inf
    greatest: float = -math.inf
    clipped: float = 0
    """How many values lay more than half a step outside the range."""
    counts: list[float] = field(default_factory=lambda: [0] * BINS)

    @classmethod
    def around(cls, name: str, grid: Quant | ActivationQParams) -> Self:
        low, high = ((end - grid.zero_point) * grid.scale for end in (grid.qmin, grid.qmax))
        margin = MARGIN * max(high - low, grid.scale)
        return cls(name, low, high, grid.scale, low - margin, high + margin)

    @classmethod
    def of_observer(cls, name: str, grid: ActivationQParams, observer: Any) -> Self | None:
        """From what calibration gathered. None if the observer keeps no distribution."""
        if not hasattr(observer, "distribution"):
            return None
        result = cls.around(name, grid)
        result.least, result.greatest = float(observer.min_val), float(observer.max_val)
        edges, below = observer.distribution.cumulative(result.least, result.greatest)
        # Values at an edge belong to the bin above it, as the zeros after a ReLU do.
        inner = np.linspace(result.start, result.stop, BINS + 1)[1:-1] - 1e-3 * grid.scale
        result.counts = np.diff(np.interp(inner, edges, below), prepend=0, append=below[-1]).round().tolist()
        under, over = np.interp([result.low - grid.scale / 2, result.high + grid.scale / 2], edges, below)
        result.clipped = float(under + below[-1] - over)
        return result

    @property
    def total(self) -> float:
        return sum(self.counts)

    def add(self, x: torch.Tensor) -> None:
        values = finite_values(x)
        if values.numel() == 0:
            return
        least, greatest = float(values.amin()), float(values.amax())
        self.least, self.greatest = min(self.least, least), max(self.greatest, greatest)
        self.clipped += int((values < self.low - self.step / 2).count_nonzero())
        self.clipped += int((values > self.high + self.step / 2).count_nonzero())
        bins = (values - self.start).mul_(BINS / (self.stop - self.start)).add_(1e-3).clamp_(0, BINS - 1)
        counts = torch.bincount(bins.to(torch.uint8), minlength=BINS).tolist()
        self.counts = [old + new for old, new in zip(self.counts, counts, strict=True)]
