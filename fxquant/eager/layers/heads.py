"""What a language model's head needs when there is no data: eight bits, and a gain for its input.

A head reads the last norm's output. Where a few of that norm's weights are many times the others, so are those
channels: GPT-2's reach 600 times the median. One scale per token then leaves the rest a level or two, and the
weights' own rounding is multiplied by the large values. Dividing each such channel by its weight's excess, and
multiplying the head's column by it, takes the divergence from float's predictions from 0.26 to 0.008 nats there.
"""

import operator
from typing import Any

import torch
from torch import nn

from fxquant.config.qconfig import get_default_qconfig
from fxquant.config.scheme import Scheme, scheme_of
from fxquant.eager.layers.marked import Slot
from fxquant.eager.layers.uses import LINEAR, Form

_WORTH_A_GAIN = 1.5


def for_head(model: nn.Module, slot: Slot, form: Form, scheme: Scheme) -> tuple[Scheme, torch.Tensor | None]:
    """A layer's scheme and gain. It is a head if it has an output for each row of one of the model's tables."""
    shape, tables = slot.weight.shape, (part for part in model.modules() if isinstance(part, nn.Embedding))
    is_tall = scheme.tunable and form == LINEAR and shape[0] > shape[1]
    if not is_tall or all(table.weight.shape != shape for table in tables):
        return scheme, None
    if (scheme.weight_bits or 8) < 8:  # a 4-bit head multiplies GPT-2's perplexity by more than ten
        scheme = scheme_of(get_default_qconfig(mode="dynamic")) or scheme
    return scheme, _gain(model, slot) if scheme.mode == "dynamic" else None


def _gain(model: nn.Module, slot: Slot) -> torch.Tensor | None:
    shape, norms = slot.weight.shape, []
    for path, part in model.named_modules():
        if part is slot.module:
            break
        if "Norm" in type(part).__name__ and getattr(getattr(part, "weight", None), "shape", ()) == shape[1:]:
            norms.append((path.split("."), part))
    if not norms:
        return None
    # No call has shown the flow of data. The norm is the nearest relative, then the outermost, then the last.
    own = slot.path.split(".")
    _, norm = max(reversed(norms), key=lambda each: (_shared_start(each[0], own), -len(each[0])))
    weight: Any = norm.weight
    sizes = weight.detach().float().abs()
    excess = (sizes / sizes.median()).clamp(min=1)
    return 1 / excess if _WORTH_A_GAIN < excess.max() < torch.inf else None


def _shared_start(path: list[str], other: list[str]) -> int:
    return [*map(operator.eq, path, other), False].index(False)
