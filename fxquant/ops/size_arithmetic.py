"""Arithmetic between a tensor and a whole number that depends on shapes, as in `2 * x / (width - 1)`."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from fxquant import steps
from fxquant.graph.edits import is_constant
from fxquant.graph.facts import is_float32, tensor_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample, each

aten = torch.ops.aten
_TARGETS = {
    "add": (operator.add, torch.add, "add", aten.add),
    "sub": (operator.sub, torch.sub, "sub", aten.sub),
    "mul": (operator.mul, torch.mul, "mul", aten.mul),
    "truediv": (operator.truediv, torch.div, "div", aten.div),
}


def _has_size(args: Mapping[str, Any]) -> bool:
    size = args["size"]
    if not (isinstance(size, Node) and tensor_of(size) is None and is_float32(args["input"])):
        return False
    try:
        StepBuilder(size).size(size)
    except Unsupported:
        return False
    return not is_constant(size)


@register_op
class WithSize(KernelOp):
    name = "size_arithmetic"
    spellings = (
        *(
            Spelling(targets, ("input", "size"), {}, {"op": op}, _has_size)
            for op, targets in _TARGETS.items()
        ),
        *(Spelling(_TARGETS[op][:1], ("size", "input"), {}, {"op": op}, _has_size) for op in ("add", "mul")),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.WithSize:
        return steps.WithSize(**build.common(call["input"]), op=call["op"], size=build.size(call["size"]))

    def samples(self) -> Iterator[Sample]:
        for targets in _TARGETS.values():
            yield from each(targets, lambda x: x.size(2) - 4)
        yield Sample(lambda x: x.size(1) * x + x.size(3))
