"""Programs as JSON text. Decoding builds only step classes, and checks every field's type."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from fxquant.core.typed_json import Unfit, field_hints, typed
from fxquant.program.checks import ProgramError
from fxquant.program.program import STEP_TYPES, Program, Step
from fxquant.program.validation import validate

__all__ = ["ProgramError", "decode", "encode", "validate"]


def encode(program: Program) -> str:
    return json.dumps(_plain(program), separators=(",", ":"), allow_nan=False)


def decode(text: str) -> Program:
    """The inverse of `encode`. The result is well typed; `validate` says whether it makes sense."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ProgramError("program", f"it is not valid JSON ({error})") from None
    try:
        return typed(Program, data, "program", _find_class)
    except Unfit as error:
        raise ProgramError(*str(error).split(": ", 1)) from None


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
        return {"type": _tag(cls)} | {name: _plain(getattr(value, name)) for name in field_hints(cls)}
    raise ProgramError("program", f"a {type(value).__name__} cannot be stored in a step")


def _find_class(tag: Any, hint: type) -> type | None:
    found = next(
        (cls for cls in (reversed(STEP_TYPES) if hint is Step else [hint]) if _tag(cls) == tag), None
    )
    if found is None and hint is Step and isinstance(tag, str):
        remedy = "Import the module that registers it first, or upgrade fxquant."
        raise ProgramError("program", f"there is no step called {tag[:80]!r}", remedy)
    return found
