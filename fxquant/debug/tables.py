"""Results as text, as notebook HTML and as plain data. Users' names stay text in each."""

import dataclasses
import html
import json
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple


class Column(NamedTuple):
    title: str
    numeric: bool = False


def printable(text: str) -> str:
    """`text` on one line, with control characters written as Python's escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def text_table(columns: Sequence[Column], cells: Sequence[Sequence[str]]) -> str:
    from tabulate import tabulate

    rows = [[printable(cell) for cell in row] for row in cells]
    sides = ["right" if column.numeric else "left" for column in columns] if rows else None
    return tabulate(rows, [column.title for column in columns], disable_numparse=True, colalign=sides)


def plain(value: Any) -> Any:
    """`value` in dicts, lists, strings and numbers."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return [plain(part) for part in value] if isinstance(value, list | tuple) else value


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON. It has no infinity or NaN, so those become strings that `float` and `Number` read."""

    def strict(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: strict(item) for key, item in part.items()}
        if isinstance(part, list):
            return [strict(item) for item in part]
        return json.dumps(part) if isinstance(part, float) and not math.isfinite(part) else part

    return json.dumps(strict(plain(value)), indent=indent)


class Result:
    """Rows and a few lines of conclusions. Subclasses are dataclasses with a `rows` field."""

    rows: tuple[Any, ...]
    _columns: ClassVar[tuple[Column, ...]]
    _totals: ClassVar[tuple[str, ...]] = ()
    """Properties that `to_dict` adds to the fields."""
    _shown: ClassVar[int | None] = None

    def _cells(self, row: Any) -> tuple[str, ...]:
        raise NotImplementedError

    def _conclusions(self) -> list[str]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Everything as dicts, lists, strings and numbers. `pandas.DataFrame` takes its "rows"."""
        return plain({name: getattr(self, name) for name in self._totals}) | plain(self)

    def table(self, limit: int | None = None) -> str:
        """The first `limit` rows, or all, and the conclusions."""
        table = text_table(self._columns, [self._cells(row) for row in self.rows[:limit]])
        return "\n".join([table, *self._omission(limit), "", *map(printable, self._conclusions())])

    def _omission(self, limit: int | None) -> list[str]:
        left_out = len(self.rows) - len(self.rows[:limit])
        return [f"... and {left_out} more rows"] if left_out else []

    def __repr__(self) -> str:
        return self.table(self._shown)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            sides = ("right" if column.numeric else "left" for column in self._columns)
            parts = (
                f'<{tag} style="text-align:{side}">{html.escape(printable(cell))}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        head = line("th", [column.title for column in self._columns])
        body = "".join(line("td", self._cells(row)) for row in self.rows)
        notes = html.escape("\n".join(map(printable, self._conclusions())))
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><pre>{notes}</pre>'
            f'<div style="max-height:30em;overflow:auto"><table><thead>{head}</thead><tbody>{body}</tbody>'
            "</table></div></div>"
        )
