"""Finds fxquant's graphs in a model, which may be one of them or hold several."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fxquant.core.errors import ConfigError
from fxquant.graph.example import trial_run
from fxquant.graph.model import Model


def checked_module(value: Any, caller: str) -> nn.Module:
    if not isinstance(value, nn.Module):
        raise ConfigError(f"{caller} got a {type(value).__name__}. Pass an instance of torch.nn.Module.")
    return value


def graphs_in(model: nn.Module) -> dict[str, Model]:
    """By path, outer ones first. The path of `model` itself is ""."""
    return {path: module for path, module in model.named_modules() if isinstance(module, Model)}


def inside(path: str, name: str) -> str:
    """The name of a layer of the graph at `path`, as seen from the whole model."""
    return f"{path}.{name}" if path else name


def stored_bytes(model: nn.Module) -> int:
    """The size of the parameters and buffers. A shared one counts once."""
    return sum(tensor.numel() * tensor.element_size() for tensor in (*model.parameters(), *model.buffers()))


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
