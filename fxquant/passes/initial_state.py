"""Lets a converted model start from the float model's state, and not from where calibration left off.

State is what a call changes: a buffer with a stream's last frames, or an attribute of a module that is kept whole.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fxquant.capture.copies import unwrapped
from fxquant.capture.structure import cloned, leaves_of
from fxquant.core.errors import warn
from fxquant.core.torch_private.dispatch import write_count
from fxquant.core.torch_private.modules import own_state
from fxquant.graph.edits import attribute_or, target_of
from fxquant.graph.example import trial_run
from fxquant.graph.facts import facts
from fxquant.graph.meta import TRAINS, Meta
from fxquant.graph.model import Model
from fxquant.passes.numerics.to_reference import without_observers

_INITIAL_STATE = Meta[dict[str, Any]]("initial_state")
_UNSET = ...
"""The value of an attribute that only a call creates."""


def record_initial_state(
    prepared: Model, source: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Find the state by a call on the example. `source` is the user's model, which capture has not run."""
    effects = [node for node in prepared.graph.nodes if facts(node).effect]
    tensors = {str(node.target): target_of(node) for node in effects if node.op == "get_attr"}
    state = {path: tensor.detach().clone() for path, tensor in tensors.items() if torch.is_tensor(tensor)}
    originals = dict(unwrapped(source).named_modules(remove_duplicate=False))
    whole = {}
    for node in effects:
        if node.op == "call_module" and (origin := facts(node).origin) is not None:
            module, original = target_of(node), originals.get(origin.path)
            if original is not None and type(module) is type(original):
                whole.update(_pairs(str(node.target), module, original))
    if (state or whole) and not TRAINS.get(prepared):
        changed = _changed_by_a_call(prepared, tensors, whole, args, kwargs)
        state = {path: value for path, value in state.items() if path in changed}
        for path, (module, original) in whole.items():
            fresh = dict(own_state(original))
            for name, value in own_state(module):
                # Capture has called the module, so what only a first call sets is set already.
                if f"{path}.{name}" in changed or (value is not None and fresh.get(name) is None):
                    state[f"{path}.{name}"] = copy.deepcopy(cloned(fresh.get(name, _UNSET)))
        _assign(prepared, state)
    _INITIAL_STATE.set(prepared, state)


def has_state(prepared: Model) -> bool:
    return bool(_INITIAL_STATE.get(prepared))


def restore_initial_state(reference: Model, is_trained: bool) -> None:
    """Training's state is kept, as it is in float: the weights may have come to rely on it."""
    state = _INITIAL_STATE.pop(reference) or {}
    if not is_trained:
        _assign(reference, state)
        return
    now = {path: tensor for path in state if (tensor := attribute_or(reference, path, _UNSET)) is not _UNSET}
    moved = [path for path, tensor in now.items() if not torch.equal(tensor, state[path].to(tensor.device))]
    if moved:
        warn(
            f"Each call changes {moved[0]}, and the converted model goes on from where training left it. "
            "If it holds a stream's past, reset it on the prepared model before converting."
        )


def _pairs(path: str, module: nn.Module, original: nn.Module) -> dict[str, tuple[nn.Module, nn.Module]]:
    """Each part of `module` with its original, but for the user's own observers, whose state is calibration's aim."""
    if hasattr(module, "calculate_qparams") or hasattr(module, "activation_post_process"):
        return {}
    pairs, theirs = {path: (module, original)}, dict(original.named_children())
    for name, child in module.named_children():
        pairs.update(_pairs(f"{path}.{name}", child, theirs[name]) if name in theirs else {})
    return pairs


def _changed_by_a_call(
    prepared: Model, tensors: Mapping[str, Any], whole: Mapping[str, Any], args: Any, kwargs: Any
) -> set[str]:
    def leaves() -> dict[str, list[tuple[Any, int]]]:
        values = {f"{path}.{k}": v for path, (module, _) in whole.items() for k, v in own_state(module)}
        return {
            path: [(x, write_count(x) if torch.is_tensor(x) else 0) for x in leaves_of(value)]
            for path, value in (values | dict(tensors)).items()
        }

    def marks(found: list[tuple[Any, int]]) -> list[tuple[int, int]]:
        return [(id(leaf), count) for leaf, count in found]

    plain, _ = without_observers(prepared)
    plain.recompile()
    with trial_run(plain):
        before = leaves()
        plain(*cloned(args), **cloned(kwargs))
        return {path for path, found in leaves().items() if marks(found) != marks(before.get(path, []))}


def _assign(model: nn.Module, state: Mapping[str, Any]) -> None:
    for path, value in state.items():
        folder, _, name = path.rpartition(".")
        if (owner := attribute_or(model, folder, _UNSET) if folder else model) is _UNSET:
            continue
        now = getattr(owner, name, _UNSET)
        if torch.is_tensor(now) and torch.is_tensor(value):
            now.data = value.detach().to(now.device, copy=True)  # other paths may name the same tensor
        elif value is not _UNSET:
            setattr(owner, name, copy.deepcopy(value))
        elif now is not _UNSET:
            delattr(owner, name)
