"""All that a module's code could depend on besides its arguments, and a quick test that it is still the same."""

import logging
import operator
import types
import weakref
import zlib
from collections import deque
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import nn

from fxquant.capture.structure import description_of, is_literal, is_record
from fxquant.core.torch_private.graphs import write_counts
from fxquant.core.torch_private.modules import (
    buffer_table,
    children_table,
    hook_tables,
    own_state,
    parameter_table,
)
from fxquant.eager.graphs.reach import Reach
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.int8_weight import Int8Weight
from fxquant.graph.sharing import checksum

OURS = ("_fxquant", "_compiled_call_impl")
"""How the names of fxquant's own attributes start."""
_DEEPEST = 5
_MOST_COMPARED = 2**14
"""Elements. A write through `.data` is counted nowhere, so the values of tensors up to this size are compared."""
_NO_STATE = (logging.Logger, type, types.ModuleType)
_CONTAINERS = (dict, list, tuple, set, deque)
_UNEQUAL = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What a check may raise after a change, as when it compares two tensors."""
_CONTENTS = operator.attrgetter("cell_contents")
_NEEDS_GRADIENT = operator.attrgetter("requires_grad")

Path = tuple[Hashable, ...]


class Guard:
    """Holds each container that the module leads to beside a shallow copy of it.

    Comparing the two lists is one loop in C, in which the same object counts as equal without a look inside.
    """

    def __init__(self, module: nn.Module, reach: Reach) -> None:
        self.reach = reach
        self.places: dict[Path, tuple[Any, Any]] = {}
        """For each value that was found, its container and its key."""
        self.tensors: list[torch.Tensor] = []
        self._containers: list[Any] = []
        self._homes: list[tuple[Any, Any]] = []
        self._arrays: list[np.ndarray] = []
        self._modules: list[nn.Module] = []
        self._layers: list[torch.Tensor] = []
        self._variables: list[ContextVar[Any]] = []
        self._seen: set[int] = set()
        self._visit_module(module, ())
        self._root = weakref.ref(self._modules.pop(0))  # which holds its guards
        for scope, name in reach.globals.values():
            self._visit(scope, name, ("<global>", scope.get("__name__"), name), _DEEPEST - 2)
        for (cls, name), value in reach.class_attributes.items():
            if not hasattr(value, "__get__") and not name.startswith("__"):
                self._visit([value], 0, ("<class>", cls.__qualname__, name), _DEEPEST - 2)
        for cell in reach.cells:
            self._visit([cell.cell_contents], 0, None, _DEEPEST - 2)
        self._empty = [container for container in self._containers if not container]
        self._containers = [container for container in self._containers if container]
        self._copies = [container.copy() for container in self._containers]
        self._lookups = [*zip(*self._homes, *reach.globals.values(), strict=True)] or [(), ()]
        self._attributes = [*zip(*reach.class_attributes, strict=True)]
        self._marked = self.tensors + self._layers
        self._arrays += (_bits_of(x) for x in self.tensors if _is_compared(x))
        self._identities, self._marks = self._read_identities(), self._read_marks()
        self._values = [*map(np.ndarray.tobytes, self._arrays)]  # as bytes, to which NaN is like any number

    def holds(self) -> bool:
        try:
            return (
                all(map(operator.is_, self._read_identities(), self._identities))
                and not any(self._empty)
                and self._containers == self._copies
                and self._read_marks() == self._marks  # before the arrays, which lie at these addresses
                and [*map(np.ndarray.tobytes, self._arrays)] == self._values
            )
        except _UNEQUAL:
            return False

    def needs_gradients(self) -> bool:
        return any(map(_NEEDS_GRADIENT, self.tensors))

    def settings(self) -> dict[Path, str]:
        """Text for each value, which is equal in any process if the values are. Of weights it has only the shapes."""
        return {path: _described(path, container[key]) for path, (container, key) in self.places.items()}

    def checksum(self) -> int:
        """Of the float tensors' values."""
        dense = (x for x in self.tensors if x.layout == torch.strided and x.numel())
        return zlib.crc32(repr(sorted(map(checksum, dense))).encode())

    def _read_identities(self) -> list[Any]:
        return [
            type(self._root()),
            *map(operator.getitem, *self._lookups),
            *map(type, self._modules),
            *map(_CONTENTS, self.reach.cells),
            *map(_current, self._variables),
        ]

    def _read_marks(self) -> list[Any]:
        marked = self._marked
        return [*map(getattr, *self._attributes), write_counts(marked), *map(torch.Tensor.data_ptr, marked)]

    def _visit_module(self, module: nn.Module, path: Path | None) -> None:
        self._seen.add(id(module))
        if isinstance(module, Int8Layer):
            self._containers.append(buffer_table(module))
            self._layers += module.buffers()
            return
        self._modules.append(module)
        tables = children_table(module), parameter_table(module), buffer_table(module)
        self._containers += [vars(module), *tables, *hook_tables(module)]
        plain = {name for name, _ in own_state(module)} & vars(module).keys()
        named = [name for name in sorted(plain) if self.reach.mentions(name) and not name.startswith(OURS)]
        for table, keys in (*zip(tables, tables, strict=True), (vars(module), named)):
            for key in keys:
                self._visit(table, key, None if path is None else (*path, key), 0)

    def _visit(self, container: Any, key: Any, path: Path | None, depth: int) -> None:
        value = container[key]
        if path is not None:
            self.places[path] = container, key
        if isinstance(value, torch.Tensor):
            self._homes.append((container, key))
        if id(value) in self._seen or depth > _DEEPEST or isinstance(value, (Int8Weight, *_NO_STATE)):
            return
        if isinstance(value, nn.Module):
            self._visit_module(value, path)
        elif isinstance(value, ContextVar):
            self._variables.append(value)
            self._visit([_current(value)], 0, None if path is None else (*path, 0), depth + 1)
        elif isinstance(value, torch.Tensor | np.ndarray):
            self._seen.add(id(value))
            (self.tensors if isinstance(value, torch.Tensor) else self._arrays).append(value)  # type: ignore[arg-type]
        elif isinstance(value, _CONTAINERS) or (is_record(value) and type(vars(value)) is dict):
            parts = value if isinstance(value, _CONTAINERS) else vars(value)
            if not isinstance(parts, tuple):
                self._seen.add(id(value))
                self._containers.append(parts)
            for inner in (
                parts if isinstance(parts, dict) else () if isinstance(parts, set) else range(len(parts))
            ):
                if (
                    parts is not value
                    or isinstance(parts[inner], _CONTAINERS)
                    or not is_literal(parts[inner])
                ):
                    self._visit(parts, inner, None if path is None else (*path, inner), depth + 1)


def _current(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return variable


def _is_compared(x: torch.Tensor) -> bool:
    is_plain = x.layout == torch.strided and not (x.is_quantized or x.is_conj() or x.is_neg())
    return x.is_cpu and is_plain and 0 < x.numel() <= _MOST_COMPARED


def _bits_of(x: torch.Tensor) -> np.ndarray:
    """An array over the tensor's own memory. NumPy lacks bfloat16, and `numpy()` would forbid resizing."""
    return np.from_dlpack(x.detach().view({1: torch.int8, 2: torch.int16}.get(x.itemsize, x.dtype)))


def _described(path: Path, value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {tuple(value.shape)}"
    if isinstance(value, ContextVar):  # whose text has an address
        return value.name
    if isinstance(value, _CONTAINERS):  # its other parts have entries of their own
        items = (
            value.items()
            if isinstance(value, dict)
            else enumerate(sorted(value, key=repr) if isinstance(value, set) else value)
        )
        return f"{len(value)} {zlib.crc32(repr([item for item in items if is_literal(item)]).encode())}"
    if (
        isinstance(value, np.ndarray)
        or is_literal(value)
        or not (hasattr(value, "__dict__") or callable(value))
    ):
        return description_of(value)
    return f"{getattr(value, '__qualname__', '')} {type(value).__qualname__}"
