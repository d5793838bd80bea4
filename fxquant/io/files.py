"""Replacing a file in one step, and turning file errors into messages."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from fxquant.core.errors import FxQuantError

PathLike = str | os.PathLike[str]


class FileError(FxQuantError):
    """A file that cannot be read or written, or that does not hold what it should."""


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise FileError(f"Expected the path of a file, but got a {type(path).__name__} that is none.")
    return Path(path)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary file to write to. It takes the place of `path` only if the block ends well."""
    target = Path(os.path.realpath(as_path(path)))
    draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"Cannot write {path}: it is a folder or a device. Give a file's name.")
        draft.touch(exist_ok=False)
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise FileError(
            f"Cannot write {path}: {error.strerror or error}. Check that its folder exists, is writable and "
            "has room. Any earlier file is unchanged."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[Path]:
    """`path`, checked to be a regular file. An OSError in the block becomes a FileError."""
    source = as_path(path)
    try:
        if source.exists() and not source.is_file():
            raise FileError(f"Cannot read {path}: it is a folder or a device. Give a file's name.")
        yield source
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
