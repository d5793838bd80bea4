"""Which modules a graph calls whole."""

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
    return (
        is_torch_layer
        or type(module) is Region
        or (is_spelling(type(module)) and not isinstance(module, ReferenceLayer))
    )
