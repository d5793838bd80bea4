"""Explicit padding, and rolling."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn

from fxquant import steps
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp, Operands, per_axis, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample, each, spatial

aten = torch.ops.aten
_ZERO_PADS = (nn.ZeroPad1d, nn.ZeroPad2d, nn.ZeroPad3d)
_CONSTANT_PADS = (nn.ConstantPad1d, nn.ConstantPad2d, nn.ConstantPad3d)
_MODULES = {
    "constant": _ZERO_PADS + _CONSTANT_PADS,
    "reflect": (nn.ReflectionPad1d, nn.ReflectionPad2d, nn.ReflectionPad3d),
    "replicate": (nn.ReplicationPad1d, nn.ReplicationPad2d, nn.ReplicationPad3d),
    "circular": (nn.CircularPad1d, nn.CircularPad2d, nn.CircularPad3d),
}


@register_op
class Pad(KernelOp):
    name = "pad"
    operands = Operands.COMMUTE
    spellings = (
        Spelling((F.pad, aten.pad), ("input", "pad"), {"mode": "constant", "value": None}),
        Spelling(
            (torch.constant_pad_nd, aten.constant_pad_nd),
            ("input", "pad"),
            {"value": 0},
            {"mode": "constant"},
        ),
        *(
            Spelling(types, ("input", "padding"), {"value": 0}, {"mode": mode})
            for mode, types in _MODULES.items()
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Pad:
        value = float(setting(call, "value") or 0)
        if not math.isfinite(value):
            raise Unsupported("its fill value is not finite")
        amounts = build.sizes(call["pad" if call.module is None else "padding"])
        common = build.common(call["input"])
        return steps.Pad(**common, amounts=amounts, mode=setting(call, "mode"), value=value)

    def keeps_range(self, call: Call) -> bool:
        return not setting(call, "value")

    def samples(self) -> Iterator[Sample]:
        yield Sample(F.pad, (1, -1, 2, 0))
        yield Sample(torch.constant_pad_nd, (0, 1), 0.5)
        for mode, kinds in _MODULES.items():
            yield Sample(F.pad, (1, 2, 0, 1), mode)
            for index, kind in enumerate(kinds):  # ranks 1 to 3, and again with a value
                yield Sample(kind, 2, *[-0.5] * (index // 3), shape=spatial(index % 3 + 1))


@register_op
class Roll(KernelOp):
    name = "roll"
    operands = Operands.COMMUTE
    spellings = (Spelling((torch.roll, "roll", aten.roll), ("input", "shifts"), {"dims": ()}),)

    def step(self, call: Call, build: StepBuilder) -> steps.Roll:
        if (axes := per_axis(call, "dims", 1)) in ((), (None,)):
            raise Unsupported("it names no axis")
        return steps.Roll(**build.common(call["input"]), shifts=build.sizes(call["shifts"]), axes=axes)

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], (-2, 9), (2, -1)) + each(self.spellings[0], shifts=1, dims=1)
        yield Sample(lambda x: x.roll((x.size(2) // 2, 1, 6), (2, 2, 3)))
        yield Sample(torch.roll, 5, in_float=True)
