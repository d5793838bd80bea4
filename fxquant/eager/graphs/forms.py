"""The form of a call: all that a graph may assume of its arguments, apart from what the graph checks itself."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import nn

from fxquant.capture.batches import Arguments
from fxquant.capture.half import is_half, widened
from fxquant.capture.structure import is_literal, leaves_of, map_leaves
from fxquant.core.torch_private.modules import plain_call
from fxquant.eager.graphs.reach import Reach

TENSORS = (torch.Tensor, nn.Parameter)


class Formless(Exception):
    """The message says what no graph can take."""


class Request:
    """One call of a module, as a graph would take it."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.form, self.arguments = _form_of(args, kwargs), (args, kwargs)

    def finish(self, output: Any) -> Any:
        """The call's result, from the graph's."""
        return output

    # The rest is for making a graph.

    def is_fit_example(self) -> bool:
        return True

    def rehearse(self, module: nn.Module, reach: Reach) -> None:
        """Raises if no graph could stand for `module`. It changes nothing."""

    def run(self, module: nn.Module) -> Any:
        """By the module's own code."""
        return plain_call(module, *self.arguments)

    def rewind(self, result: Any) -> None:
        """Undo `run`, which gave `result` and left the module as it was."""

    def result_in(self, output: Any) -> Any:
        """Like `finish`, but it changes nothing."""
        return output

    def callee(self, module: nn.Module) -> nn.Module:
        """What takes `arguments`, given the module or a copy of it."""
        return module

    def float_callee(self, module: nn.Module) -> nn.Module:
        """The same for a copy in float32."""
        return module

    def example(self, arguments: Arguments) -> tuple[Arguments, Any]:
        """For capturing a float32 callee: its arguments, and their `dynamic_shapes`."""
        return map_leaves(arguments, widened), None

    def output_dtypes(self, module: nn.Module, result: Any) -> tuple[torch.dtype | None, ...]:
        """`Fused.dtypes`."""
        is_cast = any(map(is_half, (*leaves_of(self.arguments), *leaves_of(result), *module.parameters())))
        return half_dtypes(result) if is_cast else ()


def half_dtypes(output: Any) -> tuple[torch.dtype | None, ...]:
    """For each leaf, its dtype if that is a half one."""
    return tuple(y.dtype if is_half(y) else None for y in leaves_of(output))


def cast_leaves(output: Any, dtypes: Iterable[torch.dtype | None]) -> Any:
    """A float32 `output` in the `half_dtypes` of the model's own."""
    wanted = iter(dtypes)
    return map_leaves(output, lambda y: y if (dtype := next(wanted)) is None else y.to(dtype))


def check_tensor(value: torch.Tensor) -> None:
    if not value.is_cpu or value.layout != torch.strided or value.is_nested:
        raise Formless("it is given a tensor that is not a dense one on the CPU")
    if value.requires_grad and torch.is_grad_enabled():
        raise Formless("its input needs a gradient")


def _form_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    places: dict[int, int] = {}

    def form(value: Any) -> Any:
        kind = type(value)
        if kind in TENSORS:
            check_tensor(value)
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
