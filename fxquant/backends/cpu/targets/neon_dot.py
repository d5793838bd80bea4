"""AArch64 with the dot-product extension: Apple silicon, Graviton 2 and later, Cortex-A55 and later."""

from collections.abc import Sequence

from fxquant.backends.cpu.codegen.instructions import Instructions
from fxquant.backends.cpu.codegen.target import Target
from fxquant.backends.cpu.codegen.values import I8, I16, I32, Value

_YIELD = 1


class NeonDot(Target):
    name = "neon_dot"
    machines = ("aarch64", "arm64", "ARM64")
    features = ("dotprod",)
    lanes = 4
    vector_constraint = "w"
    tile_rows = (8, 8, 8, 6)
    byte_products = True
    signed_bytes = True
    word_products = False

    def dot(self, k: Instructions, total: Value, left: Value, right: Value) -> Value:
        if left.type.bits == 16:
            return super().dot(k, total, left, right)
        return k.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, left, right)

    def spread(self, k: Instructions, pointer: Value, slot: int) -> Value:
        four = k.load(I32, pointer).splat(4).view(I8)
        order = k.constants(I8, [i // 4 if i % 4 == slot else -1 for i in range(16)])
        return k.intrinsic("llvm.aarch64.neon.tbl1.v16i8", four.type, four, k.hoisted(order)).view(I32)

    def round(self, k: Instructions, x: Value) -> Value:
        return k.intrinsic(f"llvm.roundeven.{x.type.suffix}", x.type, x)

    def saturate_to_bytes(self, k: Instructions, vectors: Sequence[Value], low: Value, high: Value) -> Value:
        whole = [k.intrinsic("llvm.aarch64.neon.fcvtns.v4i32.v4f32", I32.x(4), vector) for vector in vectors]
        words = k.join([k.intrinsic("llvm.aarch64.neon.sqxtn.v4i16", I16.x(4), vector) for vector in whole])
        return k.clamp(words, low.to(I16, signed=False), high.to(I16, signed=False)).to(I8)

    def pause(self, k: Instructions) -> None:
        k.intrinsic("llvm.aarch64.hint", None, k.value(_YIELD, I32))
