"""Integers that depend on the shapes of a call's tensors."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fxquant.core.errors import InputError

Shape = tuple[int, ...]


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

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": torch.sym_max,
    "min": torch.sym_min,
}


def evaluate(size: Size, shapes: Mapping[str, Shape]) -> int:
    """The value of `size`, given the shapes of the program's values."""
    if isinstance(size, Dim):
        shape = shapes[size.value]
        if size.rank not in (None, len(shape)) or not -len(shape) <= size.axis < len(shape):
            raise InputError(
                f"{size.value}: the model reads axis {size.axis} of a tensor of shape {tuple(shape)}. "
                "Pass inputs with as many dimensions as the example inputs had."
            )
        return shape[size.axis]
    if isinstance(size, Arithmetic):
        left, right = evaluate(size.left, shapes), evaluate(size.right, shapes)
        if size.op in ("floordiv", "mod") and right == 0:
            raise InputError("The model divides a size by zero. Pass inputs that the float model takes.")
        return OPERATORS[size.op](left, right)
    return size
