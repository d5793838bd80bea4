"""Reading the equation of an Einstein sum."""

from collections.abc import Sequence


def labels_of(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """A label for each axis of each operand, and of the result. Axes under `...` are numbered from the last."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = (letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)
        result = "..." + "".join(sorted(once))
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms.split(","), ranks, strict=True)]
    return list(map(_labels, terms.split(","), hidden)), _labels(result, max(hidden))


def _labels(term: str, hidden: int) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *map(str, range(hidden if dots else 0, 0, -1)), *after]
