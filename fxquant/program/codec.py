"""Programs as JSON text. Decoding builds only registered step classes, and checks every field's type."""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from fxquant.program import shapes
from fxquant.program.program import Program, Step
from fxquant.program.validation import ProgramError, validate

__all__ = ["ProgramError", "decode", "encode", "validate"]

MAX_DEPTH = 100
_NON_FINITE = ("inf", "-inf", "nan")


def encode(program: Program) -> str:
    return json.dumps(_plain(program), separators=(",", ":"), allow_nan=False)


def decode(text: str) -> Program:
    """The inverse of `encode`. The result is well typed; `validate` says whether it makes sense."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ProgramError("program", f"it is not valid JSON ({error})") from None
    return _typed(data, Program, "program", 0)


def _tag(cls: type) -> str:
    return cls.__name__ if cls.__module__.startswith("fxquant.") else f"{cls.__module__}.{cls.__qualname__}"


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"type": "float", "value": repr(value)}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        cls: Any = type(value)
        return {"type": _tag(cls)} | {name: _plain(getattr(value, name)) for name in _hints(cls)}
    raise ProgramError("program", f"a {type(value).__name__} cannot be stored in a step")


@functools.cache
def _hints(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _typed(data: Any, hint: Any, where: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ProgramError(where[:80], f"it is nested more than {MAX_DEPTH} deep")
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        hint = next((option for option in arguments if _fits(data, option)), arguments[0])
        return _typed(data, hint, where, depth)
    if not _fits(data, hint):
        raise ProgramError(where, f"{json.dumps(data)[:60]} is not a {getattr(hint, '__name__', hint)}")
    if origin is tuple:
        items = [arguments[0]] * len(data) if arguments[-1] is ... else arguments
        return tuple(_typed(data[i], item, f"{where}[{i}]", depth + 1) for i, item in enumerate(items))
    if origin is Mapping:
        return {key: _typed(item, arguments[1], f"{where}[{key!r}]", depth + 1) for key, item in data.items()}
    if dataclasses.is_dataclass(hint):
        return _instance(data, _step_class(data["type"], where) if hint is Step else hint, where, depth)
    if hint is float:
        return float(data["value"] if isinstance(data, dict) else data)
    return data


def _fits(data: Any, hint: Any) -> bool:
    """Whether `data` has the outward form of `hint`, whatever is inside it."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple:
        return isinstance(data, list) and (arguments[-1] is ... or len(data) == len(arguments))
    if origin is Mapping:
        return isinstance(data, dict)
    if origin is Literal:
        return any(type(data) is type(option) and data == option for option in arguments)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        tag = data.get("type") if isinstance(data, dict) else None
        return isinstance(tag, str) and (hint is Step or tag == _tag(hint))
    if hint is float and isinstance(data, dict):
        return any(data == {"type": "float", "value": word} for word in _NON_FINITE)
    if hint in (int, float) and type(data) is int:
        return -(2**63) <= data < 2**63
    return type(data) is hint


def _step_class(tag: str, where: str) -> type[Step]:
    for cls in reversed(shapes.RULES):
        if _tag(cls) == tag:
            return cls
    remedy = "Import the module that registers it first, or upgrade fxquant."
    raise ProgramError(where, f"there is no step called {tag[:80]!r}", remedy)


def _instance(data: dict[str, Any], cls: Any, where: str, depth: int) -> Any:
    hints = _hints(cls)
    given = {name: item for name, item in data.items() if name != "type"}
    if unknown := given.keys() - hints.keys():
        raise ProgramError(where, f"a {cls.__name__} has no field {min(unknown)[:80]!r}")
    fields = {name: _typed(item, hints[name], f"{where}.{name}", depth + 1) for name, item in given.items()}
    try:
        return cls(**fields)
    except TypeError:
        raise ProgramError(where, f"it lacks some of {sorted(hints.keys() - given.keys())}") from None
