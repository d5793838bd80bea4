"""What writing and reading a model's document have in common: saying what does not fit, and where."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class Unfit(Exception):
    """A part of a model that the format cannot hold, or a part of a file that breaks the format."""


def require(holds: object, cause: str) -> None:
    if not holds:
        raise Unfit(cause)


def expect(kind: type[T], data: Any) -> T:
    if type(data) is not kind:
        raise Unfit(f"it has a {type(data).__name__} where a {kind.__name__} belongs")
    return data


def expect_all(kind: type[T], data: Any) -> tuple[T, ...]:
    return tuple(expect(kind, item) for item in expect(list, data))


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
