"""Folds batch norms into the weights of the layers before them."""

import torch
from torch.fx import Node

from fxquant.core.errors import InputError
from fxquant.core.torch_private.graphs import shallow_module_copy
from fxquant.graph.edits import bypass, constant_value, is_constant, remove_if_unused, set_attribute
from fxquant.graph.facts import facts, is_float32, name_of, record, tensor_of
from fxquant.graph.matcher import match_chain
from fxquant.graph.model import Model
from fxquant.graph.registry import Call, call_of, calls_of
from fxquant.ops.arithmetic import Add, Div, Mul, Sub
from fxquant.ops.layer import LayerCall, LayerOp, layer_call, set_weights
from fxquant.ops.linear import Linear
from fxquant.ops.norms import BatchNorm
from fxquant.passes.normalise.rank_checks import rely_on_ranks
from fxquant.passes.planning.patterns import NORM, residual_of

_LARGEST = 1e4


def fold_batch_norms(model: Model) -> None:
    """Needs each layer call to have a module of its own (`give_layers_modules`)."""
    for first in calls_of(model.graph, LayerOp):
        while first.module is not None:
            layer = layer_call(first.node)
            if norm := match_chain(layer, [NORM]).links.get(NORM.capture):
                _fold(model, layer, norm, *norm.op.scale_and_shift(norm))
            elif found := _spelled_out_norm(layer):
                _fold(model, layer, *found)
            else:
                break


def _spelled_out_norm(layer: LayerCall) -> tuple[Call, torch.Tensor, torch.Tensor] | None:
    """Arithmetic with one constant per channel, as in a frozen batch norm; with its scale and shift."""
    output, users = tensor_of(layer.node), list(layer.node.users)
    call = call_of(users[0], (Add, Sub, Mul, Div)) if len(users) == 1 else None
    if output is None or call is None:
        return None
    other = residual_of(call, layer.node)
    is_in_order = call["input"] is layer.node or isinstance(call.op, Add | Mul)
    if not (is_in_order and call.args.get("alpha", 1) == 1 and is_float32(other) and is_constant(other)):
        return None
    channels, axis = len(layer.op.rows(layer.module)), layer.op.channel_axis(layer.module)
    value = constant_value(other).detach().double()
    if value.numel() != channels or not -axis <= value.dim() <= output.rank or value.shape[axis] != channels:
        return None
    value, ones = value.flatten(), torch.ones_like(value).flatten()
    forms = {Add: (ones, value), Sub: (ones, -value), Mul: (value, 0 * ones), Div: (1 / value, 0 * ones)}
    scale, shift = next(form for op, form in forms.items() if isinstance(call.op, op))
    is_modest = (scale.abs() < _LARGEST).all() and (shift.abs() < _LARGEST).all()  # a mask is not
    return (call, scale, shift) if is_modest else None


def _fold(model: Model, layer: LayerCall, norm: Call, scale: torch.Tensor, shift: torch.Tensor) -> None:
    module, dtype = layer.module, layer.module.weight.dtype
    rows = (layer.op.rows(module) * scale[:, None]).to(dtype)
    bias = shift if module.bias is None else shift + module.bias.detach() * scale
    weight = torch.empty_like(module.weight).copy_(layer.op.weight_from_rows(module, rows))
    folded = set_weights(shallow_module_copy(module), weight, bias.to(dtype))
    set_attribute(model, str(layer.node.target), folded)
    record(layer.node, folded=(*facts(layer.node).folded, name_of(norm.node)))
    if isinstance(layer.op, Linear) and isinstance(norm.op, BatchNorm):
        _insist_on_matrices(layer)
    remove_norm(norm.node, layer.node)


def remove_norm(norm: Node, layer: Node) -> None:
    statistics = [node for node in norm.all_input_nodes if node is not layer]
    bypass(norm, layer)
    for node in statistics:
        remove_if_unused(node)


def _insist_on_matrices(layer: LayerCall) -> None:
    """With a third axis, the norm would run over another one than the linear's outputs."""
    source, graph = layer["input"], layer.node.graph
    if tensor_of(source) is None:
        with graph.inserting_before(layer.node):
            checked = graph.call_function(require_matrix, (source, name_of(layer.node)))
            layer.node.replace_input_with(source, checked)
    else:
        rely_on_ranks([source])


def require_matrix(x: torch.Tensor, layer: str) -> torch.Tensor:
    """Called by graphs that were fused without an example, which would have shown the rank."""
    if x.dim() != 2:
        raise InputError(
            f"{layer}: its batch norm was folded for 2-d inputs, and this one has shape {tuple(x.shape)}. "
            "Use prepare_fx, whose example inputs show which axis the norm runs over."
        )
    return x
