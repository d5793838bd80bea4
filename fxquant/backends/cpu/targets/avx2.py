"""AVX2. Its byte product, `vpmaddubsw`, saturates at 16 bits: operands are int16, or known to be small."""

from fxquant.backends.cpu.codegen.instructions import Instructions
from fxquant.backends.cpu.codegen.values import I16, Value
from fxquant.backends.cpu.targets.x86 import X86


class Avx2(X86):
    name = "avx2"
    features: tuple[str, ...] = ("avx2", "fma", "bmi2")
    lanes = 8
    tile_rows: tuple[int, ...] = (8, 6)
    small_tile_rows = (6, 3)
    sign_tile = (3, 4)

    def dot(self, k: Instructions, total: Value, left: Value, right: Value) -> Value:
        # As one unit with its own temporary, or the 6 x 2 tile would not get by with 16 registers.
        pair = "vpmaddwd $2, $3, %ymm15; vpaddd %ymm15, $0, $0"
        return k.call(f'asm "{pair}", "=x,0,x,x,~{{ymm15}}"', total.type, total, left, right)

    def small_dot(self, k: Instructions, total: Value, unsigned: list[Value], signed: list[Value]) -> Value:
        first, second = (
            self.per_128(k, "pmadd.ub.sw", I16, *pair) for pair in zip(unsigned, signed, strict=True)
        )
        return self.dot(k, total, first + second, k.hoisted(k.value(1, first.type)))

    def sign_dot(
        self, k: Instructions, total: Value, signs: Value, sizes: Value, weights: Value, offset: int
    ) -> Value:
        # As one unit that reads memory, since the 3 x 4 tile leaves no register for the weights.
        code = (
            f"vpxor {offset}($4), $2, %ymm15; vpmaddubsw %ymm15, $3, %ymm15; "
            "vpmaddwd %ymm15, $5, %ymm15; vpaddd %ymm15, $0, $0"
        )
        operands = total, signs, sizes, weights, k.hoisted(k.value(1, I16.x(2 * self.lanes)))
        return k.call(f'asm "{code}", "=x,0,x,x,r,x,~{{ymm15}}"', total.type, *operands)

    def pair_sums(self, k: Instructions, unsigned: Value) -> Value:
        return self.per_128(k, "pmadd.ub.sw", I16, unsigned, k.value(1, unsigned.type))
