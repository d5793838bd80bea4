"""Names in JSON for classes and functions. Looking one up imports nothing and calls nothing."""

import functools
import operator
import sys
from typing import Any

import torch

from fxquant import observers
from fxquant.config.spelling import nearest
from fxquant.core.errors import ConfigError
from fxquant.observers.base import ObserverFactory
from fxquant.observers.kinds import stock_name

_NAMESPACES = {
    "torch.nn": torch.nn,
    "torch.nn.functional": torch.nn.functional,
    "torch": torch,
    "operator": operator,
}

# Tensors have no such methods, but torch.ao's default mapping has rules for them.
_PHANTOM_METHODS = ("hardsigmoid", "hardsigmoid_")


@functools.cache
def _object_types() -> dict[str, Any]:
    return {
        f"{prefix}.{name}": value
        for prefix, namespace in _NAMESPACES.items()
        for name, value in sorted(vars(namespace).items())
        if callable(value) and not name.startswith("_")
    }


def _observers() -> dict[str, Any]:
    public = {name: getattr(observers, name) for name in observers.__all__}
    factories = {name: value for name, value in public.items() if isinstance(value, type | ObserverFactory)}
    return factories | {"Identity": torch.nn.Identity}


def object_type_name(object_type: Any) -> str:
    if isinstance(object_type, str):
        object_type_named(object_type)  # write only what can be read
        return object_type
    return _name_in(_object_types(), object_type)


def object_type_named(name: Any) -> Any:
    if isinstance(name, str) and (hasattr(torch.Tensor, name) or name in _PHANTOM_METHODS):
        return name
    return _named_in(_object_types(), name, "a module class, a function or a tensor method")


def observer_name(kind: Any) -> str:
    return _name_in(_observers(), kind)


def observer_named(name: Any) -> Any:
    """The result will be called, so a name from outside the package must be that of an observer class."""
    found = _named_in(_observers(), name, "an observer")
    bases = [stock_name(base) for base in found.__mro__] if isinstance(found, type) else []
    if ":" in name and "ObserverBase" not in bases and "FakeQuantizeBase" not in bases:
        raise ConfigError(f"{name!r} is not a subclass of ObserverBase.")
    return found


def _name_in(known: dict[str, Any], value: Any) -> str:
    if names := [name for name, candidate in known.items() if candidate is value]:
        own = getattr(value, "__name__", "")
        return next((name for name in names if name.rpartition(".")[2] == own), names[0])
    name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    if _imported(name) is not value:
        raise ConfigError(f"{value!r} has no name that JSON could hold. Use a class at a module's top level.")
    return name


def _named_in(known: dict[str, Any], name: Any, wanted: str) -> Any:
    if not isinstance(name, str):
        raise ConfigError(f"Expected the name of {wanted}, but got {name!r}.")
    if name in known:
        return known[name]
    if ":" not in name:
        endings = [full for full in known if full.lower().endswith("." + name.rpartition(".")[2].lower())]
        raise ConfigError(f"{name!r} is not {wanted}. {nearest(name, endings or known)}")
    if not callable(found := _imported(name)):
        raise ConfigError(f"{name!r} is not loaded. Import its module first: reading JSON imports nothing.")
    return found


def _imported(name: str) -> Any:
    module, _, qualname = name.partition(":")
    found = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # getattr could start a lazy import
    return found
