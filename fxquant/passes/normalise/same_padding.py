"""Turns a conv's implicit padding into an `F.pad` node and an unpadded conv."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch.fx import Node, Proxy
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer

from fxquant.core.errors import CaptureError
from fxquant.core.padding import same_padding, same_padding_needs_size
from fxquant.core.torch_private.modules import applied_padding
from fxquant.graph.edits import constant_value, is_constant, respell, set_attribute
from fxquant.graph.facts import inherit, name_of
from fxquant.graph.model import Model
from fxquant.graph.registry import Call, calls_of
from fxquant.ops.base import per_axis
from fxquant.ops.conv import CONVS, Conv
from fxquant.ops.layer import set_weights


def make_padding_explicit(model: Model, *, every_mode: bool = False) -> None:
    """Rewrite "same" and "valid"; with `every_mode`, also numeric padding that is not of zeros."""
    for call in calls_of(model.graph, Conv):
        with model.graph.inserting_before(call.node):
            if call.module is None:
                _rewrite_function(call)
            else:
                _rewrite_module(model, call, every_mode)


def _rewrite_module(model: Model, call: Call, every_mode: bool) -> None:
    conv: Any = call.module
    rule = getattr(conv, "padding_rule", None) or conv.padding
    if type(conv) in CONVS and conv.padding_mode != "zeros" and (every_mode or isinstance(rule, str)):
        amounts = applied_padding(conv) if any(map(any, applied_padding(conv))) else []
    elif rule == "valid":
        amounts = []
    elif isinstance(rule, str):
        amounts = _same(call, conv.kernel_size, conv.dilation, conv.stride, rule)
    elif every_mode and conv.padding_mode != "zeros":
        amounts = [(amount, amount) for amount in conv.padding]
    else:
        return
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    call.node.args, call.node.kwargs = (_pad(call, amounts, mode),), {}
    geometry = conv.kernel_size, conv.stride, 0, conv.dilation, conv.groups
    unpadded = CONVS[len(conv.kernel_size) - 1](conv.in_channels, conv.out_channels, *geometry, device="meta")
    set_weights(unpadded, conv.weight, conv.bias)
    set_attribute(model, str(call.node.target), unpadded.train(conv.training))


def _rewrite_function(call: Call) -> None:
    if not isinstance(call["padding"], str):
        return
    rank, weight, amounts = call["rank"], call["weight"], []
    if call["padding"] == "same":
        if is_constant(weight):
            kernel = constant_value(weight).shape[2:]
        else:
            kernel = [_proxy(weight).size(2 + axis) for axis in range(rank)]
        if not is_constant(call["dilation"]):
            raise CaptureError(
                f'{name_of(call.node)}: padding="same" has a dilation that is computed at run time. '
                "Pass the dilation as plain numbers, or pad with F.pad."
            )
        amounts = _same(call, kernel, per_axis(call, "dilation", rank), (1,) * rank, "same")
    function, padded = getattr(F, f"conv{rank}d"), _pad(call, amounts, "constant")
    geometry = (call["stride"], 0, call["dilation"], call["groups"])
    respell(call.node, "call_function", function, padded, weight, call["bias"], *geometry)


def _proxy(node: Node) -> Proxy:
    return Proxy(node, GraphAppendingTracer(node.graph))


def _same(
    call: Call, kernel: Sequence[Any], dilation: Sequence[Any], stride: Sequence[int], rule: Any
) -> list[tuple[Any, Any]]:
    amounts = []
    for axis, (k, d, s) in enumerate(zip(kernel, dilation, stride, strict=True), start=-len(kernel)):
        size: Any = _proxy(call["input"]).size(axis) if same_padding_needs_size(k, d, s, rule) else 1
        amounts.append(same_padding(k, d, s, size, rule))
    return amounts


def _pad(call: Call, amounts: Sequence[tuple[Any, Any]], mode: str) -> Node:
    """The conv's input, padded by a (before, after) pair per spatial axis."""
    if not amounts:
        return call["input"]
    flat = tuple(amount for pair in reversed(amounts) for amount in pair)
    flat = map_aggregate(flat, lambda amount: amount.node if isinstance(amount, Proxy) else amount)
    pad = call.node.graph.call_function(F.pad, (call["input"], flat), {"mode": mode})
    inherit(pad, call.node, "pad")
    return pad
