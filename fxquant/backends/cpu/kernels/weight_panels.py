"""Weights of layers whose input stays float: packed as they are stored, and dequantized on the way in.

A panel holds `panel_width` output channels, one row for each column of the layer's weight matrix.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fxquant.backends.cpu.codegen import F32, I8, I32, I64, Builder, Value
from fxquant.backends.cpu.kernels.float_product import panel_vectors, panel_width
from fxquant.backends.cpu.resources import Resources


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
            yield first, cursor.value, grid[:vectors], grid[vectors:]

    def centred(self, column: Value, zero_points: list[Value]) -> list[Value]:
        """One column's weights less their zero points, as float vectors."""
        k, row = self.k, self._weights + column * self.row_bytes
        element = {4: I8, 8: I8, 32: F32}[self.bits].x(k.lanes)
        stored = [k.load(element, row + at) for at in range(0, self.row_bytes, element.size)]
        if self.bits == 4:
            pairs = [vector.to(I32, signed=False) for vector in stored]
            stored = [*(pair & 15 for pair in pairs), *(pair >> 4 for pair in pairs)]
        return [vector.to(F32) - zero_point for vector, zero_point in zip(stored, zero_points, strict=True)]
