"""The float32 matrix product behind attention and weight-only layers. Its results have a tolerance."""

from fxquant.backends.cpu.codegen import F32, I64, PTR, Builder, Value
from fxquant.backends.cpu.targets import Target

TILE_ROWS = 6
_UNROLL = 2


def panel_vectors(target: Target) -> int:
    """The width of a register tile: four vectors with 32 registers, two with 16."""
    return 4 if len(target.tile_rows) >= 4 else 2


def panel_width(target: Target) -> int:
    return panel_vectors(target) * target.lanes


def float_product(k: Builder, adds: bool) -> None:
    """`out = a @ b`, or with `adds` `out += a @ b`, for one panel: `b` is `steps` rows of `panel_width` floats.

    Only the vectors that hold the first `columns` columns are computed. `a` and `out` are scratch with room for
    whole tiles of rows.
    """
    a, a_pitch, rows, b, steps, columns, out, out_pitch = k.parameters(PTR, I64, I64, PTR, I64, I64, PTR, I64)
    vector, widest = F32.x(k.lanes), panel_vectors(k.target)

    def tiles(offset: Value, vectors: int) -> None:
        with k.loop(0, rows, TILE_ROWS) as first:
            # Rows past the end repeat the last one: stale scratch might be subnormal, which is slow.
            starts = [a + k.minimum(first + row, rows - 1) * a_pitch for row in range(TILE_ROWS)]
            places = [
                [out + (first + row) * out_pitch + offset + column * vector.size for column in range(vectors)]
                for row in range(TILE_ROWS)
            ]
            totals = [
                [k.variable(k.load(vector, at) if adds else 0.0, vector) for at in row] for row in places
            ]

            def accumulate(step: Value) -> None:
                line = b + offset + step * (widest * vector.size)
                right = [k.load(vector, line + column * vector.size) for column in range(vectors)]
                for start, row in zip(starts, totals, strict=True):
                    left = k.load(F32, start + step * 4).splat(k.lanes)
                    for total, column in zip(row, right, strict=True):
                        total.value = k.multiply_add(left, column, total.value)

            unrolled = steps & -_UNROLL
            with k.loop(0, unrolled, _UNROLL) as step:
                for extra in range(_UNROLL):
                    accumulate(step + extra)
            with k.when(unrolled < steps):
                accumulate(unrolled)
            for row_places, row_totals in zip(places, totals, strict=True):
                for place, total in zip(row_places, row_totals, strict=True):
                    k.store(total.value, place)

    for whole in k.either(columns > (widest - 1) * k.lanes):
        if whole:
            tiles(k.value(0, I64), widest)
        else:
            with k.loop(0, columns * 4, vector.size) as offset:
                tiles(offset, 1)
