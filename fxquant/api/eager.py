"""The calls for models that keep their class, with the parameters of torch.ao's eager ones."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from fxquant.api.checks import check_module, warn_if_training
from fxquant.backends.executor import check_backend
from fxquant.capture.copies import copy_model, modules_behind, settle_weights
from fxquant.config.eager import dynamic_mapping, mapping_for, refuse_class_tables
from fxquant.core.errors import ConfigError, listed, warn
from fxquant.eager.conversion import convert_layers, quantize_weights, watch_layers, watched_slots
from fxquant.eager.layers.finding import asked_in_vain, candidates_in
from fxquant.eager.layers.marked import quantizers_in
from fxquant.eager.layers.watched import Trainer
from fxquant.eager.settings import Settings, settings_of
from fxquant.graph.example import ordinary_tensors
from fxquant.io import site_state
from fxquant.io.observer_merge import merge_observer_states

M = TypeVar("M", bound=nn.Module)


def prepare(
    model: M,
    inplace: bool = False,
    allow_list: Collection[type] | None = None,
    observer_non_leaf_module_list: Collection[type] | None = None,
    prepare_custom_config_dict: Mapping[str, Any] | None = None,
    *,
    qconfig_mapping: Any = None,
) -> M:
    """`model`, or a copy of it, with its layers observed. Run anything on it, then pass it to `convert`.

    `.qconfig` attributes are honoured. With none, and no `qconfig_mapping`, the defaults apply.
    """
    refuse_class_tables(
        observer_non_leaf_module_list=observer_non_leaf_module_list,
        prepare_custom_config_dict=prepare_custom_config_dict,
    )
    mapping = mapping_for(_check_float(model), qconfig_mapping, allow_list)
    warn_if_training(model)
    with ordinary_tensors():
        model = _settled(model, mapping, inplace)
        watch_layers(model, mapping, trains=False)
    return _with_layers(model, mapping)


def prepare_qat(model: M, mapping: Any = None, inplace: bool = False, *, qconfig_mapping: Any = None) -> M:
    """`model`, or a copy of it, whose layers round as int8 will. Train it, then pass it to `convert`.

    In place, the parameters stay the same objects, so an optimizer that was made earlier goes on working.
    """
    refuse_class_tables(mapping=mapping)
    rules = mapping_for(_check_float(model), qconfig_mapping)
    with ordinary_tensors():
        model = model if inplace else copy_model(model)  # type: ignore[assignment]
        watch_layers(model, rules, trains=True)
    if computed := [path or "the model" for path, part in model.named_modules() if _computes_weight(part)]:
        warn(
            f"The weight of {listed(computed, 5)} is computed in each call, as by weight norm, so it stays in float. "
            "Remove that before training, or use prepare_qat_fx."
        )
    return _with_layers(model, rules)


def convert(
    module: M,
    mapping: Any = None,
    inplace: bool = False,
    remove_qconfig: bool = True,
    is_reference: bool = False,
    convert_custom_config_dict: Mapping[str, Any] | None = None,
    use_precomputed_fake_quant: bool = False,
    *,
    backend: str = "auto",
    graphs: bool = True,
) -> M:
    """The int8 form of a model from `prepare` or `prepare_qat`: the same class and methods, in eval mode.

    With `graphs`, its largest parts that can be captured are fused on their first call.
    """
    refuse_class_tables(mapping=mapping, convert_custom_config_dict=convert_custom_config_dict)
    check_backend(backend)
    if is_reference:
        raise ConfigError(
            'convert makes no reference model. For torch ops alone pass backend="portable", and for a graph with '
            "rounding in it use convert_to_reference_fx."
        )
    if not is_prepared(module):
        raise ConfigError(
            f"convert needs a model from prepare or prepare_qat, but got a {type(module).__name__}. For one from "
            "prepare_fx, use convert_fx."
        )
    settings = replace(_settings(module), stage="converted", backend=backend, graphs=graphs)
    if use_precomputed_fake_quant and not settings.trains:
        warn("use_precomputed_fake_quant has no effect, as the model was not prepared for training.")
    with ordinary_tensors():
        held = [part for part in modules_behind(module) if is_prepared(part)]
        if not settings.trains and _learn_from_copies(module) and not held:
            warn(
                "Only a copy of the prepared model was run, so its statistics are used. If your library keeps that "
                "copy, have it make a new one of the converted model."
            )
        model: Any = module if inplace else copy_model(module)
        for part in (model, *(modules_behind(model) if held else ())):
            if part is model or watched_slots(part):
                if settings.trains:
                    settle_weights(part.eval())
                convert_layers(part, settings)
    for part in model.modules() if remove_qconfig else ():
        vars(part).pop("qconfig", None)
    return model


def _learn_from_copies(model: nn.Module) -> bool:
    """If `model` has never run but copies of it have, it takes their statistics."""
    watchers = [slots[0].quantizer for slots in watched_slots(model)]
    if any(watcher.seen() for watcher in watchers):
        return False
    for watcher in (watcher for watcher in watchers if watcher.copies):
        shards = [site_state.join_sites({site.name: site_state.entries_of(site)}) for site in watcher.copies]
        (entries,) = site_state.split_by_site(
            merge_observer_states(shards) if shards[1:] else shards[0]
        ).values()
        site_state.load_into(watcher.site, entries)
    return any(watcher.copies for watcher in watchers)


def is_prepared(model: Any) -> bool:
    return isinstance(model, nn.Module) and _settings(model).stage == "prepared"


def quantize_dynamic(
    model: M,
    qconfig_spec: Any = None,
    dtype: torch.dtype = torch.qint8,
    mapping: Any = None,
    inplace: bool = False,
    *,
    backend: str = "auto",
    graphs: bool = True,
) -> M:
    """`model`, or a copy of it, with int8 weights and a range for each row of input. It needs no data.

    `qconfig_spec` is a set of classes and submodule names, or a dict from those to QConfigs. By default it is
    every linear and recurrent layer.
    """
    refuse_class_tables(mapping=mapping)
    check_backend(backend)
    rules = dynamic_mapping(_check_float(model), qconfig_spec, dtype)
    with ordinary_tensors():
        model = _settled(model, rules, inplace)
        quantize_weights(model, rules, Settings("converted", backend=backend, graphs=graphs))
    return _with_layers(model, rules)


def _settings(model: nn.Module) -> Settings:
    """Those of the outermost part that has any, as a wrapper or the user's own container has none."""
    watchers = [slots[0].quantizer for slots in watched_slots(model)]  # all that a part of a model has
    bare = Settings(
        "prepared" if watchers else "converted", any(isinstance(each, Trainer) for each in watchers)
    )
    return next(filter(None, map(settings_of, model.modules())), bare)


def _check_float(model: Any) -> nn.Module:
    for name, parameter in check_module(model).named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ConfigError(f"{name} has no values yet. Load the weights first, or run a lazy model once.")
    return model


def _settled(model: M, mapping: Any, inplace: bool) -> M:
    """The model to work on, in eval mode, with weight norm and its like worked out."""
    candidates_in(model, mapping)  # a rule that matches nothing raises before the model changes
    own: Any = model if inplace else copy_model(model)
    settle_weights(own.eval())
    return own


def _computes_weight(module: nn.Module) -> bool:
    is_layer = isinstance(module, nn.Linear) or hasattr(module, "transposed")
    return is_layer and "weight" not in dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _with_layers(model: M, mapping: Any) -> M:
    if paths := asked_in_vain(model, mapping):
        warn(
            f"There is no int8 kernel for {listed(paths, 5)}, so it stays in float. Give it the config None to "
            "accept that."
        )
    elif not quantizers_in(model):
        warn(
            f"No layer of the {type(model).__name__} is quantized: the config leaves them all in float, or it has none."
        )
    return model
