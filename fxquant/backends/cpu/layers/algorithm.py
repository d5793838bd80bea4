"""What the ways of computing a conv have in common."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from fxquant.backends.cpu.codegen import Builder, Value
from fxquant.backends.cpu.codegen.jit import Generator, Words
from fxquant.backends.cpu.layers.problem import Filter, Sizes, channel_sums, filter_arguments
from fxquant.backends.cpu.layers.staging import operand_shift
from fxquant.backends.cpu.memory import LINE, ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources


class Algorithm:
    """One filter, packed for one way of computing it."""

    name = ""

    def __init__(self, filter: Filter, resources: Resources) -> None:
        self.resources, self.target = resources, resources.target
        self.placement = filter.placement
        self.arguments: dict[str, Any] = filter_arguments(filter)
        self.group_channels = len(filter.weights)
        """Blocks of output channels start afresh after this many."""
        self.pointwise = False
        """Whether windows are single, adjacent pixels, so that the spatial axes may be joined."""
        self.weight_sums = channel_sums(filter.weights)

    @property
    def tile_rows(self) -> int:
        heights = self.target.tile_rows
        return heights[min(ceil_div(self.group_channels, self.target.lanes), len(heights)) - 1]

    def initial_sums(self, zero_point: int | None, shift: int) -> torch.Tensor:
        """What turns products with `byte - shift` into products with `byte - zero_point`.

        A dynamic layer has no zero point yet: `epilogue` takes off each sample's own.
        """
        return (self.weight_sums * (shift - (zero_point or 0))).to(torch.int32)

    def panel_arguments(
        self, packed: torch.Tensor, groups: int, zero_point: int | None, itemsize: int
    ) -> dict[str, Any]:
        initial = self.initial_sums(zero_point, operand_shift(self.target, itemsize))
        return {
            "weights": self.resources.keep(packed),
            "initial": self.resources.constant(initial),
            "group_bytes": packed.nbytes // groups,
            "groups": groups,
            "outputs": self.group_channels,
        }

    def panel_widths(self, name: str) -> dict[str, int]:
        """The vectors of a whole panel as `name`, and of the one that ends a group as `<name>_last`."""
        vectors, widest = ceil_div(self.group_channels, self.target.lanes), len(self.target.tile_rows)
        return {name: min(vectors, widest), f"{name}_last": (vectors - 1) % widest + 1}

    def for_panels(
        self, name: str, generator: Generator, *options: Hashable, **arguments: Any
    ) -> dict[str, Words]:
        """A routine for a whole panel, and as `<name>_last` for the narrower one that may end a group."""
        routine, widths = self.resources.routine, self.panel_widths(name)
        return {role: routine(generator, width, *options).bind(arguments) for role, width in widths.items()}

    def plan(self, plan: LaunchPlan, sizes: Sizes, arguments: dict[str, Any]) -> None:
        """`arguments`, which may be changed, holds those of `sizes`, the routines `epilogue` and `epilogue_last`,
        the input `x` with its `x_pitch`, and the samples' `grids`, which lie `grid_pitch` apart."""
        raise NotImplementedError


@functools.lru_cache(maxsize=64)
def scratch_layout(**sizes: int) -> dict[str, int]:
    """The offset of each part of a worker's scratch as `<part>_at`, and their total as `scratch`."""
    layout, total = {}, 0
    for part, size in sizes.items():
        layout[f"{part}_at"] = total
        total += round_up(size, LINE)
    return {**layout, "scratch": total}


def joined_groups(filter: Filter, lanes: int) -> tuple[torch.Tensor, int]:
    """Groups too narrow for a vector, joined into wider ones with zeros between. Also gives their number."""
    weights, groups = filter.weights, filter.groups
    outputs = len(weights) // groups
    joined = max(n for n in range(1, max(lanes // outputs, 1) + 1) if groups % n == 0)
    if joined > 1:
        apart = weights.unflatten(0, (-1, joined, outputs))
        diagonal = torch.eye(joined, dtype=weights.dtype, device="cpu").view(1, joined, 1, joined, 1, 1, 1, 1)
        weights = (apart.unsqueeze(3) * diagonal).flatten(3, 4).flatten(0, 2)
    return weights, groups // joined


def scratch_parts(k: Builder, parts: str) -> list[Value]:
    return [k.scratch + k.integer(f"{part}_at") for part in parts.split()]


@functools.lru_cache(maxsize=64)
def band_rows(rows: int, most: int, tile: int, threads: int, blocks: int) -> int:
    """Rows in a band: whole tiles, in even bands, and so that all threads have work."""
    tiles = ceil_div(rows, tile)
    bands = max(ceil_div(tiles, max(most // tile, 1)), ceil_div(2 * threads, blocks) if threads > 1 else 1)
    if bands > 1:
        bands = round_up(bands, threads)
    return min(ceil_div(tiles, bands) * tile, rows)


def odd_lines(size: int) -> int:
    """A pitch of at least `size` whose rows spread over all of the cache's sets."""
    return (ceil_div(size, LINE) | 1) * LINE
