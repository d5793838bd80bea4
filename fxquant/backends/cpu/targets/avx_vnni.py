"""VNNI on 256 bits: Alder Lake and later."""

from fxquant.backends.cpu.codegen.instructions import Instructions
from fxquant.backends.cpu.codegen.values import Value
from fxquant.backends.cpu.targets.vnni import vnni_dot
from fxquant.backends.cpu.targets.x86 import X86


class AvxVnni(X86):
    name = "avx_vnni"
    features = ("avx2", "fma", "bmi2", "avxvnni")
    tuning = ("fast-dpwssd",)
    lanes = 8
    l2_bytes = 1 << 20
    tile_rows = (8, 6)
    byte_products = True

    def dot(self, k: Instructions, total: Value, left: Value, right: Value) -> Value:
        return vnni_dot(k, total, left, right)
