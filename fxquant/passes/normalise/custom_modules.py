"""Swaps the user's own modules for the observed and quantized classes that a custom config names."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import Node
from torch.fx.node import map_arg

from fxquant.config.qconfig import QConfig
from fxquant.config.scheme import Scheme
from fxquant.core.errors import ConfigError
from fxquant.graph.edits import set_attribute, target_of
from fxquant.graph.example import tensors_in
from fxquant.graph.facts import facts, name_of, tensor_of
from fxquant.graph.model import Model


def swap_in_observed(model: Model, classes: Mapping[str, Any], schemes: Mapping[str, Scheme | None]) -> None:
    """`classes` is keyed by the user's module paths. A module whose config is None stays as it is."""
    for node in _first_calls(model):
        origin = facts(node).origin
        if origin is None or origin.path not in classes or (scheme := schemes[origin.name]) is None:
            continue
        module = target_of(node)
        if scheme.embeddings_only and not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            continue
        module.qconfig = QConfig(scheme.activation, scheme.weight)
        observed = _swap(model, node, classes[origin.path].from_float, module)
        if scheme.activation is not None and not hasattr(observed, "activation_post_process"):
            observed.activation_post_process = scheme.activation()
            observed.register_forward_hook(_observe_output)


def swap_in_quantized(model: Model, classes: Mapping[type, Any]) -> None:
    for node in _first_calls(model):
        if (kind := type(module := target_of(node))) in classes:
            _swap(model, node, classes[kind].from_observed, module)


def _observe_output(module: Any, _: Any, output: Any) -> None:
    for tensor in tensors_in(output)[:1]:
        module.activation_post_process(tensor)


def _first_calls(model: Model) -> list[Node]:
    return list({node.target: node for node in reversed(model.graph.find_nodes(op="call_module"))}.values())


def _swap(model: Model, node: Node, convert: Any, module: nn.Module) -> Any:
    try:
        replacement = convert(module)
        _try_float_call(node, copy.deepcopy(replacement))
    except Exception as error:  # the user's code can fail in any way
        raise ConfigError(
            f"{name_of(node)}: the module from {convert.__qualname__} does not work on float tensors: {error}. "
            "fxquant never makes tensors of torch's quantized dtypes. Let the class take and return float, or "
            "remove it from the custom config, and the layers inside it are quantized like any others."
        ) from error
    set_attribute(model, str(node.target), replacement)
    return replacement


def _try_float_call(node: Node, module: nn.Module) -> None:
    if not all(map(tensor_of, node.all_input_nodes)):
        return
    infos = {source: tensor_of(source) for source in node.all_input_nodes}
    zeros = {source: torch.zeros(info.shape, dtype=info.dtype) for source, info in infos.items() if info}
    args, kwargs = map_arg((node.args, node.kwargs), zeros.__getitem__)
    if any(tensor.is_quantized for tensor in tensors_in(module(*args, **kwargs))):
        raise TypeError("it returns a quantized tensor")
