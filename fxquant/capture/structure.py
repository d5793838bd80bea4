"""Nested inputs and outputs, taken apart into their tensors and put together again."""

import copy
import dataclasses
import enum
import functools
import types
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx import Proxy

from fxquant.core.errors import OTHER_ROUTE, InputError

Pattern = tuple[Any, ...]
"""A literal that a graph can hold: ("free",), ("tensor",), ("fixed", value), ("described", text), or
(kind of container, keys, patterns of the parts). ("stale", pattern, is new) is a part that the example lacked or
had as None, and in which an earlier call may have left a result. ("either", pattern, pattern) is an object
without tensors, as the example has it or as a call leaves it."""
_TRACED = (torch.Tensor, Proxy)
_LITERALS = (bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
_CHANGEABLE = (set, deque, bytearray, np.ndarray)
_DEEPEST = 4


def parts_of(value: Any) -> tuple[str, dict[Any, Any]] | None:
    """The kind of container that `value` is and its parts by key; None for a leaf."""
    if isinstance(value, Mapping):
        return "mapping", dict(value)
    is_one_size = isinstance(value, torch.Size) and not any(isinstance(n, torch.SymInt) for n in value)
    if isinstance(value, tuple | list) and not is_one_size:
        return "sequence", dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "fields", {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return ("fields", dict(vars(value))) if is_record(value) and _holds_tensors(value, _DEEPEST) else None


def is_record(value: Any) -> bool:
    """Whether `value` is an object whose attributes are its contents."""
    if type(value) is types.SimpleNamespace:
        return True
    is_plain = not callable(value) and not isinstance(value, (*_TRACED, enum.Enum, types.ModuleType))
    return is_plain and bool(getattr(value, "__dict__", None))


def _holds_tensors(value: Any, depth: int) -> bool:
    """An object of any class, such as a key-value cache, is taken apart if there are tensors in it."""
    if isinstance(value, _TRACED) or depth == 0:
        return isinstance(value, _TRACED)
    if isinstance(value, Mapping):
        value = list(value.values())
    parts = value if isinstance(value, tuple | list) else vars(value).values() if is_record(value) else ()
    return any(_holds_tensors(part, depth - 1) for part in parts)


def is_literal(value: Any) -> bool:
    """Whether a graph can hold `value` among a call's arguments."""
    if type(value) in (tuple, list):
        return all(map(is_literal, value))
    return value is None or value is ... or type(value) in _LITERALS


def description_of(value: Any) -> str:
    """Stands for a fixed argument that is not a literal: equal values, and only they, have the same one."""
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape} with checksum {zlib.crc32(value.tobytes()):08x}"
    is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    if is_named and "<" not in value.__qualname__:
        return f"{value.__module__}.{value.__qualname__}"
    if type(value).__repr__ is object.__repr__ and is_record(value):
        return f"{type(value).__qualname__}({vars(value)})"
    return repr(value)


def assemble(cls: Any, parts: Mapping[Any, Any]) -> Any:
    """A container of class `cls` that holds `parts`."""
    if issubclass(cls, tuple | list):
        return cls(*parts.values()) if hasattr(cls, "_fields") else cls(list(parts.values()))
    if issubclass(cls, Mapping):
        build: Any = functools.partial(cls, None) if issubclass(cls, defaultdict) else cls
        return build(**parts) if dataclasses.is_dataclass(cls) else build(dict(parts))
    instance = cls.__new__(cls)  # __post_init__ has already had its effect on the parts
    for name, part in parts.items():
        object.__setattr__(instance, name, part)
    return instance


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    found = parts_of(value)
    if found is None:
        return function(value)
    return assemble(type(value), {key: map_leaves(part, function) for key, part in found[1].items()})


def leaves_of(value: Any) -> list[Any]:
    found = parts_of(value)
    return [value] if found is None else [leaf for part in found[1].values() for leaf in leaves_of(part)]


def cloned(value: Any) -> Any:
    """A copy that a model may write to."""
    return map_leaves(value, lambda x: x.detach().clone() if isinstance(x, torch.Tensor) else _copied(x))


def _copied(leaf: Any) -> Any:
    return copy.deepcopy(leaf) if is_record(leaf) or isinstance(leaf, _CHANGEABLE) else leaf


def pattern_of(value: Any, is_free: Callable[[Any], bool]) -> Pattern:
    found = parts_of(value)
    if found is None:
        if is_free(value):
            return ("tensor",) if isinstance(value, torch.Tensor) else ("free",)
        return ("fixed", value) if is_literal(value) else ("described", description_of(value))
    kind, parts = found
    return kind, tuple(parts), tuple(pattern_of(part, is_free) for part in parts.values())


def unpack_argument(value: Any, name: str, pattern: Pattern) -> list[Any]:
    """Called by graphs: the free leaves of an argument, once the rest is seen to be as in the example."""
    kind = pattern[0]
    if kind == "tensor" and not isinstance(value, _TRACED):
        raise _unlike_example(name, "a tensor", value)
    if kind in ("free", "tensor"):
        return [value]
    if kind == "described":
        # A cache may print the same whether it is empty or not.
        if _holds_tensors(value, _DEEPEST):
            raise _unlike_example(name, f"{pattern[1]}, which held no tensors", value)
        if description_of(value) != pattern[1]:
            raise _unlike_example(name, pattern[1], value)
        return []
    if kind == "fixed":
        if isinstance(value, torch.Tensor) or not (value is pattern[1] or value == pattern[1]):
            raise _unlike_example(name, "its default" if pattern[1] is ... else repr(pattern[1]), value)
        return []
    if kind == "either":
        try:
            unpack_argument(value, name, pattern[2])
        except InputError:
            unpack_argument(value, name, pattern[1])
        return []
    if kind == "stale":
        if value is not None or pattern[2]:
            unpack_argument(value, name, pattern[1])
        return []
    found, parts = parts_of(value), dict(zip(pattern[1], pattern[2], strict=True))
    needed = [key for key, part in parts.items() if not (part[0] == "stale" and part[2])]
    if found is None or found[0] != kind or not set(needed) <= found[1].keys() <= parts.keys():
        expected = f"{len(needed)} items" if kind == "sequence" else f"the keys {needed}"
        raise _unlike_example(name, expected, value)
    given = [(found[1][key], f"{name}[{key!r}]", part) for key, part in parts.items() if key in found[1]]
    return [leaf for each in given for leaf in unpack_argument(*each)]


def _unlike_example(name: str, expected: str, value: Any) -> InputError:
    found = parts_of(value)
    if found is not None:
        given = f"{len(found[1])} items" if found[0] == "sequence" else f"the keys {list(found[1])}"
    else:
        given = "a tensor" if isinstance(value, torch.Tensor) else "nothing" if value is ... else repr(value)
    return InputError(
        f"Argument {name}: the model was captured with {expected}, and this call gives {given}. The graph holds "
        "only the code that ran for the example, so prepare the model with example inputs like this call's. "
        + OTHER_ROUTE
    )


class Assemble(nn.Module):
    """Called by graphs: builds an output of a class that fx has no literal for."""

    def __init__(self, cls: type, constants: Mapping[Any, Any] | None = None) -> None:
        """`constants` are the parts that are not literals, such as classes. The graph gives None for them."""
        super().__init__()
        self.cls, self.constants = cls, dict(constants or {})

    def forward(self, parts: Mapping[Any, Any]) -> Any:
        return assemble(self.cls, {**parts, **self.constants})

    def extra_repr(self) -> str:
        return self.cls.__qualname__
