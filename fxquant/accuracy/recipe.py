"""The accurate recipe: every pass, in the order that lets each build on the last."""

from fxquant.accuracy.compensation import compensate_rounding
from fxquant.accuracy.input_passes import equalise_channels, search_ranges, smooth_activations
from fxquant.accuracy.refinement import Refinement

COMPENSATED_SHARE = 0.4
"""About what compensated rounding leaves of the power of a weight's error."""


def refine(refinement: Refinement) -> None:
    with refinement.expecting_weight_errors_at(COMPENSATED_SHARE):
        equalise_channels(refinement)
        smooth_activations(refinement)
    compensate_rounding(refinement)
    search_ranges(refinement)
