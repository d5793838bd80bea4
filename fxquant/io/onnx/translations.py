"""Ops left to torch that torch.onnx would write wrongly, or in a form that some runtime misreads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import opset21

from fxquant.program.onnx.attention import additive, attention, for_each_head
from fxquant.program.onnx.nodes import BOOL, FLOAT, ExportError
from fxquant.program.onnx.padding import padded
from fxquant.program.onnx.windows import average_pool, counted_padding, indexed_max_pool, max_pool_operands
from fxquant.program.shapes import Window

aten = torch.ops.aten
opset: Any = opset21
"""Under torch.onnx its ops also take Python's numbers and lists, which their annotations do not say."""
Lengths = int | Sequence[int]


def translations() -> dict[Any, Callable[..., Any]]:
    """torch.onnx's `custom_translation_table`. The functions' parameters are those of the operators."""
    table: dict[Any, Callable[..., Any]] = {
        aten.pad.default: _pad,
        aten.constant_pad_nd.default: _constant_pad,
        aten.scaled_dot_product_attention.default: _attention,
    }
    for rank in (1, 2, 3):
        table[getattr(aten, f"max_pool{rank}d").default] = _max_pool(rank, with_indices=False)
        table[getattr(aten, f"max_pool{rank}d_with_indices").default] = _max_pool(rank, with_indices=True)
        table[getattr(aten, f"avg_pool{rank}d").default] = _avg_pool(rank)
    return table


def _op(op: str, *inputs: Any, **attributes: Any) -> Any:
    values = (opset.Constant(value_ints=x) if _is_lengths(x) else x for x in inputs)
    return getattr(opset, op)(*values, **attributes)


def _is_lengths(x: Any) -> bool:
    return isinstance(x, list) and all(isinstance(n, int) for n in x)


def _pad(self: Any, given: Any = None, mode: str = "constant", value: float | None = None) -> Any:
    """`given` is the operator's `pad`. Under that name torch 2.10 checks its type, and fails on computed amounts."""
    amounts = [n if isinstance(n, int) else opset.Reshape(n, [1]) for n in given]
    pairs = list(zip(amounts[0::2], amounts[1::2], strict=True))[::-1]
    fill = None if value is None or mode != "constant" else opset.CastLike(value, self)
    return padded(_op, self, len(self.shape), pairs, mode, fill)


def _constant_pad(self: Any, given: Any = None, value: float = 0.0) -> Any:
    return _pad(self, given, "constant", value)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    q, k, v = (opset.Cast(x, to=FLOAT) for x in (query, key, value))
    if enable_gqa:
        k, v = (
            x if given.shape[-3] == query.shape[-3] else for_each_head(_op, x, query)
            for x, given in ((k, key), (v, value))
        )
    mask = attn_mask
    if mask is not None:
        mask = additive(_op, mask) if mask.dtype == BOOL else opset.Cast(mask, to=FLOAT)
    return opset.CastLike(attention(_op, q, k, v, len(key.shape), scale, mask, is_causal), query)


def _window(
    rank: int, kernel: Lengths, stride: Lengths, padding: Lengths, dilation: Lengths, ceil_mode: bool
) -> Window:
    def per_axis(given: Lengths) -> tuple[int, ...]:
        lengths = tuple(given) if isinstance(given, Sequence) else (given,)
        if not all(isinstance(n, int) for n in lengths):
            raise ExportError("An ONNX pool's window cannot depend on the input's size")
        return lengths * (rank // len(lengths))

    kernel, stride, padding, dilation = map(per_axis, (kernel, stride or kernel, padding, dilation))
    return Window(kernel, stride, padding, dilation, ceil_mode)


def _with_batch(x: Any, rank: int, pool: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
    if len(x.shape) == rank + 2:
        return pool(x)
    return [opset.Squeeze(y, [0]) for y in pool(opset.Unsqueeze(x, [0]))]


def _max_pool(rank: int, with_indices: bool) -> Callable[..., Any]:
    def pool(window: Window, x: Any) -> Sequence[Any]:
        if with_indices:
            return indexed_max_pool(_op, opset.MaxPool, x, window)
        source, attributes = max_pool_operands(_op, x, window)
        return opset.MaxPool(source, **attributes)[:1]

    def max_pool(
        self: Any,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
        ceil_mode: bool = False,
    ) -> Any:
        window = _window(rank, kernel_size, stride, padding, dilation, ceil_mode)
        results = _with_batch(self, rank, functools.partial(pool, window))
        return tuple(results) if with_indices else results[0]

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Any]:
    def avg_pool(
        self: Any,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        window = _window(rank, kernel_size, stride, padding, 1, ceil_mode)
        zeros = counted_padding(window, count_include_pad, divisor_override)
        return _with_batch(self, rank, lambda x: [average_pool(_op, x, window, zeros, divisor_override)])[0]

    return avg_pool
