"""Finds the column of text in a table, and refuses a table whose rows do not line up."""

import re
from collections import Counter
from pathlib import Path

from fxquant.cli.console import say
from fxquant.cli.text_columns import TEXT_NAMES, amount_of_text, are_codes, are_labels, is_code, is_number
from fxquant.cli.text_rows import DELIMITERS, NO_DELIMITER, Rows, find_delimiter, split_rows
from fxquant.config.spelling import nearest
from fxquant.io.files import FileError

_TOP_ROWS = 10
"""A header lies among these, below any title."""


def from_table(
    path: Path, text: str, column: str | None, delimiter: str | None, quotes: str | None
) -> tuple[list[str], str]:
    """The texts, and the name of where they were."""
    if declared := re.match("sep=(.)\n", text):  # Excel's
        text, delimiter = text[declared.end(1) :], delimiter or declared[1]
    is_known = delimiter is not None or (column is not None and column.isdecimal() and int(column) > 1)
    delimiter = delimiter or find_delimiter(path, text)
    rows = split_rows(path, text, delimiter, quotes)
    names = TEXT_NAMES if column is None or column.isdecimal() else (column.lower(),)
    if not is_known and _is_one_column(path, text, rows, delimiter, names):
        rows = split_rows(path, text, NO_DELIMITER, quotes)
    if not rows:
        return [], ""
    header, body = _header_and_body(path, rows, names)
    width = len(header) or _usual_width(body)
    index = _column_index(path, header, body, width, column)
    source = f"column {header[index][:60]!r}" if header and header[index] else f"column {index + 1}"
    choice = f" of {width} (--column picks another)" if width > 1 and column is None else ""
    return _cells(path, header, body, width, index), source + choice


def _is_one_column(path: Path, text: str, rows: Rows, delimiter: str, names: tuple[str, ...]) -> bool:
    """Whether the delimiter is only the punctuation of sentences that nobody put in quotes."""
    split = {line: cells for line, cells in rows.items() if len(cells) > 1}
    header = _header_line(split, names)
    if not rows or header == min(rows):
        return False
    lines, is_rare = text.split("\n"), 2 * len(split) < len(rows)
    is_prose = is_rare or not _mostly_separates(delimiter, [lines[line - 1] for line in split])
    has_name = any(len(cells) == 1 and cells[0].lower() in names for cells in list(rows.values())[:_TOP_ROWS])
    if is_prose and has_name:
        return True
    if header is not None and not is_rare:
        return False
    starts = [lines[line - 1] for line in rows]
    if is_prose and (rivals := [d for d in DELIMITERS if d != delimiter and _mostly_separates(d, starts)]):
        raise _unclear(path, rivals[0])
    first, last = min(split, default=0), max(split, default=0)
    if is_rare or (is_prose and any(line not in split for line in rows if first < line < last)):
        return True
    below = list(split.values())[len(split) > 2 :]
    if any(are_labels([cells[end] for cells in below]) for end in (0, -1)):
        return False
    if is_prose and len(set(map(len, rows.values()))) > 1:
        return True
    if is_prose or has_name:
        raise _unclear(path, delimiter)
    return False


def _unclear(path: Path, delimiter: str) -> FileError:
    return FileError(
        f"{path} does not show whether {delimiter!r} separates columns or is part of the text. Pass "
        f"--delimiter {delimiter!r}, or --delimiter none to read whole lines."
    )


def _mostly_separates(delimiter: str, lines: list[str]) -> bool:
    """In a sentence, a space follows each comma, except for those in numbers such as 1,000."""
    tight = re.compile("\t" if delimiter == "\t" else rf"{re.escape(delimiter)}(?! |(?<=\d,)\d{{3}}\b)")
    return 2 * sum(1 for line in lines if tight.search(line)) > len(lines)


def _usual_width(rows: Rows) -> int:
    counts = Counter(map(len, rows.values()))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _header_line(rows: Rows, names: tuple[str, ...]) -> int | None:
    """The first row with one of the names in it, unless that is a title or a class such as "question"."""
    top = list(rows.items())[:_TOP_ROWS]
    for line, cells in [row for row in top if len(row[1]) > 1] or top:
        for index, cell in enumerate(cells):
            if cell.lower() in names:
                again = sum(other[index : index + 1] == [cell] and other != cells for other in rows.values())
                if 20 * again < len(rows):  # once in a long file, it is merely a short sample
                    return line
    return None


def _header_and_body(path: Path, rows: Rows, names: tuple[str, ...]) -> tuple[list[str], Rows]:
    """The header is empty if there is none. Titles above the table, and repeats of the header, are left out."""
    start = _header_line(rows, names)
    if start is None:
        width, top = _usual_width(rows), list(rows.items())[:_TOP_ROWS]
        full = (line for line, cells in top if len(cells) >= width and sum(map(bool, cells)) >= min(width, 2))
        start = next(full, min(rows))
        has_header = width > 1 and _heads(
            rows[start], [cells for line, cells in rows.items() if line > start]
        )
        # Below no header, a row with fewer cells may be the only one whose text is not cut at a comma.
        short = [
            line
            for line, cells in rows.items()
            if 1 < len(cells) < width
            and (line < start or not has_header)
            and any(len(rows.get(beside, ())) >= width for beside in (line - 1, line + 1))
        ]
        _check_few(path, short, rows, width)
        if not has_header:
            return [], {line: cells for line, cells in rows.items() if line >= start}
    return rows[start], {line: cells for line, cells in rows.items() if line > start and cells != rows[start]}


def _heads(first: list[str], below: list[list[str]]) -> bool:
    """Whether `first` has a word above a column of numbers or ids, or counts the columns as pandas does."""
    columns = zip(*(cells for cells in below if len(cells) == len(first)), strict=True)
    return first == [str(index) for index in range(len(first))] or any(
        name and not is_code(name) and are_codes(values) for name, values in zip(first, columns, strict=False)
    )


def _column_index(path: Path, header: list[str], body: Rows, width: int, column: str | None) -> int:
    names = [name.lower() for name in header]
    if column is not None:
        if column.lower() in names:
            return names.index(column.lower())
        if column.isdecimal() and 1 <= int(column) <= width:
            return int(column) - 1
        known = header or next(iter(body.values()))
        raise FileError(f"{path} has no column {column!r}. {nearest(column, known)} Or give 1 to {width}.")
    regular = [cells for cells in body.values() if len(cells) == width] or body.values()
    columns = [[cells[index] for cells in regular if len(cells) > index] for index in range(width)]
    amounts = [amount_of_text(values) for values in columns]
    usual = [names.index(name) for name in TEXT_NAMES if name in names]
    if any(amounts):
        return next((index for index in usual if amounts[index]), amounts.index(max(amounts)))
    if usual or width == 1 or not body:
        return next(iter(usual), 0)
    raise FileError(
        f"{path} holds ids, labels or numbers, not text. Name a column with --column, or save a tensor as .npy."
    )


def _cells(path: Path, header: list[str], body: Rows, width: int, index: int) -> list[str]:
    """The column's cell in each row that lines up with the rest. The other rows are named."""
    named = max((number for number, name in enumerate(header, 1) if name), default=width)
    wide = [line for line, cells in body.items() if len(cells) > width and _is_cut(cells, index, named)]
    _check_few(path, wide, body, width)
    skipped = {*wide, *_stray_lines(body, min(width, _usual_width(body)))}
    if skipped:
        count = f"{len(skipped)} row{'s' * (len(skipped) > 1)}"
        say(f"{path}: skipped {count} with the wrong number of cells, starting at line {min(skipped)}")
    return [cells[index] for line, cells in body.items() if line not in skipped and len(cells) > index]


def _check_few(path: Path, misfits: list[int], rows: Rows, width: int) -> None:
    """One row in a hundred may be a slip, and leaving it out does not skew the samples."""
    if 100 * len(misfits) > len(rows):
        raise FileError(
            f"{path}, line {misfits[0]} has {len(rows[misfits[0]])} cells where the table has {width}, so texts "
            "may be cut in pieces. Quote the cells that hold the delimiter, or name the right one with --delimiter."
        )


def _is_cut(cells: list[str], index: int, width: int) -> bool:
    """Whether a row with too many cells may owe them to its text. Not so if a number follows the text."""
    return any(cells[width:]) and (not is_number(cells[index + 1]) or cells[index][-1:].isdigit())


def _stray_lines(body: Rows, width: int) -> set[int]:
    """Footers, notes and the halves of broken rows. A row that only lacks its last cells is none."""
    codes = next((list(map(is_code, cells)) for cells in body.values() if len(cells) >= width), [])
    short = {line: cells for line, cells in body.items() if len(cells) < width}
    unlike = {line for line, cells in short.items() if list(map(is_code, cells)) != codes[: len(cells)]}
    return {line for line, cells in short.items() if len(cells) == 1 or {line, line + 1} & unlike}
