"""The observer interface, and the factories that configs are made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

Factory = Callable[..., nn.Module]
"""Anything that makes a fresh observer when called: a class, or the result of `with_args`."""


@dataclass(frozen=True, repr=False)
class ObserverFactory:
    """An observer class with some of its arguments. Unlike a lambda, it pickles, prints and compares."""

    observer_class: Factory
    arguments: Mapping[str, Any] = field(default_factory=dict)
    callable_arguments: Mapping[str, Callable[[], Any]] = field(default_factory=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        computed = {name: get() for name, get in self.callable_arguments.items() if name not in kwargs}
        return self.observer_class(*args, **{**self.arguments, **computed, **kwargs})

    def with_args(self, **kwargs: Any) -> "ObserverFactory":
        remaining = {name: get for name, get in self.callable_arguments.items() if name not in kwargs}
        return ObserverFactory(self.observer_class, {**self.arguments, **kwargs}, remaining)

    def with_callable_args(self, **kwargs: Callable[[], Any]) -> "ObserverFactory":
        return replace(self, callable_arguments={**self.callable_arguments, **kwargs})

    def __hash__(self) -> int:
        return hash((self.observer_class, frozenset(self.arguments)))

    def __repr__(self) -> str:
        text = getattr(self.observer_class, "__name__", repr(self.observer_class))
        for method, given in (("with_args", self.arguments), ("with_callable_args", self.callable_arguments)):
            if given:
                text += f".{method}({', '.join(f'{name}={value!r}' for name, value in given.items())})"
        return text


class ObserverBase(ABC, nn.Module):
    """Watches tensors in `forward`, and chooses a grid for them in `calculate_qparams`.

    Whatever a subclass keeps in buffers is saved and loaded with the observer state.
    """

    def __init__(self, dtype: torch.dtype, is_dynamic: bool = False) -> None:
        super().__init__()
        self.dtype = dtype
        self.is_dynamic = is_dynamic

    @abstractmethod
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Record `x` and return it unchanged."""

    @abstractmethod
    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The scale and the zero point."""

    @classmethod
    def with_args(cls, **kwargs: Any) -> ObserverFactory:
        """A factory of this class with the given constructor arguments."""
        return ObserverFactory(cls, kwargs)

    @classmethod
    def with_callable_args(cls, **kwargs: Callable[[], Any]) -> ObserverFactory:
        """A factory whose arguments are computed afresh for each observer."""
        return ObserverFactory(cls, {}, kwargs)


def take_saved_shapes(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A load_state_dict pre-hook: an observer's buffers get their shapes from the data that it saw."""
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        saved = state.get(prefix + name)
        if isinstance(saved, torch.Tensor) and (buffer.shape != saved.shape or buffer.is_inference()):
            owner, _dot, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, buffer.new_empty(saved.shape))
