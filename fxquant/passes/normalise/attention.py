"""Finds attention where it is spelled out: `softmax(query @ key * scale + mask) @ value`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxquant.graph.edits import constant_value, is_constant
from fxquant.graph.facts import is_float32, shape_of, tensor_of
from fxquant.graph.model import Model
from fxquant.graph.registry import Call, call_of, calls_of, recognise
from fxquant.ops.arithmetic import Add, Mul
from fxquant.ops.attention import MaskedFill, Softmax
from fxquant.ops.base import KernelOp
from fxquant.ops.products import Product, is_plain
from fxquant.ops.rewriting import rewrite
from fxquant.ops.views import Copy, Transpose
from fxquant.passes.normalise.rank_checks import rely_on_ranks


@dataclass(frozen=True)
class _Scores:
    product: Call
    scale: float
    mask: Node | None
    """A float tensor that is added, or a bool one that hides what is True."""


def name_attention(model: Model) -> None:
    """Needs the ops to be normalised, so that a division by a number is a product."""
    masks: dict[Node, Node] = {}
    for product in calls_of(model.graph, Product):
        if scores := _scores_behind(product):
            _rewrite(product, scores, masks)


def _scores_behind(product: Call) -> _Scores | None:
    softmax = _private(product["input"], Softmax)
    if softmax is None or not is_plain(product) or product["added"] is not None:
        return None
    if not (is_float32(softmax["input"]) and is_float32(product["other"])):
        return None
    shape, scores = shape_of(softmax["input"]), _taken_apart(softmax["input"])
    if scores is None or len(shape) < 3 or softmax["dim"] not in (-1, len(shape) - 1):
        return None
    operands = (scores.product["input"], scores.product["other"], product["other"])
    is_unbroadcast = shape_of(scores.product.node) == shape
    has_one_rank = all(len(shape_of(operand)) == len(shape) for operand in operands)
    has_rows = scores.mask is None or len(shape_of(scores.mask)) >= 2
    return scores if is_unbroadcast and has_one_rank and has_rows else None


def _taken_apart(scores: Node) -> _Scores | None:
    mask = None
    scale: Any = 1.0
    if (fill := _private(scores, MaskedFill)) and fill["value"] == -math.inf:
        scores, mask = fill["input"], fill["mask"]
    elif (add := _private(scores, Add)) and add["alpha"] == 1 and is_float32(add["other"]):
        scores, mask = add["input"], add["other"]
    if scaling := _private(scores, Mul):
        scores, scale = sorted((scaling["input"], scaling["other"]), key=lambda x: not isinstance(x, Node))
        scale = constant_value(scale) if is_constant(scale) and not tensor_of(scale) else None
    product = _private(scores, Product)
    if product is None or not is_plain(product) or not isinstance(scale, int | float) or not scale > 0:
        return None
    if product["added"] is None:
        return _Scores(product, scale, mask)
    return _Scores(product, scale, product["added"]) if mask is None and scale == 1 else None


def _private(value: Any, op: type[KernelOp]) -> Call | None:
    """The call behind `value`, looking through copies, if it is an `op` whose result has no other use."""
    while isinstance(value, Node) and len(value.users) == 1 and (call := recognise(value)):
        if isinstance(call.op, op):
            return call
        if not (isinstance(call.op, Copy) and is_float32(call["input"])):
            break
        value = call["input"]
    return None


def _rewrite(product: Call, scores: _Scores, masks: dict[Node, Node]) -> None:
    """`masks` holds what each mask so far was turned into. Layers usually share one."""

    def attention(query: Any, columns: Any, key: Any, value: Any, mask: Any) -> Any:
        if scores.mask is not None and scores.mask not in masks:
            mask = _spoiling_empty_rows(mask, is_float32(scores.mask))
            masks[scores.mask] = mask.node
        key = columns.transpose(-2, -1) if key is None else key
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scores.scale)

    query, columns = scores.product["input"], scores.product["other"]
    mask = None if scores.mask is None else masks.get(scores.mask, scores.mask)
    softmax, swap = _private(product["input"], Softmax), _swap_of_last_axes(columns)
    axes = (softmax and softmax["dim"], *((swap["dim0"], swap["dim1"]) if swap else ()))
    rely_on_ranks([query, columns] if any(axis not in (-1, -2) for axis in axes) else [])
    rewrite(product.node, attention, query, columns, swap and swap["input"], product["other"], mask)


def _spoiling_empty_rows(mask: Any, is_float: bool) -> Any:
    """Softmax gives NaN for a row that hides everything, and attention zeros, unless the row holds NaN."""
    if is_float:
        return torch.where((mask == -math.inf).all(-1, keepdim=True), math.nan, mask)
    return torch.where(mask.all(-1, keepdim=True), math.nan, torch.where(mask, -math.inf, 0.0))


def _swap_of_last_axes(node: Node) -> Call | None:
    call, rank = call_of(node, Transpose), len(shape_of(node))
    if call is None or call.node.all_input_nodes != [call["input"]]:
        return None
    return call if {call["dim0"] % rank, call["dim1"] % rank} == {rank - 2, rank - 1} else None
