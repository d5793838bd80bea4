"""The matrix product for 16-bit inputs, whose sums outgrow int32 after a few hundred terms.

Rows are cut into chunks so short that no sum of one can overflow. The chunks' sums are added up in float64, which
is exact: a channel's weights add up to less than 2**31, so these stay below 2**47. The total is rounded to
float32 once.
"""

import torch

from fxquant.backends.cpu.codegen import F32, I32, I64, PTR, Builder, Value
from fxquant.backends.cpu.codegen.jit import Words
from fxquant.backends.cpu.codegen.values import F64
from fxquant.backends.cpu.layers.algorithm import Algorithm
from fxquant.backends.cpu.layers.epilogue import GRID_AT, PLACE
from fxquant.backends.cpu.layers.multiply import multiply, prefetch_count
from fxquant.backends.cpu.layers.problem import BLOCK
from fxquant.backends.cpu.memory import ceil_div, round_up

_ROWS = 24
"""A multiple of every tile's height. So many rows take one chunk of a panel while it is in the first-level cache."""


def multiply_wide(k: Builder, vectors: int, is_chunked: bool) -> None:
    """Like `multiply`, but it gives float32 sums of the inputs less each row's zero point, which `places` holds."""
    a, rows, panel, weight_sums, sums, upcoming, fetch, places = k.parameters(
        PTR, I64, PTR, PTR, PTR, PTR, I64, PTR
    )
    vector, doubles, columns = I32.x(k.lanes), F64.x(k.lanes), range(vectors)
    zeros, earlier = k.stack(vectors * vector.size), k.stack(_ROWS * vectors * doubles.size)
    for column in columns:
        k.store(k.value(0, vector), zeros + column * vector.size)
    chunk, last_start, ahead = *k.integers("chunk last_start"), k.variable(upcoming)

    def take(name: str, start: Value, dwords: Value) -> None:
        source, weights = a + first * k.integer("pitch") + start * 4, panel + start * (vectors * vector.size)
        k.routine(name)(source, count, weights, zeros, own, ahead.value, fetch)
        ahead.value += prefetch_count(k, "words", count, dwords) * fetch

    def sums_at(row: Value, column: int) -> Value:
        return own + (row * BLOCK + column) * vector.size

    def earlier_at(row: Value, column: int) -> Value:
        return earlier + (row * vectors + column) * doubles.size

    with k.loop(0, rows, _ROWS) as first:
        count, own = k.minimum(rows - first, _ROWS), sums + first * (BLOCK * vector.size)
        if is_chunked:
            with k.loop(0, last_start, chunk) as start:
                take("multiply_chunk", start, chunk)
                for is_first in k.either(start.equals(0)):
                    with k.loop(0, count) as row:
                        for column in columns:
                            total = k.load(vector, sums_at(row, column)).to(F64)
                            total = total if is_first else total + k.load(doubles, earlier_at(row, column))
                            k.store(total, earlier_at(row, column))
        take("multiply_rest", last_start, k.integer("dwords") - last_start)
        factors = [k.load(vector, weight_sums + column * vector.size).to(F64) for column in columns]
        with k.loop(0, count) as row:
            zero_point = k.load(I32, places + (first + row) * PLACE + GRID_AT).to(F64)
            for column in columns:
                total = k.load(vector, sums_at(row, column)).to(F64) - factors[column] * zero_point
                total = total + k.load(doubles, earlier_at(row, column)) if is_chunked else total
                k.store(total.to(F32), sums_at(row, column))


def longest_chunk(weights: torch.Tensor) -> int:
    """In dwords of two inputs, each at most 32768 in size. It is a multiple of four, as `multiply` is unrolled so."""
    least, most = weights.aminmax()
    return (2**31 - 1) // (2 * 32768 * max(-int(least), int(most), 1)) // 4 * 4


def routines(algorithm: Algorithm, pitch: int, dwords: int, longest: int) -> dict[str, Words]:
    """`multiply_wide` as the `multiply` and `multiply_last` of a direct product."""
    chunks = ceil_div(dwords, longest)
    chunk = round_up(ceil_div(dwords, chunks), 4)
    sizes = {"pitch": pitch, "dwords": dwords, "chunk": chunk, "last_start": (chunks - 1) * chunk}
    routine, bound = algorithm.resources.routine, {}
    for role, vectors in algorithm.panel_widths("multiply").items():
        parts = {
            name: routine(multiply, vectors, "words").bind({"pitch": pitch, "dwords": length})
            for name, length in (("multiply_chunk", chunk), ("multiply_rest", dwords - sizes["last_start"]))
        }
        bound[role] = routine(multiply_wide, vectors, chunks > 1).bind(sizes | parts)
    return bound
