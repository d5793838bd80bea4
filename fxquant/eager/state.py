"""Puts int8 layers into a model's modules, and keeps their `state_dict`s right.

A state says for itself which layers are int8 and how, so loading one installs those. It therefore loads into any
conversion of the same model, an uncalibrated one too.
"""

import functools
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn

from fxquant.core.errors import ConfigError, StateError
from fxquant.core.torch_private.modules import (
    children_table,
    load_hooks,
    parameter_table,
    refresh_weight_list,
)
from fxquant.core.typed_json import Unfit, at, require
from fxquant.eager.graphs.gate import install_gates
from fxquant.eager.layers.finding import ties_in
from fxquant.eager.layers.int8 import DESCRIPTION, Int8Layer
from fxquant.eager.layers.int8_weight import Int8Weight
from fxquant.eager.layers.marked import SUFFIX, Slot
from fxquant.eager.settings import Settings, settings_of
from fxquant.graph.sharing import ConstantPool
from fxquant.graph.state import refuse_torch_ao

Changes = list[tuple[Sequence[Slot], Int8Layer | None]]
"""For each weight whose slots are given, its new layer, or None for a float parameter."""


def install(slots: Sequence[Slot], layer: Int8Layer) -> None:
    """`slots` hold one weight."""
    weight = Int8Weight(layer, slots[0].weight.dtype)
    children_table(slots[0].module)[slots[0].attribute + SUFFIX] = layer.eval()
    for slot in slots:
        parameter_table(slot.module)[slot.attribute] = weight
        refresh_weight_list(slot.module)
        _add_hooks(slot.module)


def finish(model: nn.Module, settings: Settings) -> None:
    """For a model whose layers are installed."""
    model.eval().requires_grad_(False)
    _add_hooks(model)
    settings.attach_to(model)
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and any(
            isinstance(p, Int8Weight) for p in module.parameters()
        ):
            vars(module)["save_pretrained"] = functools.partial(_refuse_to_save, type(module).__name__)
    install_gates(model, settings)


def _refuse_to_save(name: str, *args: Any, **kwargs: Any) -> None:
    raise ConfigError(
        f"{name} is int8, and from_pretrained would give random weights for what save_pretrained writes. Use "
        "fxquant.save(model, path), and later fxquant.load(path, into=a new instance of the float model)."
    )


def _add_hooks(module: nn.Module) -> None:
    if not any(getattr(hook, "hook", hook) is _before_loading for hook in load_hooks(module)):
        module.register_load_state_dict_pre_hook(_before_loading)
        module.register_state_dict_post_hook(_leave_out_weights)


def _leave_out_weights(
    module: nn.Module, state: MutableMapping[str, Any], prefix: str, metadata: Any
) -> None:
    for name, parameter in parameter_table(module).items():
        if isinstance(parameter, Int8Weight):
            state.pop(prefix + name, None)


def _before_loading(module: nn.Module, state: MutableMapping[str, Any], prefix: str, *_: Any) -> None:
    refuse_torch_ao(state, prefix)
    backend = next((layer.backend for layer in module.modules() if isinstance(layer, Int8Layer)), "auto")
    if changes := changes_for(module, state, prefix, backend):
        apply(changes)
        if settings := settings_of(module):
            install_gates(module, settings)
    for name, weight in module.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(weight, Int8Weight):
            state[name] = weight  # which tells torch, and the hooks further in, that it is taken care of


def changes_for(
    model: nn.Module, state: Mapping[str, Any], prefix: str, backend: str, pool: ConstantPool | None = None
) -> Changes:
    """What `state` needs. It raises if any layer's part is wrong, and changes nothing."""
    stored: dict[str, dict[str, Any]] = {}
    for key in (key for key in map(str, state) if key.startswith(prefix)):
        owner, mark, name = key.removeprefix(prefix).rpartition(f"{SUFFIX}.")
        if mark:
            stored.setdefault(owner, {})[name] = state[key]
    changes: Changes = []
    for slots in ties_in(model):
        slot, given = slots[0], state.get(prefix + slots[0].key)
        if isinstance(given, Int8Weight):
            continue
        if DESCRIPTION in stored.get(slot.key, ()):
            try:
                with at(slot.name):
                    name = getattr(slot.quantizer, "name", slot.name)
                    layer = Int8Layer.from_state(name, stored[slot.key], backend, pool)
                    require(
                        Int8Weight(layer, torch.float32).shape == slot.weight.shape, "it has another shape"
                    )
            except Unfit as error:
                raise StateError(
                    f"The state cannot be loaded: {error}. Nothing was changed. Load the whole state of the same model."
                ) from error
            changes.append((slots, layer if slot.weight.is_meta else layer.to(slot.weight.device)))
        elif given is not None and isinstance(slot.weight, Int8Weight):
            if not stored or getattr(given, "shape", None) != slot.weight.shape:
                raise StateError(
                    f"The state has a float weight for {slot.name!r}, which is int8. Nothing was changed. Load it "
                    "into the float model, and quantize that again."
                )
            changes.append((slots, None))
    return changes


def apply(changes: Changes) -> None:
    for slots, layer in changes:
        if layer is not None:
            install(slots, layer)
            continue
        weight = nn.Parameter(slots[0].weight.values_now().contiguous(), requires_grad=False)
        children_table(slots[0].module).pop(slots[0].attribute + SUFFIX, None)
        for slot in slots:
            parameter_table(slot.module)[slot.attribute] = weight
