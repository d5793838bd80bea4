"""Ops that take parts of a tensor. Each spelling becomes slices, selects and new axes."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from fxquant import steps
from fxquant.graph.edits import bypass, remove_if_unused
from fxquant.graph.facts import facts, shape_of, tensor_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.rewriting import rewrite
from fxquant.ops.samples import Sample, each
from fxquant.ops.views import View
from fxquant.program.sizes import Arithmetic, Size

aten = torch.ops.aten
_END = torch.iinfo(torch.int64).max


@register_op
class Slice(View):
    name = "slice"
    spellings = (Spelling((aten.slice,), optional={"dim": 0, "start": None, "end": None, "step": 1}),)

    def normalise(self, call: Call) -> None:
        if call["start"] in (None, 0) and call["end"] in (None, _END) and call["step"] == 1:
            bypass(call.node, call["input"])

    def step(self, call: Call, build: StepBuilder) -> steps.Slice:
        start, stop = (self._limit(call[name], build) for name in ("start", "end"))
        axis, step = setting(call, "dim"), setting(call, "step")
        return steps.Slice(**build.common(call["input"]), axis=axis, start=start, stop=stop, step=step)

    @staticmethod
    def _limit(limit: Any, build: StepBuilder) -> Size | None:
        return None if limit in (None, _END) else build.size(limit)

    def samples(self) -> Iterator[Sample]:
        yield Sample(lambda x: x[:, 1:, ::2, : x.size(3) - 2])


@register_op
class Narrow(View):
    name = "narrow"
    spellings = (Spelling((torch.narrow, "narrow", aten.narrow), ("input", "dim", "start", "length")),)

    def step(self, call: Call, build: StepBuilder) -> steps.Slice:
        start = setting(call, "start")
        if type(start) is not int or start < 0:
            raise Unsupported("it counts from the end")
        stop = build.size(call["length"])
        stop = start + stop if isinstance(stop, int) else Arithmetic("add", start, stop)
        return steps.Slice(**build.common(call["input"]), axis=setting(call, "dim"), start=start, stop=stop)

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], 2, 1, 3)


@register_op
class Select(View):
    name = "select"
    spellings = (Spelling((torch.select, "select", aten.select), ("input", "dim", "index")),)

    def step(self, call: Call, build: StepBuilder) -> steps.Select:
        if not shape_of(call.node):
            raise Unsupported("its result has no dimensions")
        common = build.common(call["input"])
        return steps.Select(**common, axis=setting(call, "dim"), index=setting(call, "index"))

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], 2, -1)


@register_op
class Index(KernelOp):
    name = "index"
    why_no_step = "there is no kernel for this kind of indexing"
    spellings = (Spelling((operator.getitem,), ("input", "index")),)

    def normalise(self, call: Call) -> None:
        index = call["index"] if isinstance(call["index"], tuple) else (call["index"],)
        if tensor_of(call["input"]) is not None and all(map(_is_basic, index)):
            rewrite(call.node, _axis_by_axis, call["input"], index)

    def samples(self) -> Iterator[Sample]:
        yield Sample(operator.getitem, (..., None, 1, slice(1, -1)))
        yield Sample(lambda x: x[:, [2, 0]], in_float=True)


def _is_basic(item: Any) -> bool:
    if isinstance(item, slice):
        return not any(map(tensor_of, (item.start, item.stop))) and not isinstance(item.step, Node)
    return item is None or item is ... or type(item) is int


def _axis_by_axis(x: Any, index: tuple[Any, ...]) -> Any:
    """Items after an ellipsis count from the end, so the rank stays free."""
    split = next((place for place, item in enumerate(index) if item is ...), len(index))
    for items, axis, direction in ((index[:split], 0, 1), (index[:split:-1], -1, -1)):
        for item in items:
            if item is None:
                x = x.unsqueeze(axis)
            elif type(item) is int:
                x = torch.select(x, axis, item)
                continue
            elif item.start is not None or item.stop is not None or item.step is not None:
                x = aten.slice.Tensor(x, axis, item.start, item.stop, item.step or 1)
            axis += direction
    return x


@register_op
class Split(KernelOp):
    name = "split"
    why_no_step = "its pieces are not picked by number"
    spellings = (
        Spelling((torch.chunk, "chunk", aten.chunk), ("input", "chunks"), {"dim": 0}),
        Spelling((torch.split, "split", aten.split, aten.split_with_sizes), ("input", "sizes"), {"dim": 0}),
        Spelling((torch.unbind, "unbind", aten.unbind), optional={"dim": 0}),
    )

    def normalise(self, call: Call) -> None:
        """Pieces that are picked by number become slices."""
        pieces = list(call.node.users)
        by_number = all(p.target is operator.getitem and type(p.args[1]) is int for p in pieces)
        is_plain = tensor_of(call["input"]) and call.node.all_input_nodes == [call["input"]]
        if by_number and is_plain and not any(facts(piece).effect for piece in pieces):
            for piece in pieces:
                rewrite(piece, _piece, call["input"], piece.args[1], {**call.args, "input": None})
            if not pieces:
                remove_if_unused(call.node)

    def samples(self) -> Iterator[Sample]:
        yield Sample(lambda x: torch.chunk(x, 3, 2)[1] + x.chunk(3, dim=2)[2])
        yield Sample(lambda x: torch.split(x, 3, 1)[1] + x.split([1, 3], 1)[0])
        yield Sample(lambda x: x.split(3, 1)[-1] * x.split([2, 1, 1], 1)[-2] + x.chunk(3, 1)[-2])
        yield Sample(lambda x: torch.unbind(x, 2)[1] + x.unbind(-1)[-2])


def _piece(x: Any, index: int, settings: dict[str, Any]) -> Any:
    axis, size = settings["dim"], settings.get("sizes")
    if isinstance(size, tuple | list):
        start = sum(size[:index])
        return aten.slice.Tensor(x, axis, start, start + size[index])
    if "chunks" in settings:
        size = (x.size(axis) + (settings["chunks"] - 1)) // settings["chunks"]
    if size is None:
        return torch.select(x, axis, index)
    place = index if index >= 0 else (x.size(axis) - 1) // size + (index + 1)
    return aten.slice.Tensor(x, axis, size * place, size * (place + 1))
