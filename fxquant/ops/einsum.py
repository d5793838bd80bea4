"""Einstein sums and tensor products, which become linears where one operand is a weight."""

import math
import string
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxquant import steps
from fxquant.core.einsum import labels_of
from fxquant.graph.facts import is_float32, shape_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp
from fxquant.ops.builder import StepBuilder
from fxquant.ops.layer import is_weight_for
from fxquant.ops.products import are_activations
from fxquant.ops.rewriting import rewrite
from fxquant.ops.samples import Sample, random_weight

aten = torch.ops.aten
_NOT_LINEAR = "it is not the product of an input with one fixed matrix"


@register_op
class Einsum(KernelOp):
    name = "einsum"
    why_no_step = _NOT_LINEAR
    spellings = (Spelling((torch.einsum, aten.einsum), ("equation", "*operands"), {"path": None}),)

    def normalise(self, call: Call) -> None:
        equation, operands = call["equation"], call["operands"]
        if isinstance(equation, str) and isinstance(operands, tuple | list) and _are_pair(operands):
            (left, right), result = labels_of(equation, [len(shape_of(operand)) for operand in operands])
            _rewrite_as_linear(call.node, (operands[0], left), (operands[1], right), result)

    def samples(self) -> Iterator[Sample]:
        yield Sample(lambda x, w: torch.einsum("bchw,oc->bohw", x, w), random_weight(3, 4))
        yield Sample(lambda x, w: torch.einsum("hwij, ...hw -> ...ji", [w, x]), random_weight(6, 6, 2, 3))
        yield Sample(lambda x, w: torch.einsum("...d,de", x, w), random_weight(6, 5))
        yield Sample(
            lambda x, w: torch.einsum("bchw,chwv->bchv", x, w), random_weight(4, 6, 6, 2), in_float=True
        )


def _as_matmul(args: Mapping[str, Any]) -> tuple[tuple[int, ...], ...] | None:
    """The `orders` of a `MatMul`, for a sum of two activations over one axis, in which each has one axis of its own."""
    equation, operands = args["equation"], args["operands"]
    if not (isinstance(equation, str) and isinstance(operands, tuple | list) and "->" in equation):
        return None
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if all(term.startswith("...") for term in terms):
        terms = [term.removeprefix("...") for term in terms]
    if len(terms) != 3 or not all(term.isalpha() and len(set(term)) == len(term) for term in terms):
        return None
    left, right, result = map(set, terms)
    own = (left & result) - right, (right & result) - left, (left & right) - result
    if (
        any(len(labels) != 1 for labels in own)
        or left ^ right != own[0] | own[1]
        or not are_activations(*operands)
    ):
        return None
    (row,), (column,), (summed,) = own
    batch = [label for label in terms[0] if label in right & result]
    return (
        tuple(map(terms[0].index, (*batch, row, summed))),
        tuple(map(terms[1].index, (*batch, summed, column))),
        tuple(map([*batch, row, column].index, terms[2])),
    )


@register_op
class ActivationEinsum(Einsum):
    name = "product_sum"
    spellings = (replace(Einsum.spellings[0], only_if=lambda args: _as_matmul(args) is not None),)

    def step(self, call: Call, build: StepBuilder) -> steps.MatMul:
        return steps.MatMul(**build.common(*call["operands"]), orders=_as_matmul(call.args) or ())

    def samples(self) -> Iterator[Sample]:
        for equation in ("bhid,bhjd->bhij", "...ij, ...jd -> ...di", "bihd,bjdh->bjhi"):
            yield Sample(lambda x, equation=equation: torch.einsum(equation, x, x.tanh()))


@register_op
class TensorDot(KernelOp):
    name = "tensordot"
    why_no_step = _NOT_LINEAR
    spellings = (
        Spelling((torch.tensordot,), ("a", "b"), {"dims": 2, "out": None}),
        Spelling((aten.tensordot,), ("a", "b", "axes_of_a", "axes_of_b")),
    )

    def normalise(self, call: Call) -> None:
        first, second = call["a"], call["b"]
        if not _are_pair((first, second)) or len(call.node.all_input_nodes) > 2:
            return
        axes = call["dims"] if "dims" in call.args else (call["axes_of_a"], call["axes_of_b"])
        letters = iter(string.ascii_letters)
        left, right = ([next(letters) for _ in shape_of(operand)] for operand in (first, second))
        for own, other in zip(*((range(-axes, 0), range(axes)) if type(axes) is int else axes), strict=True):
            right[other] = left[own]
        result = [label for label in left + right if (label in left) != (label in right)]
        _rewrite_as_linear(call.node, (first, left), (second, right), result)

    def samples(self) -> Iterator[Sample]:
        yield Sample(torch.tensordot, random_weight(6, 6, 3))
        yield Sample(torch.tensordot, random_weight(3, 4), dims=([1], [-1]))


def _are_pair(operands: Any) -> bool:
    return len(operands) == 2 and all(map(is_float32, operands))


Labelled = tuple[Node, list[str]]
"""A tensor, and a label for each of its axes."""


def _rewrite_as_linear(node: Node, first: Labelled, second: Labelled, result: list[str]) -> None:
    is_in_order = is_weight_for(first[0], second[0])
    (x, of_x), (weight, of_weight) = (first, second) if is_in_order else (second, first)
    sizes = dict(zip(of_weight, shape_of(weight), strict=True))
    summed = [label for label in of_x if label in sizes]
    kept = [label for label in of_x if label not in sizes]
    made = [label for label in result if label in sizes]
    is_one_matrix = sorted(summed + made) == sorted(of_weight) and sorted(kept + made) == sorted(result)
    repeats = len(set(of_x)) < len(of_x) or len(sizes) < len(of_weight)
    broadcasts = any(sizes.get(label, size) != size for label, size in zip(of_x, shape_of(x), strict=True))
    if repeats or broadcasts or not (is_weight_for(x, weight) and is_one_matrix and summed and made):
        return

    def linear(x: Any, weight: Any) -> Any:
        outputs = math.prod(sizes[label] for label in made)
        rows = _arranged(weight, of_weight, made + summed).reshape(outputs, -1)
        x = _arranged(x, of_x, kept + summed)
        y = F.linear(x.flatten(-len(summed)) if len(summed) > 1 else x, rows)
        y = y.unflatten(-1, tuple(sizes[label] for label in made)) if len(made) > 1 else y
        return _arranged(y, kept + made, result)

    rewrite(node, linear, x, weight)


def _arranged(x: Any, labels: list[str], wanted: list[str]) -> Any:
    return x if labels == wanted else x.permute(tuple(map(labels.index, wanted)))
