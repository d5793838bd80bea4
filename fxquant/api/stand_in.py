"""Runs the user's preserved methods on a graph.

A method expects `self` to be of its own class, with its helpers, children and attributes. So it runs on a
stand-in: a copy of the float model whose `forward` is the graph, and whose state is the graph's own. The weights
that the graph has taken over are left out of it, so a method that would run a float layer raises instead.
"""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from fxquant.capture.copies import copy_model
from fxquant.core.errors import ConfigError, warn
from fxquant.core.torch_private.dispatch import write_count
from fxquant.graph.edits import attribute, attribute_or
from fxquant.graph.model import METHODS

_FORM = ("shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_cuda", "is_cpu", "requires_grad")
_MISSING = object()


class AbsentWeight(torch.Tensor):
    """Has a weight's shape, dtype and device, and no values."""

    path: str

    @classmethod
    def of(cls, path: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        weight = torch.zeros((), dtype=dtype, device=device).expand(shape).as_subclass(cls)
        weight.path = path
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _FORM:
            return super().__torch_function__(func, types, args, kwargs)
        found: list[Any] = []
        torch.fx.node.map_aggregate((args, kwargs), found.append)
        path = next(each.path for each in found if isinstance(each, cls))
        raise ConfigError(
            f"A preserved method uses {path}, which the quantized model runs only as a part of forward. "
            "Let the method call self(...), or quantize that part of the model on its own."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return AbsentWeight.of, (self.path, tuple(self.shape), self.dtype, self.device)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"AbsentWeight({self.path!r})"


class _Forward:
    """The stand-in's `forward`. It holds the graph weakly, as the graph holds the stand-in."""

    def __init__(self, model: Any = None) -> None:
        self.model: Any = None if model is None else weakref.ref(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model()
        METHODS.of(model).push(model)
        return model(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, ()


class Methods:
    """`links` gives, for a path in `stand_in`, the graph's path for the same thing, and what to use if it has none.

    `fixed` are the paths of what the graph has built into its code, which a method can no longer change.
    """

    def __init__(
        self,
        stand_in: nn.Module,
        names: Sequence[str],
        links: Mapping[str, tuple[str, Any]],
        fixed: Sequence[str],
    ) -> None:
        self.stand_in, self.names, self.links, self.fixed = stand_in, names, links, fixed
        self._links = [(*_place(stand_in, own), *link) for own, link in links.items()]
        self._fixed = [(*_place(stand_in, path), path) for path in fixed]
        self._pulled: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Methods, (self.stand_in, self.names, self.links, self.fixed)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Methods":
        # A plain deep copy would leave a lambda that mentions `self` with the old stand-in.
        return Methods(copy_model(self.stand_in), self.names, copy.deepcopy(self.links), self.fixed)

    def bind(self, model: nn.Module) -> None:
        """Each GraphModule has a class of its own. A method that is set there makes no reference cycle."""
        self.pull(model)
        for name in self.names:
            setattr(type(model), name, _method(name, getattr(self.stand_in, name)))

    def call(self, model: nn.Module, name: str, args: Any, kwargs: Any) -> Any:
        self.pull(model)
        before = self._marks()
        try:
            result = getattr(self.stand_in, name)(*args, **kwargs)
        finally:
            self.push(model)
        for (_, _, path), old, new in zip(self._fixed, before, self._marks(), strict=True):
            if old != new:
                warn(
                    f"{name} changes {path}, but the graph goes on with the value that it had at preparation. "
                    "Pass it to forward, or set it on the float model and prepare that again."
                )
        return model if result is self.stand_in else result

    def pull(self, model: nn.Module) -> None:
        self.stand_in.forward = _Forward(model)
        if self.stand_in.training != model.training:
            nn.Module.train(self.stand_in, model.training)
        pulled = {}
        for owner, name, path, own in self._links:
            value = attribute_or(model, path, _MISSING)
            if value is _MISSING or (isinstance(own, nn.Module) and type(value) is not type(own)):
                value = own
            else:
                pulled[path] = value
            if getattr(owner, name) is not value:
                _replace(owner, name, value)
        self._pulled = pulled

    def push(self, model: nn.Module) -> None:
        """Give the graph what a method has assigned."""
        if self.stand_in.training != model.training:
            model.train(self.stand_in.training)
        for owner, name, path, _ in self._links:
            if path in self._pulled and (value := getattr(owner, name)) is not self._pulled[path]:
                setattr(*_place(model, path), value)
                self._pulled[path] = value

    def _marks(self) -> list[Any]:
        values = (getattr(owner, name, None) for owner, name, _ in self._fixed)
        return [(id(x), write_count(x)) if isinstance(x, torch.Tensor) else repr(x) for x in values]


def _method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        return METHODS.of(model).call(model, name, args, kwargs)

    method.__name__, method.__doc__ = name, original.__doc__
    return method


def _place(root: nn.Module, path: str) -> tuple[Any, str]:
    folder, _, name = path.rpartition(".")
    return attribute(root, folder) if folder else root, name


def _replace(owner: nn.Module, name: str, value: Any) -> None:
    if isinstance(getattr(owner, name), nn.Parameter):
        delattr(owner, name)  # torch lets only a parameter take a parameter's place
    setattr(owner, name, value)
