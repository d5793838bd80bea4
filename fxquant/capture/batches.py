"""Turns the items of a data set into a model's arguments. Labels never reach the model."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxquant.capture.boundary import required_parameters
from fxquant.capture.copies import unwrapped
from fxquant.capture.dropped_inputs import warn_of_dropped_input
from fxquant.capture.structure import parts_of
from fxquant.core.errors import ConfigError
from fxquant.graph.meta import Meta

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
ToInputs = Callable[[Any], Any]
_LABELS = ("label", "labels")


@dataclass(frozen=True)
class CallForm:
    """How the example called the model."""

    positional: int
    keywords: tuple[str, ...]
    first_kind: str | None
    """What kind of container the first positional argument was, if it was one."""

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "CallForm":
        parts = parts_of(args[0]) if args else None
        return cls(len(args), tuple(kwargs), parts[0] if parts else None)

    def arguments(self, model: nn.Module, item: Any) -> Arguments:
        if isinstance(item, Mapping):
            is_whole = self.first_kind == "mapping" and _first_parameter(model) not in item
            return ((item,), {}) if is_whole else ((), _keywords(model, item, self.keywords))
        if not isinstance(item, tuple | list) or (
            self.first_kind == "sequence" and self.positional == 1 and item and parts_of(item[0]) is None
        ):
            item = (item,)
        elif item and isinstance(item[0], Mapping) and self.first_kind != "mapping":
            return self.arguments(model, item[0])
        return tuple(item[: self.positional]), dict(zip(self.keywords, item[self.positional :], strict=False))


CALL_FORM = Meta[CallForm]("call_form")


def as_arguments(inputs: Any) -> Arguments:
    """Example inputs, or what `to_inputs` returned: every part is for the model."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def guess_arguments(model: nn.Module, item: Any) -> Arguments:
    """The arguments in `item` when there is no example: those that the model requires."""
    signature = _signature(model)
    required = required_parameters(signature)
    if isinstance(item, Mapping):
        is_whole = len(required) == 1 and required[0] not in item
        return ((item,), {}) if is_whole else ((), _keywords(model, item))
    if not isinstance(item, tuple | list):
        return (item,), {}
    if item and isinstance(item[0], Mapping) and len(required) <= 1:
        return guess_arguments(model, item[0])
    takes_more = len(signature.parameters) > len(required)
    has_label = len(item) == 2 and (not isinstance(item[1], torch.Tensor) or item[1].dim() <= 1)
    count = len(required) or (1 if len(item) == 1 or has_label else 0)
    if not count or len(item) < count or (takes_more and len(item) > count + 1):
        raise ConfigError(
            f"A batch has {len(item)} items, and {type(model).__name__}.forward takes "
            f"({', '.join(signature.parameters)}), so it is not clear which items are its inputs. "
            "Pass to_inputs=, a function from a batch to the model's arguments."
        )
    return tuple(item[:count]), {}


def calls_from(
    model: nn.Module, batches: Iterable[Any], to_inputs: ToInputs | None = None
) -> Iterator[Arguments]:
    """Each batch as arguments for `model`, which may be a float model or one that fxquant made."""
    form = CALL_FORM.get(model)
    has_warned = False
    for item in iterate(batches):
        if to_inputs is not None:
            yield as_arguments(to_inputs(item))
            continue
        args, kwargs = guess_arguments(model, item) if form is None else form.arguments(model, item)
        has_warned = has_warned or warn_of_dropped_input(_signature(model), item, args, kwargs)
        yield args, kwargs


class Batches(Iterator[Any]):
    """One pass over the batches, whose `first` is known beforehand. It is None if there are none."""

    def __init__(self, batches: Any) -> None:
        rest = iterate(batches)
        head = list(itertools.islice(rest, 1))
        self.first, self.count = next(iter(head), None), count_of(batches)
        self._items = itertools.chain(head, rest)

    def __next__(self) -> Any:
        return next(self._items)


def count_of(batches: Any) -> int | None:
    if isinstance(batches, Batches):
        return batches.count
    try:
        return 1 if isinstance(batches, torch.Tensor | Mapping) else len(batches)
    except (TypeError, NotImplementedError):  # a DataLoader has a length only if its data set has
        return None


def iterate(batches: Any) -> Iterator[Any]:
    # A lone tensor or mapping can be iterated too, but into samples or keys, which is never what was meant.
    if isinstance(batches, torch.Tensor | Mapping):
        return iter([batches])
    try:
        return iter(batches)
    except TypeError as error:
        raise ConfigError(
            f"batches is a {type(batches).__name__}, which cannot be iterated. Pass a list of batches or a DataLoader."
        ) from error


def _signature(model: nn.Module) -> inspect.Signature:
    return inspect.signature(unwrapped(model).forward)


def _first_parameter(model: nn.Module) -> str | None:
    return next(iter(_signature(model).parameters), None)


def _keywords(model: nn.Module, item: Mapping[str, Any], wanted: tuple[str, ...] = ()) -> dict[str, Any]:
    signature = _signature(model)
    kept = {*required_parameters(signature), *wanted}
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    return {
        key: value
        for key, value in item.items()
        if key in kept or (key not in _LABELS and (takes_any or key in signature.parameters))
    }
