"""A float model, with what the commands need to know of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

Preprocess = Callable[[Any], Any]


@dataclass(frozen=True)
class Speech:
    rate: int
    """Samples per second."""
    batch_of: Preprocess
    """From one mono recording at that rate to a batch."""


@dataclass(frozen=True)
class FloatModel:
    module: nn.Module
    for_pictures: Preprocess | None = None
    """From one PIL picture to a tensor."""
    for_texts: Preprocess | None = None
    """From a list of strings to a batch."""
    for_sounds: Callable[[], Speech] | None = None
    """Called only for recordings, as a folder with a model need not hold its feature extractor."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """One sample's, for each input, if the model takes tensors that no picture gives, such as video clips."""
    needs_class: bool = False
    """No single graph is of use, as for a detector or a model that transcribes."""
    generate: Callable[[Any, Any], object] | None = None
    """Has a converted model, if it keeps its class, generate a few tokens for a batch."""
    judged_at: str | None = None
    """The module whose output is compared, if the model's own has a length that depends on the values."""
