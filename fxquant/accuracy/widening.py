"""Gives 16-bit inputs to the few linears whose input's rounding costs the outputs most for their work."""

from collections.abc import Mapping

from fxquant.accuracy.fitted_gains import rounding_cost
from fxquant.accuracy.influence import Influence
from fxquant.accuracy.refinement import Refinement

_MOST_WORK = 0.06
"""As a share of all multiply-adds. Those take about twice as long in 16 bits."""
_LEAST_RETURN = 2.0
"""A layer's share of the inputs' rounding error has to be so many times its share of the work."""


def widen_inputs(refinement: Refinement, influences: Mapping[str, Influence]) -> None:
    """Only in mode "auto". Layers that share an input or a weight go together."""
    total_work, total_cost, candidates = sum(each.macs for each in influences.values()), 0.0, []
    for inputs in refinement.inputs_by_gain("16-bit inputs"):
        layers = [layer for shared in inputs for layer in shared.layers]
        if all(layer.name in influences for layer in layers):
            cost = sum(rounding_cost(refinement, shared, influences) for shared in inputs)
            total_cost += cost
            if all(layer.scheme.mode == "auto" and influences[layer.name].is_linear for layer in layers):
                candidates.append((cost, sum(influences[layer.name].macs for layer in layers), inputs))
    left = _MOST_WORK * total_work
    for cost, work, inputs in sorted(candidates, key=lambda each: -each[0] / each[1]):
        if work <= left and cost * total_work > _LEAST_RETURN * total_cost * work:
            left -= work
            refinement.widen("16-bit inputs", inputs)
