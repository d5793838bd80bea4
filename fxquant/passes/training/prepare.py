"""Prepares a model for quantization-aware training.

The eval graph is planned as for calibration, and is the one that will be converted. `qat_graphs` adds the
graphs for other modes.
"""

from dataclasses import replace

from torch import nn

from fxquant.capture import Captured
from fxquant.config.qat import get_default_qat_qconfig
from fxquant.config.scheme import Scheme
from fxquant.graph.edits import set_attribute, target_of
from fxquant.graph.facts import facts, name_of, record
from fxquant.graph.matcher import match_chain
from fxquant.graph.meta import TRAINS
from fxquant.graph.model import Model
from fxquant.graph.registry import Call
from fxquant.nn.qat import FunctionalNorm, TrainingLayer
from fxquant.nn.rounding import DynamicRounding
from fxquant.observers.fake_quant import FakeQuantSite, fake_quantizer, row_fake_quantizer
from fxquant.ops.layer import LayerCall, layer_call
from fxquant.passes.normalise.fold_batch_norm import remove_norm
from fxquant.passes.planning.coverage import PreparedCoverage
from fxquant.passes.planning.float_layers import warn_of_float_layers
from fxquant.passes.planning.insert_observers import insert_observers
from fxquant.passes.planning.patterns import NORM
from fxquant.passes.planning.plan import make_plan
from fxquant.passes.planning.points import Point
from fxquant.passes.planning.rules import Rules
from fxquant.passes.prepare import normalise
from fxquant.passes.training.weighted import insert_weight_roundings

NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")


def prepare_for_training(captured: Captured, rules: Rules, fingerprint: str) -> Model:
    """The eval graph, with training layers and fake quantizers in it."""
    model, schemes = normalise(captured, rules)
    captured.record_tensors()
    model = model.compacted()
    trainable = {id(scheme): scheme and for_training(scheme) for scheme in schemes.values()}
    schemes = {name: trainable[id(scheme)] for name, scheme in schemes.items()}
    quantized = make_plan(model, schemes).groups
    layers = [layer_call(node) for node in model.graph.nodes if node.name in quantized]
    norms = {call.node: _take_norm(call) for call in layers}
    model = model.compacted()
    plan = make_plan(model, schemes)
    warn_of_float_layers(model, plan, schemes, rules)
    PreparedCoverage.note(model, schemes)
    # Values that no layer needs rounded stay float: there are no statistics yet to say that rounding is safe.
    plan = replace(plan, points=tuple(point for point in plan.points if point.layers))
    insert_weight_roundings(model, plan.tables)
    insert_observers(model, plan, fingerprint, _fake_quant_site)
    for call in layers:
        layer = _training_layer(call, plan.groups[call.node.name].scheme, norms[call.node])
        set_attribute(model, str(call.node.target), layer)
    TRAINS.set(model, True)
    return model


def _fake_quant_site(point: Point) -> FakeQuantSite:
    assert point.scheme.activation is not None
    return FakeQuantSite(point.name, fake_quantizer(point.scheme.activation))


def for_training(scheme: Scheme) -> Scheme:
    """The defaults for calibration stand for the defaults for training."""
    if not scheme.tunable:
        return scheme
    if scheme.mode not in ("auto", "static"):
        return replace(scheme, activation=None, tunable=False)
    qconfig = get_default_qat_qconfig(weight_bits=scheme.weight_bits or 8)
    return replace(scheme, mode="static", activation=qconfig.activation, weight=qconfig.weight, tunable=False)


def _take_norm(layer: LayerCall) -> nn.Module | None:
    """Remove the batch norm after `layer` from the graph, and return it as a module."""
    norm = match_chain(layer, [NORM]).links.get(NORM.capture)
    if norm is None:
        return None
    if (module := norm.module or _norm_module(norm)) is not None:
        record(layer.node, folded=(name_of(norm.node),))
        remove_norm(norm.node, layer.node)
    return module


def _norm_module(norm: Call) -> nn.Module | None:
    if any(norm[name] is not None and norm[name].op != "get_attr" for name in NORM_TENSORS):
        return None
    tensors = {name: None if norm[name] is None else target_of(norm[name]) for name in NORM_TENSORS}
    origin = facts(norm.node).origin
    return FunctionalNorm(tensors, norm["eps"], norm["momentum"], origin.path if origin else "")


def _training_layer(call: LayerCall, scheme: Scheme, norm: nn.Module | None) -> TrainingLayer:
    op, module = call.op, call.module
    weight = row_fake_quantizer(scheme.weight).to(module.weight.device)
    is_dynamic = scheme.mode == "dynamic"
    dynamic = DynamicRounding(op.channel_axis(module), scheme.input_qmax) if is_dynamic else None
    layer = TrainingLayer(module, op.transposed_groups(module), weight, norm, dynamic)
    layer.rounded_weight()  # gives the per-channel buffers their shapes before DDP or a checkpoint sees them
    return layer
