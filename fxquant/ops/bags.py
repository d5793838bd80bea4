"""Embedding bags."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from fxquant import steps
from fxquant.graph.facts import tensor_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample, random_weight
from fxquant.ops.weighted import Run, WeightedOp, is_pick
from fxquant.steps import Weight

REDUCTIONS = ("sum", "mean", "max")
"""In the order of the operator's numbers for them."""
_LAST = {"include_last_offset": False, "padding_idx": None}


def bag_fields(rows: int, mode: Any, has_offsets: bool, include_last_offset: bool, padding_idx: Any) -> Any:
    """The step's own, from the arguments of torch's function."""
    return {
        "reduction": REDUCTIONS[mode] if isinstance(mode, int) else mode,
        "offsets": None if not has_offsets else "bounds" if include_last_offset else "starts",
        "padding_index": padding_idx if padding_idx is None or padding_idx >= 0 else padding_idx + rows,
    }


@register_op
class EmbeddingBag(WeightedOp):
    name = "embedding_bag"
    is_table = True
    spellings = (
        Spelling(
            (nn.EmbeddingBag,),
            optional={"offsets": None, "per_sample_weights": None, "mode": "mean", "max_norm": None, **_LAST},
        ),
        Spelling(
            (F.embedding_bag,),
            ("input", "weight"),
            {"offsets": None, "max_norm": None, "norm_type": 2, "scale_grad_by_freq": False, "mode": "mean"}
            | {"sparse": False, "per_sample_weights": None, **_LAST},
        ),
        Spelling(
            (torch.ops.aten.embedding_bag,),
            ("weight", "input", "offsets"),
            {"scale_grad_by_freq": False, "mode": 0, "sparse": False, "per_sample_weights": None, **_LAST},
            {"max_norm": None},
        ),
    )

    def weights(self, call: Call) -> list[str | Node]:
        return ["weight" if call.module is not None else call["weight"]]

    def check(self, call: Call) -> None:
        super().check(call)
        settings = [call[name] for name in ("mode", *_LAST)]
        if call["max_norm"] is not None or any(isinstance(setting, Node) for setting in settings):
            raise Unsupported("its table is changed by max_norm, or its settings are computed")
        tensors = (call[name] for name in ("input", "offsets", "per_sample_weights"))
        if not all(x is None or tensor_of(x) for x in tensors):
            raise Unsupported("an operand is not a tensor")
        others = (user for user in call.node.users if not (is_pick(user) and user.args[1] == 0))
        if tensor_of(call.node) is None and any(others):
            raise Unsupported("the model reads which rows went into each bag")

    def replacement(self, call: Call, weights: Sequence[Weight], build: StepBuilder, run: Run) -> Any:
        inputs = [call[name] for name in ("input", "offsets", "per_sample_weights") if call[name] is not None]
        settings = call["mode"], call["offsets"] is not None, *(call[name] for name in _LAST)
        (y,) = run(
            steps.EmbeddingBag, inputs, 1, weight=weights[0], **bag_fields(weights[0].shape[0], *settings)
        )
        return y if tensor_of(call.node) else (y,)

    def samples(self) -> Iterator[Sample]:
        for mode in REDUCTIONS:
            yield Sample(nn.EmbeddingBag, 20, 8, mode=mode, padding_idx=3, shape=(5,), indices=20)
        yield Sample(F.embedding_bag, random_weight(20, 8), shape=(5,), indices=20)
