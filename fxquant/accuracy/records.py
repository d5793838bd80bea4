"""What the accurate recipe keeps of a layer's input. Its size is set by the layer, not by the data."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fxquant.passes.numerics.taps import OUTSIDE, tap_sources

_WIDEST_BLOCK = 2304
"""Columns are fitted in blocks of at most so many, as memory and time go with the square."""
_MOST_HELD_OUT = 512
_HELD_OUT_VALUES = 2**22
_HELD_OUT_SHARE = 0.15
_MOST_PER_SAMPLE = 96
_PATCHES_PER_CALL = 2048
"""Taken instead, while there are fewer than four for each column."""


def patches_at(layer: Any, x: torch.Tensor, outputs: Sequence[int], positions: torch.Tensor) -> torch.Tensor:
    """What the weight's columns multiply at the given flat output positions, as (positions, channels, taps)."""
    sources = tap_sources(layer, x.shape, outputs)
    rank = len(sources)
    x = x.reshape(-1, *x.shape[x.dim() - rank - 1 :]).movedim(1, -1)
    inside = torch.ones((), dtype=torch.bool, device="cpu")
    indices: list[torch.Tensor] = []
    for axis in reversed(range(rank)):
        source, length = sources[axis], len(sources[axis])
        index = source[positions % length].view(-1, *[1] * axis, source.shape[1], *[1] * (rank - axis - 1))
        positions, inside = positions // length, inside & (index != OUTSIDE)
        indices.insert(0, index)
    values = x[(positions.view(-1, *[1] * rank), *indices)]
    values = torch.where(inside[..., None].to(x.device), values, 0)
    return values.reshape(len(positions), -1, x.shape[-1]).transpose(1, 2)


class InputRecord:
    """The mean and covariance of a layer's input patches, and some other patches on which to judge a fit."""

    def __init__(self, groups: int, columns: int) -> None:
        self.groups, self.columns = groups, columns
        self.blocks = math.ceil(columns / _WIDEST_BLOCK)
        self.width = math.ceil(columns / self.blocks)
        self.count = 0
        self._random = torch.Generator().manual_seed(0)
        self._capacity = min(max(_HELD_OUT_VALUES // (groups * columns), 64), _MOST_HELD_OUT)
        self._offered = 0
        self._origin: torch.Tensor | None = None

    @property
    def is_usable(self) -> bool:
        return self.count > 1 and self._offered > 0 and bool(self._products.sum().isfinite())

    @property
    def held_out(self) -> torch.Tensor:
        """(groups, patches, columns), evenly drawn from all calls. None of them is in the moments."""
        return self._held_out[: self._offered].transpose(0, 1)

    @property
    def mean(self) -> torch.Tensor:
        """(groups, columns)."""
        assert self._origin is not None
        return self._origin + self._total / self.count

    @property
    def variance(self) -> torch.Tensor:
        """(groups, columns)."""
        squares = self._products.diagonal(0, 1, 2).reshape(self.groups, -1)[:, : self.columns]
        return (squares / self.count - (self._total / self.count).square()).clamp(min=0)

    def covariance(self) -> torch.Tensor:
        """(groups * blocks, width, width)."""
        offset = self.in_blocks(self._total[:, None] / self.count)
        return self._products / self.count - offset.mT * offset

    def in_blocks(self, matrix: torch.Tensor, fill: float = 0) -> torch.Tensor:
        """(groups, rows, columns) as (groups * blocks, rows, width)."""
        padded = F.pad(matrix, (0, self.blocks * self.width - self.columns), value=fill)
        return padded.unflatten(2, (self.blocks, self.width)).transpose(1, 2).flatten(0, 1)

    def from_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        return blocks.unflatten(0, (self.groups, self.blocks)).transpose(1, 2).flatten(2)[..., : self.columns]

    def add(self, layer: Any, x: torch.Tensor, y: torch.Tensor) -> None:
        """Take some of the patches from which `layer` computed `y`."""
        if x.numel() == 0 or y.numel() == 0:
            return
        positions = y.numel() // y.shape[1 - layer.weight.dim()]
        per_sample = min(max(self.width // 2, 16), _MOST_PER_SAMPLE)
        wanted = max(per_sample * len(y), _PATCHES_PER_CALL * (self.count < 4 * self.width))
        chosen = torch.randperm(positions, generator=self._random, device="cpu")[:wanted]
        for part in chosen.split(self._capacity):
            patches = patches_at(layer, x.detach().float(), y.shape, part).reshape(len(part), self.groups, -1)
            if not patches.sum().isfinite():
                patches = patches[patches.isfinite().flatten(1).all(1)]
            if len(patches):
                self._add_patches(patches)

    def _add_patches(self, patches: torch.Tensor) -> None:
        if self._origin is None:
            # Sums are taken around a first guess of the mean, or float32 would lose a small variance.
            self._origin = patches.mean(0)
            self._total = torch.zeros_like(self._origin)
            self._products = patches.new_zeros(self.groups * self.blocks, self.width, self.width)
            self._held_out = patches.new_zeros(self._capacity, self.groups, self.columns)
        held = math.ceil(_HELD_OUT_SHARE * (self.count + self._offered + len(patches))) - self._offered
        draws = torch.rand(held, generator=self._random, device="cpu").tolist()
        for patch, draw in zip(patches[:held], draws, strict=True):
            slot = self._offered if self._offered < self._capacity else int(draw * (self._offered + 1))
            self._offered += 1
            if slot < self._capacity:
                self._held_out[slot] = patch
        centred = patches[held:] - self._origin
        blocks = self.in_blocks(centred.transpose(0, 1)).contiguous()
        self._products.baddbmm_(blocks.mT, blocks)
        self._total += centred.sum(0)
        self.count += len(centred)
