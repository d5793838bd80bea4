"""Refuses a state_dict before any of it is loaded. torch loads what fits first, and complains afterwards.

A part whose keys depend on the state has a method `check_state(state, prefix)`, which raises if it cannot load it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fxquant.core.errors import ConfigError

FIXED = "fixed_numbers"
"""Holds the numbers that the graph's code took from the float model's tensors, as with `.item()`."""


class StateError(ConfigError, RuntimeError):
    """A state_dict that does not fit. torch raises a RuntimeError for those, so this is one too."""


def check_keys(model: nn.Module, state: Mapping[str, Any]) -> None:
    """What `strict=True` asks for."""
    parts, tensors = _outline(model, "")
    _refuse("it lacks", _missing(parts, tensors, state))
    extra = (key for key in state if key not in tensors and not str(key).startswith(tuple(parts)))
    _refuse("the model has no", extra)


def check_parts(model: nn.Module, state: Mapping[str, Any], prefix: str, whole: bool) -> None:
    """With `whole`, a state for one self-checking part must come with a fitting state for everything else."""
    for path, module in model.named_modules(prefix=prefix.removesuffix(".")):
        if hasattr(type(module), "check_state"):
            module.check_state(state, f"{path}.")
    fixed = getattr(model, FIXED, nn.Module()).state_dict(prefix=f"{prefix}{FIXED}.")
    if any(key in state and not own.equal(state[key].to(own)) for key, own in fixed.items()):
        raise StateError(
            "The state_dict cannot be loaded: the model's code reads numbers out of its own tensors, and they "
            "differ. Nothing was changed. Load the float model's weights before preparing it, or use fxquant.load."
        )
    if not whole:
        return
    parts, tensors = _outline(model, prefix)
    if any(str(key).startswith(tuple(parts)) for key in state):
        _refuse("it lacks", _missing(parts, tensors, state))
    shapes = {key: getattr(state[key], "shape", None) for key in tensors if key in state}
    _refuse("it has another shape for", (key for key, shape in shapes.items() if shape != tensors[key].shape))


def _outline(model: nn.Module, prefix: str) -> tuple[list[str], dict[str, torch.Tensor]]:
    """The prefixes of the self-checking parts, and the tensors outside them."""
    modules = model.named_modules(prefix=prefix.removesuffix("."))
    parts = [f"{path}." for path, module in modules if hasattr(type(module), "check_state")]
    own = model.state_dict(prefix=prefix).items()
    return parts, {k: v for k, v in own if isinstance(v, torch.Tensor) and not k.startswith(tuple(parts))}


def _missing(parts: list[str], tensors: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    absent = [part.removesuffix(".") for part in parts if not any(str(key).startswith(part) for key in state)]
    return absent + [key for key in tensors if key not in state]


def _refuse(cause: str, keys: Iterable[Any]) -> None:
    if found := [str(key) for key in keys]:
        more = f" and {len(found) - 10} more" if len(found) > 10 else ""
        raise StateError(
            f"The state_dict cannot be loaded, as {cause} {', '.join(found[:10])}{more}. Nothing was changed. "
            "Load the whole state_dict of the same model, converted with the same config."
        )
