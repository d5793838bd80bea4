"""What a language model needs when there is no data: the rules for few bits, and a gain for its head's input.

A head reads the last norm's output. Where a few of that norm's weights are many times the others, so are those
channels: GPT-2's reach 600 times the median. One scale per token then leaves the rest a level or two, and the
weights' own rounding is multiplied by the large values. Dividing each such channel by its weight's excess, and
multiplying the head's column by it, takes the divergence from float's predictions from 0.26 to 0.008 nats there.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fxquant.config.scheme import Scheme
from fxquant.eager.layers.finding import Candidate
from fxquant.eager.layers.marked import Slot
from fxquant.eager.layers.uses import EMBEDDING, LINEAR, Form
from fxquant.passes.numerics.few_bits import (
    Matrix,
    channel_sizes,
    exceptions,
    excess_of,
    has_few_bits,
    is_head,
    searched,
)

_WORTH_A_GAIN = 1.5


def with_few_bits(model: nn.Module, candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates with the schemes that `few_bits` gives them."""
    matrices = {
        slots[0]: Matrix(
            slots[0].name,
            form.layout(slots[0].weight.detach()),
            scheme,
            form != EMBEDDING,
            functools.partial(_input_sizes, model, slots[0]),
        )
        for slots, form, scheme in candidates
        if form and form.kind in ("linear", "embedding") and scheme and has_few_bits(scheme)
    }
    found = exceptions(list(matrices.values()), _table_shapes(model))
    schemes = {slot: found[matrix] for slot, matrix in matrices.items() if matrix in found}
    return [
        each._replace(scheme=schemes.get(each.slot) or (each.scheme and searched(each.scheme)))
        for each in candidates
    ]


def head_gain(model: nn.Module, slot: Slot, form: Form, scheme: Scheme) -> torch.Tensor | None:
    is_dynamic = scheme.tunable and scheme.mode == "dynamic" and form == LINEAR
    if not (is_dynamic and is_head(slot.weight.shape, _table_shapes(model))):
        return None
    excess = None if (norm := _norm_before(model, slot)) is None else excess_of(channel_sizes(norm.weight))
    return 1 / excess if excess is not None and excess.max() > _WORTH_A_GAIN else None


def _table_shapes(model: nn.Module) -> list[Sequence[int]]:
    return [part.weight.shape for part in model.modules() if isinstance(part, nn.Embedding)]


def _input_sizes(model: nn.Module, slot: Slot) -> torch.Tensor | None:
    norm = _norm_before(model, slot)
    return None if norm is None else channel_sizes(norm.weight, getattr(norm, "bias", None))


def _norm_before(model: nn.Module, slot: Slot) -> Any:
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
    return norm


def _shared_start(path: list[str], other: list[str]) -> int:
    return [*map(operator.eq, path, other), False].index(False)
