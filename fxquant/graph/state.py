"""Refuses a state_dict before any of it is loaded. torch loads what fits first, and complains afterwards.

A part whose keys depend on the state has a method `check_state(state, prefix, pool)`, which raises if it
cannot load it, and `layer_names()`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fxquant.core.errors import StateError, listed, warn
from fxquant.graph.sharing import ALIASES, ConstantPool, restore_repeats

FIXED = "fixed_numbers"
"""Holds the numbers that the graph's code took from the float model's tensors, as with `.item()`."""

_PACKED = ("_packed_params", "_all_weight_values")
"""Parts of the keys under which torch.ao's converted linears, tables and recurrent layers keep their weights."""


def check_keys(model: nn.Module, state: Mapping[str, Any]) -> None:
    """What `strict=True` asks for."""
    state = dict(state)
    refuse_torch_ao(state, "")
    _restore_repeats(state, "")
    parts, tensors = _own_state(model, "")
    _refuse("it lacks", _missing(parts, tensors, state))
    extra = (key for key in state if key not in tensors and not str(key).startswith(tuple(parts)))
    _refuse("the model has no", extra)


def check_parts(model: nn.Module, state: dict[str, Any], prefix: str, whole: bool) -> None:
    """Check `state`, torch's own copy of the caller's, and leave it ready for each part to load.

    With `whole`, a state for one self-checking part must come with a fitting state for everything else.
    """
    refuse_torch_ao(state, prefix)
    _restore_repeats(state, prefix)
    pool = ConstantPool()
    for path, part in _parts(model, prefix).items():
        part.check_state(state, path, pool)
    fixed = getattr(model, FIXED, nn.Module()).state_dict(prefix=f"{prefix}{FIXED}.")
    if any(key in state and not own.equal(state[key].to(own)) for key, own in fixed.items()):
        raise StateError(
            "The state_dict cannot be loaded: the model's code reads numbers out of its own tensors, and they "
            "differ. Nothing was changed. Load the float model's weights before preparing it, or use fxquant.load."
        )
    if not whole:
        return
    parts, tensors = _own_state(model, prefix)
    if any(str(key).startswith(tuple(parts)) for key in state):
        _refuse("it lacks", _missing(parts, tensors, state))
    shapes = {key: getattr(state[key], "shape", None) for key in tensors if key in state}
    _refuse("it has another shape for", (key for key, shape in shapes.items() if shape != tensors[key].shape))
    _warn_of_float_weights(model, state, prefix)


def _parts(model: nn.Module, prefix: str = "") -> dict[str, Any]:
    """By the prefix of their keys."""
    modules = model.named_modules(prefix=prefix.removesuffix("."))
    return {f"{path}.": module for path, module in modules if hasattr(type(module), "check_state")}


def refuse_torch_ao(state: Mapping[str, Any], prefix: str) -> None:
    """Under `strict=False` torch would skip these keys, and leave the model with the weights that it had."""
    for key, value in state.items():
        is_packed = any(part in str(key) for part in _PACKED)
        is_quantized = isinstance(value, torch.Tensor) and value.is_quantized
        if str(key).startswith(prefix) and (is_packed or is_quantized):
            raise StateError(
                f"The state_dict cannot be loaded: {key} is a weight that torch.ao has converted, in a form that "
                "fxquant does not read. Nothing was changed. Load the float model's weights, and quantize it again."
            )


def _restore_repeats(state: dict[str, Any], prefix: str) -> None:
    try:
        restore_repeats(state, prefix)
    except (RecursionError, ValueError) as error:
        raise StateError(
            f"The state_dict cannot be loaded: its {ALIASES} is damaged ({error}). Nothing was changed. "
            "Save it again."
        ) from error


def _warn_of_float_weights(model: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
    layers = (name for part in _parts(model).values() for name in part.layer_names())
    keys = dict.fromkeys(f"{prefix}{name.partition('#')[0]}.weight" for name in layers)
    if found := [key for key in keys if key in state]:
        own = model.state_dict(prefix=prefix)
        if skipped := [key for key in found if key not in own]:
            warn(
                f"The state_dict's float weights for int8 layers, such as {skipped[0]}, are not loaded. Load them "
                "into the float model, and quantize it again."
            )


def _own_state(model: nn.Module, prefix: str) -> tuple[list[str], dict[str, torch.Tensor]]:
    """The prefixes of the self-checking parts, and the tensors outside them."""
    parts, own = list(_parts(model, prefix)), model.state_dict(prefix=prefix)
    restore_repeats(own, prefix)
    outside = {key: value for key, value in own.items() if not key.startswith(tuple(parts))}
    return parts, {key: value for key, value in outside.items() if isinstance(value, torch.Tensor)}


def _missing(parts: list[str], tensors: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    absent = [part.removesuffix(".") for part in parts if not any(str(key).startswith(part) for key in state)]
    return absent + [key for key in tensors if key not in state]


def _refuse(cause: str, keys: Iterable[Any]) -> None:
    if found := [str(key) for key in keys]:
        raise StateError(
            f"The state_dict cannot be loaded, as {cause} {listed(found, 10)}. Nothing was changed. "
            "Load the whole state_dict of the same model, converted with the same config."
        )
