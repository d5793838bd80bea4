"""Reads text samples: a line each, or one column of a table."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from pathlib import Path

from fxquant.cli.console import say
from fxquant.config.spelling import nearest
from fxquant.io.files import FileError, reading

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TEXT_HEADERS = ("text", "sentence", "content", "review", "prompt", "question", "body")
Rows = list[list[str]]


def read_texts(path: Path, column: str | None = None) -> list[str]:
    text, suffix = _decoded(path), path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        texts = _from_json(path, text, column)
    elif suffix in (".csv", ".tsv"):
        texts = _from_table(path, _rows(path, text), column)
    elif column is not None:
        raise FileError(f"{path} is read line by line, so it has no column {column!r}. Name it .csv or .tsv.")
    else:
        texts = text.split("\n")
    samples = [sample for line in texts if (sample := line.strip())]
    if len(samples) > 2 and all(re.fullmatch(r"[-+.,;eE\d\s]+", sample) for sample in samples[1:]):
        raise FileError(f"{path} gives numbers, not text. Pick another --column, or save a tensor as .npy.")
    return samples


def _decoded(path: Path) -> str:
    with reading(path):
        data = path.read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        text = data.decode("cp1252", errors="replace")
        if "\0" not in text:
            say(f"{path}, line {line} is not UTF-8, so the file is read as Windows-1252")
    if "\0" in text:
        raise FileError(
            f"{path} is not a text file in UTF-8, nor in UTF-16 with a byte-order mark. Data is a folder of "
            "pictures, a text file, or a .npy, .npz, .safetensors or .pt file."
        )
    return re.sub("\r\n?", "\n", text).replace("\ufeff", "").removesuffix("\x1a")


def _rows(path: Path, text: str) -> Rows:
    """Split by the delimiter that gives most rows one width. Titles and footers, being narrower, drop out."""
    if declared := re.match("sep=(.)\n", text):
        text = text[declared.end() :]
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    others = "" if usual == "\t" and usual in text else ",;\t|"
    tables = [_split(text, delimiter) for delimiter in (declared[1] if declared else usual + others)]

    best = max(tables, key=lambda rows: _usual_width(rows)[1])
    width, count = _usual_width(best)
    # Commas in some sentences don't make a table of a single column.
    return [row for row in best if len(row) >= width] if count else [[usual.join(row)] for row in tables[0]]


def _usual_width(rows: Rows) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it; none, if that is a single cell."""
    counts = Counter(map(len, rows))
    width = max(counts, key=lambda width: (counts[width], width), default=1)
    return width, counts[width] if width > 1 else 0


def _split(text: str, delimiter: str) -> Rows:
    try:
        rows = list(csv.reader(io.StringIO(text), delimiter=delimiter, strict=True))
    except csv.Error:  # the quotes are part of the text, as in most .tsv files
        rows = [line.split(delimiter) for line in text.split("\n")]
    return [row for row in rows if "".join(row).strip()]


def _from_table(path: Path, rows: Rows, column: str | None) -> list[str]:
    if not rows:
        return []
    wanted = _TEXT_HEADERS if column is None else (column.lower(),)
    for number, row in enumerate(rows[:10]):
        header = [cell.strip().lower() for cell in row]
        if found := [header.index(name) for name in wanted if name in header]:
            body = [other for other in rows[number + 1 :] if other != row]
            return [other[found[0]] for other in body if len(other) > found[0]]
    width = len(rows[0])
    if column is None and width > 1:
        index = max(range(width), key=lambda index: sum(len(row[index]) for row in rows if len(row) > index))
        say(f"{path}: reading column {index + 1}, the longest, from its first row. --column picks another.")
    elif column is None:
        index = 0
    elif column.isdecimal() and 1 <= int(column) <= width:
        index = int(column) - 1
    else:
        raise FileError(f"{path} has no column {column!r}. {nearest(column, rows[0])} Or give 1 to {width}.")
    return [row[index] for row in rows if len(row) > index]


def _from_json(path: Path, text: str, column: str | None) -> list[str]:
    is_array = text.lstrip().startswith("[")
    records: list[object] = []
    for number, line in enumerate([text] if is_array else text.split("\n"), 1):
        try:
            records += json.loads(line) if is_array else [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", 1) if is_array else number
            raise FileError(
                f"{path}, line {where} is not JSON. Write an array, or one record a line."
            ) from error
    fields: dict[str, list[str]] = {}
    for record in records:
        for key, value in (record if isinstance(record, dict) else {"text": record}).items():
            if isinstance(value, str):
                fields.setdefault(key, []).append(value)
    if column is None and fields:
        column = max(fields, key=lambda key: (key.lower() in _TEXT_HEADERS, sum(map(len, fields[key]))))
    if column is not None and column not in fields:
        raise FileError(f"{path} has no text under {column!r}. {nearest(column, fields)}")
    return [] if column is None else fields[column]
