"""The matrix product behind attention, products of activations and weight-only layers. Its results have a tolerance."""

import itertools
from typing import Literal

from fxquant.backends.cpu.codegen import F32, I16, I32, I64, PTR, Builder, Value
from fxquant.backends.cpu.targets import Target

TILE_ROWS = 6
_SHORT_TILE_ROWS = 4
_UNROLL = 2


def panel_vectors(target: Target) -> int:
    """The width of a register tile: four vectors with 32 registers, two with 16."""
    return 4 if len(target.tile_rows) >= 4 else 2


def panel_width(target: Target) -> int:
    return panel_vectors(target) * target.lanes


def panel_product(k: Builder, kind: Literal["floats", "added floats", "words"]) -> None:
    """`out = a @ b`, or `out += a @ b`, for one panel: `b` is `steps` rows of `panel_width` elements.

    An element is a float, or a pair of int16 whose products go to int32. Those of a row of `a` lie `a_step` bytes
    apart. Only the vectors that hold the first `columns` columns are computed. `out` is scratch with room for
    whole tiles of rows.
    """
    a, a_pitch, a_step, rows, b, steps, columns, out, out_pitch = k.parameters(
        PTR, I64, I64, I64, PTR, I64, I64, PTR, I64
    )
    vector, widest = (I32 if kind == "words" else F32).x(k.lanes), panel_vectors(k.target)

    def multiply_add(total: Value, left: Value, right: Value) -> Value:
        if kind == "words":
            return k.pinned(k.target.dot(k, total, left.view(I16), right.view(I16)))
        return k.multiply_add(left, right, total)

    def tile(first: Value, height: int, offset: Value, vectors: int) -> None:
        # Rows past the end repeat the last one: stale scratch might be subnormal, which is slow.
        starts = [k.pinned(a + k.minimum(first + row, rows - 1) * a_pitch) for row in range(height)]
        corner = out + first * out_pitch + offset

        def place(row: int, column: int) -> Value:
            return corner + out_pitch * row + column * vector.size

        totals = {
            at: k.variable(k.load(vector, place(*at)) if kind == "added floats" else 0, vector)
            for at in itertools.product(range(height), range(vectors))
        }
        line, distance = k.variable(b + offset), k.variable(0)

        def accumulate(count: int) -> None:
            for step in range(count):
                right = [
                    k.load(vector, line.value + (step * widest + at) * vector.size) for at in range(vectors)
                ]
                for row, start in enumerate(starts):
                    left = k.load(vector.x(0), start + distance.value).splat(k.lanes)
                    for column in range(vectors):
                        totals[row, column].value = multiply_add(
                            totals[row, column].value, left, right[column]
                        )
                distance.value = k.pinned(distance.value + a_step)
            line.value += count * widest * vector.size

        with k.loop(1, steps, _UNROLL):
            accumulate(_UNROLL)
        with k.when((steps & 1).differs(0)):
            accumulate(1)
        for at, total in totals.items():
            k.store(total.value, place(*at))

    for whole in k.either(columns > (widest - 1) * k.lanes):
        if whole:
            # Short tiles take the rest: one for up to four rows, and two in place of a tall one and one or two rows.
            rest = rows % TILE_ROWS
            short = k.where(
                rest.equals(5), 0, k.where(rest.equals(1) | rest.equals(2), rest + TILE_ROWS, rest)
            )
            tall = k.maximum(rows - short, 0)
            with k.loop(0, tall, TILE_ROWS) as first:
                tile(first, TILE_ROWS, k.value(0, I64), widest)
            with k.loop(tall, rows, _SHORT_TILE_ROWS) as first:
                tile(first, _SHORT_TILE_ROWS, k.value(0, I64), widest)
        else:
            with k.loop(0, columns * 4, vector.size) as offset, k.loop(0, rows, TILE_ROWS) as first:
                tile(first, TILE_ROWS, offset, 1)
