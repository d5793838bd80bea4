"""What conversion settles from the statistics, as data."""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from fxquant.config.scheme import Scheme
from fxquant.core.qparams import WORD_MAX, ActivationQParams, WeightQParams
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
    input_rotation: int = 1
    """For a dynamic linear, the size of a rotation after the gain. `rounded` is of the weight that undoes it."""
    wide: bool = False
    """Gives a "dynamic" layer 16 bits of input, whatever its scheme says. Gains and means work as with 8 bits.

    It suits a layer that 8 bits would ruin: its range is each row's or sample's own, so it never clips, and rounding
    its input errs 48 dB less. The weight still has 8 bits. A "static" layer has 16 bits if its rounding's grid does.
    """
    off_centre: bool = False
    """Its input's mean is always there, so even a wide layer without a bias gets one that makes up for that."""

    @property
    def notes(self) -> tuple[str, ...]:
        rotated = self.input_rotation > 1 and "a rotation spreads out its outliers"
        refined = self.refined_by and f"refined by {', '.join(self.refined_by)}"
        return tuple(note for note in (self.reason, rotated, refined) if note)

    def input_qmax(self, scheme: Scheme) -> int:
        """The greatest level of a dynamic input."""
        return WORD_MAX if self.wide else scheme.input_qmax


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
