"""Nearest-neighbour, linear and bicubic resizing, and pixel shuffle."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fxquant import steps
from fxquant.core.torch_private.operators import renamed_functions
from fxquant.graph.facts import shape_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp, Operands, per_axis, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample, each, spatial

aten = torch.ops.aten
_TARGET = {"size": None, "scale_factor": None}
_GENERAL = (nn.Upsample, F.interpolate)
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
        Spelling((*_GENERAL, nn.UpsamplingNearest2d), optional=_SETTINGS),
        Spelling(
            [renamed_functions()[f"fxquant.upsample_nearest_exact{rank}d"] for rank in (1, 2, 3)],
            optional=_TARGET,
            implied={"mode": "nearest-exact", "recompute_scale_factor": None},
        ),
        Spelling(
            (aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec),
            optional=_TARGET,
            implied={"mode": "nearest", "recompute_scale_factor": None},
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Upsample:
        mode = setting(call, "mode")
        if mode not in ("nearest", "nearest-exact"):
            raise Unsupported(
                f"there is no kernel for mode {mode!r}" + " with antialiasing" * (mode != "area")
            )
        common = build.common(call["input"])
        return steps.Upsample(**common, **_target(call, build), exact=mode == "nearest-exact")

    def samples(self) -> Iterator[Sample]:
        yield from each((nn.Upsample, nn.UpsamplingNearest2d, F.interpolate), scale_factor=2)
        yield Sample(F.interpolate, (9, 4), mode="nearest-exact")
        yield Sample(F.interpolate, scale_factor=1.5, shape=spatial(3))
        yield Sample(F.interpolate, scale_factor=2, mode="bilinear", antialias=True, in_float=True)


def _in_modes(targets: tuple[Any, ...], *modes: str) -> Spelling:
    return Spelling(
        targets, optional=_SETTINGS, only_if=lambda args: args["mode"] in modes and not args["antialias"]
    )


@register_op
class Interpolate(KernelOp):
    name = "interpolate"
    spellings = (
        _in_modes((*_GENERAL, nn.UpsamplingBilinear2d), "linear", "bilinear", "trilinear"),
        Spelling(
            (aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec),
            ("input", "size", "align_corners", "scale_factor"),
            implied={"recompute_scale_factor": None},
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Interpolate:
        common, corners = build.common(call["input"]), bool(setting(call, "align_corners"))
        return steps.Interpolate(**common, **_target(call, build), align_corners=corners)

    def samples(self) -> Iterator[Sample]:
        yield Sample(nn.UpsamplingBilinear2d, scale_factor=2)
        yield Sample(nn.Upsample, 9, mode="linear", shape=spatial(1))
        yield Sample(F.interpolate, scale_factor=1.5, mode="trilinear", shape=spatial(3))


@register_op
class Bicubic(KernelOp):
    name = "bicubic"
    joins_readers = True
    spellings = (
        _in_modes(_GENERAL, "bicubic"),
        Spelling(
            (aten.upsample_bicubic2d.vec,),
            ("input", "size", "align_corners", "scale_factor"),
            implied={"recompute_scale_factor": None},
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Bicubic:
        common, corners = build.common(call["input"]), bool(setting(call, "align_corners"))
        return steps.Bicubic(**common, **_target(call, build), align_corners=corners)

    def samples(self) -> Iterator[Sample]:
        yield from each(_GENERAL, scale_factor=2, mode="bicubic")
        yield Sample(F.interpolate, (9, 4), mode="bicubic", align_corners=True)
        yield Sample(F.interpolate, scale_factor=(1.1, 1.7), mode="bicubic")


@register_op
class PixelShuffle(KernelOp):
    name = "pixel_shuffle"
    operands = Operands.COMMUTE
    spellings = (
        Spelling(
            (nn.PixelShuffle, F.pixel_shuffle, aten.pixel_shuffle),
            ("input", "upscale_factor"),
            {},
            {"inverse": False},
        ),
        Spelling(
            (nn.PixelUnshuffle, F.pixel_unshuffle, aten.pixel_unshuffle),
            ("input", "downscale_factor"),
            implied={"inverse": True},
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.PixelShuffle:
        factor = setting(call, "downscale_factor" if call["inverse"] else "upscale_factor")
        return steps.PixelShuffle(**build.common(call["input"]), factor=factor, inverse=call["inverse"])

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], 2) + each(self.spellings[1], 3)


def _target(call: Call, build: StepBuilder) -> dict[str, Any]:
    rank = len(shape_of(call["input"])) - 2
    if call["size"] is not None:
        size = build.sizes(call["size"])
        return {"size": size * rank if len(size) == 1 else size}
    factors = tuple(map(float, per_axis(call, "scale_factor", rank)))
    if setting(call, "recompute_scale_factor") and not all(factor.is_integer() for factor in factors):
        raise Unsupported("it recomputes a fractional scale factor")
    return {"scale_factor": factors}
