"""Splits a table's text into rows of cells."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from fxquant.cli.console import require
from fxquant.io.files import FileError

Rows = dict[int, list[str]]
"""The cells of each row that is not blank, by the number of the line on which it starts."""

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"
"""No text holds it, so each row is one cell."""


class _QuoteError(Exception):
    """Its argument is the line on which the row starts."""


def find_delimiter(path: Path, text: str) -> str:
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    if usual == "\t" and usual in text:
        return usual
    start = "\n".join(line for line in text[:50_000].split("\n")[:200] if line.strip())
    # The detector prefers cells of types that it knows, and prose is none, so each stretch of it becomes a word.
    outline = re.sub(rf'(?<![^{DELIMITERS}\n])"(?:[^"]|"")*+"|[^{DELIMITERS}\n]+', "a", start)
    dialect = require("clevercsv").Detector().detect(outline, list(DELIMITERS), method="consistency")
    return (dialect and dialect.delimiter) or usual


def split_rows(path: Path, text: str, delimiter: str, quotes: str | None) -> Rows:
    """`quotes` is "csv" if they wrap cells, "text" if they are ordinary characters, or None to find out.

    Both kinds of file are common, and the wrong reading glues rows together or cuts sentences apart.
    Quotes wrap cells, unless that breaks CSV's rules or hides rows that are whole as they stand. Then they are
    text, as most writers of tab-separated files mean them; with other delimiters, conflicting signs are refused.
    """
    if quotes == "text":
        return _split(text, delimiter, csv.QUOTE_NONE)
    try:
        quoted = _split(text, delimiter, csv.QUOTE_MINIMAL)
    except _QuoteError as error:
        if quotes == "csv" or (delimiter != "\t" and _relies_on_quotes(text, delimiter)):
            raise FileError(
                f"{path}, line {error.args[0]} has a stray quote, so it is not clear where its cells end. Inside a "
                'quoted cell, write each " as "". If no cell is quoted, pass --quotes text.'
            ) from None
        return _split(text, delimiter, csv.QUOTE_NONE)
    spanning = [line for line, cells in quoted.items() if any(_spans_cells(c, delimiter) for c in cells)]
    if quotes == "csv" or not spanning:
        return quoted
    plain = _split(text, delimiter, csv.QUOTE_NONE)
    widths = [len(cells) for cells in plain.values()]
    table = [index for index, width in enumerate(widths) if width > 1]
    if len(set(widths[table[0] : table[-1] + 1])) > 1:
        return quoted
    if delimiter == "\t":
        return plain
    raise FileError(
        f"{path}, line {spanning[0]} opens a quote around lines that look like rows of their own. Pass --quotes "
        "text if they are, or --quotes csv if they are one cell."
    )


def _split(text: str, delimiter: str, quoting: Any) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    rows, line = {}, 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows[line] = stripped
            line = reader.line_num + 1
    except csv.Error:
        raise _QuoteError(line) from None
    return rows


def _relies_on_quotes(text: str, delimiter: str) -> bool:
    """Whether a well-quoted cell stands in the first line, or holds a delimiter, a quote or a line break."""
    edge = re.escape(delimiter)
    cells = re.finditer(rf'(?<![^{edge}\n]) *"((?:[^"]|"")*+)"(?![^{edge}\n])', text)
    first_line_end = text.find("\n")
    return any(cell.end() <= first_line_end or re.search(f'["\n{edge}]', cell[1]) for cell in cells)


def _spans_cells(cell: str, delimiter: str) -> bool:
    """Whether a quoted cell may be several: it holds a tab, or lines whose commas are no punctuation."""
    return delimiter in cell and (delimiter == "\t" or ("\n" in cell and f"{delimiter} " not in cell))
