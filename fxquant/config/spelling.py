"""Suggestions for a name that was not found."""

import difflib
from collections.abc import Collection, Iterable

from fxquant.core.errors import ConfigError


def nearest(name: object, known: Iterable[str]) -> str:
    """A sentence that lists the known names most like `name`."""
    wanted, names = str(name).lower(), {candidate.lower(): candidate for candidate in known if candidate}
    found = difflib.get_close_matches(wanted, names) or difflib.get_close_matches(wanted, names, cutoff=0)
    if not found:
        return "There are none to choose from."
    return f"Nearest: {', '.join(repr(names[match]) for match in found)}."


def check_keys(given: Iterable[object], known: Collection[str], where: str) -> None:
    for key in given:
        if key not in known:
            raise ConfigError(f"Unknown key {key!r} in {where}. {nearest(key, known)}")
