"""Finds the samples in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from fxquant.cli.console import say


def files_in(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """At any depth, through links too. Hidden files, such as macOS's `._photo.jpg`, are left out."""
    visited = set()
    for where, folders, names in os.walk(folder, onerror=_note_unreadable, followlinks=True):
        if (real := os.path.realpath(where)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for name in sorted(names):
            if not name.startswith(".") and name.lower().endswith(suffixes):
                yield Path(where, name)


def _note_unreadable(error: OSError) -> None:
    say(f"skipped {error.filename}: {error.strerror}")
