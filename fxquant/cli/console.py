"""Messages and progress bars, on standard error."""

import importlib
import sys
from types import ModuleType

from fxquant.core.errors import ConfigError
from fxquant.debug.tables import printable


def say(message: str) -> None:
    from tqdm import tqdm

    tqdm.write(f"fxquant: {printable(message)}", file=sys.stderr)


def one_line(message: object) -> str:
    return " ".join(str(message).split())


def require(module: str, package: str | None = None) -> ModuleType:
    """An optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"This needs {package or module} ({error}). Run: pip install {package or module}"
        ) from error
