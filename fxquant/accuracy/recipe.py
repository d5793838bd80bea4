"""The accurate recipe: it fits to the model's outputs, and keeps what lowers their error on held-out data."""

from collections.abc import Callable, Mapping

import torch

from fxquant.accuracy.compensation import COMPENSATED_SHARE, compensate_for_outputs, compensate_rounding
from fxquant.accuracy.fitted_gains import fit_gains
from fxquant.accuracy.influence import Influence, measure_influence
from fxquant.accuracy.input_passes import equalise_channels, search_ranges, smooth_activations
from fxquant.accuracy.refinement import Refinement
from fxquant.accuracy.widening import widen_inputs

Step = Callable[[Refinement, Mapping[str, Influence]], None]

_CHANCE = 0.97
"""An attempt that leaves more than this share of the error may only have been lucky."""
_CLEAR_GAIN = 0.8
"""An attempt that leaves no more than this share of the error ends the search."""


@torch.no_grad()
def refine(refinement: Refinement) -> None:
    """Each attempt starts from the default's choices, which stay unless one of them does better."""
    replays = refinement.replays()
    layers = {layer.name: layer for layer in refinement.measured_layers()}
    influences = measure_influence(replays, layers, refinement.shown(replays.fitted, "gradients", "batch"))
    fitting: list[Step] = [widen_inputs, fit_gains, compensate_for_outputs]
    attempts: list[list[Step]] = [fitting, fitting[-1:]] if influences else [[_layer_by_layer]]
    start = best = refinement.snapshot()
    least = default = replays.error()
    for steps in attempts:
        for step in steps:
            step(refinement, influences)
        if (error := replays.error()) < min(least, _CHANCE * default):
            best, least = refinement.snapshot(), error
        refinement.restore(start)
        if least <= _CLEAR_GAIN * default:
            break
    refinement.restore(best)


def _layer_by_layer(refinement: Refinement, _: Mapping[str, Influence]) -> None:
    """The passes that judge each layer by its own error, for a model through which no gradient flows."""
    with refinement.expecting_weight_errors_at(COMPENSATED_SHARE):
        equalise_channels(refinement)
        smooth_activations(refinement)
    compensate_rounding(refinement)
    search_ranges(refinement)
