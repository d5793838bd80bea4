"""Nearest-neighbour and linear resizing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from fxquant.graph.facts import shape_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.kernels import steps
from fxquant.ops.base import KernelOp, Operands, per_axis, setting
from fxquant.ops.builder import StepBuilder, Unsupported

aten = torch.ops.aten
_TARGET = {"size": None, "scale_factor": None}
_GENERAL = (nn.Upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d, F.interpolate)
_SETTINGS = _TARGET | {
    "mode": "nearest",
    "align_corners": None,
    "recompute_scale_factor": None,
    "antialias": False,
}


@register_op
class Upsample(KernelOp):
    name = "upsample"
    operands = Operands.COMMUTE
    spellings = (
        Spelling(_GENERAL, optional=_SETTINGS),
        Spelling(
            (aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec),
            optional=_TARGET,
            implied={"mode": "nearest", "recompute_scale_factor": None},
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Upsample:
        mode = setting(call, "mode")
        if mode not in ("nearest", "nearest-exact"):
            raise Unsupported(f"there is no kernel for mode {mode!r}")
        return steps.Upsample(
            **build.common(call["input"]), **_target(call, build), exact=mode == "nearest-exact"
        )


class _IfLinear(Spelling):
    def bind(self, node: Node, module: nn.Module | None) -> dict[str, Any] | None:
        args = super().bind(node, module)
        return (
            args
            if args and args["mode"] in ("linear", "bilinear", "trilinear") and not args["antialias"]
            else None
        )


@register_op
class Interpolate(KernelOp):
    name = "interpolate"
    spellings = (
        _IfLinear(_GENERAL, optional=_SETTINGS),
        Spelling(
            (aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec),
            ("input", "size", "align_corners", "scale_factor"),
            implied={"recompute_scale_factor": None},
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Interpolate:
        common, corners = build.common(call["input"]), bool(setting(call, "align_corners"))
        return steps.Interpolate(**common, **_target(call, build), align_corners=corners)


def _target(call: Call, build: StepBuilder) -> dict[str, Any]:
    rank = len(shape_of(call["input"])) - 2
    if call["size"] is not None:
        size = build.sizes(call["size"])
        return {"size": size * rank if len(size) == 1 else size}
    factors = tuple(map(float, per_axis(call, "scale_factor", rank)))
    if setting(call, "recompute_scale_factor") and not all(factor.is_integer() for factor in factors):
        raise Unsupported("it recomputes a fractional scale factor")
    return {"scale_factor": factors}
