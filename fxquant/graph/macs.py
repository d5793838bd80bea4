"""Counts the multiply-adds with weights as ops run, so those inside opaque modules count too."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxquant.core.einsum import labels_of
from fxquant.graph.meta import STAGE

_BY_OUTPUT = ("linear", "conv1d", "conv2d", "conv3d")
_BY_INPUT = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_PRODUCTS = ("addmm", "mm", "matmul", "__matmul__")
_OTHER_PRODUCTS = (*_PRODUCTS, "__rmatmul__", "bmm", "baddbmm", "addbmm", "mv", "addmv", "inner", "tensordot")
_RECURRENT = tuple(kind + form for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("", "_cell"))


class MacCounter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.macs = 0
        """Of convs and linears."""
        self.other_macs = 0
        """Of recurrent and bilinear layers, embedding bags, custom ops and any other product with a weight."""
        self._from_weights: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        """What was computed from parameters alone, such as `weight.t()`."""

    @property
    def total(self) -> int:
        return self.macs + self.other_macs

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = self.macs, self.other_macs
        try:
            yield
        finally:
            self.macs, self.other_macs = before

    @contextlib.contextmanager
    def counting(self, module: nn.Module | None) -> Iterator[None]:
        """Count one call from zero. The graphs inside `module` are left out, as they report their own work."""
        self.macs = self.other_macs = 0
        before: list[tuple[int, int]] = []

        def enter(*_: Any) -> None:
            before.append((self.macs, self.other_macs))

        def leave(*_: Any) -> None:
            self.macs, self.other_macs = before.pop()

        with contextlib.ExitStack() as stack:
            for part in () if module is None else module.modules():
                if STAGE.get(part):
                    stack.enter_context(part.register_forward_pre_hook(enter))
                    stack.enter_context(part.register_forward_hook(leave))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name, tensors = getattr(func, "__name__", "").partition(".")[0], _tensors((*args, *kwargs.values()))
        if macs := _layer_macs(name, args, kwargs, result):
            self.macs += macs
        elif tensors and all(map(self._is_weight, tensors)):
            self._from_weights.update({id(tensor): tensor for tensor in _tensors([result])})
        elif results := _tensors([result]):
            self.other_macs += self._other_macs(func, name, args, tensors, results[0])
        return result

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._from_weights

    def _other_macs(
        self, func: Any, name: str, args: Sequence[Any], tensors: list[torch.Tensor], result: torch.Tensor
    ) -> int:
        weights = [tensor for tensor in tensors if tensor.dim() >= 2 and self._is_weight(tensor)]
        if _is_custom(func):
            return sum(_guessed_macs(weight, result) for weight in weights)
        if name in _RECURRENT:
            # Each matrix meets each step of each sample once, whatever the layers and directions. A layer's
            # matrices are its last list, after the state.
            lists = [arg for arg in args if isinstance(arg, list | tuple)]
            own = args[2:4] if name.endswith("_cell") else lists[-1]
            return _rows(tensors[0]) * sum(matrix.numel() for matrix in own if matrix.dim() == 2)
        if name == "bilinear":
            return _rows(tensors[0]) * tensors[2].numel()
        if name == "embedding_bag":
            indices = next(tensor for tensor in tensors if not tensor.is_floating_point())
            return 0 if indices.is_nested else indices.numel() * result.shape[-1]
        if name == "convolution" and len(args) > 6:
            return (args[0] if args[6] else result).numel() * math.prod(args[1].shape[1:])
        if name == "einsum" and weights and len(tensors) == 2 and isinstance(args[0], str):
            return _einsum_macs(args[0], tensors)
        meets_weight = len(tensors) >= 2 and any(w is t for w in weights for t in tensors[-2:])
        if name in _OTHER_PRODUCTS and meets_weight:
            left, right = tensors[:-3:-1] if name == "__rmatmul__" else tensors[-2:]
            # In a contraction over k, the operands have m * k and k * n elements, and the result m * n.
            summed = math.isqrt(left.numel() * right.numel() // max(result.numel(), 1))
            return result.numel() * (summed if name == "tensordot" else left.shape[-1])
        return 0


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    flat = (part for value in values for part in (value if isinstance(value, list | tuple) else [value]))
    return [value for value in flat if isinstance(value, torch.Tensor)]


def _rows(x: torch.Tensor) -> int:
    return math.prod(x.shape[:-1])


def _is_custom(func: Any) -> bool:
    """Whether `func` is an operator from outside torch, such as torchvision's deformable conv."""
    module = getattr(func, "__module__", None) or ""
    return module.startswith(("torch._ops.", "torch.ops.")) and not module.endswith((".aten", ".prim"))


def _guessed_macs(weight: torch.Tensor, result: torch.Tensor) -> int:
    """Takes the op for a layer: each result is a sum over one output channel's weights."""
    has_outputs_first = weight.shape[0] in (*result.shape[1:2], *result.shape[-1:])
    is_transposed = not has_outputs_first and weight.shape[-1:] == result.shape[-1:]
    return result.numel() * math.prod(weight.shape[:-1] if is_transposed else weight.shape[1:])


def _is_matrix(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and value.dim() == 2


def _layer_macs(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    if name in _BY_OUTPUT or name in _BY_INPUT:
        x, weight = (*args, *(kwargs[key] for key in ("input", "weight")[len(args) :]))[:2]
        return (result if name in _BY_OUTPUT else x).numel() * math.prod(weight.shape[1:])
    if name in _PRODUCTS and len(args) >= 2 and _is_matrix(args[-1]) and not _is_matrix(args[-2]):
        return result.numel() * args[-1].shape[0]
    if name in _PRODUCTS[1:] and len(args) == 2 and _is_matrix(args[0]) and not _is_matrix(args[1]):
        return result.numel() * args[0].shape[1]
    if name == "einsum" and isinstance(args[0], str):
        operands = _tensors(args[1:])
        has_one_weight = sorted(isinstance(operand, nn.Parameter) for operand in operands) == [False, True]
        return _einsum_macs(args[0], operands) if has_one_weight else 0
    if name == "multi_head_attention_forward":
        query, key, value, width = args[:4]
        return (2 * query.numel() + key.numel() + value.numel()) * width
    return 0


def _einsum_macs(equation: str, operands: Sequence[Any]) -> int:
    """For an input and a weight with at least one axis to sum over; otherwise 0."""
    labels, result = labels_of(equation, [operand.dim() for operand in operands])
    sizes: Counter[str] = Counter()
    for own, operand in zip(labels, operands, strict=True):
        sizes |= Counter(dict(zip(own, operand.shape, strict=True)))
    return math.prod(sizes.values()) if set(labels[0]) & set(labels[1]) - set(result) else 0
