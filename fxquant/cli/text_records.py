"""Finds the text in JSON: one document or a record on each line, nested to any depth."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fxquant.cli.text_columns import TEXT_NAMES, amount_of_text, is_code
from fxquant.config.spelling import nearest
from fxquant.io.files import FileError

Field = tuple[str, ...]
"""The keys that lead to a string. Arrays add none, so one field gathers the strings of all records."""
Fields = dict[Field, list[str]]

_SPACE = re.compile(r"\s*")


def from_json(path: Path, text: str, column: str | None) -> tuple[list[str], str]:
    """The texts, and the name of where they were."""
    fields: Fields = {}
    in_arrays: set[Field] = set()
    try:
        documents = list(_documents(text))
        for field, value in _strings(
            documents[0] if len(documents) == 1 else documents, (), False, in_arrays
        ):
            fields.setdefault(field or ("text",), []).append(value)
    except (ValueError, RecursionError) as error:
        where = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        cause = getattr(error, "msg", error)
        raise FileError(
            f"{path}{where} is not JSON ({cause}). Write one document, or one record a line."
        ) from error
    if not fields and column is None:
        return [], ""
    amounts = {
        field: 0 if field in in_arrays and _are_tokens(values) else amount_of_text(values)
        for field, values in fields.items()
    }
    chosen = _likeliest(path, fields, amounts) if column is None else _named(path, fields, column)
    others = [field for field in fields if field != chosen and amounts[field]]
    choice = f" (--column picks another: {_listed(others)})" if others and column is None else ""
    return fields[chosen], f"the field {_listed([chosen])}{choice}"


def _documents(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A record that is cut short shows only on a later line, so name the one on which it starts.
            raise json.JSONDecodeError(error.msg, text, start if end else error.pos) from None
        yield document


def _strings(value: Any, field: Field, in_record: bool, in_arrays: set[Field]) -> Iterator[tuple[Field, str]]:
    """`in_record` says that `value` is one of many, or lies in one. Such arrays' fields join `in_arrays`."""
    if isinstance(value, dict) and not in_record and all(_is_id(key, part) for key, part in value.items()):
        value = list(value.values())
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from _strings(part, (*field, key), in_record, in_arrays)
    elif isinstance(value, list):
        if in_record:
            in_arrays.add(field)
        for item in value:
            is_row = isinstance(item, list) and not in_record and not any(isinstance(x, dict) for x in item)
            cells = {str(number): cell for number, cell in enumerate(item, 1)} if is_row else item
            yield from _strings(cells, field, True, in_arrays)


def _is_id(key: str, value: Any) -> bool:
    """Whether `key` numbers a record, where "sentence1" would name a field."""
    return key.isdecimal() or (is_code(key) and isinstance(value, dict))


def _are_tokens(values: list[str]) -> bool:
    return not any(" " in value.strip() for value in values) and sum(map(len, values)) < 10 * len(values)


def _likeliest(path: Path, fields: Fields, amounts: dict[Field, int]) -> Field:
    """The field with the most text, unless one beside or above it in the records has a better claim."""
    bulk = max(amounts, key=amounts.__getitem__)
    usual = [
        field
        for field in fields
        if field[-1].lower() in TEXT_NAMES
        and field[:-1] == bulk[: len(field) - 1]
        and (amounts[field] or not (amounts[bulk] or _are_tokens(fields[field])))
        and (len(fields[field]) > 1 or len(fields[bulk]) == 1)  # else it describes the whole file
    ]
    if usual:
        return max(usual, key=lambda field: (-len(field), amounts[field]))
    if own := [field for field in fields if amounts[field] and _outranks(field, bulk, fields)]:
        return max(own, key=amounts.__getitem__)
    if not amounts[bulk]:
        cause = "only ids, labels or single tokens"
    elif len(fields[bulk]) == 1 and 2 * amounts[bulk] < sum(amounts.values()):
        cause = "its text under many keys, and not in records"
    else:
        return bulk
    raise FileError(
        f"{path} has {cause}: {_listed(list(fields))}. Write an array of texts, or name a field with --column."
    )


def _outranks(field: Field, nested: Field, fields: Fields) -> bool:
    """Whether `field` is each record's own text, and `nested` a detail of it, such as its author's profile."""
    values = fields[field]
    is_prose = 2 * len({value for value in values if " " in value}) > len(values) > 1
    return len(field) == 1 < len(nested) and is_prose and len(values) >= len(fields[nested])


def _named(path: Path, fields: Fields, column: str) -> Field:
    """By its whole name, or by as many of its last keys as tell it from the rest."""
    names = {".".join(field): field for field in fields}
    found = [names[column]] if column in names else [names[n] for n in names if n.endswith(f".{column}")]
    if not found:
        raise FileError(f"{path} has no text under {column!r}. {nearest(column, names)}")
    if len(found) > 1:
        raise FileError(
            f"{path} has {column!r} in several places: {_listed(found)}. Give --column one of them."
        )
    return found[0]


def _listed(fields: list[Field]) -> str:
    names = [repr(".".join(field)[:60]) for field in fields[:5]]
    return ", ".join(names) + ", ..." * (len(fields) > 5)
