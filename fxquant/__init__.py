"""Turn a float PyTorch model into a fast int8 one."""

import importlib as _importlib
import importlib.util as _util
import typing as _typing

import torch as _torch

# Exported, traced and pickled models need the op `fxquant::run`, an output type and the former module paths
# before any name is asked for.
import fxquant.backends.library as _library  # noqa: F401
import fxquant.core.forks as _forks
import fxquant.core.moved as _moved  # noqa: F401
import fxquant.core.output as _output  # noqa: F401

__version__ = "0.1.0"

if _typing.TYPE_CHECKING:
    from fxquant.quantize_fx import *  # noqa: F403
else:
    # The rest loads at the first use of a name, and all at once, since modules register ops and watchers.

    def __getattr__(name: str) -> _typing.Any:
        if name == "__all__" or (name.isidentifier() and not name.startswith("_")):
            if name != "nn" and _util.find_spec(f"fxquant.{name}") is not None:
                with _forks.no_forks():
                    return _importlib.import_module(f"fxquant.{name}")
            # The modules' constants must not take on the caller's default device or mode.
            with _forks.no_forks(), _torch.device("cpu"), _torch.inference_mode(False):
                api = _importlib.import_module("fxquant.quantize_fx")
            if name == "__all__" or name in api.__all__:
                return globals().setdefault(name, getattr(api, name))
        raise AttributeError(f"module 'fxquant' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *(name for name in globals() if name.startswith("__"))})
