"""Weights of layers whose input stays float: packed as they are stored, and dequantized on the way in.

A panel holds `panel_width` output channels, one row for each column of the layer's weight matrix.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fxquant.backends.cpu.codegen import F32, I8, I32, I64, Builder, Value
from fxquant.backends.cpu.kernels.float_product import panel_vectors, panel_width
from fxquant.backends.cpu.layers.multiply import STREAM_AHEAD
from fxquant.backends.cpu.memory import LINE
from fxquant.backends.cpu.resources import Resources

_TOGETHER = 8


class Matrix(NamedTuple):
    """`(values - zero_points) * scales`. Each is (groups, channels, columns or grids)."""

    values: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor
    grid_numbers: torch.Tensor
    """The grid of each column."""
    bits: int


def _panels(tensor: torch.Tensor, width: int) -> torch.Tensor:
    """(groups, channels, columns) as (groups, panels, columns, width)."""
    return F.pad(tensor, (0, 0, 0, -tensor.shape[1] % width)).unflatten(1, (-1, width)).transpose(2, 3)


def pack(matrix: Matrix, resources: Resources) -> dict[str, Any]:
    """The arguments that `Panel` reads."""
    width = panel_width(resources.target)
    values, zero_points = _panels(matrix.values, width), matrix.zero_points
    if matrix.bits == 4:
        low, high = (values + 8).view(torch.uint8).chunk(2, -1)
        values, zero_points = low | (high << 4), zero_points + 8
    grids = torch.stack([_panels(part, width) for part in (matrix.scales, zero_points)], 3)
    lengths = matrix.grid_numbers.unique_consecutive(return_counts=True)[1]
    runs = torch.stack([matrix.grid_numbers, lengths.cumsum(0).repeat_interleave(lengths)], 1)
    return {
        "weights": resources.constant(values),
        "grids": resources.constant(grids),
        "runs": resources.constant(runs),
        "columns": len(runs),
        "grid_count": matrix.scales.shape[2],
    }


class Panel:
    """Panel number `index`, counted through all groups."""

    def __init__(self, k: Builder, index: Value, bits: int) -> None:
        self.k, self.bits, self.width = k, bits, panel_width(k.target)
        self.row_bytes = self.width * bits // 8
        self._weights = k.pointer("weights") + index * k.integer("columns") * self.row_bytes
        self._grids = k.pointer("grids") + index * k.integer("grid_count") * (8 * self.width)

    def runs(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value, list[Value], list[Value]]]:
        """Loops over the stretches of columns that share a grid: their ends, scales and zero points."""
        k, cursor, vectors = self.k, self.k.variable(start), panel_vectors(self.k.target)
        with k.repeat_while(lambda: cursor.value < stop):
            first = cursor.value
            number, end = (k.load(I64, k.pointer("runs") + first * 16 + field) for field in (0, 8))
            grid = k.load(F32.x(2 * self.width), self._grids + number * (8 * self.width)).split(k.lanes)
            cursor.value = k.minimum(end, stop)
            for line in range(0, 8 * self.width, LINE):
                k.prefetch(self._grids + number * (8 * self.width) + (line + STREAM_AHEAD), level=2)
            yield first, cursor.value, grid[:vectors], grid[vectors:]

    def _stored(self, column: Value) -> list[Value]:
        k, row = self.k, self._weights + column * self.row_bytes
        element = {4: I8, 8: I8, 32: F32}[self.bits].x(k.lanes)
        stored = [k.load(element, row + at) for at in range(0, self.row_bytes, element.size)]
        # Pinned, or LLVM masks the bytes first and widens them twice.
        return [k.pinned(vector.to(I32, signed=False)) for vector in stored] if self.bits == 4 else stored

    def centred(self, column: Value, zero_points: list[Value]) -> list[Value]:
        """One column's weights less their zero points, as float vectors."""
        stored = self._stored(column)
        if self.bits == 4:
            stored = [*(pair & 15 for pair in stored), *(pair >> 4 for pair in stored)]
        return [vector.to(F32) - zero_point for vector, zero_point in zip(stored, zero_points, strict=True)]

    def nibble_sums(
        self, row: Value, first: Value, end: Value, zero_points: list[Value]
    ) -> tuple[list[Value], Value]:
        """The products of a row of floats with `centred` 4-bit columns from `first` on, and where they stop.

        Unpacking is what takes the time, so it is done to the sums. A byte is `16 * high + low`, which makes the
        high nibbles' sum `(sum(x * byte) - sum(x * low)) / 16`; and a zero point takes `z * sum(x)` off. An
        infinite `x` would give NaN that way, so then no column is done.
        """
        k, stop = self.k, end - ((end - first) & (_TOGETHER - 1))
        chains = [[k.variable(0.0, F32.x(k.lanes)) for _ in zero_points] for _ in range(2)]
        inputs, half = k.variable(0.0, F32.x(_TOGETHER)), len(zero_points) // 2
        with k.loop(first, stop, _TOGETHER) as column:
            for line in range(0, _TOGETHER * self.row_bytes, LINE):
                k.prefetch(self._weights + column * self.row_bytes + (line + STREAM_AHEAD), level=2)
            inputs.value += k.load(F32.x(_TOGETHER), row + column * 4)
            for extra in range(_TOGETHER):
                x, pairs = k.load(F32, row + (column + extra) * 4), self._stored(column + extra)
                for total, weight in zip(
                    chains[extra % 2], [pair & 15 for pair in pairs] + pairs, strict=True
                ):
                    total.value = k.multiply_add(weight.to(F32), x, total.value)
        sums, total_input = (
            [a.value + b.value for a, b in zip(*chains, strict=True)],
            k.reduce(inputs.value, Value.__add__),
        )
        sums[half:] = [(both - low) * (1 / 16) for low, both in zip(sums, sums[half:], strict=False)]
        is_finite = k.absolute(total_input) < math.inf
        sums = [k.where(is_finite, y - z * total_input, 0.0) for y, z in zip(sums, zero_points, strict=True)]
        return sums, k.where(is_finite, stop, first)
