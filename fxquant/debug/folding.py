"""Joins the rows of a long summary that say the same, as those of a model's blocks or of a loop's turns do."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

MOST_ROWS = 50
"""About a screen. A table that is no longer is left as it is."""
_NUMBER = re.compile(r"(\d+(?:\.\d+)?(?= dB| ?%)|\d+)")
_CALL = re.compile(r"#\d+$")


R = TypeVar("R")


def without_numbers(text: str) -> str:
    return _NUMBER.sub("*", text)


def grouped(rows: Iterable[R], key: Callable[[R], Hashable]) -> list[list[R]]:
    """In the order of each group's first row."""
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def folded(rows: Sequence[Any]) -> list[list[Any]]:
    """The finest grouping of a summary's rows that fits a screen, or else the coarsest.

    A group has one op, mode and reason. At first its names differ only in numbers. Then ops without weights may lie
    anywhere, and at last layers too.
    """

    def place(row: Any) -> str:
        return without_numbers(_CALL.sub("", row.name))

    def groups_by(where: Callable[[Any], Hashable]) -> list[list[Any]]:
        return grouped(rows, lambda row: (where(row), row.op, row.mode, *map(without_numbers, row.notes)))

    for where in (id, place, lambda row: bool(row.macs) and place(row), lambda row: None):
        if len(groups := groups_by(where)) <= MOST_ROWS:
            break
    return groups


def pattern(texts: Iterable[str]) -> str:
    """One text for all, with a star for each number that differs. If they differ in more, the first and "..."."""
    texts = list(dict.fromkeys(texts))
    if len(set(map(without_numbers, texts))) > 1:
        bare = list(dict.fromkeys(_CALL.sub("", text) for text in texts))
        return (
            f"{texts[0]}, ..."
            if bare == texts or (common := pattern(bare)).endswith("...")
            else f"{common}#*"
        )
    columns = zip(*map(_NUMBER.split, texts), strict=True)
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
