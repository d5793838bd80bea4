"""Sums, norms and maxima along some axes, and the stacks that they are often taken over."""

import operator
from collections.abc import Iterator
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from fxquant import steps
from fxquant.graph.facts import facts, is_float32, shape_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp, per_axis, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.rewriting import rewrite
from fxquant.ops.samples import Sample, each, spatial

aten = torch.ops.aten
_ALONG = {"dim": None, "keepdim": False}


class _Reduction(KernelOp):
    name: Literal["sum", "norm", "max"]

    def step(self, call: Call, build: StepBuilder) -> steps.Reduce:
        axes = per_axis(call, "dim", 1)
        if not axes or None in axes or not shape_of(call.node):
            raise Unsupported("it reduces the whole tensor")
        keepdim = bool(setting(call, "keepdim"))
        return steps.Reduce(**build.common(call["input"]), op=self.name, axes=axes, keepdim=keepdim)

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], dim=(2, -1)) + each(self.spellings[0], dim=1, keepdim=True)


@register_op
class Sum(_Reduction):
    name = "sum"
    spellings = (Spelling((torch.sum, "sum", aten.sum), optional=_ALONG),)


@register_op
class Norm(_Reduction):
    name = "norm"
    spellings = (
        Spelling((torch.norm, "norm"), optional={"p": 2} | _ALONG | {"out": None, "dtype": None}),
        Spelling((torch.linalg.vector_norm, aten.linalg_vector_norm), optional={"ord": 2} | _ALONG),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Reduce:
        if setting(call, "p" if "p" in call.args else "ord") not in (2, "fro"):
            raise Unsupported("it is not the Euclidean norm")
        return super().step(call, build)

    def samples(self) -> Iterator[Sample]:
        yield from super().samples()
        yield Sample(torch.linalg.vector_norm, dim=(1, 2))
        yield Sample(torch.linalg.vector_norm, 1, dim=1, in_float=True)


@register_op
class Largest(_Reduction):
    name = "max"
    spellings = (Spelling((torch.amax, "amax", aten.amax), optional=_ALONG),)


@register_op
class MaxWithIndices(KernelOp):
    name = "max"
    why_no_step = "its indices are used, or it compares two tensors"
    spellings = (Spelling((torch.max, "max", aten.max), ("input", "dim"), {"keepdim": False}),)

    def normalise(self, call: Call) -> None:
        is_along_axis = type(call["dim"]) is int and is_float32(call["input"])
        if is_along_axis and all(map(_takes_values, call.node.users)):
            for user in list(call.node.users):
                rewrite(user, torch.amax, call["input"], call["dim"], call["keepdim"])

    def samples(self) -> Iterator[Sample]:
        yield Sample(lambda x: torch.max(x, 1, keepdim=True)[0])
        yield Sample(lambda x: x.max(dim=-1).values)


def _takes_values(user: Node) -> bool:
    ways = ((operator.getitem, (0,)), (getattr, ("values",)))
    return not facts(user).effect and (user.target, user.args[1:]) in ways


@register_op
class AdaptiveMaxPool(KernelOp):
    name = "adaptive_max_pool"
    why_no_step = "it has several windows, or its indices are used"
    spellings = tuple(
        Spelling(targets, ("input", "output_size"), {"return_indices": False}, {"rank": rank})
        for rank, targets in (
            (1, (nn.AdaptiveMaxPool1d, F.adaptive_max_pool1d, aten.adaptive_max_pool1d)),
            (2, (nn.AdaptiveMaxPool2d, F.adaptive_max_pool2d, aten.adaptive_max_pool2d)),
            (3, (nn.AdaptiveMaxPool3d, F.adaptive_max_pool3d, aten.adaptive_max_pool3d)),
        )
    )

    def normalise(self, call: Call) -> None:
        size, rank = call["output_size"], call["rank"]
        if size in (1, (1,) * rank, [1] * rank) and is_float32(call["input"]):
            is_pair = not is_float32(call.node)
            results = list(call.node.users) if is_pair else [call.node]
            if not is_pair or all(map(_takes_values, results)):
                for result in results:
                    rewrite(result, torch.amax, call["input"], tuple(range(-rank, 0)), True)

    def samples(self) -> Iterator[Sample]:
        for rank, spelling in enumerate(self.spellings, 1):
            yield from each(spelling, 1, shape=spatial(rank))


@register_op
class Stack(KernelOp):
    name = "stack"
    why_no_step = "its list of tensors or its axis is made at run time"
    spellings = (Spelling((torch.stack, aten.stack), ("tensors",), {"dim": 0}),)

    def normalise(self, call: Call) -> None:
        tensors, axis = call["tensors"], call["dim"]
        if not isinstance(tensors, Node) and all(map(is_float32, tensors)) and type(axis) is int:
            rewrite(call.node, lambda parts: torch.cat([x.unsqueeze(axis) for x in parts], axis), tensors)

    def samples(self) -> Iterator[Sample]:
        yield Sample(lambda x: torch.stack([x, x.relu()], 1).sum(1))
        yield Sample(lambda x: torch.stack((x, -x, x), dim=-1).flatten(-2))
