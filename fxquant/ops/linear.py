"""Linear layers."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from fxquant import steps
from fxquant.graph.edits import is_constant
from fxquant.graph.facts import facts, name_of, record, tensor_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.nn import reference
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.layer import LayerOp, constant_weights, set_weights
from fxquant.ops.samples import Sample, each, random_weight


@register_op
class Linear(LayerOp):
    name = "linear"
    can_be_dynamic_by_default = True
    spellings = (
        Spelling((nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, reference.Linear)),
        Spelling((F.linear, torch.ops.aten.linear), ("input", "weight"), {"bias": None}),
    )

    def normalise(self, call: Call) -> None:
        """A bias that is computed in each call need not keep the product in float."""
        if call.module is None and is_constant(call["weight"]) and not is_constant(call["bias"]):
            node, bias = call.node, call["bias"]
            node.args, node.kwargs = (call["input"], call["weight"]), {}
            with node.graph.inserting_after(node):
                total = node.graph.call_function(operator.add, (node, bias))
            node.replace_all_uses_with(total, lambda user: user is not total)
            record(total, name=f"{name_of(node)}:bias", origin=facts(node).origin, tensor=tensor_of(node))

    def to_module(self, call: Call) -> tuple[nn.Module, Node]:
        weight, bias = constant_weights(call)
        if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise Unsupported("its weight is not a matrix, or its bias not one number per output")
        module = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        return set_weights(module, weight, bias), call["input"]

    def update_settings(self, module: Any) -> None:
        module.out_features, module.in_features = module.weight.shape

    def reference_class(self, module: Any) -> Any:
        return reference.Linear

    def step(self, call: Call, build: StepBuilder) -> steps.Linear:
        return steps.Linear(**self.layer_fields(call, build))

    def samples(self) -> Iterator[Sample]:
        yield from each((nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear), 6, 5)
        yield Sample(F.linear, random_weight(5, 6))
        yield Sample(F.linear, random_weight(6, 6), bias=torch.tanh, shape=(6,))
