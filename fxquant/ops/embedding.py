"""Embedding tables. A lookup does no arithmetic, so they are quantized only to save space: in mode weight_only."""

from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import nn

from fxquant import steps
from fxquant.core.errors import ConfigError
from fxquant.core.torch_private.graphs import shallow_module_copy
from fxquant.graph import edits
from fxquant.graph.facts import is_float32, name_of, shape_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.nn.embedding import ReferenceEmbedding
from fxquant.observers.base import Factory
from fxquant.observers.weights import weight_qparams
from fxquant.ops.base import KernelOp
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.layer import as_parameter, parameters_behind, quantized_weight, table_grid
from fxquant.ops.samples import Sample, random_weight

_FOR_TRAINING = {"scale_grad_by_freq": False, "sparse": False}


@register_op
class Embedding(KernelOp):
    name = "embedding"
    starts_region = True
    spellings = (
        Spelling((nn.Embedding, ReferenceEmbedding), optional={"max_norm": None}),
        Spelling(
            (F.embedding,),
            ("input", "weight"),
            {"padding_idx": None, "max_norm": None, "norm_type": 2.0, **_FOR_TRAINING},
        ),
        Spelling(
            (torch.ops.aten.embedding,),
            ("weight", "input"),
            {"padding_idx": -1, **_FOR_TRAINING},
            {"max_norm": None},
        ),
    )

    def normalise(self, call: Call) -> None:
        """Each lookup in a learned table gets a module of its own, which conversion can replace."""
        node, model = call.node, edits.owner(call.node)
        if call.module is not None:
            calls = model.graph.find_nodes(op=node.op)
            if any(other.target == node.target and other < node for other in calls):
                node.target = edits.PathChooser.around(node.graph).choose(str(node.target))
                edits.set_attribute(model, node.target, shallow_module_copy(call.module))
            return
        weight = call["weight"]
        is_learned = is_float32(weight) and edits.is_constant(weight) and parameters_behind(weight)
        if is_learned and call["max_norm"] is None:
            padding = None if call["padding_idx"] == -1 else call["padding_idx"]
            rows, width = shape_of(weight)
            table = nn.Embedding(rows, width, padding_idx=padding, device="meta")
            table.weight = as_parameter(edits.constant_value(weight), weight)
            path = edits.PathChooser.around(node.graph).choose(name_of(node).replace(":", "."))
            edits.set_attribute(model, path, table.train(model.training))
            edits.respell(node, "call_module", path, call["input"])
            edits.remove_if_unused(weight)

    def reference_module(self, call: Call, observer: Factory) -> nn.Module:
        try:
            weight = cast(nn.Embedding, call.module).weight
            return ReferenceEmbedding(weight, weight_qparams(observer, weight))
        except ConfigError as error:
            raise ConfigError(f"{name_of(call.node)}: {error}") from error

    def step(self, call: Call, build: StepBuilder) -> steps.Embedding:
        table: Any = call.module
        if table is None or call["max_norm"] is not None:
            raise Unsupported("its table is computed, or changed by max_norm")
        indices = build.value(call["input"], (torch.int64, torch.int32))
        if isinstance(table, ReferenceEmbedding):
            weight = quantized_weight(
                table.values, table_grid(table.weight_qparams, table.values.shape[1]), build
            )
        else:
            weight = steps.Weight(build.constant("weight", table.weight), None, tuple(table.weight.shape))
        if 0 in weight.shape:
            raise Unsupported("its table is empty")
        return steps.Embedding(**{**build.common(), "inputs": (indices,)}, weight=weight)

    def samples(self) -> Iterator[Sample]:
        yield Sample(nn.Embedding, 20, 8, padding_idx=0, shape=(5,), indices=20)
        yield Sample(F.embedding, random_weight(20, 8), shape=(5,), indices=20)
