"""Searches the range of each group of weights for the least squared error."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from fxquant.core.qparams import WeightQParams
from fxquant.observers.base import Factory

_SHARES = (1.0, 0.95, 1.05)
"""Of the observed range. More of them gain under 1 % where all columns count alike."""
_WEIGHTED_SHARES = (1.0, 0.95, 1.05, 0.9, 1.1, 1.15)
"""Where a few columns count most, each share is another chance for those weights to lie on a level."""
_ROW_SHARES = tuple(1 + n / 100 for n in range(16))
"""For a row of 8 bits, where clipping costs many steps and a wider range little."""
_PIECE = 2**16
"""Weights that are searched at a time, so that they stay in the cache."""


@dataclass(frozen=True, eq=False)
class RangeSearch:
    """A factory of weight observers whose grid `weight_qparams` goes on to improve."""

    observer: Factory
    importance: torch.Tensor | None = None
    """For each column, how much its squared error counts."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.observer(*args, **kwargs)

    def improved(self, grid: WeightQParams, rows: torch.Tensor) -> WeightQParams:
        """Each share of a range gives a group its integers, and least squares then gives those their scale.

        The observer's own range is among the candidates, so no group's error grows.
        """
        size = min(grid.group_size or rows.shape[1], rows.shape[1])
        filler = (0, -rows.shape[1] % size)
        importance = (
            None if self.importance is None else F.pad(self.importance.to(rows), filler).view(-1, size)
        )
        count = max(_PIECE // rows.shape[1], 1)
        pieces = (part.reshape(len(rows), -1, 1).split(count) for part in (grid.scale, grid.zero_point))
        found = [
            _best(F.pad(piece, filler).reshape(len(piece), -1, size), scale, zero_point, grid, importance)
            for piece, scale, zero_point in zip(rows.split(count), *pieces, strict=True)
        ]
        scale, zero_point = (torch.cat(parts).view(grid.scale.shape) for parts in zip(*found, strict=True))
        return replace(grid, scale=scale, zero_point=zero_point)


def _best(
    groups: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor,
    grid: WeightQParams,
    importance: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`groups` is (rows, groups, size), and the others have 1 for the size."""
    tried = _ROW_SHARES if grid.group_size is None else _SHARES if importance is None else _WEIGHTED_SHARES
    shares = groups.new_tensor(tried).view(-1, 1, 1, 1)
    middle = (grid.qmin + grid.qmax) / 2
    zero_points = (middle + (zero_point - middle) / shares).round().clamp(grid.qmin, grid.qmax)
    # In units of the observer's step, so that no square leaves the range of float32.
    steps = groups / scale
    levels = (
        (steps * shares.reciprocal())
        .round_()
        .add_(zero_points)
        .clamp_(grid.qmin, grid.qmax)
        .sub_(zero_points)
    )
    counted = levels if importance is None else levels * importance
    factors = ((counted * steps).sum(3, True) / (counted * levels).sum(3, True)).nan_to_num(1, 1, 1)
    errors = levels.mul_(factors).sub_(steps).square_()
    best = (errors if importance is None else errors.mul_(importance)).sum(3, True).min(0, True).indices
    return scale * factors.gather(0, best)[0], zero_points.gather(0, best)[0]
