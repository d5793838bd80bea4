"""Elementwise activations, which a layer's kernel can apply before it writes."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fxquant import steps
from fxquant.graph.facts import shape_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample, each, random_weight

aten = torch.ops.aten
_INPLACE = {"inplace": False}


def _plain(kind: str, *targets: Any, **implied: float | None) -> Spelling:
    return Spelling(targets, optional=_INPLACE, implied={"kind": kind, **implied})


@register_op
class Activation(KernelOp):
    name = "activation"
    spellings = (
        _plain("clamp", nn.ReLU, F.relu, torch.relu, "relu", aten.relu, min=0.0, max=None),
        _plain("clamp", nn.ReLU6, F.relu6, aten.relu6, min=0.0, max=6.0),
        _plain("hardswish", nn.Hardswish, F.hardswish, aten.hardswish),
        _plain("hardsigmoid", nn.Hardsigmoid, F.hardsigmoid, aten.hardsigmoid),
        _plain("silu", nn.SiLU, F.silu, aten.silu),
        _plain("mish", nn.Mish, F.mish, aten.mish),
        _plain("sigmoid", nn.Sigmoid, F.sigmoid, torch.sigmoid, "sigmoid", aten.sigmoid),
        _plain("tanh", nn.Tanh, F.tanh, torch.tanh, "tanh", aten.tanh),
        Spelling(
            (nn.Hardtanh, F.hardtanh, aten.hardtanh),
            optional={"min_val": -1.0, "max_val": 1.0, **_INPLACE},
            implied={"kind": "hardtanh"},
        ),
        Spelling(
            (torch.clamp, torch.clip, "clamp", "clip", aten.clamp, aten.clip),
            optional={"min": None, "max": None},
            implied={"kind": "clamp"},
        ),
        Spelling(
            (nn.LeakyReLU, F.leaky_relu, aten.leaky_relu),
            optional={"negative_slope": 0.01, **_INPLACE},
            implied={"kind": "leaky_relu"},
        ),
        Spelling((nn.ELU, F.elu), optional={"alpha": 1.0, **_INPLACE}, implied={"kind": "elu"}),
        Spelling((aten.elu,), optional={"alpha": 1.0}, implied={"kind": "elu"}),
        Spelling((nn.GELU, F.gelu, aten.gelu), optional={"approximate": "none"}, implied={"kind": "gelu"}),
    )

    def activation(self, call: Call) -> steps.Activation:
        match call["kind"]:
            case "clamp":
                return clamp(plain_number(call, "min"), plain_number(call, "max"))
            case "hardtanh":
                return clamp(plain_number(call, "min_val"), plain_number(call, "max_val"))
            case "leaky_relu":
                return steps.Activation("leaky_relu", slope=plain_number(call, "negative_slope") or 0.0)
            case "elu":
                return steps.Activation("elu", slope=plain_number(call, "alpha") or 0.0)
            case "gelu" if setting(call, "approximate") == "tanh":
                return steps.Activation("gelu_tanh")
        return steps.Activation(call["kind"])

    def step(self, call: Call, build: StepBuilder) -> steps.Activate:
        return steps.Activate(**build.common(call["input"]), activation=self.activation(call))

    def samples(self) -> Iterator[Sample]:
        *plain, hardtanh, clamp, leaky, elu, _, gelu = self.spellings
        for spelling in plain:
            yield from each(spelling)
        yield from each(hardtanh, -0.5, 0.25)
        yield from each(clamp, max=0.5)
        yield from each(leaky, 0.2) + each(elu) + each(elu, 0.3)
        yield from each(gelu) + each(gelu, approximate="tanh")


@register_op
class PRelu(KernelOp):
    name = "prelu"
    spellings = (Spelling((nn.PReLU, F.prelu, torch.prelu, "prelu", aten.prelu), ("input", "weight")),)

    def step(self, call: Call, build: StepBuilder) -> steps.PRelu:
        slopes = setting(call, "weight").reshape(-1)
        if not shape_of(call.node) or not slopes.isfinite().all():
            raise Unsupported("its input has no dimensions, or a slope is not finite")
        return steps.PRelu(**build.common(call["input"]), slopes=build.constant("slopes", slopes))

    def samples(self) -> Iterator[Sample]:
        yield from (Sample(nn.PReLU), Sample(nn.PReLU, 4, init=-0.5))
        yield from each((F.prelu, torch.prelu, "prelu"), random_weight(4))


def plain_number(call: Call, name: str) -> float | None:
    value = setting(call, name)
    if isinstance(value, torch.Tensor) or (value is not None and math.isnan(value)):
        raise Unsupported(f"its {name} is not a plain number")
    return None if value is None else float(value)


def clamp(low: float | None, high: float | None) -> steps.Activation:
    low, high = None if low == -math.inf else low, None if high == math.inf else high
    if low is not None and high is not None and low > high:
        raise Unsupported("its lower limit is above its upper one")
    return steps.Activation("clamp", low, high)
