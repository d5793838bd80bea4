"""`grid_sample`."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from fxquant import steps
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample, random_weight

_NUMBERED = {"mode": ("bilinear", "nearest", "bicubic"), "padding_mode": ("zeros", "border", "reflection")}
"""The operator takes each setting as its place here."""


@register_op
class GridSample(KernelOp):
    name = "grid_sample"
    joins_readers = True
    spellings = (
        Spelling(
            (F.grid_sample,),
            ("input", "grid"),
            {"mode": "bilinear", "padding_mode": "zeros", "align_corners": None},
        ),
        Spelling(
            (torch.grid_sampler, torch.ops.aten.grid_sampler), ("input", "grid", *_NUMBERED, "align_corners")
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.GridSample:
        return steps.GridSample(
            **build.common(call["input"], call["grid"]),
            mode=_named(call, "mode"),
            padding=_named(call, "padding_mode"),
            align_corners=bool(setting(call, "align_corners")),
        )

    def samples(self) -> Iterator[Sample]:
        def sampled(function: Any, *settings: Any) -> Sample:
            def use(x: Any, grid: Any) -> Any:
                return function(x, x[:, :2].permute(0, 2, 3, 1) * 0.0 + grid, *settings)

            return Sample(use, random_weight(6, 6, 2))

        yield Sample(F.grid_sample, lambda x: x[:, :2].permute(0, 2, 3, 1) * 0.02, align_corners=True)
        yield sampled(F.grid_sample, "nearest", "border", False)
        yield sampled(torch.grid_sampler, 2, 0, False)
        yield sampled(torch.grid_sampler, 0, 2, True)


def _named(call: Call, name: str) -> Any:
    value, choices = setting(call, name), _NUMBERED[name]
    if value not in (*choices, *range(len(choices))):
        raise Unsupported(f"there is no kernel for {name} {value!r}")
    return value if value in choices else choices[value]
