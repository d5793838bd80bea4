"""A run's files. They take the place of earlier ones only once all of them are written."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from fxquant.io.files import FileError, check_writable, replacing

Writer = Callable[[Path], object]


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """Before the long work, rather than after it."""
    taken = {os.path.realpath(path): "is also an input" for path in inputs if path is not None}
    for path in filter(None, outputs):
        real = os.path.realpath(path)
        if problem := taken.get(real):
            raise FileError(f"Cannot write {path}: it {problem}. Choose another path.")
        if not os.path.isdir(os.path.dirname(real)):
            raise FileError(f"Cannot write {path}: it lies in a folder that does not exist. Make that first.")
        check_writable(path)
        taken[real] = "is named twice"


def write_all(writers: Mapping[Path, Writer], in_place: Path | None = None) -> None:
    """The writer of `in_place` makes its own drafts, and names others after it, so it gets the real path, last."""
    with contextlib.ExitStack() as drafts:
        for path, write in writers.items():
            if path != in_place:
                write(drafts.enter_context(replacing(path)))
        if in_place is not None:
            writers[in_place](in_place)


def text_writer(text: str) -> Writer:
    return lambda draft: draft.write_bytes(text.encode())
