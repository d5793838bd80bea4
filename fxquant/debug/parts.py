"""Finds fxquant's graphs in a model, which may be one of them or hold several."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fxquant.core.errors import ConfigError
from fxquant.eager.layers.int8_weight import Int8Weight
from fxquant.eager.layers.marked import Marked, Quantizer
from fxquant.eager.settings import settings_of
from fxquant.graph.example import trial_run
from fxquant.graph.model import Model

_NO_PRODUCTS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_TABLE_NAMES = ("emb", "token", "pos", "bias", "scale", "gamma", "beta")
"""A parameter of the user's own with one of these in its name is added or multiplied in, element by element."""


def checked_module(value: Any, caller: str) -> nn.Module:
    if not isinstance(value, nn.Module):
        raise ConfigError(f"{caller} got a {type(value).__name__}. Pass an instance of torch.nn.Module.")
    return value


def graphs_in(model: nn.Module) -> dict[str, Model]:
    """By path, outer ones first. The path of `model` itself is ""."""
    return {path: module for path, module in model.named_modules() if isinstance(module, Model)}


def is_kept(model: nn.Module) -> bool:
    """Whether it is, or holds, a model that keeps its class."""
    return any(isinstance(module, Quantizer) or settings_of(module) for module in model.modules())


def float_layers_around(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """By the path of each module outside the graphs, its weights."""
    seen = {id(parameter) for graph in graphs_in(model).values() for parameter in graph.parameters()}
    seen |= {id(parameter) for parameter in model.parameters() if isinstance(parameter, Marked)}
    found = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_matrix = not nn.parameter.is_lazy(parameter) and sum(size > 1 for size in parameter.shape) > 1
            is_weight = name.startswith("weight") or not any(word in name for word in _TABLE_NAMES)
            if is_matrix and is_weight and id(parameter) not in seen and not isinstance(module, _NO_PRODUCTS):
                found[path].append(parameter)
    return dict(found)


def inside(path: str, name: str) -> str:
    """The name of a layer of the graph at `path`, as seen from the whole model."""
    return f"{path}.{name}" if path else name


def stored_bytes(model: nn.Module) -> int:
    """The size of the parameters and buffers. A shared one counts once."""
    return sum(
        x.numel() * x.element_size()
        for x in (*model.parameters(), *model.buffers())
        if not isinstance(x, Int8Weight)
    )


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run `model` as after `eval()`, and leave its modes, its buffers and the random generator as they were."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.inference_mode(False), trial_run(model):
            yield
    finally:
        for module in training:
            module.training = True
