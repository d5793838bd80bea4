"""Reading JSON data that is not trusted: checking it against a type hint, and saying what does not fit, and where."""

import contextlib
import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

T = TypeVar("T")
FindClass = Callable[[Any, Any], "type | None"]
"""From an object's "type" entry and a dataclass in a hint, to the class that the entry names if it is one of those."""

MAX_DEPTH = 100
_NON_FINITE = [{"type": "float", "value": word} for word in ("inf", "-inf", "nan")]


class Unfit(Exception):
    """A part of a model that a format cannot hold, or a part of a file that breaks its format."""


def require(holds: object, cause: str) -> None:
    if not holds:
        raise Unfit(cause)


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Any failure in the block becomes an `Unfit` that names `place`."""
    try:
        yield
    except Unfit as error:
        raise Unfit(f"{place[:100]}: {error}") from error.__cause__
    except MemoryError:
        raise
    except KeyError as error:
        raise Unfit(f"{place[:100]}: {error} is missing") from error
    except Exception as error:  # torch's constructors reject bad arguments with errors of every class
        raise Unfit(f"{place[:100]}: {str(error).rstrip('.') or type(error).__name__}") from error


def expect(kind: type[T], data: Any) -> T:
    return typed(kind, data)


def expect_all(kind: type[T], data: Any) -> tuple[T, ...]:
    return typed(types.GenericAlias(tuple, (kind, ...)), data)


def typed(hint: Any, data: Any, where: str = "", find_class: FindClass | None = None) -> Any:
    """`data` as a value of `hint`. An array becomes a tuple, and an object a dataclass, where the hint says so.

    With `find_class`, each dataclass is named by a "type" entry. Integers must fit in 64 bits.
    """

    def fits(hint: Any, data: Any) -> bool:
        """Whether `data` has the outward form of `hint`, whatever is inside it."""
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is tuple:
            return isinstance(data, list) and (arguments[-1] is ... or len(data) == len(arguments))
        if origin is Literal:
            return any(type(data) is type(option) and data == option for option in arguments)
        if origin is Mapping or dataclasses.is_dataclass(hint):
            is_tagged = find_class is not None and origin is None
            return isinstance(data, dict) and not (is_tagged and find_class(data.get("type"), hint) is None)  # type: ignore[misc]
        if hint in (int, float) and type(data) is int:
            return -(2**63) <= data < 2**63
        return type(data) is hint or (hint is float and data in _NON_FINITE)

    def read(hint: Any, data: Any, where: str, depth: int) -> Any:
        if type(data) is hint and hint in (str, bool, type(None)):
            return data

        def unfit(cause: str) -> Unfit:
            return Unfit(f"{where[:200]}: {cause}" if where else cause)

        if depth > MAX_DEPTH:
            raise unfit(f"it is nested more than {MAX_DEPTH} deep")
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin in (typing.Union, types.UnionType):
            return read(
                next((option for option in arguments if fits(option, data)), arguments[0]), data, where, depth
            )
        if not fits(hint, data):
            found = repr(data)[:60] if origin is Literal else f"a {type(data).__name__}"
            raise unfit(f"it has {found} where a {getattr(hint, '__name__', hint)} belongs")
        if origin is tuple:
            hints = [arguments[0]] * len(data) if arguments[-1] is ... else arguments
            return tuple(
                read(hints[i], item, where and f"{where}[{i}]", depth + 1) for i, item in enumerate(data)
            )
        if origin is Mapping:
            return {
                key: read(arguments[1], item, f"{where}[{key!r}]", depth + 1) for key, item in data.items()
            }
        if not dataclasses.is_dataclass(hint):
            return float(data["value"] if isinstance(data, dict) else data) if hint is float else data
        cls: Any = hint if find_class is None else find_class(data["type"], hint)
        fields, given = field_hints(cls), data.keys() - ({"type"} if find_class else set())
        if unknown := given - fields.keys():
            raise unfit(f"a {cls.__name__} has no field {min(unknown)[:80]!r}")
        values = {
            name: read(fields[name], data[name], f"{where}.{name}", depth + 1)
            for name in data
            if name in given
        }
        try:
            return cls(**values)
        except TypeError:
            raise unfit(f"it lacks some of {sorted(fields.keys() - given)}") from None

    return read(hint, data, where, 0)


@functools.cache
def field_hints(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
