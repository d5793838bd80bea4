"""What kernels need to know about an instruction set. The defaults are plain IR that runs anywhere."""

import functools
import operator
from collections.abc import Sequence

from fxquant.backends.cpu.codegen.instructions import Instructions
from fxquant.backends.cpu.codegen.values import F32, I8, I16, I32, Value


class Target:
    name = "generic"
    machines: tuple[str, ...] = ()
    """Values of `platform.machine()` that can run it; none means all."""
    triple = ""
    """Set only to compile for another machine."""
    cpu = "generic"
    features: tuple[str, ...] = ()
    """LLVM's names of the extensions that the code uses, and that the CPU must therefore have."""

    tuning: tuple[str, ...] = ()
    """LLVM's names of what is fast on such CPUs."""

    lanes = 4
    """32-bit elements in a vector register."""
    l2_bytes = 512 << 10
    """The second-level cache that such a core usually has."""
    vector_constraint = ""
    """The letter for a vector register in inline assembly."""
    tile_rows: tuple[int, ...] = (6, 4)
    """Rows in a matrix product's register tile that is 1, 2, ... vectors wide."""
    small_tile_rows: tuple[int, ...] = ()
    """The same for `small_dot`, if the target has it and `pair_sums`."""
    byte_products = False
    """Whether `dot` on bytes is the fastest product. Otherwise operands are widened to int16."""
    signed_bytes = False
    """Whether `dot` takes its left bytes as signed."""
    sign_tile: tuple[int, int] | None = None
    """The rows and vectors of a register tile for `sign_dot`, if the target has it."""
    word_products = True
    """Whether `dot` on int16 has at least half the speed of the fastest product."""
    masks_stores = False
    """Whether masked stores of every element size are fast."""

    def dot(self, k: Instructions, total: Value, left: Value, right: Value) -> Value:
        """Add to each int32 lane of `total` the products of the four bytes or two int16 in that lane."""
        depth = 32 // left.type.bits
        products = left.to(I32, signed=depth == 2 or self.signed_bytes) * right.to(I32)
        parts = [products.shuffle(range(first, products.type.lanes, depth)) for first in range(depth)]
        return total + sum(parts[1:], parts[0])

    def small_dot(self, k: Instructions, total: Value, unsigned: list[Value], signed: list[Value]) -> Value:
        """Two `dot`s on bytes, whose first two and last two products are added up in int16."""
        raise NotImplementedError

    def sign_dot(
        self, k: Instructions, total: Value, signs: Value, sizes: Value, weights: Value, offset: int
    ) -> Value:
        """A `dot` of `sizes`, which are at most 128, with the constant bytes at `weights + offset` xor `signs`."""
        raise NotImplementedError

    def pair_sums(self, k: Instructions, unsigned: Value) -> Value:
        """Neighbouring bytes added up, as int16."""
        raise NotImplementedError

    def broadcast(self, k: Instructions, pointer: Value) -> Value:
        """The 32 bits at `pointer` in every lane."""
        return k.load(I32, pointer).splat(self.lanes)

    def interleave(self, k: Instructions, pointers: Sequence[Value], itemsize: int) -> Value:
        """Operands for `dot`: lane `i` holds byte `i` from each of the pointers, `itemsize` apart."""
        parts = [self.spread(k, pointer, slot * itemsize) for slot, pointer in enumerate(pointers)]
        return functools.reduce(operator.or_, parts)

    def spread(self, k: Instructions, pointer: Value, slot: int) -> Value:
        """One byte for each 32-bit lane, as byte `slot` of the lane, among zeros."""
        return k.load(I8.x(self.lanes), pointer).to(I32, signed=False) << 8 * slot

    def round(self, k: Instructions, x: Value) -> Value:
        # From 2**23 up every float is whole, so the addition does the rounding.
        shift = k.where(x < 0.0, -(2.0**23), 2.0**23)
        return k.where(k.absolute(x) < 2.0**23, x + shift - shift, x)

    def round_to_bytes(self, k: Instructions, vectors: Sequence[Value], zero_point: Value) -> Value:
        """`round(x) + zero_point` of float vectors, as one vector of uint8. Every result is in range."""
        # Near 1.5 * 2**23 floats are one apart, so the sum's low bits are the rounded number.
        rounded = k.join([(vector + 1.5 * 2**23).view(I32).to(I16) for vector in vectors])
        return (rounded + zero_point.to(I16)).to(I8)

    def saturate_to_bytes(self, k: Instructions, vectors: Sequence[Value], low: Value, high: Value) -> Value:
        """`round(x)` held between two uint8, for float vectors that fit int32."""
        limits = low.to(F32, signed=False), high.to(F32, signed=False)
        return self.round_to_bytes(k, [k.clamp(vector, *limits) for vector in vectors], k.value(0, I16))

    def pause(self, k: Instructions) -> None:
        """Tell the CPU that this thread is spinning."""
