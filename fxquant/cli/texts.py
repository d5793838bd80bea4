"""Reads text samples: a line each, a column of a table, or a field of JSON records."""

import re
from pathlib import Path

from fxquant.cli.console import require, say
from fxquant.cli.text_records import from_json
from fxquant.cli.text_tables import from_table
from fxquant.io.files import FileError, reading


def read_texts(
    path: Path,
    column: str | None = None,
    *,
    encoding: str | None = None,
    delimiter: str | None = None,
    quotes: str | None = None,
) -> list[str]:
    """The samples, after saying where in the file they were found. What is None is found from the file."""
    text, suffix = _decoded(path, encoding), path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        texts, source = from_json(path, text, column)
    elif suffix in (".csv", ".tsv") or (column, delimiter) != (None, None):
        texts, source = from_table(path, text, column, delimiter, quotes)
    else:
        texts, source = text.split("\n"), "its lines"
    samples = [sample for line in texts if (sample := line.strip())]
    if len(samples) > 2 and all(re.fullmatch(r"[-+.,;eE\d\s]+", sample) for sample in samples[1:]):
        raise FileError(f"{path} gives numbers, not text. Pick another --column, or save a tensor as .npy.")
    if samples:
        first = samples[0][:60] + "..." * (len(samples[0]) > 60)
        say(
            f"{path}: read {len(samples)} text{'s' * (len(samples) > 1)} from {source}. The first is {first!r}."
        )
    return samples


def _decoded(path: Path, encoding: str | None) -> str:
    with reading(path):
        data = path.read_bytes()
    # The library follows a byte-order mark, or else takes the first of these that fits. Statistical detectors
    # misread short texts. Latin-1 fits any bytes, so it stands for "none of the others".
    allowed = [encoding] if encoding else ["utf-8", "windows-1252"]
    found = require("bs4", "beautifulsoup4").UnicodeDammit(data, user_encodings=[*allowed, "latin-1"])
    text, used, marked = found.unicode_markup or "", found.original_encoding, found.detector.sniffed_encoding
    if "\0" in text or (text and used not in ([marked] if marked else allowed)):
        expected = marked or encoding or "UTF-8 or Windows-1252, nor in UTF-16 with a byte-order mark"
        cause = "it holds NUL bytes" if "\0" in text else "some of its bytes do not decode"
        raise FileError(
            f"{path} is not a text file in {expected}: {cause}. If it is text, name its --encoding. Other "
            "data is a folder of pictures, or a .npy, .npz, .safetensors or .pt file."
        )
    if used == "windows-1252":
        say(f"{path} is not UTF-8, so it is read as Windows-1252. --encoding names another.")
    return re.sub("\r\n?", "\n", text).replace("\ufeff", "").removesuffix("\x1a")
