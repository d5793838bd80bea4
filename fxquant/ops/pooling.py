"""Max pools, average pools and means."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from fxquant import steps
from fxquant.graph.facts import is_float32, shape_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp, Operands, per_axis, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.rewriting import rewrite
from fxquant.ops.samples import Sample, each, spatial
from fxquant.program.sizes import Dim

aten = torch.ops.aten
_WINDOW = {"stride": None, "padding": 0}
MAX_SETTINGS = _WINDOW | {"dilation": 1, "ceil_mode": False, "return_indices": False}


def for_each_rank(
    targets: Callable[[int], tuple[Any, ...]], size: str, optional: dict[str, Any], **implied: Any
) -> Iterator[Spelling]:
    for rank in (1, 2, 3):
        yield Spelling(targets(rank), ("input", size), optional, {"rank": rank, **implied})


def named(module: str, function: str) -> Callable[[int], tuple[Any, ...]]:
    places = ((nn, module), (F, function), (aten, function))
    return lambda rank: tuple(getattr(namespace, f"{name}{rank}d") for namespace, name in places)


def window_of(call: Call) -> dict[str, Any]:
    rank = call["rank"]
    return {
        "kernel": per_axis(call, "kernel_size", rank),
        "stride": per_axis(call, "stride" if call["stride"] else "kernel_size", rank),
        "padding": per_axis(call, "padding", rank),
        "ceil_mode": bool(setting(call, "ceil_mode")),
    }


def _is_global(call: Call) -> bool:
    """Whether the window is the input's own size, as in `F.max_pool1d(x, x.size(2))`."""
    x, rank = call["input"], call["rank"]
    settings = (call["padding"], call.args.get("dilation", 1), call.args.get("divisor_override"))
    if not is_float32(x) or settings != (0, 1, None):
        return False
    try:
        window = StepBuilder(call.node).sizes(call["kernel_size"])
    except Unsupported:
        return False
    axes = len(shape_of(x))
    sides = [(side.value, side.axis % axes) if isinstance(side, Dim) else None for side in window]
    return sides == [(x.name, axis) for axis in range(axes - rank, axes)]


@register_op
class MaxPool(KernelOp):
    name = "max_pool"
    operands = Operands.COMMUTE
    spellings = (
        *for_each_rank(named("MaxPool", "max_pool"), "kernel_size", MAX_SETTINGS),
        *for_each_rank(lambda rank: (getattr(torch, f"max_pool{rank}d"),), "kernel_size", MAX_SETTINGS),
    )

    def normalise(self, call: Call) -> None:
        if call["return_indices"] is False and _is_global(call):
            rewrite(call.node, torch.amax, call["input"], tuple(range(-call["rank"], 0)), True)

    def step(self, call: Call, build: StepBuilder) -> steps.MaxPool:
        if call["return_indices"]:
            raise Unsupported("its return_indices is neither True nor False")
        dilation = per_axis(call, "dilation", call["rank"])
        return steps.MaxPool(**build.common(call["input"]), **window_of(call), dilation=dilation)

    def samples(self) -> Iterator[Sample]:
        for spelling in self.spellings:
            yield from each(spelling, 3, 2, 1, ceil_mode=True, shape=spatial(spelling.implied["rank"]))
        yield Sample(nn.MaxPool2d, (2, 3), dilation=2)


class _Average(KernelOp):
    operands = Operands.ROUNDED

    def error_gain(self, call: Call, operand: Node, peak: Callable[[Node], float]) -> float:
        averaged = math.prod(shape_of(operand)) / max(math.prod(shape_of(call.node)), 1)
        return max(averaged, 1) ** -0.5


@register_op
class AvgPool(_Average):
    name = "avg_pool"
    spellings = tuple(
        for_each_rank(
            named("AvgPool", "avg_pool"),
            "kernel_size",
            _WINDOW | {"ceil_mode": False, "count_include_pad": True, "divisor_override": None},
        )
    )

    def normalise(self, call: Call) -> None:
        if _is_global(call):
            rewrite(call.node, getattr(F, f"adaptive_avg_pool{call['rank']}d"), call["input"], 1)

    def step(self, call: Call, build: StepBuilder) -> steps.AvgPool:
        return steps.AvgPool(
            **build.common(call["input"]),
            **window_of(call),
            count_include_pad=bool(setting(call, "count_include_pad")),
            divisor=setting(call, "divisor_override"),
        )

    def samples(self) -> Iterator[Sample]:
        for rank, spelling in enumerate(self.spellings, start=1):
            yield from each(spelling, 3, 2, 1, count_include_pad=False, shape=spatial(rank))
        yield Sample(nn.AvgPool2d, 2, divisor_override=3)


@register_op
class AdaptiveAvgPool(_Average):
    name = "adaptive_avg_pool"
    spellings = tuple(for_each_rank(named("AdaptiveAvgPool", "adaptive_avg_pool"), "output_size", {}))

    def step(self, call: Call, build: StepBuilder) -> steps.AdaptiveAvgPool:
        size = call["output_size"]
        if isinstance(size, tuple | list):
            sizes = tuple(None if length is None else build.size(length) for length in size)
        else:
            sizes = build.sizes(size)
        sizes = sizes * call["rank"] if len(sizes) == 1 else sizes
        return steps.AdaptiveAvgPool(**build.common(call["input"]), size=sizes)

    def samples(self) -> Iterator[Sample]:
        for rank, spelling in enumerate(self.spellings, start=1):
            yield from each(spelling, 3, shape=spatial(rank))
        yield Sample(nn.AdaptiveAvgPool2d, (1, None))


@register_op
class Mean(_Average):
    name = "mean"
    spellings = (Spelling((torch.mean, "mean", aten.mean), ("input", "dim"), {"keepdim": False}),)

    def step(self, call: Call, build: StepBuilder) -> steps.Mean:
        axes = per_axis(call, "dim", 1)
        if not axes or None in axes or not shape_of(call.node):
            raise Unsupported("it averages the whole tensor")
        return steps.Mean(**build.common(call["input"]), axes=axes, keepdim=bool(setting(call, "keepdim")))

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], (2, 3)) + each(self.spellings[0], dim=1, keepdim=True)
