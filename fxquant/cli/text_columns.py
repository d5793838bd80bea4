"""Telling a column of text from the ids and labels beside it."""

import re
from collections.abc import Sequence

TEXT_NAMES = ("text", "sentence", "content", "review", "prompt", "question", "body")

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_CODE = re.compile(r"\w+://\S+|(?=\D*\d)[-+\w.,:/@]+( \d\d?:[-+\d:.Z]+)?", re.ASCII)


def is_number(value: str) -> bool:
    return _NUMBER.fullmatch(value) is not None


def is_code(value: str) -> bool:
    """A number, a date, a URL, or an id: one word with a digit in it."""
    return _CODE.fullmatch(value) is not None


def are_codes(values: Sequence[str]) -> bool:
    """Whether most are, since a column of ids may end in "Total" or have gaps."""
    return 2 * sum(map(is_code, values)) > sum(map(bool, values))


def are_labels(values: Sequence[str]) -> bool:
    """Whether these are codes, or single words that each come twice on average, as class names do."""
    are_words = all(re.fullmatch(r"[-\w]{,20}", value, re.ASCII) for value in values)
    return (are_words and 2 * len(set(values)) <= len(values)) or are_codes(values[:1000])


def amount_of_text(values: Sequence[str]) -> int:
    """In characters. Ids have none, however long they are."""
    return 0 if are_labels(values) else sum(map(len, values))
