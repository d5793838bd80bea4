"""Private torch interfaces that capturing and editing graphs need."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from fxquant.core.torch_private.dispatch import write_count

BatchNormBase = nn.modules.batchnorm._BatchNorm
DropoutBase = nn.modules.dropout._DropoutNd


def is_overload(target: object) -> bool:
    """Whether `target` is an operator such as `aten.add.Tensor`, or a packet of them."""
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def write_counts(tensors: Collection[torch.Tensor]) -> list[int]:
    """`write_count` of each tensor, quickly: converted models ask on every call."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return list(map(write_count, tensors))


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def shallow_module_copy(module: nn.Module) -> Any:
    """A module that shares `module`'s tensors, and whose attributes can be set without touching it."""
    replica = type(module).__new__(type(module))
    vars(replica).update({k: v.copy() if isinstance(v, dict | set) else v for k, v in vars(module).items()})
    return replica


def forget_source(graph: torch.fx.Graph) -> None:
    """fx names a graph's code after the traced function. If that ends in `<lambda>`, linecache gives no lines of it."""
    graph._co_fields = {}
