"""LLVM's code and tables take 70 MB once it has run, more than many a model. It is not needed between compiles."""

import ctypes
import functools
import mmap
import re
import sys
from pathlib import Path

_LLVM_CODE = re.compile(
    r"^([0-9a-f]+)-([0-9a-f]+) r-[-x]p .*libllvmlite\.so\n(?:[A-Z].*\n)*?Anonymous: +(\d+)", re.MULTILINE
)


@functools.cache
def _unchanged_code() -> list[tuple[int, int]]:
    """The library's address ranges that are exactly as in its file, and can so be read from it again."""
    try:
        mappings = _LLVM_CODE.findall(Path("/proc/self/smaps").read_text(errors="replace"))
    except OSError:
        return []
    return [(int(start, 16), int(end, 16)) for start, end, changed in mappings if changed == "0"]


def release_compiler() -> None:
    """Takes those pages out of the process. They come back from the file cache when they are next used."""
    if sys.platform == "linux":
        for start, end in _unchanged_code():
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
            )
