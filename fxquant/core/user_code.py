"""Tells the user's code from torch's and ours, and finds its line behind an error or a decision."""

import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def is_generated(filename: str) -> bool:
    """Whether fx wrote this code for a graph."""
    return filename.startswith("<eval_with_key")


def is_users(filename: str) -> bool:
    is_standard = filename.startswith(_STANDARD) and "-packages" not in filename
    return not (is_standard or is_generated(filename) or filename.startswith((_TORCH, _OURS, "<frozen")))


def line_of(error: BaseException) -> str:
    """Where `error` arose, as words to put after a verb; empty if no code of the user's was running."""
    found = _first_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    return f" at {found[0]}:{found[1]} (`{found[2]}`)" if found else ""


def current_line() -> str:
    """The innermost running line of the model. Graphs keep it, so it names no folder."""
    frames = []
    for frame, number in traceback.walk_stack(None):
        if frame.f_code.co_filename.endswith("boundary.py") and not is_users(frame.f_code.co_filename):
            break
        frames.append((frame, number))
    found = _first_line(frames)
    return f"{os.path.basename(found[0])}:{found[1]} (`{found[2]}`)" if found else ""


def _first_line(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, int, str] | None:
    for frame, number in frames:
        if is_users(filename := frame.f_code.co_filename):
            return filename, number, linecache.getline(filename, number).strip()
    return None
