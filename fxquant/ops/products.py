"""Matrix products: linears where one side is a weight, and steps of their own between two activations."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxquant import steps
from fxquant.graph.edits import is_constant
from fxquant.graph.facts import is_float32, shape_of, tensor_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp
from fxquant.ops.builder import StepBuilder
from fxquant.ops.layer import is_weight_for
from fxquant.ops.rewriting import rewrite
from fxquant.ops.samples import Sample, each, random_weight

aten = torch.ops.aten
_FUNCTIONS = (operator.matmul, torch.matmul, torch.mm, torch.bmm)


@register_op
class Product(KernelOp):
    name = "matmul"
    why_no_step = "it is neither a linear with fixed weights nor a plain product of two activations"
    spellings = (
        Spelling(
            (*_FUNCTIONS, "matmul", "mm", "bmm", aten.matmul, aten.mm, aten.bmm),
            ("input", "other"),
            implied={"added": None, "beta": 1, "alpha": 1},
        ),
        Spelling(
            (torch.addmm, torch.baddbmm, "addmm", "baddbmm", aten.addmm, aten.baddbmm),
            ("added", "input", "other"),
            {"beta": 1, "alpha": 1},
        ),
    )

    def normalise(self, call: Call) -> None:
        if not (is_plain(call) and is_float32(call["input"]) and is_float32(call["other"])):
            return
        x, other, added = call["input"], call["other"], call["added"]
        if len(shape_of(other)) == 2 and is_weight_for(x, other):
            rewrite(call.node, _linear, x, other, added, _is_bias(added, other))
        elif added is None and len(shape_of(x)) == 2 <= len(shape_of(other)) and is_weight_for(other, x):
            rewrite(call.node, _linear_on_columns, other, x)

    def samples(self) -> Iterator[Sample]:
        yield from each(
            (operator.matmul, torch.matmul, "matmul", torch.mm, "mm"), random_weight(6, 5), shape=(6,)
        )
        yield Sample(lambda x, w: w @ x, random_weight(5, 6))
        yield Sample(
            lambda x, w, b: torch.addmm(b, x, w) + x.addmm(x, w),
            random_weight(6, 6),
            random_weight(6),
            shape=(6,),
        )
        yield Sample(
            lambda x, table: torch.bmm(x.transpose(0, 1).bmm(table), table).transpose(0, 1),
            torch.eye(6).repeat(4, 1, 1),
            shape=(4, 6),
            in_float=True,
        )
        yield Sample(
            lambda x: torch.baddbmm(x, x, x).softmax(-1) @ x.baddbmm(x, x), shape=(6, 6), in_float=True
        )


def are_activations(*operands: Any) -> bool:
    return all(is_float32(x) and len(shape_of(x)) >= 2 and not is_constant(x) for x in operands)


@register_op
class ActivationProduct(Product):
    name = "product"
    spellings = (
        replace(Product.spellings[0], only_if=lambda args: are_activations(args["input"], args["other"])),
    )  # type: ignore[assignment]

    def step(self, call: Call, build: StepBuilder) -> steps.MatMul:
        return steps.MatMul(**build.common(call["input"], call["other"]))

    def samples(self) -> Iterator[Sample]:
        yield from each((operator.matmul, torch.matmul, "matmul"), torch.tanh)
        yield from each((torch.bmm, "bmm"), torch.tanh, shape=(6, 6))
        yield from each(
            (torch.mm, "mm"), lambda x: (x.transpose(0, 1) @ x / x.size(0)).softmax(-1), shape=(6,)
        )
        yield Sample(lambda x: torch.bmm(x.bmm(x.tanh()).softmax(-1), x), shape=(6, 6))


def is_plain(product: Call) -> bool:
    return product["beta"] == 1 and product["alpha"] == 1


def _is_bias(added: Any, weight: Node) -> bool:
    return bool(tensor_of(added)) and is_constant(added) and shape_of(added) == shape_of(weight)[1:]


def _linear(x: Any, weight: Any, added: Any, is_bias: bool) -> Any:
    return F.linear(x, weight.t(), added) if added is None or is_bias else F.linear(x, weight.t()) + added


def _linear_on_columns(x: Any, weight: Any) -> Any:
    return F.linear(x.transpose(-2, -1), weight).transpose(-2, -1)
