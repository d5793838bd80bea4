"""What the x86 targets share."""

from collections.abc import Sequence

from fxquant.backends.cpu.codegen.instructions import Instructions
from fxquant.backends.cpu.codegen.target import Target
from fxquant.backends.cpu.codegen.values import I8, I16, I32, Type, Value


class X86(Target):
    machines = ("x86_64", "AMD64")
    cpu = "x86-64"
    vector_constraint = "v"

    def per_128(self, k: Instructions, instruction: str, element: Type, a: Value, b: Value) -> Value:
        """An instruction on full registers that treats each 128 bits apart."""
        return k.intrinsic(f"llvm.x86.avx2.{instruction}", element.x(256 // element.bits), a, b)

    def to_integers(self, k: Instructions, x: Value) -> Value:
        return k.intrinsic("llvm.x86.avx.cvt.ps2dq.256", I32.x(8), x)

    def spread(self, k: Instructions, pointer: Value, slot: int) -> Value:
        if slot == 0:
            return super().spread(k, pointer, slot)
        # Repeating 128 bits is part of the load, which leaves one shuffle.
        repeated = k.load(I8.x(16), pointer).shuffle([index % 16 for index in range(4 * self.lanes)])
        order = k.constants(I8, [i // 4 if i % 4 == slot else -1 for i in range(4 * self.lanes)])
        return self.per_128(k, "pshuf.b", I8, repeated, k.hoisted(order)).view(I32)

    def round(self, k: Instructions, x: Value) -> Value:
        return k.intrinsic(f"llvm.roundeven.{x.type.suffix}", x.type, x)

    def round_to_bytes(self, k: Instructions, vectors: Sequence[Value], zero_point: Value) -> Value:
        lanes, count = self.lanes, len(vectors)
        if count > 4 or vectors[0].type.lanes != lanes:
            return super().round_to_bytes(k, vectors, zero_point)
        whole = [self.to_integers(k, vector) for vector in vectors]
        words = [
            self.per_128(k, "packssdw", I16, first, second) + zero_point.to(I16)
            for first, second in zip(whole[::2], [*whole[1::2], whole[-1]], strict=False)
        ]
        packed = self.per_128(k, "packuswb", I8, words[0], words[-1])
        # Packs work within 128 bits, which interleaves the vectors in fours.
        order = [4 * quarter + vector for vector in range(count) for quarter in range(lanes // 4)]
        return packed.view(I32).shuffle(order).view(I8)

    def saturate_to_bytes(self, k: Instructions, vectors: Sequence[Value], low: Value, high: Value) -> Value:
        packed = self.round_to_bytes(k, vectors, k.value(0, I16))
        for bound, limit in (("umax", low), ("umin", high)):
            packed = k.intrinsic(f"llvm.{bound}.{packed.type.suffix}", packed.type, *k.alike(packed, limit))
        return packed

    def pause(self, k: Instructions) -> None:
        k.intrinsic("llvm.x86.sse2.pause", None)
