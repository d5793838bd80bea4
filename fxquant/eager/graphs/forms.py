"""The form of a call: all that a graph may assume of its arguments, apart from what the graph checks itself."""

from collections.abc import Hashable
from typing import Any

import torch

from fxquant.capture.structure import is_literal


class Formless(Exception):
    """The message says what no graph can take."""


def form_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    places: dict[int, int] = {}

    def form(value: Any) -> Any:
        kind = type(value)
        if kind in (torch.Tensor, torch.nn.Parameter):
            if not value.is_cpu or value.layout != torch.strided or value.is_nested:
                raise Formless("it is given a tensor that is not a dense one on the CPU")
            if value.requires_grad and torch.is_grad_enabled():
                raise Formless("its input needs a gradient")
            # Code may ask `query is key`, so it counts which arguments are one tensor.
            return value.dim(), value.dtype, places.setdefault(id(value), len(places))
        if kind in (int, float):
            return kind
        if isinstance(value, tuple | list) and kind is not torch.Size:
            return kind, *map(form, value)
        if isinstance(value, dict):
            return kind, tuple(value), *map(form, value.values())
        if is_literal(value):
            return (value,)
        raise Formless(f"it is given a {kind.__name__}")

    return tuple(map(form, args)), form(kwargs) if kwargs else ()
