"""What a graph assumes of its inputs, as plain data, and the checks that graphs call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fxquant.core.errors import OTHER_ROUTE, InputError
from fxquant.program.sizes import Term, describe, value_of

Condition = tuple[Term, str]
"""A term that must be true, and the line of the model's code that relies on it, if that is known."""
Expected = tuple[str, int, torch.dtype]
"""An input's name, rank and dtype."""

_REMEDY = f"Prepare the model with example inputs like this call's. {OTHER_ROUTE}"


def check_inputs(
    inputs: Sequence[Any], expected: Sequence[Expected], conditions: Sequence[Condition]
) -> None:
    """Called by graphs: refuses inputs for which the model's code might not do what was captured."""
    for value, (name, rank, dtype) in zip(inputs, expected, strict=True):
        if not isinstance(value, torch.Tensor) or value.dim() != rank or value.dtype != dtype:
            is_tensor = isinstance(value, torch.Tensor)
            given = f"a {value.dim()}-d {value.dtype} tensor" if is_tensor else f"a {type(value).__name__}"
            raise InputError(
                f"Argument {name}: the model was captured with a {rank}-d {dtype} tensor, and this call gives "
                f"{'None' if value is None else given}. {_REMEDY}"
            )
    if not conditions or torch.jit.is_tracing():  # a jit trace keeps no checks, and warns of each
        return
    shapes = tuple(value.shape for value in inputs)
    is_plain = not torch.compiler.is_compiling() and all(type(value) is torch.Tensor for value in inputs)
    broken = (_remembered_failure if is_plain else first_failure)(tuple(conditions), shapes)
    if broken is not None:
        term, line = broken
        names = [name for name, _, _ in expected]
        given = " and ".join(f"{names[i]} has shape {tuple(shapes[i])}" for i in sorted(_inputs_in(term)))
        raise InputError(
            f"The model was captured for inputs with {describe(term, names)}, but {given}. "
            f"{f'Its code at {line} depends on that. ' if line else ''}{_REMEDY}"
        )


def require(holds: Any, where: str) -> None:
    """Called by graphs: a condition that is known only once part of the model has run."""
    if isinstance(holds, torch.Tensor) and torch.compiler.is_exporting():
        return  # the model's own assertion about values, which an exported graph cannot hold
    if not holds:
        raise InputError(
            f"For this input the model's code would take another path than it did, at {where}. {_REMEDY}"
        )


def first_failure(conditions: Sequence[Condition], shapes: Sequence[Sequence[int]]) -> Condition | None:
    for condition in conditions:
        try:
            if not value_of(condition[0], shapes):
                return condition
        except (ArithmeticError, ValueError):
            return condition
    return None


_remembered_failure = functools.lru_cache(maxsize=256)(first_failure)


def _inputs_in(term: Term) -> set[int]:
    if not isinstance(term, tuple):
        return set()
    return {term[1]} if term[0] == "size" else set().union(*map(_inputs_in, term[1:]))
