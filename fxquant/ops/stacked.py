"""Products with a weight for each group or expert: `bmm`, `@` or `einsum` with a parameter of three axes."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node

from fxquant import steps
from fxquant.core.einsum import labels_of
from fxquant.graph.edits import is_constant
from fxquant.graph.facts import facts, is_float32, shape_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.einsum import Einsum
from fxquant.ops.products import Product, is_plain
from fxquant.ops.samples import Sample, each, random_weight
from fxquant.ops.weighted import Run, WeightedOp

_OF_MATRICES = (torch.mm, "mm", torch.ops.aten.mm, torch.addmm, "addmm", torch.ops.aten.addmm)


class Stacking(NamedTuple):
    """How an input meets a stacked weight."""

    weight_axes: tuple[int, ...]
    """Those of its groups, its outputs and its inputs."""
    axes: tuple[int, ...]
    order: tuple[int, ...]
    """These two are the step's."""

    @classmethod
    def of(
        cls, equation: str | None, shapes: Sequence[Sequence[int]], weight: int, shared: bool = False
    ) -> "Stacking | None":
        """For an einsum, or without an `equation` a matmul, whose operand number `weight` may be such a one.

        With `shared`, an einsum's input may lack the groups' axis. In a graph, such a product is one linear.
        """
        ranks = [len(shape) for shape in shapes]
        if ranks[weight] != 3 or ranks[1 - weight] < 2:
            return None
        if equation is None:
            ranks = [max(rank, 3) for rank in ranks]
            equation = "...gmk,...gkn->...gmn"
        labels, result = labels_of(equation, ranks)
        own, other = labels[weight], labels[1 - weight]
        if shared and len(lacking := [label for label in own if label not in other]) == 2:
            other = [lacking[0], *other]
        roles = [
            [label for label in own if (label in other, label in result) == role]
            for role in ((True, True), (False, True), (True, False))
        ]
        if any(len(role) != 1 for role in roles) or len(set(other)) < len(other):
            return None
        (group,), (made,), (summed,) = roles
        rows = [label for label in other if label not in own]
        is_summed_whole = (
            shapes[1 - weight][other.index(summed) - len(other)] == shapes[weight][own.index(summed)]
        )
        if sorted((*rows, group, made)) != sorted(result) or shapes[weight][own.index(group)] < 2:
            return None
        axes = map(other.index, (*rows, group, summed))
        order = map([*rows, group, made].index, result)
        found = cls(tuple(map(own.index, (group, made, summed))), tuple(axes), tuple(order))
        return found if is_summed_whole else None


class _Found(NamedTuple):
    x: Any
    weight: Any
    stacking: Stacking


def _find(node: Node, args: Any) -> _Found | None:
    """Only products that met a parameter count as work, so a fixed table, such as a Fourier basis, is no weight."""
    equation = args.get("equation")
    operands = args["operands"] if "operands" in args else (args["input"], args["other"])
    if not (facts(node).macs or facts(node).other_macs) or not isinstance(operands, tuple | list):
        return None
    nodes: list[Any] = [getattr(operand, "node", operand) for operand in operands]
    if len(nodes) != 2 or not all(map(is_float32, nodes)) or sum(map(is_constant, nodes)) != 1:
        return None
    place = int(is_constant(nodes[1]))
    stacking = Stacking.of(equation, list(map(shape_of, nodes)), place)
    return stacking and _Found(operands[1 - place], operands[place], stacking)


@dataclass(frozen=True)
class _IfStacked(Spelling):
    def bind(self, node: Node, module: nn.Module | None) -> dict[str, Any] | None:
        args = super().bind(node, module)
        return args if args is not None and _find(node, args) else None


def _if_stacked(spellings: Sequence[Spelling]) -> Any:
    return tuple(
        _IfStacked(
            [each for each in own.targets if each not in _OF_MATRICES],
            own.required,
            own.optional,
            own.implied,
        )
        for own in spellings
    )


class _Stacked(WeightedOp):
    """It takes these calls from the op that it also derives from, whose rewrites therefore still see them."""

    name = "stacked_linear"

    def _found(self, call: Call) -> _Found:
        found = _find(call.node, call.args)
        assert found is not None
        return found

    def weights(self, call: Call) -> list[str | Node]:
        return [self._found(call).weight]

    def axes(self, call: Call) -> tuple[int, ...]:
        return self._found(call).stacking.weight_axes

    def replacement(self, call: Call, weights: Sequence[steps.Weight], build: StepBuilder, run: Run) -> Any:
        x, weight, (weight_axes, axes, order) = self._found(call)
        groups = shape_of(weight.node)[weight_axes[0]]
        (y,) = run(steps.StackedLinear, [x], 1, weight=weights[0], groups=groups, axes=axes, order=order)
        return y if call.args.get("added") is None else y + call["added"]


@register_op
class StackedProduct(_Stacked, Product):
    spellings = _if_stacked(Product.spellings)

    def check(self, call: Call) -> None:
        if not is_plain(call):
            raise Unsupported("it has a factor alpha or beta")
        super().check(call)

    def samples(self) -> Iterator[Sample]:
        yield from each((operator.matmul, torch.matmul, "matmul"), random_weight(4, 6, 5))
        yield Sample(lambda x, w: w @ x, random_weight(4, 5, 6))
        for product in (torch.bmm, lambda x, w: x.bmm(w)):
            yield Sample(_by_group(product), random_weight(4, 6, 5), shape=(4, 6))
        for product in (lambda x, w: torch.baddbmm(x, x, w), lambda x, w: x.baddbmm(x, w)):
            yield Sample(_by_group(product), random_weight(4, 6, 6), shape=(4, 6))


@register_op
class StackedEinsum(_Stacked, Einsum):
    spellings = _if_stacked(Einsum.spellings)

    def samples(self) -> Iterator[Sample]:
        yield Sample(lambda x, w: torch.einsum("bchw,cwv->bchv", x, w), random_weight(4, 6, 2))
        yield Sample(
            lambda x, w: torch.einsum("oig,...gi->...og", w, x), random_weight(5, 6, 4), shape=(4, 6)
        )


def _by_group(product: Any) -> Any:
    return lambda x, weight: product(x.transpose(0, 1), weight).transpose(0, 1)
