"""Powers, exponentials and logarithms in float32, written once for both backends as `formulas` are.

Unlike activations they are unbounded, so they follow IEEE 754 to the ends of the range: through subnormals to zero,
to infinity, and to NaN outside their domain.
"""

import math
from typing import Literal, Protocol

from fxquant.program.formulas import EXP2, Math, Value, polynomial

FunctionKind = Literal["abs", "exp", "log", "log1p", "power", "quotient"]
"""The last two take a number: `x ** number` and `number / x`."""

LARGEST_EXPONENT = 16
"""The error of a power grows with its exponent."""

ROOT_OF_HALF_BITS = 0x3F3504F3

_LN2_HIGH = 0.693359375
"""It has nine bits, so its product with any exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH


class MoreMath(Math, Protocol):
    def sqrt(self, x: Value) -> Value: ...

    def where(self, condition: Value, yes: Value, no: Value) -> Value:
        """One of `yes` and `no` may be a Python float."""

    def split_exponent(self, x: Value) -> tuple[Value, Value]:
        """A whole `e` and an `f` from the root of 1/2 to that of 2, so that a normal, positive `x` is `f * 2 ** e`."""


def apply_function(m: MoreMath, x: Value, kind: FunctionKind, number: float) -> Value:
    match kind:
        case "abs":
            return m.absolute(x)
        case "exp":
            return _exp(m, x)
        case "log":
            return _log(m, x)
        case "log1p":
            return _log1p(m, x)
        case "power":
            return _power(m, x, number)
    return m.divide(m.constant(number, x), x)


def larger(m: MoreMath, a: Value, b: Value) -> Value:
    """NaN if either is. Only for that does neither comparison hold."""
    return m.where(a > b, a, m.where(a <= b, b, math.nan))


def smaller(m: MoreMath, a: Value, b: Value) -> Value:
    return m.where(a < b, a, m.where(a >= b, b, math.nan))


def _exp(m: MoreMath, x: Value) -> Value:
    # Masked scores lie here. Their zero is picked and not computed, because underflow is slow.
    vanishes = x < -104.0
    x = m.minimum(m.where(vanishes, 0.0, x), 89.0)
    whole = m.round(x * math.log2(math.e))
    fraction = (x - whole * _LN2_HIGH - whole * _LN2_LOW) * math.log2(math.e)
    half = m.round(whole * 0.5)  # The whole power of two may lie beyond float32.
    y = (polynomial(fraction, EXP2) * fraction + 1.0) * m.power_of_two(half) * m.power_of_two(whole - half)
    return m.where(vanishes, 0.0, y)


def _log(m: MoreMath, x: Value) -> Value:
    """`log(f) = 2 atanh(s)` for `s = (f - 1) / (f + 1)`. Here |s| < 0.172, so five terms leave 2e-9 of it."""
    is_subnormal = x < 2.0**-126
    exponent, f = m.split_exponent(m.where(is_subnormal, x * 2.0**24, x))
    exponent = m.where(is_subnormal, exponent - 24.0, exponent)
    s = m.divide(f - 1.0, f + 1.0)
    y = polynomial(s * s, (2.0, 2 / 3, 2 / 5, 2 / 7, 2 / 9)) * s + exponent * _LN2_LOW + exponent * _LN2_HIGH
    at_most_zero = m.where(x >= 0.0, m.constant(-math.inf, x), math.nan)
    return m.where(x > 0.0, m.where(x < math.inf, y, x), at_most_zero)


def _log1p(m: MoreMath, x: Value) -> Value:
    """What rounding `1 + x` loses is put back through the logarithm's slope."""
    total = x + 1.0
    y = _log(m, total)
    return m.where(m.absolute(x) < 1.0, y + m.divide(x - (total - 1.0), total), y)


def _power(m: MoreMath, x: Value, exponent: float) -> Value:
    if exponent % 1 and abs(exponent) != 0.5:
        return _exp(m, _log(m, x) * exponent)
    y = m.sqrt(x) if abs(exponent) == 0.5 else x
    for bit in f"{int(abs(exponent)):b}"[1:]:
        y = y * y * x if bit == "1" else y * y
    return y if exponent > 0 else m.divide(m.constant(1.0, x), y)
