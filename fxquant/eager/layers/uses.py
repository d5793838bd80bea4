"""The calls of torch's functions that make a weight a layer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F

from fxquant.core.padding import same_padding
from fxquant.ops.base import one_per_axis

Kind = Literal["linear", "conv", "conv_transpose", "embedding", "recurrent", "stacked_linear"]


class Form(NamedTuple):
    """What decides which of a weight's elements make one output channel."""

    kind: Kind
    flipped: bool = False
    """A linear's matrix is (inputs, outputs), as in `x @ weight`."""
    groups: int = 1
    axes: tuple[int, ...] = ()
    """Those of a stacked weight's groups, outputs and inputs."""

    @property
    def is_weighted(self) -> bool:
        """Whether a `Weighted` step takes its products. Their inputs are not observed, so it is never static."""
        return self.kind in ("recurrent", "stacked_linear")

    def transposed(self) -> "Form":
        """That of the same weight with its last two axes swapped."""
        if self.axes:
            return self._replace(axes=tuple((0, 2, 1)[axis] for axis in self.axes))
        return self._replace(flipped=not self.flipped)

    def layout(self, weight: torch.Tensor) -> torch.Tensor:
        """As torch's own layer would hold `weight`. A stack becomes one matrix, group after group."""
        if self.axes:
            return weight.permute(self.axes).flatten(0, 1)
        return weight.t() if self.flipped else weight

    def restored(self, layout: torch.Tensor) -> torch.Tensor:
        """The inverse of `layout`."""
        if self.axes:
            return layout.unflatten(0, (self.groups, -1)).movedim((0, 1, 2), self.axes)
        return layout.t() if self.flipped else layout


class Geometry(NamedTuple):
    stride: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    """Before and after each axis."""
    dilation: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()


class Use(NamedTuple):
    x: torch.Tensor
    weight: Any
    bias: Any
    """Whatever is added to the product, or None."""
    form: Form
    geometry: Geometry = Geometry()


LINEAR, _FLIPPED, EMBEDDING = Form("linear"), Form("linear", flipped=True), Form("embedding")
RECURRENT = Form("recurrent")
"""Each matrix of a recurrent layer is a layer of its own, and a call takes them together."""


def _linear(input: Any, weight: Any, bias: Any = None) -> Use | None:
    return Use(input, weight, bias, LINEAR) if weight.dim() == 2 else None


def _matmul(input: Any, other: Any) -> Use | None:
    return Use(input, other, None, _FLIPPED) if other.dim() == 2 else None


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Use | None:
    return (
        Use(mat1, mat2, input, _FLIPPED)
        if beta == 1 and alpha == 1 and mat1.dim() == mat2.dim() == 2
        else None
    )


def _mm(input: Any, mat2: Any) -> Use | None:
    return _addmm(None, input, mat2)


def _conv(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Use | None:
    stride, dilation = _whole(stride, rank), _whole(dilation, rank)
    if not isinstance(padding, str):
        pairs = tuple((n, n) for n in _whole(padding, rank))
    elif padding == "valid":
        pairs = ((0, 0),) * rank
    elif padding == "same" and set(stride) == {1}:
        pairs = tuple(
            same_padding(k, d, 1, 0, "same") for k, d in zip(weight.shape[2:], dilation, strict=True)
        )
    else:
        return None
    use = Use(input, weight, bias, Form("conv", groups=int(groups)), Geometry(stride, pairs, dilation))
    return use if weight.dim() == rank + 2 else None


def _conv_transpose(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Use | None:
    use = _conv(rank, input, weight, bias, stride, _whole(padding, rank), dilation, groups)
    return use and use._replace(
        form=use.form._replace(kind="conv_transpose"),
        geometry=use.geometry._replace(output_padding=_whole(output_padding, rank)),
    )


def _embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Use | None:
    return Use(input, weight, None, EMBEDDING) if max_norm is None and weight.dim() == 2 else None


def _whole(setting: Any, rank: int) -> tuple[int, ...]:
    numbers = tuple(map(int, one_per_axis(setting, rank)))
    if len(numbers) != rank or min(numbers) < 0:
        raise ValueError(setting)
    return numbers


_READERS: dict[Any, Callable[..., Use | None]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    **dict.fromkeys((torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mm, torch.Tensor.mm), _mm),
    **dict.fromkeys((torch.addmm, torch.Tensor.addmm), _addmm),
    **{getattr(F, f"conv{rank}d"): functools.partial(_conv, rank) for rank in (1, 2, 3)},
    **{getattr(F, f"conv_transpose{rank}d"): functools.partial(_conv_transpose, rank) for rank in (1, 2, 3)},
}


def use_in(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Use | None:
    """None for any other call, and for arguments that torch itself should take or refuse."""
    reader = _READERS.get(function)
    try:
        return None if reader is None else reader(*args, **kwargs)
    except (AttributeError, TypeError, ValueError):
        return None


def in_float(use: Use, weight: torch.Tensor) -> torch.Tensor:
    """The same product by torch, with another weight of the shape of `use.weight`."""
    x, (kind, flipped, groups, _), (stride, padding, dilation, extra) = use.x, use.form, use.geometry
    if kind == "embedding":
        return F.embedding(x, weight)
    if kind == "linear":
        y = F.linear(x, weight.t() if flipped else weight)
        return y if use.bias is None else y + use.bias.to(y.dtype)
    before, convolve = [n for n, _ in padding], getattr(F, f"{kind}{len(stride)}d")
    if kind == "conv_transpose":
        return convolve(x, weight, use.bias, stride, before, extra, groups, dilation)
    is_even = all(first == last for first, last in padding)
    return convolve(x, weight, use.bias, stride, before if is_even else "same", dilation, groups)
