"""The VNNI dot products, which have the same form at every width."""

from fxquant.backends.cpu.codegen.instructions import Instructions
from fxquant.backends.cpu.codegen.jit import llvm
from fxquant.backends.cpu.codegen.values import I32, Value


def vnni_dot(k: Instructions, total: Value, left: Value, right: Value) -> Value:
    instruction = "vpdpbusd" if left.type.bits == 8 else "vpdpwssd"
    if llvm().llvm_version_info < (22,):
        left, right = left.view(I32), right.view(I32)
    return k.intrinsic(f"llvm.x86.avx512.{instruction}.{8 * total.type.size}", total.type, total, left, right)
