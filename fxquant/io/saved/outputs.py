"""The classes of a model's outputs. A file names one; loading imports nothing to find it."""

import dataclasses
import enum
import inspect
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

from fxquant.capture.structure import Assemble
from fxquant.core.output import Output
from fxquant.core.typed_json import expect, expect_all, require
from fxquant.io.saved.values import read_literal, write_literal


class AssembleByName(Assemble):
    """Builds the named class if it was imported when the model was loaded, and an `Output` if not.

    It fills an instance in directly, so that a file cannot make any class's code run.
    """

    def __init__(self, description: dict[str, Any]) -> None:
        self.kind, self.fields = description["kind"], expect_all(str, description["fields"])
        require(self.kind in ("sequence", "mapping", "fields"), "its kind of output is unknown")
        cls = _imported(description)
        fits = isinstance(cls, type) and _is_record(cls) and _form(cls)[0] == self.kind
        if not fits or (self.kind == "sequence" and _form(cls)[1] != self.fields):
            cls = tuple if self.kind == "sequence" and not self.fields else Output
        constants = {read_literal(key): _read_constant(item) for key, item in description["constants"]}
        super().__init__(cls, constants)
        self.description = description

    def forward(self, parts: Mapping[Any, Any]) -> Any:
        cls: Any = self.cls
        parts = {**parts, **self.constants}
        if issubclass(cls, tuple | list):
            is_builtin = cls is list or cls.__module__ == "torch.return_types"
            return cls(list(parts.values())) if is_builtin else tuple.__new__(cls, parts.values())
        if self.kind == "sequence":
            return Output(zip(self.fields, parts.values(), strict=True))
        if cls is Output:
            output = Output(parts)
            output._unset = self.fields  # type: ignore[attr-defined]
            return output
        instance = cls.__new__(cls)
        if self.kind == "mapping":
            for key, part in parts.items():
                (OrderedDict if issubclass(cls, OrderedDict) else dict).__setitem__(instance, key, part)
            parts = {name: parts.get(name) for name in self.fields}
        for name, part in parts.items():
            if isinstance(slot := vars(cls).get(name), types.MemberDescriptorType):
                slot.__set__(instance, part)
            else:
                vars(instance)[name] = part
        return instance


def write_output_class(assemble: Assemble) -> dict[str, Any]:
    if isinstance(assemble, AssembleByName):
        return assemble.description
    kind, fields = _form(assemble.cls)
    constants = [[write_literal(key), _write_constant(item)] for key, item in assemble.constants.items()]
    return {
        "module": "output",
        **_named(assemble.cls),
        "kind": kind,
        "fields": [*fields],
        "constants": constants,
    }


def _write_constant(value: Any) -> dict[str, Any]:
    if isinstance(value, type):
        return _named(value)
    if isinstance(value, enum.Enum):
        return _named(type(value)) | {"member": value.name}
    return {"value": write_literal(value)}


def _read_constant(data: dict[str, Any]) -> Any:
    """A class that is not imported gives its name, and so does a member of such an enum."""
    if "value" in data:
        return read_literal(data["value"])
    cls = _imported(data)
    if "member" in data:
        members: Any = cls.__members__ if isinstance(cls, enum.EnumType) else {}
        return members.get(expect(str, data["member"]), data["member"])
    return cls if isinstance(cls, type) and _is_record(cls) else data["class"]


def _form(cls: type) -> tuple[str, tuple[str, ...]]:
    if issubclass(cls, tuple | list):
        return "sequence", tuple(getattr(cls, "_fields", getattr(cls, "__match_args__", ())))
    fields = tuple(field.name for field in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else ()
    return "mapping" if issubclass(cls, Mapping) else "fields", fields


def _named(cls: type) -> dict[str, str]:
    return {"from": cls.__module__, "class": cls.__qualname__}


def _imported(data: dict[str, Any]) -> Any:
    # Through __dict__, because asking a lazy module for an attribute imports more.
    found: Any = sys.modules.get(expect(str, data["from"]))
    for part in expect(str, data["class"]).split("."):
        found = vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
    return found


def _is_record(cls: type) -> bool:
    """Whether making, filling and dropping an instance runs none of the class's code."""
    if hasattr(cls, "__del__") or inspect.isabstract(cls):
        return False
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields") or cls.__module__ == "torch.return_types"
    if issubclass(cls, Mapping):
        return cls.__new__ is dict.__new__ and cls is not defaultdict
    return cls is list or cls.__new__ is object.__new__
