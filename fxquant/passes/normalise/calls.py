"""Brings a captured graph into the one form that planning expects. The results don't change."""

import contextlib
from collections import Counter

from torch import nn
from torch.fx import Node

from fxquant.core.torch_private.graphs import shallow_module_copy
from fxquant.graph import edits
from fxquant.graph.facts import facts, record
from fxquant.graph.model import Model
from fxquant.graph.registry import calls_of, recognise
from fxquant.ops.base import KernelOp
from fxquant.ops.builder import Unsupported
from fxquant.ops.layer import LayerOp, layer_call
from fxquant.passes.normalise.activations import name_activations
from fxquant.passes.normalise.attention import name_attention
from fxquant.passes.normalise.norms import name_rms_norms


def update_layer_settings(model: Model) -> None:
    for call in calls_of(model.graph, LayerOp):
        if call.module is not None:
            call.op.update_settings(layer_call(call.node).module)


def simplify_ops(model: Model) -> None:
    """Let each op rewrite its own calls. Needs marked effects and recorded tensors."""
    edits.remove_dead_nodes(model.graph)
    name_activations(model)
    name_rms_norms(model)
    for node in model.graph.nodes:
        if (call := recognise(node)) and isinstance(call.op, KernelOp):
            call.op.normalise(call)
    name_attention(model)


def give_layers_modules(model: Model) -> None:
    """Make each layer call with constant weights a module of its own, so that editing one spares the others.

    Shared and tied layers go on sharing their parameters until a pass replaces them.
    """
    pending: list[tuple[Node, nn.Module, Node, str]] = []
    called: set[object] = set()
    calls = [call for call in calls_of(model.graph, LayerOp) if not edits.is_constant(call["input"])]
    per_scope = Counter(origin.path for call in calls if (origin := facts(call.node).origin))
    copies = []
    for call in calls:
        if call.module is None:
            with contextlib.suppress(Unsupported):  # planning reports the reason
                module, source = call.op.to_module(call)
                pending.append((call.node, module, source, _name_layer(call.node, per_scope)))
        elif call.node.target in called:
            copies.append(call)
        called.add(call.node.target)
    # The weights' old paths are freed first, because the new module usually wants their parent's.
    for node, _, source, _ in pending:
        weights = node.all_input_nodes
        node.args, node.kwargs = (source,), {}
        for weight in weights:
            edits.remove_if_unused(weight)
    paths = edits.PathChooser.around(model.graph)
    for node, module, _, wanted in pending:
        edits.set_attribute(model, path := paths.choose(wanted), module)
        edits.respell(node, "call_module", path, *node.args)
    for call in copies:
        own = shallow_module_copy(layer_call(call.node).module)
        call.node.target = paths.choose(str(call.node.target))
        edits.set_attribute(model, call.node.target, own)


def _name_layer(node: Node, per_scope: Counter[str]) -> str:
    """A functional layer that is its module's only one takes that module's name. Returns a path for it."""
    origin = facts(node).origin
    if origin is None:
        return node.name
    if origin.path and per_scope[origin.path] == 1:
        record(node, name=origin.path)
        return origin.path
    return origin.name.replace(":", ".")
