"""What `forward` changes in the lists, dicts and objects that it is given, such as a key-value cache that grows.

A front end runs `forward` on copies of the example's containers. Comparing them before and after shows which
parts were replaced, added or removed. The graph ends by making the same changes to the caller's containers, so a
call that fails has changed none of them.
"""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from fxquant.capture.structure import Pattern, is_literal, is_record, parts_of, pattern_of, unpack_argument
from fxquant.core.errors import CaptureError, InputError

Path = tuple[Any, ...]
"""The keys that lead from an argument to a container inside it."""
_DEEPEST = 4
"""How far to look into an object that holds no tensors, which may be a logger or a whole configuration."""


def contents_of(value: Any) -> dict[Any, Any] | None:
    """Like `parts_of`, but it also opens an object that has no tensors yet, and shows all of a dataclass."""
    found = parts_of(value)
    if is_record(value) and (found is None or found[0] == "fields"):
        return (found[1] if found else {}) | vars(value)
    return None if found is None else found[1]


class Place:
    """A container in an argument, and what it held before the call."""

    __slots__ = ("argument", "before", "container", "is_hidden", "path")

    def __init__(self, container: Any, argument: str, path: Path, is_hidden: bool) -> None:
        """`is_hidden`: it is or lies in an object without tensors, which a graph takes for one fixed value."""
        self.container, self.argument, self.path, self.is_hidden = container, argument, path, is_hidden
        self.before = contents_of(container) or {}

    @property
    def name(self) -> str:
        return self.argument + "".join(f"[{key!r}]" for key in self.path)

    def stored(self) -> dict[Any, Any]:
        """The parts that are new, or other objects than before."""
        now = contents_of(self.container) or {}
        return {
            key: part for key, part in now.items() if key not in self.before or part is not self.before[key]
        }

    def removed(self) -> tuple[Any, ...]:
        now = contents_of(self.container) or {}
        return tuple(key for key in self.before if key not in now)

    def advanced(self) -> list[Any]:
        """The keys of counters: numbers that now are other numbers. An object that starts empty has none yet."""
        numbers = {key: part for key, part in self.before.items() if type(part) in (int, float)}
        stored = {} if self.is_hidden else self.stored()
        return [key for key, part in stored.items() if key in numbers and part != numbers[key]]

    def only_gains(self) -> bool:
        """Whether the call just filled entries that were None or missing."""
        are_new = all(self.before.get(key) is None for key in self.stored())
        return are_new and not self.removed() and not isinstance(self.container, list)

    def is_changed(self) -> bool:
        return bool(self.stored() or self.removed())


def places_in(arguments: Mapping[str, Any]) -> list[Place]:
    """Every container in `arguments` that a call could change, outer ones first."""
    places: list[Place] = []

    def visit(value: Any, argument: str, path: Path, outer: tuple[Any, ...]) -> None:
        """`outer` holds the hidden containers around `value`."""
        contents = contents_of(value)
        if contents is None or len(outer) > _DEEPEST or any(value is o for o in outer):
            return
        is_hidden = bool(outer) or parts_of(value) is None
        if not isinstance(value, tuple):
            places.append(Place(value, argument, path, is_hidden))
        for key, part in contents.items():
            visit(part, argument, (*path, key), (*outer, value) if is_hidden else ())

    for name, value in arguments.items():
        visit(value, name, (), ())
    return places


def private_copy(leaf: Any) -> Any:
    """A copy of an object without tensors, which `forward` may fill. Modules and functions in it are shared."""
    if not is_record(leaf):
        return leaf
    parts = (part for place in places_in({"": leaf}) for part in place.before.values())
    return copy.deepcopy(leaf, {id(part): part for part in parts if callable(part)})


class Ledger:
    """The containers of a traced call. To the code that takes an output apart, it is one leaf."""

    __slots__ = ("changed", "places")

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = {id(place.container): place for place in reversed(places)}
        self.changed = [place for place in places if place.is_changed()]
        for place in self.changed:
            if not is_literal((*place.path, *place.stored(), *place.removed())):
                raise CaptureError(f"it changes {place.name} under a key that is no string or number")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Stands for the output of a call that changed its arguments."""

    output: Any
    stored: list[dict[Any, Any]]
    """For each of `ledger.changed`, its new parts."""
    ledger: Ledger


def outcome_of(output: Any, places: Sequence[Place]) -> Any:
    ledger = Ledger(places)
    return Outcome(output, [place.stored() for place in ledger.changed], ledger) if ledger.changed else output


def expected_contents(place: Place) -> Pattern | None:
    """A hidden container is known only by its object's `repr`, which need not show what calls have stored."""
    return pattern_of(place.before, lambda leaf: False) if place.is_hidden and place.is_changed() else None


def container_at(argument: Any, path: Path, name: str, expected: Pattern | None) -> Any:
    """Called by graphs: the caller's own container, which must still be there and be one that can be changed."""
    for key in path:
        argument = (contents_of(argument) or {}).get(key)
    contents = contents_of(argument)
    if contents is None:
        raise InputError(f"Argument {name} is missing. Pass an object like the example's.")
    if expected is not None:
        unpack_argument(contents, name, expected)
    return argument


def store_parts(containers: Sequence[Any], names: Sequence[str], stored: Any, removed: Any) -> None:
    """Called by graphs: changes the caller's containers as `forward` would have."""
    for container, name, parts in zip(containers, names, stored, strict=True):
        found = parts_of(container)
        is_object = found[0] == "fields" if found else is_record(container)
        has_plain_names = is_object and all(type(key) is str and key[:2] != "__" for key in parts)
        if not (has_plain_names or isinstance(container, list | MutableMapping)):
            raise InputError(
                f"Argument {name}: forward changes it, and this call gives a {type(container).__name__}, which "
                "cannot be changed. Pass a container of the example's type."
            )
    for container, parts, gone in zip(containers, stored, removed, strict=True):
        if isinstance(container, list):
            items = dict(enumerate(container)) | parts
            container[:] = [item for index, item in items.items() if index not in gone]
        elif isinstance(container, MutableMapping):
            for key in gone:
                container.pop(key, None)
            for key, part in parts.items():  # a ModelOutput refuses `update`
                container[key] = part
        else:
            for key in gone:
                vars(container).pop(key, None)
            for key, part in parts.items():
                object.__setattr__(container, key, part)  # the class's own `__setattr__` has had its effect
