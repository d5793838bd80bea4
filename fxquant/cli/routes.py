"""Chooses between one graph and a model that keeps its class."""

import copy
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxquant.api import eager, one_call
from fxquant.api.calibration import calibrate
from fxquant.capture.batches import calls_from
from fxquant.capture.structure import cloned
from fxquant.cli import tensors
from fxquant.cli.console import one_line, say
from fxquant.cli.source import FloatModel
from fxquant.config import QConfigMapping, get_default_qconfig, get_default_qconfig_mapping
from fxquant.core.errors import CaptureError, ConfigError, InputError
from fxquant.debug.parts import is_kept
from fxquant.io import container
from fxquant.io.mapping_file import load_qconfig_mapping
from fxquant.io.saved import kept, load, save
from fxquant.io.saved.model import VERSION

_WITHOUT_DATA = ("auto", "dynamic", "weight_only")


def mapping_of(options: Namespace) -> QConfigMapping:
    if options.config is None:
        preset: list[Any] = ["tensorrt"] if options.runtime == "tensorrt" else []  # it needs grids of its own
        return get_default_qconfig_mapping(*preset, mode=options.mode)
    return load_qconfig_mapping(options.config)


def _graph(source: FloatModel, options: Namespace, make: Callable[[], nn.Module]) -> nn.Module | None:
    """What `make` gives, or None if the model is to keep its class."""
    # A tensor file spells out one call, which a graph can stand for even if the model generates.
    is_one_call = source.generate and options.data and options.data.suffix.lower() in tensors.SUFFIXES
    if options.keep_class or (source.needs_class and not is_one_call):
        return None
    try:
        graph = make()
    except (CaptureError, InputError) as error:  # the second, as when a later batch takes another branch
        say(f"trying the model's own class, as one graph fails: {one_line(error)}")
        return None
    if source.generate is not None:
        say("one graph gives logits, and has no generate. For that, pass --keep-class.")
    return graph


def prepared(source: FloatModel, batch: Any, options: Namespace) -> nn.Module:
    module, mapping = source.module, mapping_of(options)
    graph = _graph(source, options, lambda: one_call.prepare_on(module, batch, mapping, None))
    if graph is not None:
        return graph
    # Layers are found by the products that they take part in, so it has to run.
    return calibrate(eager.prepare(module, qconfig_mapping=mapping), [batch], progress=False)


def converted(source: FloatModel, batches: list[Any], options: Namespace) -> nn.Module:
    given, recipe, progress = (source.module, batches, mapping_of(options)), options.recipe, not options.quiet
    graph = _graph(source, options, lambda: one_call.quantize_graph(*given, recipe, progress))
    return one_call.quantize_layers(*given, recipe, None, "auto", progress) if graph is None else graph


def converted_without_data(source: FloatModel, options: Namespace) -> nn.Module:
    """Of a config, only its rules by name can apply, since the default for the rest needs calibration."""
    rules = mapping_of(options).to_dict()
    by_name = dict(rules.pop("module_name"))
    usual = get_default_qconfig_mapping().to_dict()
    asks_more = options.config is not None and rules | {"module_name": []} != usual
    if asks_more or options.recipe != "default" or options.mode not in _WITHOUT_DATA:
        raise ConfigError(
            f"Pass --data. Without it, only --mode {' or '.join(_WITHOUT_DATA[1:])} and a --config with nothing "
            "but module_name rules can apply."
        )
    qconfig = get_default_qconfig(mode="weight_only" if options.mode == "weight_only" else "dynamic")
    return eager.quantize_dynamic(
        source.module, {"" if options.mode == "weight_only" else nn.Linear: qconfig} | by_name
    )


def save_warm(model: nn.Module, source: FloatModel, batch: Any, path: Path) -> None:
    """After a typical call, so that the file holds the graphs which the first call would have to capture."""
    if is_kept(model):
        if source.generate is not None and isinstance(batch, dict):
            source.generate(model, batch)
        else:
            args, kwargs = cloned(next(calls_from(model, [batch])))
            with torch.no_grad():
                model(*args, **kwargs)
    save(model, path)


def loaded(path: str, source: FloatModel | None) -> nn.Module:
    if container.read(path, "model", VERSION).document.get("stage") != kept.STAGE:
        return load(path)
    if source is None:
        raise ConfigError(
            f"{path} holds a model that keeps its class. Add --float with the model that was quantized."
        )
    return load(path, into=copy.deepcopy(source.module))
