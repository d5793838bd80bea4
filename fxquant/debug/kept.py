"""The layers of a model that keeps its class, for reports. Outside its graphs no flow of data is known."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from torch import nn

from fxquant.debug.parts import float_layers_around
from fxquant.eager.graphs.gate import gate_of
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.marked import Marked, slots_in
from fxquant.eager.layers.watched import Watcher
from fxquant.eager.settings import settings_of
from fxquant.ops.weighted import weighted_mode


@dataclass(frozen=True)
class KeptLayer:
    name: str
    op: str
    mode: str
    kernel: str
    macs: int
    notes: tuple[str, ...]
    own_name: str = ""
    """An int8 layer's, by which graphs know it."""


def kept_layers(model: nn.Module) -> Iterator[KeptLayer]:
    """In the model's order. The matrices of a recurrent layer are joined, and the first stands for them."""
    for _, alike in itertools.groupby(_weights(model), lambda layer: (layer.name, layer.mode)):
        parts = list(alike)
        yield replace(parts[0], macs=sum(part.macs for part in parts))


def _weights(model: nn.Module) -> Iterator[KeptLayer]:
    """A float layer is taken to run at as many positions as the last int8 one of its kind."""
    modules, floats = dict(model.named_modules()), float_layers_around(model)
    reasons = {
        f"{path}.{name}".lstrip("."): reason
        for path, module in modules.items()
        if (settings := settings_of(module))
        for name, reason in settings.float_reasons.items()
    }
    layers = [module.description for module in modules.values() if isinstance(module, Int8Layer)]
    positions = {len(d.shape) > 2: max(d.macs // math.prod(d.shape), 1) for d in reversed(layers)}
    for slot in slots_in(model):
        weight, layer = slot.weight, slot.quantizer
        if isinstance(layer, Int8Layer):
            d, unfused = layer.description, _why_not_fused(modules, slot.path)
            positions[len(d.shape) > 2] = max(d.macs // weight.numel(), 1)
            yield KeptLayer(
                slot.row_name, d.kind, d.label, layer.kernel(), d.macs, (*d.notes, unfused), layer.name
            )
        elif isinstance(layer, Watcher):
            form = seen[0] if (seen := layer.seen()) else layer.expected
            if form is not None and (form.kind != "embedding" or layer.scheme.mode == "weight_only"):
                macs = 0 if form.kind == "embedding" else weight.numel() * layer.positions()
                mode = weighted_mode(layer.scheme) if form.is_weighted else layer.scheme.label
                yield KeptLayer(
                    slot.row_name, form.kind, mode, "", macs, () if seen else ("not yet reached",)
                )
        elif not isinstance(weight, Marked) and any(weight is each for each in floats.get(slot.path, ())):
            reason = reasons.get(slot.name, "no call is known in which it is a layer's weight")
            slides = weight.dim() > 2 or isinstance(slot.module, nn.RNNBase)
            macs = (
                0
                if "never reached" in reason
                else weight.numel() * positions.get(slides, max(positions.values(), default=1))
            )
            yield KeptLayer(slot.row_name, type(slot.module).__name__, "float", "torch", macs, (reason,))


def _why_not_fused(modules: Mapping[str, nn.Module], path: str) -> str:
    """The reason of the innermost module around the layer that has run its own code."""
    around = [path[:end] for end in range(len(path), -1, -1) if path[end : end + 1] in ("", ".") or not end]
    gates = [(outer, gate) for outer in around if (gate := gate_of(modules[outer]))]
    if not gates:
        return "not in a graph"
    outer, gate = next(((outer, gate) for outer, gate in gates if gate.reason), gates[-1])
    return f"not in a graph, as for {outer or 'the model'}: {gate.reason or 'no call has captured one'}"
