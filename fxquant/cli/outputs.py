"""A run's files. They take the place of earlier ones only once all of them are written."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from fxquant.io.files import FileError, replacing

Writer = Callable[[Path], object]


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """Before the long work, rather than after it."""
    taken = {os.path.realpath(path): "is also an input" for path in inputs if path is not None}
    for path in filter(None, outputs):
        real = Path(os.path.realpath(path))
        if problem := taken.get(str(real)) or _problem_with(real):
            raise FileError(f"Cannot write {path}: it {problem}. Choose another path.")
        taken[str(real)] = "is named twice"


def _problem_with(path: Path) -> str | None:
    if path.exists() and not path.is_file():
        return "is a folder or a device"
    if not path.parent.is_dir():
        return "lies in a folder that does not exist"
    return None if os.access(path.parent, os.W_OK) else "lies in a folder that is not writable"


def write_all(writers: Mapping[Path, Writer]) -> None:
    with contextlib.ExitStack() as drafts:
        for path, write in writers.items():
            write(drafts.enter_context(replacing(path)))


def text_writer(text: str) -> Writer:
    return lambda draft: draft.write_bytes(text.encode())
