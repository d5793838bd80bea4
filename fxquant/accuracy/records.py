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


class Moments:
    """The mean of a layer's input patches, and their weighted covariance."""

    count = 0
    """Of the patches."""

    def __init__(self, groups: int, columns: int, widest: int) -> None:
        self.groups, self.columns = groups, columns
        self.blocks = math.ceil(columns / widest)
        self.width = math.ceil(columns / self.blocks)

    @property
    def weight(self) -> torch.Tensor:
        """(groups, 1): the sum of the patches' weights."""
        return self._weights.clamp(min=torch.finfo(torch.float32).tiny)

    @property
    def mean(self) -> torch.Tensor:
        """(groups, columns)."""
        return self._origin + self._total / self.weight

    @property
    def variance(self) -> torch.Tensor:
        """(groups, columns)."""
        squares = self._products.diagonal(0, 1, 2).reshape(self.groups, -1)[:, : self.columns]
        return (squares / self.weight - (self._total / self.weight).square()).clamp(min=0)

    def covariance(self) -> torch.Tensor:
        """(groups * blocks, width, width)."""
        offset = self.in_blocks((self._total / self.weight)[:, None])
        covariance = self._products / self.weight.repeat_interleave(self.blocks, 0)[..., None]
        return covariance.addcmul_(offset.mT, offset, value=-1)

    def in_blocks(self, matrix: torch.Tensor, fill: float = 0) -> torch.Tensor:
        """(groups, rows, columns) as (groups * blocks, rows, width)."""
        padded = F.pad(matrix, (0, self.blocks * self.width - self.columns), value=fill)
        return padded.unflatten(2, (self.blocks, self.width)).transpose(1, 2).flatten(0, 1)

    def from_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        return blocks.unflatten(0, (self.groups, self.blocks)).transpose(1, 2).flatten(2)[..., : self.columns]

    def _start_at(self, origin: torch.Tensor) -> None:
        """Sums are taken around a first guess of the mean, or float32 would lose a small variance."""
        self._origin, self._total = origin, torch.zeros_like(origin)
        self._weights = origin.new_zeros(self.groups, 1)
        self._products = origin.new_zeros(self.groups * self.blocks, self.width, self.width)

    def _accumulate(self, scaled: torch.Tensor, sizes: torch.Tensor) -> None:
        """`scaled` is (patches, groups, columns): each less the origin, times `sizes`, the root of its weight."""
        blocks = self.in_blocks(scaled.transpose(0, 1)).contiguous()
        self._products.baddbmm_(blocks.mT, blocks)
        self._weights += sizes.square().sum(0)[:, None]


class InputRecord(Moments):
    """All patches count alike. Some are kept out of the moments, to judge a fit on."""

    def __init__(self, groups: int, columns: int) -> None:
        super().__init__(groups, columns, _WIDEST_BLOCK)
        self._random = torch.Generator().manual_seed(0)
        self._capacity = min(max(_HELD_OUT_VALUES // (groups * columns), 64), _MOST_HELD_OUT)
        self._offered = 0

    @property
    def is_usable(self) -> bool:
        return self.count > 1 and self._offered > 0 and bool(self._products.sum().isfinite())

    @property
    def held_out(self) -> torch.Tensor:
        """(groups, patches, columns), evenly drawn from all calls. None of them is in the moments."""
        return self._held_out[: self._offered].transpose(0, 1)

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
        if not self._offered:
            self._start_at(patches.mean(0))
            self._held_out = patches.new_zeros(self._capacity, self.groups, self.columns)
        held = math.ceil(_HELD_OUT_SHARE * (self.count + self._offered + len(patches))) - self._offered
        draws = torch.rand(held, generator=self._random, device="cpu").tolist()
        for patch, draw in zip(patches[:held], draws, strict=True):
            slot = self._offered if self._offered < self._capacity else int(draw * (self._offered + 1))
            self._offered += 1
            if slot < self._capacity:
                self._held_out[slot] = patch
        centred = patches[held:] - self._origin
        self._accumulate(centred, centred.new_ones(centred.shape[:2]))
        self._total += centred.sum(0)
        self.count += len(centred)
