"""Which modules a graph calls whole."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from fxquant.core.torch_private.graphs import has_forward_hooks
from fxquant.graph.registry import is_spelling
from fxquant.nn.reference import ReferenceLayer
from fxquant.nn.region import Region

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def is_layer(module: nn.Module) -> bool:
    """Whether `module` is one of torch's, a registered op's or a region, and does just what its class says."""
    if has_forward_hooks(module) or parametrize.is_parametrized(module) or "forward" in vars(module):
        return False
    is_torch_layer = type(module).__module__.startswith("torch.nn.") and not isinstance(module, _CONTAINERS)
    is_op = is_spelling(type(module)) and not isinstance(module, ReferenceLayer)
    return is_torch_layer or is_op or type(module) is Region


Settings = dict[tuple[str, str], object]


def layer_settings(model: nn.Module) -> Settings:
    """By path and name. A layer whose settings `forward` assigns to cannot be one call with fixed ones."""
    return {
        (path, name): value
        for path, module in model.named_modules()
        if is_layer(module)
        for name, value in vars(module).items()
        if not name.startswith("_") and not isinstance(value, torch.Tensor)
    }


def reconfigured_layers(model: nn.Module, before: Settings) -> list[str]:
    return [key[0] for key, value in layer_settings(model).items() if before.get(key, value) is not value]
