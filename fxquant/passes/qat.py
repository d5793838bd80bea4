"""Prepares a model for quantization-aware training.

The model is captured twice, since dropout and `if self.training` give each mode its own graph. The eval graph
is planned as for calibration, and the training graph then calls the same layers and fake quantizers.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx import Node

from fxquant.capture import Captured
from fxquant.config.qat import get_default_qat_qconfig
from fxquant.config.scheme import Scheme
from fxquant.core.errors import CaptureError
from fxquant.graph.edits import PathChooser, bypass, module_of, remove_if_unused, set_attribute, target_of
from fxquant.graph.facts import facts, name_of, record
from fxquant.graph.frozen import FrozenGraph
from fxquant.graph.matcher import match_chain
from fxquant.graph.model import Model
from fxquant.graph.registry import Call, calls_of, recognise
from fxquant.nn.qat import FunctionalNorm, TrainingLayer
from fxquant.nn.rounding import DynamicRounding
from fxquant.observers.fake_quant import FakeQuantSite, fake_quantizer
from fxquant.ops.layer import LayerOp
from fxquant.ops.norms import BatchNorm
from fxquant.passes.insert_observers import insert_observers, interpose
from fxquant.passes.patterns import NORM
from fxquant.passes.plan import make_plan
from fxquant.passes.points import Point
from fxquant.passes.prepare import normalise
from fxquant.passes.rules import Rules


def prepare_for_training(captured: Captured, rules: Rules, fingerprint: str) -> Model:
    """The eval graph, with training layers and fake quantizers in it."""
    model, schemes = normalise(captured, rules)
    captured.record_tensors()
    model = model.compacted()
    trainable = {id(scheme): scheme and _for_training(scheme) for scheme in schemes.values()}
    schemes = {name: trainable[id(scheme)] for name, scheme in schemes.items()}
    quantized = make_plan(model, schemes).groups
    layers = [call for call in calls_of(model.graph, LayerOp) if call.node.name in quantized]
    norms = {call.node: _take_norm(call) for call in layers}
    model = model.compacted()
    plan = make_plan(model, schemes)
    # Values that no layer needs rounded stay float: there are no statistics yet to say that rounding is safe.
    plan = replace(plan, points=tuple(point for point in plan.points if point.layers))
    insert_observers(model, plan, fingerprint, _fake_quant_site)
    for call in layers:
        layer = _training_layer(call, plan.groups[call.node.name].scheme, norms[call.node])
        set_attribute(model, str(call.node.target), layer)
    model.meta["trains"] = True
    return model


def _fake_quant_site(point: Point) -> FakeQuantSite:
    assert point.scheme.activation is not None
    return FakeQuantSite(point.name, fake_quantizer(point.scheme.activation))


def _for_training(scheme: Scheme) -> Scheme:
    """The defaults for calibration stand for the defaults for training."""
    if not scheme.tunable:
        return scheme
    if scheme.mode not in ("auto", "static"):
        return replace(scheme, tunable=False)
    qconfig = get_default_qat_qconfig(weight_bits=scheme.weight_bits or 8)
    return replace(scheme, mode="static", activation=qconfig.activation, weight=qconfig.weight, tunable=False)


def _take_norm(layer: Call) -> nn.Module | None:
    """Remove the batch norm after `layer` from the graph, and return it as a module."""
    norm = match_chain(layer, [NORM]).links.get(NORM.capture)
    if norm is None:
        return None
    if (module := norm.module or _norm_module(norm)) is not None:
        record(layer.node, folded=(name_of(norm.node),))
        _remove_norm(norm.node, layer.node)
    return module


def _norm_module(norm: Call) -> nn.Module | None:
    names = ("running_mean", "running_var", "weight", "bias")
    if any(norm[name] is not None and norm[name].op != "get_attr" for name in names):
        return None
    tensors = {name: None if norm[name] is None else target_of(norm[name]) for name in names}
    return FunctionalNorm(tensors, norm["eps"], norm["momentum"])


def _remove_norm(norm: Node, layer: Node) -> None:
    statistics = [node for node in norm.all_input_nodes if node is not layer]
    bypass(norm, layer)
    for node in statistics:
        remove_if_unused(node)


def _training_layer(call: Call, scheme: Scheme, norm: nn.Module | None) -> TrainingLayer:
    op, module = call.op, call.module
    weight = fake_quantizer(scheme.weight).to(module.weight.device)
    for part in weight.modules():  # weights are rounded as rows, one per output channel
        if hasattr(part, "ch_axis"):
            part.ch_axis = 0
    dynamic = (
        DynamicRounding(op.channel_axis(module), scheme.input_qmax) if scheme.mode == "dynamic" else None
    )
    layer = TrainingLayer(module, op.transposed_groups(module), weight, norm, dynamic)
    layer.rounded_weight()  # gives the per-channel buffers their shapes before DDP or a checkpoint sees them
    return layer


def add_training_graph(model: Model, captured: Captured) -> None:
    """Make `model` run the graph in `captured`, a capture of the same modules, while it is in train mode."""
    other, _ = normalise(captured, None)
    layers = {name_of(node): node for node in model.graph.nodes if _is_layer(node)}
    nodes = [call.node for call in calls_of(other.graph, LayerOp)]
    twins = {node: layers[name_of(node)] for node in nodes if name_of(node) in layers}
    for node, twin in twins.items():
        if facts(twin).folded:
            _remove_same_norm(node, twin)
    _move_attributes(other, model, twins)
    by_name = {name_of(node): node for node in other.graph.nodes}
    for site in [node for node in model.graph.nodes if isinstance(module_of(node), FakeQuantSite)]:
        readers = [by_name[name_of(user)] for user in site.users if name_of(user) in by_name]
        for value in dict.fromkeys(reader.all_input_nodes[0] for reader in readers if reader in twins):
            sharing = [reader for reader in readers if value in reader.all_input_nodes]
            interpose(other.graph, str(site.target), name_of(site), value, sharing)
    model.meta["training_graph"] = FrozenGraph.of(other.graph)


def _is_layer(node: Node) -> bool:
    call = recognise(node)
    return isinstance(module_of(node), TrainingLayer) or bool(
        call and call.module and isinstance(call.op, LayerOp)
    )


def _remove_same_norm(layer: Node, twin: Node) -> None:
    norms = [recognise(user) for user in layer.users]
    if len(norms) != 1 or norms[0] is None or not isinstance(norms[0].op, BatchNorm):
        raise CaptureError(f"{name_of(layer)} is followed by its batch norm alone only in eval mode")
    bn = target_of(twin).bn
    if isinstance(bn, FunctionalNorm):
        bn.learns_statistics = norms[0]["training"] is True
    _remove_norm(norms[0].node, layer)


def _move_attributes(other: Model, model: Model, twins: Mapping[Node, Any]) -> None:
    """Let `other`'s graph name attributes of `model`, which gets those that only training uses."""
    named = ("call_module", "get_attr")
    known = {id(target_of(node)): node.target for node in model.graph.nodes if node.op in named}
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        known.setdefault(id(tensor), path)
    folder, names = PathChooser.around(model.graph).choose("training_only"), PathChooser()
    for node in other.graph.nodes:
        if node in twins:
            node.target = twins[node].target
        elif node.op in named:
            value = target_of(node)
            if id(value) not in known:
                known[id(value)] = f"{folder}.{names.choose(str(node.target))}"
                set_attribute(model, known[id(value)], value)
            node.target = known[id(value)]
