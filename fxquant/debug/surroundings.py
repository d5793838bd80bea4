"""The float layers around a model's converted parts. No graph holds them, so their inputs' sizes are unknown."""

import math
from collections.abc import Sequence

from torch import nn

from fxquant.debug.outline import Entry
from fxquant.debug.parts import float_layers_around, graphs_in


def estimated_macs(model: nn.Module, entries: Sequence[Entry]) -> dict[str, int]:
    """Takes each float layer to run once, at as many positions as the nearest converted layer of its kind.

    That is the first of `entries` for a layer that the model lists before its graphs, and else the last.
    """
    layers = [entry for entry in entries if entry.macs and entry.shape]
    modules = dict(model.named_modules())
    paths = list(modules)
    leading = set(paths[: paths.index(next(iter(graphs_in(model))))])
    found = {}
    for path, weights in float_layers_around(model).items():
        nearest_first = layers if path in leading else layers[::-1]
        slides = isinstance(modules[path], nn.RNNBase) or any(weight.dim() > 2 for weight in weights)
        found[path] = _positions(nearest_first, slides) * sum(weight.numel() for weight in weights)
    return found


def _positions(layers: Sequence[Entry], slides: bool) -> int:
    """A linear beside convs alone is taken to follow a global pool."""
    alike = [entry for entry in layers if entry.op.startswith("conv") == slides]
    if not layers:
        return 1
    nearest = (alike or layers)[0]
    shape = nearest.shape or ()
    if not nearest.op.startswith("conv"):
        return math.prod(shape[:-1])
    return shape[0] * (math.prod(shape[2:]) if slides else 1)
