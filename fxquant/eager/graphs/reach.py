"""What a module's code can name: attributes, globals and other functions. It is read off the code, never run."""

import functools
import types
import zlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxquant.core.user_code import is_users
from fxquant.eager.layers.marked import Quantizer

_SHORTEST_PREFIX = 3


class Reach:
    """It errs on the wide side, since a name counts wherever it stands."""

    def __init__(self, module: nn.Module) -> None:
        self.names = {"forward", "__call__"}
        self.texts: set[str] = set()
        self.globals: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self.class_attributes: dict[tuple[type, str], Any] = {}
        self.cells: list[types.CellType] = []
        self._functions: set[types.FunctionType] = set()
        modules = [each for each in module.modules() if not isinstance(each, Quantizer)]
        classes, done = {type(each) for each in modules}, set[str]()
        while fresh := self.names - done:
            done |= fresh
            for cls in classes:
                for name in (name for name in fresh if _is_particular(cls, name)):
                    self.class_attributes[cls, name] = getattr(cls, name)
                    self._follow(getattr(cls, name))
            for each in modules:
                for name in fresh & vars(each).keys():
                    self._follow(vars(each)[name])
        self._prefixes = tuple(text for text in self.texts if len(text) >= _SHORTEST_PREFIX)

    def mentions(self, name: object) -> bool:
        """A name that is put together at run time, for `getattr`, starts with some text of the code."""
        return name in self.names or name in self.texts or str(name).startswith(self._prefixes)

    def checksum(self) -> int:
        """Of the code. It differs between versions of Python."""
        codes = [code for function in self._functions for code in _nested(function.__code__)]
        numbers = (int, float, type(None), str)
        described = (
            (code.co_code, code.co_names, [c for c in code.co_consts if isinstance(c, numbers)])
            for code in codes
        )
        return zlib.crc32("".join(sorted(map(repr, described))).encode())

    def _follow(self, value: Any) -> None:
        if isinstance(value, property):
            value = value.fget
        elif isinstance(value, types.MethodType | functools.partial):
            value = value.func if isinstance(value, functools.partial) else value.__func__
        if not isinstance(value, types.FunctionType) or value in self._functions:
            return
        self._follow(getattr(value, "__wrapped__", None))
        codes, is_own = list(_nested(value.__code__)), is_users(value.__code__.co_filename)
        names = {name for code in codes for name in code.co_names}
        if is_own or (value.__module__ or "").startswith("torch.nn.modules."):  # these read their settings
            self.names |= names
        if not is_own:
            return
        self._functions.add(value)
        self.texts |= {
            text for code in codes for text in code.co_consts if isinstance(text, str) and text.isidentifier()
        }
        scopes = [value.__globals__]
        for scope in scopes:
            for name in names & scope.keys():
                self.globals[id(scope), name] = scope, name
                found = scope[name]
                if scope is scopes[0] and isinstance(
                    found, types.ModuleType | type
                ):  # as in `settings.SCALE`
                    if isinstance(found, type):
                        self.class_attributes |= {
                            (found, n): getattr(found, n) for n in names if _is_particular(found, n)
                        }
                    elif is_users(getattr(found, "__file__", None) or "<frozen"):
                        scopes.append(vars(found))
                self._follow(found)
        for cell in value.__closure__ or ():
            if cell != types.CellType():
                self.cells.append(cell)
                self._follow(cell.cell_contents)


def _is_particular(cls: type, name: str) -> bool:
    """Whether the class has such an attribute, other than the bookkeeping that all modules inherit."""
    if not hasattr(cls, name) or name in ("__class__", "__name__"):
        return False
    return name in ("forward", "__call__") or getattr(cls, name) is not getattr(nn.Module, name, cls)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
