"""What the library raises and warns. A message names the layer or file, the cause and the remedy."""

import inspect
import traceback
import warnings
from collections.abc import Sequence

from fxquant.core.user_code import is_users


class FxQuantError(Exception):
    """Base of every error that the library raises on purpose."""


class ConfigError(FxQuantError, ValueError):
    """An argument or a configuration that cannot be honoured."""


class StateError(ConfigError, RuntimeError):
    """A state_dict or observer state that does not fit. torch raises a RuntimeError for those, so this is one too."""


class CaptureError(FxQuantError, RuntimeError):
    """A model whose code cannot be turned into one faithful graph."""


class InputError(FxQuantError, RuntimeError):
    """An input that the model cannot take."""


class FxQuantWarning(UserWarning):
    """The result is right, but not what the caller probably hoped for."""


OTHER_ROUTE = "Or use fxquant.prepare and convert, which take any model and any call."
"""Ends a refusal that is a graph's alone."""

CALL_FAILURES = (FxQuantError, AssertionError, IndexError, RuntimeError, TypeError, ValueError)
"""What a model raises for inputs that it cannot take."""


def warn(message: str) -> None:
    """Give an FxQuantWarning that points at the innermost running line of the user's own code."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    level = next((level for level, file in enumerate(files, 1) if is_users(file)), 2)
    warnings.warn(message, FxQuantWarning, stacklevel=level)


def listed(names: Sequence[str], most: int) -> str:
    """The first `most` names, and how many others there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
