"""Ops that rearrange a tensor, or do nothing at all in eval mode."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from fxquant import steps
from fxquant.core.torch_private.exporting import UNSAFE_VIEW
from fxquant.graph.edits import bypass, is_constant, respell
from fxquant.graph.facts import tensor_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp, Operands, per_axis, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample, each, random_weight, spatial

aten = torch.ops.aten


class View(KernelOp):
    operands = Operands.COMMUTE
    is_view = True


@register_op
class Identity(View):
    name = "identity"
    why_no_step = "it drops values at random"
    spellings = (
        Spelling((nn.Identity, aten.alias), implied={"training": False}),
        Spelling(
            (
                *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
                *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout),
                *(aten.dropout, aten.feature_dropout),
            ),
            optional={"p": 0.5, "training": True, "inplace": False},
        ),
    )

    def normalise(self, call: Call) -> None:
        if call["training"] is False and isinstance(call["input"], Node):
            bypass(call.node, call["input"])

    def samples(self) -> Iterator[Sample]:
        yield from each((nn.Identity, nn.Dropout))
        yield Sample(torch.dropout, 0.5, False)
        for rank in (1, 2, 3):
            yield Sample(getattr(nn, f"Dropout{rank}d"), shape=spatial(rank))
            yield Sample(getattr(F, f"dropout{rank}d"), training=False, shape=spatial(rank))
        yield Sample(F.dropout, 0.2, False)


@register_op
class Copy(View):
    name = "copy"
    spellings = (
        Spelling(
            ("contiguous", "clone", torch.clone, aten.contiguous, aten.clone),
            optional={"memory_format": None},
        ),
        Spelling(("detach", torch.detach, aten.detach, aten.detach_, "float")),
        # Only casts from float32 to float32 are given a step.
        Spelling(("to", "type"), optional={"dtype": None}),
        Spelling(("type_as",), ("input", "other")),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Convert:
        target = call.args.get("dtype")
        if not (target is None or target is torch.float32):
            raise Unsupported("it may move the tensor, or change its dtype")
        return steps.Convert(**build.common(call["input"]))

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0]) + each(self.spellings[1])
        yield from each(self.spellings[2], torch.float32) + each(self.spellings[3], lambda x: x)


@register_op
class Reshape(View):
    name = "reshape"
    spellings = (
        Spelling(
            (torch.reshape, "reshape", "view", aten.reshape, aten.view, UNSAFE_VIEW), ("input", "*shape")
        ),
    )

    def normalise(self, call: Call) -> None:
        """A region's result need not have the strides that a `view` of the float result relied on."""
        source, result = tensor_of(call["input"]), tensor_of(call.node)
        is_view = call.node.target in ("view", aten.view.default, UNSAFE_VIEW)
        if is_view and source and result and source.dtype == result.dtype:
            shape = call["shape"]
            if not isinstance(shape, torch.dtype):
                respell(call.node, "call_method", "reshape", call["input"], shape)

    def step(self, call: Call, build: StepBuilder) -> steps.Reshape:
        return steps.Reshape(**build.common(call["input"]), shape=build.sizes(call["shape"]))

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], (-1, 8, 18))
        yield Sample(lambda x: x.view(x.size(0), x.size(2) * 2, -1))


def _is_stored_with_computed_shape(args: Mapping[str, Any]) -> bool:
    return (
        isinstance(args["input"], Node) and args["input"].op == "get_attr" and not is_constant(args["shape"])
    )


@register_op
class ReshapeParameter(Reshape):
    """`weight.view(1, x.size(1), 1, 1)`. As a torch op it would end the region that computes `x`."""

    name = "reshape_parameter"
    operands = Operands.FLOAT
    is_view = False
    spellings = (replace(Reshape.spellings[0], only_if=_is_stored_with_computed_shape),)

    def samples(self) -> Iterator[Sample]:
        yield Sample(lambda x, weight: x * weight.view(1, x.size(1), 1, 1), random_weight(4))
        yield Sample(lambda x, weight: x * weight.reshape(x.size(1), 1, 1), random_weight(4))
        yield Sample(lambda x, weight: x * torch.reshape(weight, (x.size(1), 1, 1)), random_weight(4))


@register_op
class Flatten(View):
    name = "flatten"
    spellings = (
        Spelling(
            (nn.Flatten, torch.flatten, "flatten", aten.flatten), optional={"start_dim": 0, "end_dim": -1}
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Flatten:
        start, end = setting(call, "start_dim"), setting(call, "end_dim")
        return steps.Flatten(**build.common(call["input"]), start=start, end=end)

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], 1, 2)


@register_op
class Permute(View):
    name = "permute"
    spellings = (Spelling((torch.permute, "permute", aten.permute), ("input", "*dims")),)

    def step(self, call: Call, build: StepBuilder) -> steps.Permute:
        axes = per_axis(call, "dims", 1)
        return steps.Permute(**build.common(call["input"]), axes=tuple(axis % len(axes) for axis in axes))

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], (0, -1, 1, 2))


@register_op
class Transpose(View):
    name = "transpose"
    spellings = (
        Spelling(
            (torch.transpose, torch.swapaxes, "transpose", "swapaxes", aten.transpose, aten.swapaxes),
            ("input", "dim0", "dim1"),
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Transpose:
        first, second = setting(call, "dim0"), setting(call, "dim1")
        return steps.Transpose(**build.common(call["input"]), first=first, second=second)

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], 1, -1)


@register_op
class Unsqueeze(View):
    name = "unsqueeze"
    spellings = (Spelling((torch.unsqueeze, "unsqueeze", aten.unsqueeze), ("input", "dim")),)

    def step(self, call: Call, build: StepBuilder) -> steps.Reshape:
        common, shape = build.common(call["input"]), build.shape(call["input"])
        axis = setting(call, "dim") % (len(shape) + 1)
        return steps.Reshape(**common, shape=(*shape[:axis], 1, *shape[axis:]))

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], 2) + each(self.spellings[0], -1)


@register_op
class Unflatten(View):
    name = "unflatten"
    spellings = (
        Spelling((torch.unflatten, "unflatten", aten.unflatten), ("input", "dim", "sizes")),
        Spelling((nn.Unflatten,), ("input", "dim", "unflattened_size")),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Reshape:
        common, shape = build.common(call["input"]), build.shape(call["input"])
        parts = build.sizes(call["sizes" if call.module is None else "unflattened_size"])
        axis = setting(call, "dim") % len(shape)
        return steps.Reshape(**common, shape=(*shape[:axis], *parts, *shape[axis + 1 :]))

    def samples(self) -> Iterator[Sample]:
        for spelling in self.spellings:
            yield from each(spelling, -1, (2, 3))


@register_op
class ReshapeAs(View):
    name = "reshape"
    spellings = (Spelling(("view_as", "reshape_as", aten.view_as, aten.reshape_as), ("input", "other")),)

    def normalise(self, call: Call) -> None:
        respell(call.node, "call_method", "reshape_as", call["input"], call["other"])

    def step(self, call: Call, build: StepBuilder) -> steps.Reshape:
        return steps.Reshape(**build.common(call["input"]), shape=build.shape(call["other"]))

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], lambda x: x.flatten(2).tanh())


@register_op
class Expand(KernelOp):
    name = "expand"
    why_no_step = "torch repeats values without copying them"
    spellings = (Spelling(("expand", aten.expand), ("input", "*sizes"), implied={"other": None}),)

    def samples(self) -> Iterator[Sample]:
        yield Sample("expand", -1, -1, 3, shape=(4, 1), in_float=True)


@register_op
class ExpandAs(Expand):
    """Export shows `F.normalize` as a division by such an expansion."""

    name = "expand_as"
    is_view = True
    spellings = (Spelling(("expand_as", aten.expand_as), ("input", "other")),)

    def step(self, call: Call, build: StepBuilder) -> steps.Expand:
        return steps.Expand(**build.common(call["input"]), shape=build.shape(call["other"]))

    def samples(self) -> Iterator[Sample]:
        yield Sample(lambda x: x / (x.sigmoid().mean(1, True)).expand_as(x))
        yield Sample(lambda x: x * x.mean(1, True).expand_as(x))
