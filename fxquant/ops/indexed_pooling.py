"""Max pools whose indices are used, and unpools."""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from fxquant import steps
from fxquant.graph.edits import bypass
from fxquant.graph.facts import facts, inherit, record, tensor_of
from fxquant.graph.registry import Call, Spelling, call_of, register_op
from fxquant.ops.base import KernelOp, Operands, per_axis
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.pooling import MAX_SETTINGS, for_each_rank, named, window_of
from fxquant.ops.samples import Sample, each, spatial
from fxquant.ops.weighted import is_pick
from fxquant.program.sizes import Arithmetic, Size

aten = torch.ops.aten


def _picks(pair: Node) -> tuple[list[Node], list[Node]]:
    """The nodes that take the values out of a pool's result, and those that take the indices."""
    picks = [user for user in pair.users if is_pick(user)]
    return [p for p in picks if p.args[1] in (0, -2)], [p for p in picks if p.args[1] in (1, -1)]


@register_op
class IndexedMaxPool(KernelOp):
    """It reads floats, since rounding first would make ties and so move the indices."""

    name = "indexed_max_pool"
    spellings = (
        *(
            replace(plain, targets=plain.targets[:2], only_if=lambda args: args["return_indices"] is True)
            for plain in for_each_rank(named("MaxPool", "max_pool"), "kernel_size", MAX_SETTINGS)
        ),
        *for_each_rank(
            lambda rank: tuple(getattr(space, f"max_pool{rank}d_with_indices") for space in (F, aten)),
            "kernel_size",
            MAX_SETTINGS,
            return_indices=True,
        ),
    )

    def normalise(self, call: Call) -> None:
        node, (values, indices) = call.node, _picks(call.node)
        if values and len(values) == len(node.users):
            self._drop_indices(call, values)
        elif any(user.op == "output" for user in node.users):
            # A region gives tensors, so a pair that the model returns is put together again after it.
            with node.graph.inserting_after(node):
                pair = tuple(
                    found[0] if found else _pick(node, i) for i, found in enumerate((values, indices))
                )
            output = node.graph.output_node()
            output.args = torch.fx.map_arg(output.args, lambda source: pair if source is node else source)

    def _drop_indices(self, call: Call, values: list[Node]) -> None:
        node, function = call.node, getattr(F, f"max_pool{call['rank']}d")
        settings = {name: call[name] for name in ("kernel_size", *MAX_SETTINGS) if name != "return_indices"}
        with node.graph.inserting_before(node):
            pool = node.graph.call_function(function, (call["input"],), settings)
        record(pool, name=facts(node).name, origin=facts(node).origin, tensor=tensor_of(values[0]))
        for user in values:
            bypass(user, pool)
        node.graph.erase_node(node)

    def results(self, call: Call) -> list[Node]:
        values, indices = _picks(call.node)
        return values + indices

    def step(self, call: Call, build: StepBuilder) -> steps.IndexedMaxPool:
        node, (values, indices) = call.node, _picks(call.node)
        if len(node.users) != len(values[:1] + indices[:1]) or any(facts(pick).effect for pick in node.users):
            raise Unsupported("its pair of results is not simply unpacked")
        readers = (call_of(user, KernelOp) for pick in indices for user in pick.users)
        if any(reader and reader.op.starts_region for reader in readers):
            raise Unsupported("its indices look up a table, which takes them only from outside its region")
        output, places = (
            found[0].name if found else f"{node.name}:{i}" for i, found in enumerate((values, indices))
        )
        common = build.common(call["input"])
        common["output"] = output
        return steps.IndexedMaxPool(
            **common,
            **window_of(call),
            dilation=per_axis(call, "dilation", call["rank"]),
            indices=places,
        )

    def samples(self) -> Iterator[Sample]:
        for rank in (1, 2, 3):
            pools = getattr(F, f"max_pool{rank}d_with_indices"), getattr(F, f"max_pool{rank}d")
            yield from each(pools, 2, return_indices=True, result=0, shape=spatial(rank))
            yield Sample(_RoundTrip, spatial(rank), 3, 2, 1, shape=spatial(rank))


def _pick(pair: Node, position: int) -> Node:
    pick = pair.graph.call_function(operator.getitem, (pair, position))
    inherit(pick, pair, ("values", "indices")[position])
    return pick


@register_op
class MaxUnpool(KernelOp):
    name = "max_unpool"
    operands = Operands.COMMUTE
    spellings = (
        *(
            Spelling(
                (target,), ("input", "indices"), dict.fromkeys(names.split()) | {"padding": 0}, {"rank": rank}
            )
            for rank in (1, 2, 3)
            for target, names in (
                (getattr(nn, f"MaxUnpool{rank}d"), "output_size kernel_size stride padding"),
                (getattr(F, f"max_unpool{rank}d"), "kernel_size stride padding output_size"),
            )
        ),
        Spelling((aten.max_unpool2d,), ("input", "indices", "output_size"), implied={"rank": 2}),
        Spelling(
            (aten.max_unpool3d,), ("input", "indices", "output_size", "stride", "padding"), {}, {"rank": 3}
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.MaxUnpool:
        common, indices, rank = build.common(call["input"]), call["indices"], call["rank"]
        # Export shows a 1-d unpool as a 2-d one. No step adds an axis to indices, so this one does without it.
        if getattr(indices, "target", None) is aten.unsqueeze.default and indices.args[1] == -1:
            indices = indices.args[0]
        common["inputs"] += (build.value(indices, (torch.int64,)),)
        if call["output_size"] is not None:
            return steps.MaxUnpool(**common, size=build.sizes(call["output_size"])[-rank:])
        # Measuring the values would keep a rounding of them from being dropped.
        counts = build.shape(indices)[-rank:]
        kernel, padding = (per_axis(call, name, rank) for name in ("kernel_size", "padding"))
        axes = zip(
            counts, kernel, per_axis(call, "stride", rank) if call["stride"] else kernel, padding, strict=True
        )
        size: list[Size] = [Arithmetic("add", Arithmetic("mul", n, s), k - s - 2 * p) for n, k, s, p in axes]
        return steps.MaxUnpool(**common, size=tuple(size))

    def samples(self) -> Iterator[Sample]:
        for rank in (1, 2, 3):
            even = (4, *(4, 6, 8)[-rank:])
            yield Sample(_RoundTrip, spatial(rank), 2, shape=spatial(rank))
            yield Sample(_RoundTrip, even, 2, is_functional=True, shape=even)


class _RoundTrip(nn.Module):
    """A sample that pools and unpools. Its offsets are far apart, so that rounding moves no index."""

    def __init__(self, shape: tuple[int, ...], *window: int, is_functional: bool = False) -> None:
        super().__init__()
        self.rank, self.window, self.is_functional = len(shape) - 1, window, is_functional
        self.offsets = nn.Parameter(10.0 * torch.randperm(math.prod(shape)).reshape(shape))
        self.pool = getattr(nn, f"MaxPool{self.rank}d")(*window, return_indices=True)
        self.unpool = getattr(nn, f"MaxUnpool{self.rank}d")(*window)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values, indices = self.pool(x + self.offsets)
        if self.is_functional:
            return getattr(F, f"max_unpool{self.rank}d")(values, indices, *self.window)
        return self.unpool(values, indices, output_size=x.size())
