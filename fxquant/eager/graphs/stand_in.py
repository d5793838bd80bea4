"""Copies of a converted module for trial runs, which share its tensors and have no gates."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fxquant.capture.copies import copy_with
from fxquant.capture.half import is_half, widened
from fxquant.core.errors import CaptureError
from fxquant.core.torch_private.modules import own_state
from fxquant.eager.graphs.guard import OURS
from fxquant.eager.graphs.reach import Reach
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.int8_weight import Int8Weight

_MOST_WEIGHTS = 2**28
"""Capture holds a few float copies of the weights for a moment. A larger model is fused block by block."""
_MOST_WIDENED = 2**20


def _memo(module: nn.Module, reach: Reach) -> dict[int, Any]:
    """What the code never names need not be copied, and may be large or impossible to copy."""
    attributes = [item for part in module.modules() for item in own_state(part)]
    memo = {id(value): value for name, value in attributes if not reach.mentions(name)}
    return memo | {id(value): None for name, value in attributes if name.startswith(OURS)}


def int8_copy(module: nn.Module, reach: Reach) -> nn.Module:
    layers = (part for part in module.modules() if isinstance(part, Int8Layer))
    shared = (*module.parameters(), *module.buffers(), *layers)
    return copy_with(module, _memo(module, reach) | {id(each): each for each in shared})


class StandIn:
    """`module` in float32, with the weights that its int8 layers stand for. Capture takes it as any float model."""

    def __init__(self, module: nn.Module, reach: Reach, is_fast_path: bool = True) -> None:
        self.is_fast_path = is_fast_path
        """Whether its graph is only worth having if it takes little memory."""
        memo = _memo(module, reach) | {
            id(part): None for part in module.modules() if isinstance(part, Int8Layer)
        }
        self.layers: dict[int, Int8Layer] = {}
        """By `memory_of` their float weights."""
        self.tensors: dict[str, torch.Tensor] = {}
        """The parameters and buffers, by name."""
        inner = {id(x) for part in module.modules() if isinstance(part, Int8Layer) for x in part.buffers()}
        own = {
            name: x for name, x in (*module.named_parameters(), *module.named_buffers()) if id(x) not in inner
        }
        if is_fast_path:
            _check(module, list(own.values()))
        for name, tensor in own.items():
            values = (
                tensor.quantizer.dequantized() if isinstance(tensor, Int8Weight) else widened(tensor.data)
            )
            is_parameter = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = self.tensors[name] = nn.Parameter(values, False) if is_parameter else values
            if isinstance(tensor, Int8Weight):
                self.layers[memory_of(values)] = tensor.quantizer
        self.model = copy_with(module, memo)

    @contextlib.contextmanager
    def uncopied(self) -> Iterator[None]:
        """The passes copy the models that they are given. In this context the copies share these tensors."""
        for tensor in self.tensors.values():
            vars(tensor)["__deepcopy__"] = functools.partial(lambda own, memo: own, tensor)
        try:
            yield
        finally:
            for tensor in self.tensors.values():
                del vars(tensor)["__deepcopy__"]


def memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _check(module: nn.Module, tensors: list[torch.Tensor]) -> None:
    if sum(x.numel() for x in tensors if isinstance(x, Int8Weight)) > _MOST_WEIGHTS:
        raise CaptureError("it is too large to capture in one piece")
    for path, part in module.named_modules():
        if isinstance(part, nn.Embedding) and isinstance(part.weight, Int8Weight):
            raise CaptureError(f"it holds the int8 table {path}")
    if any(is_half(x) and x.numel() > _MOST_WIDENED for x in tensors if not isinstance(x, Int8Weight)):
        raise CaptureError("its graph would need a float32 copy of a large table")
    if not all(x.is_cpu for x in tensors):
        raise CaptureError("it is not on the CPU")
