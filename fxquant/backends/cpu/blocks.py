"""Tasks that are a block of rows and columns, at one place along any number of outer axes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from fxquant.backends.cpu.codegen import Builder, Value
from fxquant.backends.cpu.memory import ceil_div


def outer_offsets(k: Builder, index: Value, count: int) -> list[Value]:
    """The offsets of `count` tensors at a flat index over the axes that `outer_arguments` lists."""
    outer, rest, offsets = k.table("outer"), k.variable(index), [k.variable(0) for _ in range(count)]
    with k.loop(0, k.integer("outer_entries"), count + 1) as entry:
        rest.value, position = k.unravel(rest.value, outer(entry))
        for field, offset in enumerate(offsets, 1):
            offset.value += position * outer(entry + field)
    return [offset.value for offset in offsets]


def outer_arguments(axes: Iterable[Sequence[int]]) -> dict[str, Any]:
    """Each axis, fastest first, is its size and then every tensor's stride."""
    table = [number for axis in axes for number in axis]
    return {"outer": table, "outer_entries": len(table)}


def block_arguments(
    outer: Sequence[Sequence[int]], rows: int, columns: int, block_rows: int, block_columns: int
) -> dict[str, Any]:
    """Those of a launch with a task for each block, their number included."""
    counts = {"row_blocks": ceil_div(rows, block_rows), "column_blocks": ceil_div(columns, block_columns)}
    sizes = {"rows": rows, "columns": columns, "block_rows": block_rows, "block_columns": block_columns}
    tasks = math.prod(axis[0] for axis in outer) * math.prod(counts.values())
    return {"tasks": tasks, **counts, **sizes, **outer_arguments(outer)}
