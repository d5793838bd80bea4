"""What conversion settles from the statistics, as data."""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from fxquant.core.qparams import ActivationQParams, WeightQParams
from fxquant.graph.meta import Meta
from fxquant.passes.planning.points import Point


@dataclass(frozen=True)
class LayerChoice:
    mode: Literal["static", "dynamic", "weight_only", "float"]
    reason: str | None = None
    input_gain: torch.Tensor | None = None
    """A factor per input channel that is applied before rounding, and divided out of the weight."""
    input_mean: torch.Tensor | None = None
    """The mean of what each column of the weight multiplies, as (groups, columns), for bias correction.

    A conv that has one is also rounded in balance, unless `rounded` says otherwise.
    """
    rounded: tuple[torch.Tensor | None, WeightQParams] | None = None
    """The int8 rows and their grid, where they are not simply the nearest to the weight over the gain."""
    refined_by: tuple[str, ...] = ()
    """The steps of the accurate recipe that were kept."""


KEPT_IN_FLOAT = LayerChoice("float", "its config at conversion is None")


@dataclass(frozen=True)
class RoundingChoice:
    point: Point
    qparams: ActivationQParams | None
    """None if the model was never calibrated."""
    readers: tuple[str, ...]
    gain: torch.Tensor | None = None


@dataclass
class Decisions:
    """Keyed by the graph's node names, except `roundings`, which is keyed by the points' names."""

    layers: dict[str, LayerChoice] = field(default_factory=dict)
    roundings: dict[str, RoundingChoice] = field(default_factory=dict)
    headroom: dict[str, float] = field(default_factory=dict)
    """By the points' names too: the factor by which a range may exceed all that was seen."""
    notes: dict[str, str] = field(default_factory=dict)
    unreached: list[str] = field(default_factory=list)
    """The user's names for the layers that stay in float for want of statistics."""
    unreached_dynamic: list[str] = field(default_factory=list)
    """Those that are dynamic for want of them."""

    def with_float_layers(self, names: frozenset[str]) -> "Decisions":
        """A copy in which these layers stay in float."""
        layers = {name: KEPT_IN_FLOAT if name in names else choice for name, choice in self.layers.items()}
        roundings = {
            name: replace(rounding, readers=readers)
            for name, rounding in self.roundings.items()
            if (readers := tuple(reader for reader in rounding.readers if reader not in names))
        }
        return replace(self, layers=layers, roundings=roundings, notes=dict(self.notes))


DECIDED = Meta[Decisions]("decided")
"""Left on a prepared model by the accurate recipe, in place of what conversion would decide."""
