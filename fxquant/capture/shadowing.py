"""Gives the model's own files versions of `len`, `max` and their like that a tracer can follow.

They hide the builtins in those files alone, and pass ordinary values on, so other threads see no change.
"""

import contextlib
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from fxquant.core.torch_private.modules import hook_tables
from fxquant.core.user_code import is_users

Scope = dict[str, Any]


@contextlib.contextmanager
def shadowed_builtins(model: nn.Module, versions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    added = [(scope, name) for scope in _Reach(model).scopes() for name in versions if name not in scope]
    for scope, name in added:
        scope[name] = versions[name]
    try:
        yield
    finally:
        for scope, name in added:
            scope.pop(name, None)


class _Reach:
    """The user's functions that a call of the model may run, as far as the names in their code show."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {"forward", "__call__"}
        self._unnamed: dict[str, list[Any]] = defaultdict(list)
        """Attributes that no code so far has named."""
        self._pending: list[Any] = []
        for module in model.modules():
            self._pending += [module, *(hook for table in hook_tables(module) for hook in table.values())]

    def scopes(self) -> list[Scope]:
        seen: dict[int, Any] = {}
        while self._pending:
            value = self._pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)
        functions = (f for f in seen.values() if type(f) is types.FunctionType)
        own = (f.__globals__ for f in functions if is_users(f.__code__.co_filename))
        return list({id(scope): scope for scope in own}.values())

    def _visit(self, value: Any) -> None:
        kind = type(value)  # isinstance would run the code of lazy objects
        if kind is types.FunctionType:
            self._visit_function(value)
        elif kind in (types.MethodType, staticmethod, classmethod):
            self._pending.append(value.__func__)
        elif kind in (property, functools.partial):
            self._pending.append(value.fget if kind is property else value.func)
        elif issubclass(kind, types.ModuleType):
            if is_users(vars(value).get("__file__") or "<frozen"):
                self._offer(vars(value))
        elif issubclass(kind, type):
            self._pending += value.__bases__
            self._offer(vars(value))
        elif callable(value):
            self._pending.append(kind)
            self._offer(getattr(value, "__dict__", {}))

    def _visit_function(self, function: types.FunctionType) -> None:
        self._pending.append(vars(function).get("__wrapped__"))
        if not is_users(function.__code__.co_filename):
            return
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                self._pending.append(cell.cell_contents)
        for name in _names_in(function.__code__):
            self._names.add(name)
            self._pending += [function.__globals__.get(name), *self._unnamed.pop(name, ())]

    def _offer(self, attributes: Mapping[str, Any]) -> None:
        for name, value in list(attributes.items()):
            if name in self._names or name == "__wrapped__":
                self._pending.append(value)
            else:
                self._unnamed[name].append(value)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
