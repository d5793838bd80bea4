"""Sizes and conditions on them, as vectors of one element."""

import functools
from collections.abc import Callable
from typing import Any

from fxquant.program.onnx.nodes import Op
from fxquant.program.sizes import Term, as_tuple

_OPS = {
    **{"+": "Add", "-": "Sub", "*": "Mul", "%": "Mod", "min": "Min", "max": "Max", "abs": "Abs"},
    **{"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"},
    **{"and": "And", "or": "Or", "not": "Not", "choose": "Where"},
}


class NotWhole(Exception):
    """A term that needs more than integer arithmetic."""


def write_term(op: Op, term: Term, length: Callable[[Any, int], str]) -> Any:
    """An operand for `op`. `length(tensor, axis)` writes the length of an axis."""
    write = functools.partial(write_term, op, length=length)
    match as_tuple(term):
        case int():
            return [term]
        case ("size", tensor, axis):
            return length(tensor, axis)
        case ("!=", left, right):
            return write(("not", ("==", left, right)))
        case ("**", base, int(power)) if 0 < power <= 4:
            return write(functools.reduce(lambda a, b: ("*", a, b), [base] * power))
        case ("//", left, right):  # Div rounds towards zero
            left, right = write(left), write(right)
            return op("Div", op("Sub", left, op("Mod", left, right)), right)
        case (operation, *operands) if operation in _OPS:
            return op(_OPS[operation], *map(write, operands))
    raise NotWhole
