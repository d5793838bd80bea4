"""The float32 arithmetic of every step, written once for torch tensors and for generated vectors.

Each operation is one correctly rounded IEEE operation, so both backends give the same bits provided
that neither fuses or reorders them. Values need only `+`, `-` and `*`, with each other or with a
Python float on the right; `Math` supplies the rest.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

ActivationKind = Literal[
    "clamp",
    "leaky_relu",
    "hardswish",
    "hardsigmoid",
    "silu",
    "gelu",
    "gelu_tanh",
    "sigmoid",
    "tanh",
    "mish",
    "elu",
]


@dataclass(frozen=True)
class Activation:
    """An elementwise function. ReLU, ReLU6 and hardtanh are clamps; None is no limit."""

    kind: ActivationKind
    low: float | None = None
    high: float | None = None
    slope: float = 0.0
    """Just below zero, for leaky ReLU and ELU."""


Value = Any
"""A float32 tensor or vector. Coefficients may also be Python floats."""


class Math(Protocol):
    """Elementwise float32 operations. Only `minimum` and `maximum` take a Python float, on the right."""

    def constant(self, number: float, like: Value) -> Value: ...

    def minimum(self, a: Value, b: Value) -> Value: ...

    def maximum(self, a: Value, b: Value) -> Value: ...

    def absolute(self, a: Value) -> Value: ...

    def divide(self, a: Value, b: Value) -> Value: ...

    def round(self, a: Value) -> Value:
        """The nearest whole number, ties to even."""

    def power_of_two(self, exponent: Value) -> Value:
        """Exactly `2 ** exponent`, for a whole exponent in -126..127."""


@dataclass(frozen=True)
class Rounding:
    """How a real value is stored: the byte is `round(to_levels(x)) + zero_point`."""

    inverse: Value | None
    """One over the scale; None if the value is in levels already."""
    low: Value
    high: Value
    zero_point: int


@dataclass(frozen=True)
class Epilogue:
    """What turns a layer's sums into its output. `Layer.epilogue` works it out."""

    multiplier: Value
    offset: Value
    residual_multiplier: Value | None
    """Multiplies the residual as it is stored: its zero point is part of `offset`."""
    activation: Activation | None
    rounding: Rounding | None


def dequantize(stored: Value, zero_point: Value, scale: Value) -> Value:
    return (stored - zero_point) * scale


def to_levels(m: Math, x: Value, rounding: Rounding) -> Value:
    """`x` in levels of its format and within its limits, not yet rounded."""
    levels = x if rounding.inverse is None else x * rounding.inverse
    return clamp(m, levels, rounding.low, rounding.high)


def combine(sums: Value, epilogue: Epilogue, residual: Value = None, input_scale: Value = None) -> Value:
    """The linear part of a layer's epilogue. Only dynamic layers have an `input_scale`.

    A static or dynamic layer's `sums` are its exact integer sums of (input - zero point) *
    (weight - zero point), rounded to float32.
    """
    if input_scale is not None:
        sums = sums * input_scale
    y = sums * epilogue.multiplier + epilogue.offset
    return y if residual is None else y + residual * epilogue.residual_multiplier


def apply_epilogue(
    m: Math, sums: Value, epilogue: Epilogue, residual: Value = None, input_scale: Value = None
) -> Value:
    """A layer's output: real values, or with `epilogue.rounding` unrounded levels."""
    y = activate(m, combine(sums, epilogue, residual, input_scale), epilogue.activation)
    return y if epilogue.rounding is None else to_levels(m, y, epilogue.rounding)


def dynamic_grid(m: Math, least: Value, most: Value, qmax: int) -> tuple[Value, Value, Value]:
    """The scale, its inverse and the zero point that spread 0..`qmax` over a range and zero."""
    below = m.minimum(least, 0.0) * (-1.0 / qmax)
    scale = m.maximum(m.maximum(most, 0.0) * (1.0 / qmax) + below, 2.0**-126)
    inverse = m.divide(m.constant(1.0, scale), scale)
    return scale, inverse, m.round(below * inverse * float(qmax))


def dynamic_quantize(m: Math, x: Value, inverse: Value, zero_point: Value, qmax: int) -> Value:
    return clamp(m, m.round(x * inverse) + zero_point, 0.0, float(qmax))


def source_position(m: Math, place: Value, ratio: Value, shift: Value, last: Value) -> Value:
    """Where an output lies among the inputs 0..`last`. `shift` is zero with aligned corners, else a half."""
    return clamp(m, (place + shift) * ratio - shift, 0.0, last)


def blend(first: Value, second: Value, first_weight: Value, second_weight: Value) -> Value:
    return first * first_weight + second * second_weight


def floor(m: Math, x: Value) -> Value:
    # Rounding went up by at least 2 ** -149 or not at all, so these factors make the excess 1 or more, or 0 or less.
    nearest = m.round(x)
    return nearest - clamp(m, (nearest - x) * 2.0**75 * 2.0**75, 0.0, 1.0)


def weighted_sum(values: Sequence[Value], weights: Sequence[Value]) -> Value:
    first, *rest = (value * weight for value, weight in zip(values, weights, strict=True))
    return sum(rest, first)


CUBIC = ((-0.75, 1.5, -0.75, 0.0), (1.25, -2.25, 0.0, 1.0), (-1.25, 1.5, 0.75, 0.0), (0.75, -0.75, 0.0, 0.0))
"""Keys's kernel with a = -0.75, at the distances 1 + t, t, 1 - t and 2 - t: the coefficients of t ** 3 to t ** 0."""


def cubic_weights(share: Value) -> list[Value]:
    """Of the two inputs on either side of a position that lies `share` past the second."""
    return [((a * share + b) * share + c) * share + d for a, b, c, d in CUBIC]


def cubic_taps(m: Math, place: Value, ratio: Value, shift: Value) -> tuple[Value, list[Value]]:
    """The first of the four inputs that an output of a resize reads, and their weights."""
    position = (place + shift) * ratio - shift
    before = floor(m, position)
    return before - 1.0, cubic_weights(position - before)


def activate(m: Math, x: Value, activation: Activation | None) -> Value:
    """The activation, to about 1e-6. An infinite argument gives the function's limit."""
    if activation is None:
        return x
    if activation.kind == "clamp":
        return clamp(m, x, activation.low, activation.high)
    if activation.kind == "leaky_relu":
        return _leaky_relu(m, x, activation.slope)
    if activation.kind == "elu":
        return m.maximum(x, 0.0) + _exp_minus_one(m, clamp(m, x, -40.0, 0.0)) * activation.slope
    return _CURVES[activation.kind](m, x)


def clamp(m: Math, x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else m.maximum(x, low)
    return x if high is None else m.minimum(x, high)


_LOG2_E = math.log2(math.e)

# Minimax fits, lowest power first. (2**f - 1) / f on [-0.5, 0.5], to a relative 5e-7:
EXP2 = (0.693147143, 0.240223511, 0.0555050032, 0.00966626429, 0.00133335256)
# The normal distribution's upper tail to the power -1/16, which gives the tail to within 4e-7:
_TAIL = (2 ** (1 / 16), 0.052074529, 0.0220817116, 0.00341219357, 4.93144218e-5, 4.72797135e-5, 6.14660825e-6)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    y = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        y = (y + coefficient) * x
    return y + coefficients[0]


def _exp2_parts(m: Math, exponent: Value) -> tuple[Value, Value]:
    """A power of two and a remainder that add up to `2 ** exponent`, for exponents in -126..126."""
    whole = m.round(exponent)
    power, fraction = m.power_of_two(whole), exponent - whole
    return power, polynomial(fraction, EXP2) * fraction * power


def _over_one_plus_exp2(m: Math, numerator: Value, exponent: Value) -> Value:
    power, remainder = _exp2_parts(m, exponent)
    return m.divide(numerator, power + remainder + 1.0)


def _exp_minus_one(m: Math, x: Value) -> Value:
    power, remainder = _exp2_parts(m, x * _LOG2_E)
    return (power - 1.0) + remainder


def prelu(m: Math, x: Value, slope: Value) -> Value:
    return m.maximum(x, 0.0) + m.minimum(x, 0.0) * slope


def _leaky_relu(m: Math, x: Value, slope: float) -> Value:
    if 0.0 < slope <= 1.0:
        return m.maximum(x, x * slope)
    return prelu(m, x, slope)


def _hardsigmoid(m: Math, x: Value) -> Value:
    return clamp(m, x * (1 / 6) + 0.5, 0.0, 1.0)


def _hardswish(m: Math, x: Value) -> Value:
    x = m.maximum(x, -3.0)
    return x * m.minimum(x * (1 / 6) + 0.5, 1.0)


# The limits below are where a curve is flat in float32. They also keep clear of subnormals, which are slow.


def _sigmoid(m: Math, x: Value) -> Value:
    x = clamp(m, x, -80.0, 40.0)
    return _over_one_plus_exp2(m, m.constant(1.0, x), x * -_LOG2_E)


def _silu(m: Math, x: Value) -> Value:
    x = m.maximum(x, -80.0)
    return _over_one_plus_exp2(m, x, m.minimum(x, 40.0) * -_LOG2_E)


def _tanh(m: Math, x: Value) -> Value:
    power, remainder = _exp2_parts(m, clamp(m, x, -10.0, 10.0) * (2 * _LOG2_E))
    exp_minus_one = (power - 1.0) + remainder
    return m.divide(exp_minus_one, exp_minus_one + 2.0)


def _mish(m: Math, x: Value) -> Value:
    x = m.maximum(x, -60.0)
    power, remainder = _exp2_parts(m, m.minimum(x, 20.0) * _LOG2_E)
    exp = power + remainder
    excess = exp * (exp + 2.0)
    return x * m.divide(excess, excess + 2.0)


def _gelu(m: Math, x: Value) -> Value:
    size = m.minimum(m.absolute(x), 12.0)
    inverse_tail = polynomial(size, _TAIL)
    for _ in range(4):
        inverse_tail = inverse_tail * inverse_tail
    return m.maximum(x, 0.0) - m.divide(size, inverse_tail)


def _gelu_tanh(m: Math, x: Value) -> Value:
    x = m.maximum(x, -9.0)
    near = m.minimum(x, 7.0)
    slope = -2 * _LOG2_E * math.sqrt(2 / math.pi)
    return _over_one_plus_exp2(m, x, (near * near * (0.044715 * slope) + slope) * near)


_CURVES: dict[str, Callable[[Math, Value], Value]] = {
    "hardsigmoid": _hardsigmoid,
    "hardswish": _hardswish,
    "sigmoid": _sigmoid,
    "silu": _silu,
    "tanh": _tanh,
    "mish": _mish,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}
