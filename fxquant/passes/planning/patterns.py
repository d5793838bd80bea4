"""The pattern that one kernel computes: a layer, then batch norm, a residual add and an activation."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from fxquant.graph.facts import tensor_of
from fxquant.graph.matcher import Link, Match
from fxquant.graph.registry import Call
from fxquant.ops.activations import Activation
from fxquant.ops.arithmetic import Add
from fxquant.ops.base import KernelCall
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.norms import BatchNorm


def refusal(call: KernelCall, attempt: Callable[..., Any] | None = None) -> str | None:
    """Why `call` has no kernel step (or why `attempt(call)` fails), or None."""
    try:
        attempt(call) if attempt else call.op.step(call, StepBuilder(call.node))
    except Unsupported as reason:
        return str(reason)
    return None


def residual_of(add: Call, result: Node) -> Any:
    """What `add` adds to `result`."""
    return add["other"] if add["input"] is result else add["input"]


def _norm_objection(match: Match, norm: Call[BatchNorm]) -> str | None:
    layer, output = match.root, tensor_of(match.last)
    if reason := refusal(norm, norm.op.scale_and_shift):
        return reason
    channels_differ = len(norm.op.scale_and_shift(norm)[0]) != len(layer.op.rows(layer.module))
    if channels_differ or (output and output.rank + layer.op.channel_axis(layer.module) != 1):
        return "it normalises another axis than the layer's channels"
    return None


def _add_objection(match: Match, add: KernelCall) -> str | None:
    residual, output = residual_of(add, match.last), tensor_of(match.last)
    if residual is match.last:
        return "it adds the layer's result to itself"
    info = tensor_of(residual)
    if info is None or output is None or info.shape != output.shape:
        return "its other operand is not a tensor of the same shape"
    return refusal(add)


NORM = Link("norm", BatchNorm, _norm_objection)
RESIDUAL = Link("residual", Add, _add_objection)
ACTIVATION = Link("activation", Activation, lambda match, call: refusal(call))
