"""Exact results from AVX2's saturating byte product, which is 1.5 times as fast as its int16 one.

`Target.small_dot` adds four products in int16. That is exact if their inputs add up to at most 256, and
real activations nearly always do. So the few dwords that break the limit, the *overflows*, are taken out of a
staged band and added afterwards in int16. A band with too many of them is multiplied in int16 altogether.

Activations that lie around their zero point are centred on it, and become the product's signed operand.
The weights are then stored plus 128, and the limit is 127 in either direction.
"""

from fxquant.backends.cpu.codegen import BOOL, I8, I16, I32, I64, PTR, Builder, Value
from fxquant.backends.cpu.layers.epilogue import GRID_AT, PLACE
from fxquant.backends.cpu.layers.multiply import STREAM_AHEAD
from fxquant.backends.cpu.layers.problem import BLOCK

RECORD = 16
"""Bytes in the record of an overflow: four int16 inputs (0, 2, 1, 3), then its row and its dword as int32."""
TOO_MANY = -1
_DWORDS_PER_OVERFLOW = 8
"""With more overflows than one in so many dwords, int16 is faster."""
_GRACE = 32
"""Overflows beyond that share, so that the first rows do not decide."""


def record_bytes(rows: int, dwords: int) -> int:
    return RECORD * (rows * dwords // _DWORDS_PER_OVERFLOW + _GRACE + dwords)


def _beyond(pairs: Value, limit: int) -> Value:
    """For each dword, whether it breaks the limit alone or, as the second of two, with the first."""
    together = pairs + (pairs.view(I64) << 32).view(I16)
    return (together > limit).to(I16).view(I32)


def take_overflows(k: Builder, signed: bool) -> None:
    """Copies rows of bytes to `staging` without their overflows, and writes how many there are to `found`."""
    source, source_pitch, rows, places, staging, records, found = k.parameters(
        PTR, I64, I64, PTR, PTR, PTR, PTR
    )
    length, pitch, dwords = k.integers("length pitch dwords")
    vector = I8.x(4 * k.lanes)
    existing = k.constants(I8, range(vector.lanes)) < (length % vector.lanes).to(I8)
    count, row = k.variable(0), k.variable(0)

    def within_share() -> Value:
        return count.value <= row.value * dwords // _DWORDS_PER_OVERFLOW + _GRACE

    with k.repeat_while(lambda: (row.value < rows) & within_share()):
        inputs, target = source + row.value * source_pitch, staging + row.value * pitch
        zero = k.load(I8, places + row.value * PLACE + GRID_AT) if signed else k.value(0, I8)
        row_sum = k.variable(0, I32.x(k.lanes))
        for offset, valid in k.vectors(length, vector.lanes):
            stored = k.load(vector, inputs + offset)
            stored = stored if valid is None else k.where(existing, stored, zero)
            if signed:
                name, centre = f"llvm.usub.sat.{vector.suffix}", zero.splat(vector.lanes)
                above, below = (
                    k.target.pair_sums(k, k.intrinsic(name, vector, *pair))
                    for pair in ((stored, centre), (centre, stored))
                )
                overflows = (_beyond(above, 127) | _beyond(below, 127)).differs(0)
                row_sum.value = k.target.dot(k, row_sum.value, above - below, k.value(-128, above.type))
            else:
                overflows = _beyond(k.target.pair_sums(k, stored), 256).differs(0)
            bits = k.variable(overflows.view(I8).lane(0).to(I64, signed=False))
            with k.repeat_while(lambda bits=bits: bits.value.differs(0)):  # type: ignore[misc]
                dword = offset // 4 + k.intrinsic("llvm.cttz.i64", I64, bits.value, k.value(1, BOOL))
                four = k.load(I8.x(4), inputs + dword * 4)
                if valid is not None:
                    four = k.where(k.first_lanes(length - dword * 4, 4), four, zero)
                record = records + count.value * RECORD
                k.store(four.to(I16, signed=False).shuffle([0, 2, 1, 3]) - zero.to(I16, signed=False), record)
                k.store(row.value.to(I32), record + 8)
                k.store(dword.to(I32), record + 12)
                count.value += 1
                bits.value &= bits.value - 1
            k.store(k.where(overflows, 0, (stored - zero).view(I32)), target + offset)
        if signed:
            # What the 128 in every weight adds to this row's sums.
            k.store(k.reduce(row_sum.value, Value.__add__), target + dwords * 4)
        row.value += 1
    k.store(k.where(within_share(), count.value, TOO_MANY), found)
    if signed:
        with k.when(within_share()), k.loop(0, rows) as centred:
            k.store(k.value(0, I32), places + centred * PLACE + GRID_AT)


def add_overflows(k: Builder, vectors: int, signed: bool) -> None:
    """Adds the recorded dwords' products with a panel to `sums`."""
    records, count, panel, sums = k.parameters(PTR, I64, PTR, PTR)
    vector, words = I32.x(k.lanes), I16.x(2 * k.lanes)
    with k.loop(0, count) as index:
        record = records + index * RECORD
        even, odd = (k.target.broadcast(k, record + at).view(I16) for at in (0, 4))
        row, dword = (k.load(I32, record + at).to(I64) for at in (8, 12))
        for column in range(vectors):
            weights = k.load(words, panel + (dword * vectors + column) * vector.size)
            halves = (
                (weights & 255, weights.shift_in_zeros(8)) if signed else (weights << 8 >> 8, weights >> 8)
            )
            target = sums + (row * BLOCK + column) * vector.size
            total = k.target.dot(k, k.load(vector, target), even, halves[0])
            k.store(k.target.dot(k, total, odd, halves[1]), target)


def widen_panel(k: Builder, signed: bool) -> None:
    """From a panel of bytes, `vectors` wide, to one of int16."""
    panel, vectors, wide = k.parameters(PTR, I64, PTR)
    vector = I8.x(4 * k.lanes)
    with k.loop(0, k.integer("dwords")) as dword, k.loop(0, vectors, at_least_once=True) as column:
        weights = k.load(vector, panel + (dword * vectors + column) * vector.size) ^ (-128 if signed else 0)
        k.prefetch(panel + (dword * vectors + column) * vector.size + STREAM_AHEAD, level=2)
        for half in (0, 1):
            doubled = weights.shuffle([i // 4 * 4 + 2 * half + i // 2 % 2 for i in range(vector.lanes)])
            k.store(doubled.view(I16) >> 8, wide + ((2 * dword + half) * vectors + column) * vector.size)
