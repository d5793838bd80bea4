"""The matrix product: rows of staged input times one panel of packed weights, in register tiles.

A panel is up to `len(target.tile_rows)` vectors of output channels wide. Rows are read in dwords:
four bytes or two int16. Each lane of a panel's vector holds a channel's weights for one dword.
"""

from typing import Literal

import torch
import torch.nn.functional as F

from fxquant.backends.cpu.codegen import I8, I16, I32, I64, PTR, Builder, Value, Variable
from fxquant.backends.cpu.layers.problem import BLOCK
from fxquant.backends.cpu.memory import LINE
from fxquant.backends.cpu.resources import Resources
from fxquant.backends.cpu.targets import Target

Product = Literal["bytes", "words", "small", "small signed"]
"""The last two are for inputs that `overflows.py` has made small, and take two dwords at a time."""

_UNROLL = 4
STREAM_AHEAD = 2048
"""A single row uses each weight once, faster than memory gives them. On Zen 3, asking less far ahead is slower."""


def tile_rows(target: Target, product: Product) -> tuple[int, ...]:
    return target.small_tile_rows if product.startswith("small") else target.tile_rows


def pack_panels(matrix: torch.Tensor, resources: Resources, depth: int) -> torch.Tensor:
    """Weights (groups, channels, parts, columns) in the order group, panel, part, dword, channel, depth.

    Each part is a product of its own. Channels are padded to whole vectors, columns to whole dwords.
    """
    (groups, channels, _, columns), target = matrix.shape, resources.target
    if columns % depth or channels % target.lanes:
        matrix = F.pad(matrix, (0, -columns % depth, 0, 0, 0, -channels % target.lanes))
    flat = matrix.contiguous().flatten()
    # Moving a lane's weights as one wide number is several times as fast.
    lane_type = {2: torch.int16, 4: torch.int32}[depth * matrix.element_size()]
    flat = flat.clone() if flat.storage_offset() else flat
    dwords = flat.view(lane_type).view(groups, matrix.shape[1], -1)
    packed, width = resources.reserve(dwords.shape, lane_type), len(target.tile_rows) * target.lanes
    for panel, source in zip(packed.split(width, 1), dwords.split(width, 1), strict=True):
        panel.view(groups, -1, panel.shape[1]).copy_(source.transpose(1, 2))
    return packed.view(matrix.dtype)


def prefetch_count(k: Builder, product: Product, rows: Value, dwords: Value) -> Value:
    """How often `multiply` prefetches in the course of so many rows."""
    return rows * dwords // (_UNROLL * tile_rows(k.target, product)[-1])


def prefetch_stride(k: Builder, product: Product, size: Value, rows: Value, dwords: Value) -> Value:
    """The stride with which `multiply` fetches `size` bytes in the course of `rows`, evenly, or as many as it can."""
    return k.minimum(size // k.maximum(prefetch_count(k, product, rows, dwords), 1) + 1, LINE)


class _Tile:
    """The sums of a few rows, in registers. Making one takes its rows from `source`."""

    def __init__(
        self, k: Builder, product: Product, height: int, vectors: int, source: Variable, initial: Value
    ) -> None:
        self.k, self.product, self.vectors, self.vector = k, product, vectors, I32.x(k.lanes)
        self.starts = []
        for _ in range(height):
            self.starts.append(source.value)
            source.value = k.pinned(source.value + k.integer("pitch"))
        offsets = [column * self.vector.size for column in range(vectors)]
        self.totals = [
            [k.variable(self._initial(row, initial + at)) for at in offsets] for row in self.starts
        ]

    def _initial(self, row: Value, per_channel: Value) -> Value:
        if self.product == "small signed":
            return self.k.target.broadcast(self.k, row + self.k.integer("dwords") * 4)
        return self.k.load(self.vector, per_channel)

    def _dot(self, total: Value, inputs: list[Value], weights: list[Value]) -> Value:
        if len(inputs) == 1:
            return self.k.target.dot(self.k, total, inputs[0], weights[0])
        unsigned, signed = (weights, inputs) if self.product == "small signed" else (inputs, weights)
        return self.k.target.small_dot(self.k, total, unsigned, signed)

    def add_dwords(self, count: int, offset: Value, panel: Value) -> None:
        """From `offset` bytes into each row, and from the panel's vectors at `panel`."""
        k, together = self.k, _dwords_together(self.product)
        operand = I16.x(2 * k.lanes) if self.product == "words" else I8.x(4 * k.lanes)
        for first in range(0, count, together):
            dwords = range(first, first + together)
            weights = [
                [k.load(operand, panel + (dword * self.vectors + column) * operand.size) for dword in dwords]
                for column in range(self.vectors)
            ]
            for start, row in zip(self.starts, self.totals, strict=True):
                inputs = [k.target.broadcast(k, start + offset + dword * 4).view(operand) for dword in dwords]
                for total, column in zip(row, weights, strict=True):
                    total.value = k.pinned(self._dot(total.value, inputs, column))

    def store(self, sums: Variable) -> None:
        for index, row in enumerate(self.totals):
            for column, total in enumerate(row):
                self.k.store(total.value, sums.value + (index * BLOCK + column) * self.vector.size)
        sums.value += len(self.totals) * BLOCK * self.vector.size


def _dwords_together(product: Product) -> int:
    return 2 if product.startswith("small") else 1


def multiply(k: Builder, vectors: int, product: Product) -> None:
    """Sets each row of `sums`, which is a block wide, to `initial` plus that row of `a` times the panel.

    "small signed" rows bring their own initial value, after their last dword. The memory from `upcoming`
    on is prefetched, `fetch` bytes for every four dwords of a tile.
    """
    a, rows, panel, initial, sums, upcoming, fetch = k.parameters(PTR, I64, PTR, PTR, PTR, PTR, I64)
    dwords, dword_bytes = k.integer("dwords"), 4 * k.lanes * vectors
    source, target, left, ahead = map(k.variable, (a, sums, rows, upcoming))

    def take(height: int) -> None:
        tile, unrolled = _Tile(k, product, height, vectors, source, initial), dwords & -_UNROLL
        with k.loop(0, unrolled, _UNROLL) as dword:
            k.prefetch(ahead.value, level=2)
            ahead.value += fetch
            for line in range(0, _UNROLL * dword_bytes * (height == 1), LINE):
                k.prefetch(panel + dword * dword_bytes + (line + STREAM_AHEAD), level=2)
            tile.add_dwords(_UNROLL, dword * 4, panel + dword * dword_bytes)
        with k.loop(unrolled, dwords, _dwords_together(product)) as dword:
            tile.add_dwords(_dwords_together(product), dword * 4, panel + dword * dword_bytes)
        tile.store(target)
        left.value -= height

    tallest = tile_rows(k.target, product)[vectors - 1]
    with k.repeat_while(lambda: left.value >= tallest):
        take(tallest)
    for height in (4, 2, 1):
        if height < tallest:
            with k.when(left.value >= height):
                take(height)


def multiply_listed(k: Builder, vectors: int, dwords: int, product: Product) -> None:
    """Like `multiply`, for rows that consist of pieces at listed offsets. `rows` is rounded up to tiles."""
    a, rows, panel, initial, sums = k.parameters(PTR, I64, PTR, PTR, PTR)
    source, target, height = k.variable(a), k.variable(sums), k.target.tile_rows[vectors - 1]
    with k.loop(0, rows, height, at_least_once=True):
        tile = _Tile(k, product, height, vectors, source, initial)
        with k.loop(0, k.integer("pieces"), at_least_once=True) as piece:
            offset = k.table("offsets")(piece)
            tile.add_dwords(dwords, offset, panel + piece * (dwords * 4 * k.lanes * vectors))
        tile.store(target)
