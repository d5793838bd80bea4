"""AVX-512 with VNNI: Zen 4 and later, Cascade Lake and later."""

from fxquant.backends.cpu.codegen.instructions import Instructions
from fxquant.backends.cpu.codegen.values import I16, I32, Type, Value
from fxquant.backends.cpu.targets.vnni import vnni_dot
from fxquant.backends.cpu.targets.x86 import X86

_CURRENT_ROUNDING = 4


class Avx512Vnni(X86):
    name = "avx512_vnni"
    features = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "bmi2")
    tuning = ("fast-dpwssd",)
    lanes = 16
    l2_bytes = 1 << 20
    tile_rows = (8, 8, 8, 6)
    byte_products = True
    masks_stores = True

    def dot(self, k: Instructions, total: Value, left: Value, right: Value) -> Value:
        return vnni_dot(k, total, left, right)

    def per_128(self, k: Instructions, instruction: str, element: Type, a: Value, b: Value) -> Value:
        return k.intrinsic(f"llvm.x86.avx512.{instruction}.512", element.x(512 // element.bits), a, b)

    def to_integers(self, k: Instructions, x: Value) -> Value:
        unmasked = k.value(0, I32.x(16)), k.value(-1, I16), k.value(_CURRENT_ROUNDING, I32)
        return k.intrinsic("llvm.x86.avx512.mask.cvtps2dq.512", I32.x(16), x, *unmasked)
