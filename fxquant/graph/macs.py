"""Counts the multiply-adds of convs and linears as they run, so those inside opaque modules count too."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from fxquant.core.einsum import labels_of

_BY_OUTPUT = ("linear", "conv1d", "conv2d", "conv3d")
_BY_INPUT = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_PRODUCTS = ("addmm", "mm", "matmul", "__matmul__")


def _is_weight(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and value.dim() == 2


def _einsum_macs(equation: str, operands: Sequence[Any]) -> int:
    """For an input and a weight with at least one axis to sum over; otherwise 0."""
    if sorted(isinstance(operand, nn.Parameter) for operand in operands) != [False, True]:
        return 0
    labels, result = labels_of(equation, [operand.dim() for operand in operands])
    sizes: Counter[str] = Counter()
    for own, operand in zip(labels, operands, strict=True):
        sizes |= Counter(dict(zip(own, operand.shape, strict=True)))
    return math.prod(sizes.values()) if set(labels[0]) & set(labels[1]) - set(result) else 0


class MacCounter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.macs = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in _BY_OUTPUT or name in _BY_INPUT:
            x, weight = (*args, *(kwargs[key] for key in ("input", "weight")[len(args) :]))[:2]
            self.macs += (result if name in _BY_OUTPUT else x).numel() * math.prod(weight.shape[1:])
        elif name in _PRODUCTS and len(args) >= 2 and _is_weight(args[-1]) and not _is_weight(args[-2]):
            self.macs += result.numel() * args[-1].shape[0]
        elif name in _PRODUCTS[1:] and len(args) == 2 and _is_weight(args[0]) and not _is_weight(args[1]):
            self.macs += result.numel() * args[0].shape[1]
        elif name == "einsum" and isinstance(args[0], str):
            self.macs += _einsum_macs(args[0], args[1] if isinstance(args[1], tuple | list) else args[1:])
        elif name == "multi_head_attention_forward":
            query, key, value, width = args[:4]
            self.macs += (2 * query.numel() + key.numel() + value.numel()) * width
        return result
