"""What a watched weight and an int8 one have in common: torch hands them each call that they are part of."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fxquant.core.torch_private.dispatch import without_subclasses
from fxquant.core.torch_private.modules import parameter_table
from fxquant.eager.layers.attention import multi_head_attention
from fxquant.eager.layers.uses import Use, use_in
from fxquant.eager.layers.weighted_uses import WeightedUse, weighted_use_in

SUFFIX = "_fxq"
"""A module's child for its parameter `weight` is `weight_fxq`."""

_T = torch.Tensor
CASTS = frozenset(
    (_T.to, _T.type, _T.type_as, _T.float, _T.half, _T.bfloat16, _T.double, _T.cpu, _T.contiguous)
)
_OF_MATRICES = frozenset((_T.t, torch.t, _T.T.__get__))  # type: ignore[attr-defined]
_TRANSPOSES = _OF_MATRICES | {_T.transpose, torch.transpose, _T.mT.__get__}  # type: ignore[attr-defined]


class Quantizer(nn.Module):
    """Holds all that fxquant knows of one weight. `name` is the layer's path in the model."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def run(self, use: Use) -> torch.Tensor | None:
        """The product, or None to leave it to torch. `use.weight` has the parameter's own order of axes."""
        raise NotImplementedError

    def forward(self, x: Any) -> Any:
        """For a module that calls each of its children in turn."""
        return x


class Marked(torch.Tensor):
    quantizer: Quantizer
    is_transposed = False
    """It is `weight.mT`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            return multi_head_attention(*args, **kwargs)
        with without_subclasses():
            use = use_in(func, args, kwargs)
            weighted = None if use else weighted_use_in(func, args, kwargs, _is_marked)
        result = _run(use) if use else cls.weighted_call(weighted) if weighted else None
        return cls.other_call(func, args, kwargs) if result is None else result

    @classmethod
    def weighted_call(cls, use: WeightedUse) -> Any:
        """The result, or None to leave the call to torch."""
        raise NotImplementedError

    @classmethod
    def other_call(cls, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def _is_marked(x: Any) -> bool:
    return isinstance(x, Marked)


def _run(use: Use) -> torch.Tensor | None:
    weight = use.weight
    if not _is_marked(weight) or _is_marked(use.x):
        return None
    if weight.is_transposed:
        if use.geometry.stride:  # a conv's weight has one order of axes
            return None
        use = use._replace(weight=weight.t(), form=use.form.transposed())
    return weight.quantizer.run(use)


def transposes(func: Any, args: Any) -> bool:
    """Whether the call swaps the last two axes of a marked matrix, or of a stack of them."""
    if func not in _TRANSPOSES or not (args and _is_marked(args[0])):
        return False
    with without_subclasses():
        rank = args[0].dim()
    if func in (_T.transpose, torch.transpose):
        last = ({-1, -2}, {-1, rank - 2}, {rank - 1, -2}, {rank - 1, rank - 2})
        return rank in (2, 3) and set(args[1:]) in last
    return rank == 2 or (rank == 3 and func not in _OF_MATRICES)


class Slot(NamedTuple):
    """A place where a module holds a parameter."""

    module: nn.Module
    path: str
    attribute: str

    @property
    def weight(self) -> Any:
        return parameter_table(self.module)[self.attribute]

    @property
    def key(self) -> str:
        """In the model's state_dict."""
        return f"{self.path}.{self.attribute}".lstrip(".")

    @property
    def name(self) -> str:
        return self.path if self.attribute == "weight" and self.path else self.key

    @property
    def row_name(self) -> str:
        """In reports, where the matrices of a recurrent module count as one layer."""
        return self.path if isinstance(self.module, nn.RNNBase | nn.RNNCellBase) and self.path else self.name

    @property
    def quantizer(self) -> Any:
        """None if it has none, or shares its weight with a slot that has."""
        return getattr(self.module, self.attribute + SUFFIX, None)


def slots_in(model: nn.Module) -> Iterator[Slot]:
    for path, module in model.named_modules():
        if not isinstance(module, Quantizer):
            yield from (
                Slot(module, path, name) for name, p in parameter_table(module).items() if p is not None
            )


def quantizers_in(model: nn.Module) -> list[Quantizer]:
    return [module for module in model.modules() if isinstance(module, Quantizer)]
