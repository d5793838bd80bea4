"""Scaled dot-product attention."""

import math
from typing import Any

import torch

from fxquant.program.onnx.nodes import FLOAT, Op

_LOWEST = torch.finfo(torch.float32).min


def attention(
    op: Op, query: Any, key: Any, value: Any, key_rank: int, scale: float | None, mask: Any, causal: bool
) -> Any:
    """Of float32 values. `mask` is None, or is added to the scores."""
    factor = op("Pow", op("Cast", _length(op, query, -1), to=FLOAT), -0.5) if scale is None else float(scale)
    order = [*range(key_rank - 2), key_rank - 1, key_rank - 2]
    scores = op("Mul", op("MatMul", query, op("Transpose", key, perm=order)), factor)
    may_hide_rows = mask is not None
    if causal:
        rows, columns = (op("Range", 0, _length(op, x, -2), 1) for x in (query, key))
        is_past = op("LessOrEqual", columns, op("Unsqueeze", rows, [1]))
        mask = op("Where", is_past, 0.0 if mask is None else mask, -math.inf)
    if not may_hide_rows:
        return _weighted(op, scores, mask, value)
    # torch gives zeros for a query that may see no key, where Softmax gives NaN. The hidden keys are counted
    # because OpenVINO's maximum of infinities is finite, and no NaN is made because its Where can pass one on.
    hidden = op("Cast", op("Less", mask, [_LOWEST]), to=FLOAT)
    sees_none = op("Greater", op("ReduceMin", hidden, [-1]), 0.5)
    return op("Where", sees_none, 0.0, _weighted(op, scores, op("Where", sees_none, 0.0, mask), value))


def additive(op: Op, allowed: Any) -> Any:
    return op("Where", allowed, 0.0, -math.inf)


def for_each_head(op: Op, shared: Any, query: Any) -> Any:
    """Keys or values with each head repeated for the neighbouring query heads that share it."""
    heads = _length(op, query, -3)
    group = op("Div", heads, _length(op, shared, -3))
    return op("Gather", shared, op("Div", op("Range", 0, heads, 1), group), axis=-3)


def _weighted(op: Op, scores: Any, mask: Any, value: Any) -> Any:
    return op("MatMul", op("Softmax", scores if mask is None else op("Add", scores, mask), axis=-1), value)


def _length(op: Op, x: Any, axis: int) -> Any:
    return op("Gather", op("Shape", x), axis)
