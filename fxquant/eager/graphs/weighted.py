"""Finds the int8 layers behind a captured stand-in's recurrent layers, bags and stacked products."""

from torch.fx import Node

from fxquant.core.errors import CaptureError
from fxquant.eager.graphs.stand_in import StandIn, memory_of
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.int8_weighted import run_together
from fxquant.eager.layers.uses import EMBEDDING
from fxquant.graph.facts import name_of
from fxquant.graph.model import Model
from fxquant.graph.registry import Call, calls_of
from fxquant.ops.builder import Unsupported
from fxquant.ops.weighted import WeightedOp, tensor_at


def weighted_layers(model: Model, stand_in: StandIn) -> dict[Node, list[Int8Layer]]:
    """For each call whose weights are int8, the layer of each."""
    found = {call.node: _layers(call, stand_in) for call in calls_of(model.graph, WeightedOp)}
    return {node: layers for node, layers in found.items() if layers}


def _layers(call: Call[WeightedOp], stand_in: StandIn) -> list[Int8Layer]:
    try:
        call.op.check(call)
    except Unsupported as reason:
        if any(layer.form.is_weighted or layer.form == EMBEDDING for layer in stand_in.layers.values()):
            raise CaptureError(f"{name_of(call.node)} has no kernel: {reason}") from None
        return []
    weights = [tensor_at(call, place).permute(call.op.axes(call)) for place in call.op.weights(call)]
    if not set(map(memory_of, weights)) <= set(map(memory_of, stand_in.tensors.values())):
        raise CaptureError(f"the weight of {name_of(call.node)} is computed")
    layers = [layer for weight in weights if (layer := stand_in.layers.get(memory_of(weight)))]
    # A stand-in's weight lies in memory as its layer's rows do.
    kind = "embedding" if call.op.is_table else call.op.name
    is_alike = all(
        (layer.form.kind, layer.description.shape) == (kind, weight.flatten(0, -2).shape)
        and weight.is_contiguous()
        for layer, weight in zip(layers, weights, strict=False)
    )
    if layers and not (
        is_alike and len(layers) == len(weights) and run_together(layers, call.op.meeting_input(call))
    ):
        raise CaptureError(f"{name_of(call.node)} uses the weight of {layers[0].name} in another way")
    return layers
