"""Ops that no model spells. The graph of a block with a key-value cache is rewritten to them."""

from collections.abc import Iterator
from typing import Any

import torch

from fxquant import steps
from fxquant.graph.facts import shape_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp, setting
from fxquant.ops.builder import StepBuilder
from fxquant.ops.samples import Sample
from fxquant.steps.generation import attend_to_cache, rotate

_WIDENED = (torch.float32, torch.bfloat16)
_library = torch.library.Library("fxquant", "FRAGMENT")


def _define(name: str, parameters: str, function: Any) -> Any:
    """As an operator, which both front ends and saved graphs keep whole."""
    _library.define(f"{name}({parameters}) -> Tensor")
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxquant::{name}", function, lib=_library)
    return getattr(torch.ops.fxquant, name).default


ATTEND_TO_CACHE = _define(
    "attend_to_cache",
    "Tensor query, Tensor[] keys, Tensor[] values, Tensor? mask, float? scale",
    attend_to_cache,
)
ROTATE = _define("rotate", "Tensor input, Tensor cos, Tensor sin", rotate)


@register_op
class CachedAttention(KernelOp):
    name = "cached_attention"
    spellings = (Spelling((ATTEND_TO_CACHE,), ("query", "keys", "values", "mask", "scale")),)

    def step(self, call: Call, build: StepBuilder) -> steps.CachedAttention:
        (keys, *new_keys), (values, *new_values) = call["keys"], call["values"]
        common = build.common(call["query"])
        common["inputs"] += tuple(build.value(x, _WIDENED) for x in (keys, values))
        common["inputs"] += tuple(map(build.value, (*new_keys, *new_values)))
        if call["mask"] is not None:
            common["inputs"] += (build.value(call["mask"], (torch.bool, torch.float32)),)
        return steps.CachedAttention(**common, appends=bool(new_keys), scale=setting(call, "scale"))

    def samples(self) -> Iterator[Sample]:
        def shared(x: Any) -> list[Any]:
            return [x.tanh()[:, :2], x[:, 2:, :3]]

        yield Sample(ATTEND_TO_CACHE, shared, shared, None, None)
        yield Sample(
            ATTEND_TO_CACHE, lambda x: [x.tanh()], lambda x: [x], torch.ones(1, 1, 6, 6).tril() > 0, 0.7
        )


@register_op
class Rotary(KernelOp):
    name = "rotary"
    spellings = (Spelling((ROTATE,), ("input", "cos", "sin")),)

    def step(self, call: Call, build: StepBuilder) -> steps.Rotary:
        common = build.common(call["input"])
        common["inputs"] += tuple(build.value(call[name], _WIDENED) for name in ("cos", "sin"))
        return steps.Rotary(**common, half=shape_of(call["input"])[-1] // 2)

    def samples(self) -> Iterator[Sample]:
        yield Sample(ROTATE, torch.randn(1, 6, 6), lambda x: x[:, 0].tanh())
