"""What a model that keeps its class carries from fxquant, beside its layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from fxquant.passes.numerics.decisions import Decisions

_ATTRIBUTE = "_fxquant"


@dataclass(frozen=True)
class Settings:
    stage: Literal["prepared", "converted"]
    trains: bool = False
    backend: str = "auto"
    graphs: bool = True
    float_reasons: Mapping[str, str] = field(default_factory=dict)
    """By name, why layers are not quantized."""
    decided: tuple[list[str], Decisions] | None = None
    """The accurate recipe's choices, after the names of the layers that they are for."""

    def attach_to(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self


def settings_of(model: object) -> Settings | None:
    """None unless `model` itself came from `prepare`, `convert` or their like."""
    return getattr(model, "__dict__", {}).get(_ATTRIBUTE)
