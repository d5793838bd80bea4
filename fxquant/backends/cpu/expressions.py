"""What a map over rows computes, as a list of terms that selects a variant of its code."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from fxquant.backends.cpu.codegen import Builder, Value
from fxquant.program import formulas, functions
from fxquant.program.sizes import Shapes


class Term(NamedTuple):
    op: str
    """One of `OPERATIONS`; or "input" or "number", whose `option` says which; or "sum", "mean" or "variance",
    which add up a row. The last divides by the row's length less a number, its second argument."""
    arguments: tuple[int, ...] = ()
    """The positions of earlier terms."""
    option: Any = None


Expression = tuple[Term, ...]
"""The last term is the result."""

Number = float | Callable[[Shapes], float]

COPY: Expression = (Term("input", (), 0),)
REDUCTIONS = ("sum", "mean", "variance")

_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "lt": Value.__lt__,
    "le": Value.__le__,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
    "eq": Value.equals,
    "ne": Value.differs,
}

OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": lambda k, _, a, b: a + b,
    "sub": lambda k, _, a, b: a - b,
    "mul": lambda k, _, a, b: a * b,
    "truediv": lambda k, _, a, b: a / b,
    "max": lambda k, _, a, b: functions.larger(k, a, b),
    "min": lambda k, _, a, b: functions.smaller(k, a, b),
    "prelu": lambda k, _, x, slope: formulas.prelu(k, x, slope),
    "activate": lambda k, activation, x: formulas.activate(k, x, activation),
    "function": lambda k, option, x: functions.apply_function(k, x, *option),
    "where": lambda k, comparison, a, b, yes, no: k.where(_COMPARISONS[comparison](a, b), yes, no),
    "level": lambda k, _, x, low, high: k.round(k.clamp(x, low, high)),
}
"""Each takes the builder, the term's option and its arguments."""

_PARTIAL = ("truediv", "function", "variance", "where")


def may_make_nan(expression: Expression) -> bool:
    """Whether finite inputs can give NaN, other than by overflow."""
    return any(term.op in _PARTIAL for term in expression)


def reduces(expression: Expression) -> bool:
    return any(term.op in REDUCTIONS for term in expression)


def evaluate(k: Builder, expression: Expression, index: int, known: Callable[[int], Value | None]) -> Value:
    """Term `index`, from those that `known` gives."""
    values: dict[int, Value] = {}

    def value(index: int) -> Value:
        if index not in values:
            given, (op, arguments, option) = known(index), expression[index]
            values[index] = OPERATIONS[op](k, option, *map(value, arguments)) if given is None else given
        return values[index]

    return value(index)


class Terms:
    """Writes an expression, in which equal terms are one."""

    def __init__(self) -> None:
        self._positions: dict[Term, int] = {}
        self.inputs: list[Any] = []
        """Whatever the caller calls them, in the order in which the launch takes them."""
        self.numbers: list[Any] = []

    def __call__(self, op: str, *arguments: int, option: Hashable = None) -> int:
        return self._positions.setdefault(Term(op, arguments, option), len(self._positions))

    def input(self, source: Any) -> int:
        if source not in self.inputs:
            self.inputs.append(source)
        return self("input", option=self.inputs.index(source))

    def number(self, number: Number) -> int:
        """Its value is an argument of the launch, so that layers share their code."""
        self.numbers.append(number)
        return self("number", option=len(self.numbers) - 1)

    def activated(self, x: int, activation: formulas.Activation | None) -> int:
        return x if activation is None else self("activate", x, option=activation)

    def expression(self, result: int) -> Expression:
        return tuple(self._positions)[: result + 1]
