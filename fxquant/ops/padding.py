"""Explicit padding."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.kernels import steps
from fxquant.ops.base import KernelOp, Operands, setting
from fxquant.ops.builder import StepBuilder, Unsupported

aten = torch.ops.aten
_MODULES = {
    "constant": (
        nn.ZeroPad1d,
        nn.ZeroPad2d,
        nn.ZeroPad3d,
        nn.ConstantPad1d,
        nn.ConstantPad2d,
        nn.ConstantPad3d,
    ),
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
        return steps.Pad(
            **build.common(call["input"]), amounts=amounts, mode=setting(call, "mode"), value=value
        )

    def keeps_range(self, call: Call) -> bool:
        return not setting(call, "value")
