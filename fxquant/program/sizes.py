"""Numbers that depend on the shapes of a call's tensors.

There is one language, which the file formats spell in two ways. Steps hold whole numbers, as `Dim` and `Arithmetic`.
A graph's checks of its inputs hold tuples: `("size", tensor, axis)`, or one of `OPERATIONS` and its operands.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxquant.core.errors import InputError

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]
"""By the names of a program's values."""
Term = Any
"""A number, or an expression in either spelling."""

OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": lambda base, power: base ** min(power, 64),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "not": torch.sym_not,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "abs": abs,
    "ceil": math.ceil,
    "floor": math.floor,
    "int": torch.sym_int,
    "float": torch.sym_float,
    "round": round,
    "sqrt": torch.sym_sqrt,
    "choose": lambda condition, first, second: first if condition else second,
}
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "max": "max", "min": "min"}
"""What `Arithmetic` calls the operations that it may use."""


@dataclass(frozen=True)
class Dim:
    """The length of one axis of a program's value."""

    value: str
    axis: int
    rank: int | None = None
    """Set where `axis` was worked out from the example's rank, and holds for no other."""


@dataclass(frozen=True)
class Arithmetic:
    """`left` and `right` joined by one of `OPERATORS`."""

    op: str
    left: "Size"
    right: "Size"


Size = int | Dim | Arithmetic


def as_tuple(term: Term) -> Term:
    """With its outermost operation in the second spelling."""
    if isinstance(term, Arithmetic):
        return OPERATORS[term.op], term.left, term.right
    return ("size", term.value, term.axis) if isinstance(term, Dim) else term


def value_of(term: Term, shapes: Any) -> Any:
    """`shapes` has each tensor's, under what the term calls it."""
    if isinstance(term, Dim):
        shape = shapes[term.value]
        if term.rank not in (None, len(shape)) or not -len(shape) <= term.axis < len(shape):
            raise InputError(
                f"{term.value}: the model reads axis {term.axis} of a tensor of shape {tuple(shape)}. "
                "Pass inputs with as many dimensions as the example inputs had."
            )
    if not isinstance(term := as_tuple(term), tuple):
        return term
    if term[0] == "size":
        return shapes[term[1]][term[2]]
    return OPERATIONS[term[0]](*[value_of(operand, shapes) for operand in term[1:]])


def evaluate(size: Size, shapes: Shapes) -> int:
    """`value_of`, for a step's size."""
    try:
        return size if type(size) is int else value_of(size, shapes)
    except ZeroDivisionError:
        raise InputError(
            "The model divides a size by zero. Pass inputs that the float model takes."
        ) from None


def describe(term: Term, names: Sequence[str], *, nested: bool = False) -> str:
    """A check's term as Python, given the names of the inputs."""
    if not isinstance(term, tuple):
        return str(term)
    operation, *operands = term
    if operation == "size":
        return f"{names[operands[0]]}.shape[{operands[1]}]"
    if operation.isalpha() and operation not in ("and", "or"):
        return f"{operation}({', '.join(describe(operand, names) for operand in operands)})"
    text = f" {operation} ".join(describe(operand, names, nested=True) for operand in operands)
    return f"({text})" if nested else text
