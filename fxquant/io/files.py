"""Replacing a file in one step, and turning file errors into messages."""

import contextlib
import io
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fxquant.core.errors import FxQuantError, warn
from fxquant.io.permissions import copy_permissions

PathLike = str | os.PathLike[str]
FileLike = PathLike | IO[bytes]


class FileError(FxQuantError):
    """A file that cannot be read or written, or that does not hold what it should."""


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise FileError(f"Expected the path of a file, but got a {type(path).__name__} that is none.")
    return Path(path)


def is_file_object(file: object) -> bool:
    return not isinstance(file, str | os.PathLike) and (hasattr(file, "read") or hasattr(file, "write"))


def file_name(file: FileLike) -> str:
    """For messages."""
    if not is_file_object(file):
        return str(file)
    name = getattr(file, "name", None)
    return name if isinstance(name, str) else f"the {type(file).__name__}"


def write_to(file: Any, data: bytes) -> None:
    """From the file object's position on. It stays open."""
    try:
        rest = memoryview(data)
        while rest:
            count = file.write(rest)  # an unbuffered file may take only a part
            if not count and isinstance(file, io.RawIOBase):
                raise OSError("it takes no more data")
            rest = rest[count or len(rest) :]
    except (AttributeError, OSError, TypeError, ValueError) as error:
        raise FileError(f'Cannot write {file_name(file)}: {error}. Open it with mode "wb".') from error


def read_from(file: Any) -> bytes:
    """All that follows the file object's position."""
    try:
        data = bytes(memoryview(file.read()))
    except (AttributeError, OSError, TypeError, ValueError) as error:
        raise FileError(f'Cannot read {file_name(file)}: {error}. Open it with mode "rb".') from error
    if not data:
        raise FileError(
            f"There is nothing left to read in {file_name(file)}. After writing it, call seek(0)."
        )
    return data


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary file to write to. It takes the place of `path` only if the block ends well."""
    with _drafting(path) as (target, draft):
        yield draft
        with draft.open("r+b") as written:
            if target.exists():
                _warn_of_losses(path, copy_permissions(target, written.fileno()), target.stat().st_nlink)
            os.fsync(written.fileno())
        draft.replace(target)


def check_writable(path: PathLike) -> None:
    """Raise now what `replacing` would raise after a long computation. Nothing is left behind."""
    with _drafting(path):
        pass


@contextlib.contextmanager
def _drafting(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """The file that `path` leads to, and an empty draft beside it. An OSError becomes a FileError."""
    target = Path(os.path.realpath(as_path(path)))
    draft = target.parent / f".{target.name[:50]}.{secrets.token_hex(4)}.tmp"
    try:
        # Private from the start: whoever opens a file keeps that access when its mode changes.
        draft.touch(0o600 if _replaces_a_file(path, target) else 0o666, exist_ok=False)
        try:
            yield target, draft
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
    except OSError as error:
        raise FileError(
            f"Cannot write {path}: {error.strerror or error}. Check that its folder exists, is writable and "
            "has room. Any earlier file is unchanged."
        ) from error


def _replaces_a_file(path: PathLike, target: Path) -> bool:
    """Raise if something is there that must stay. A rename would ask only for the folder's permission."""
    try:
        earlier = os.stat(path)
    except FileNotFoundError:
        return False
    if not stat.S_ISREG(earlier.st_mode):
        raise FileError(f"Cannot write {path}: it is a folder or a device. Give a file's name.")
    if not earlier.st_mode & 0o222 or not os.access(target, os.W_OK):  # root has access to any file
        raise FileError(f"Cannot write {path}: it is read-only. Make it writable, or choose another path.")
    folder = target.parent.stat()
    if folder.st_mode & stat.S_ISVTX and os.geteuid() not in (0, earlier.st_uid, folder.st_uid):
        raise FileError(
            f"Cannot write {path}: in its folder only the owner may replace it. Choose another path."
        )
    return True


def _warn_of_losses(path: PathLike, lost: list[str], links: int) -> None:
    """What a rename cannot keep. Writing in place would, but a failure would then destroy the earlier file."""
    if lost:
        warn(f"{path} gets a new {' and '.join(lost)}, as this user may not keep the earlier. Use chown.")
    if links > 1:
        warn(f"{path} has other hard links, which keep the earlier contents. Symbolic links would follow.")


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
