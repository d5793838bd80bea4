"""Typed access to what a model carries from stage to stage.

It lies in torch's `meta` dict, which pickles hold under these keys. An entry is declared beside its type.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from torch.fx import GraphModule

T = TypeVar("T")
Stage = Literal["float", "prepared", "reference", "lowered"]


@dataclass(frozen=True)
class Meta(Generic[T]):
    key: str

    def of(self, model: GraphModule) -> T:
        return model.meta[self.key]

    def get(self, model: object) -> T | None:
        return getattr(model, "meta", {}).get(self.key) if isinstance(model, GraphModule) else None

    def set(self, model: GraphModule, value: T) -> None:
        model.meta[self.key] = value

    def pop(self, model: GraphModule) -> T | None:
        return model.meta.pop(self.key, None)


STAGE = Meta[Stage]("stage")
TRAINS = Meta[bool]("trains")
"""The model is prepared for quantization-aware training."""
FRONTEND = Meta[str]("frontend")
CAPTURED_PATHS = Meta[tuple[str, ...]]("captured_paths")
"""The float model's attributes that the captured graph used."""
MODULE_PATHS = Meta[Sequence[str]]("module_paths")
"""The float model's, against which a config at conversion is checked."""
PRESERVED = Meta[tuple[str, ...]]("preserved")
"""Attributes that the user asked to keep though the graph does not use them."""
