"""Batch, layer, RMS, group and instance norm, and the variances that other norms are written with."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fxquant import steps
from fxquant.graph.facts import shape_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.ops.base import KernelOp, per_axis, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample, each, random_weight, spatial
from fxquant.program.checks import FLOAT32, LARGEST

aten = torch.ops.aten
_AFFINE = {"weight": None, "bias": None}
_STATISTICS = ("running_mean", "running_var")
_SETTINGS = {"training": False, "momentum": 0.1, "eps": 1e-5}


@register_op
class BatchNorm(KernelOp):
    name = "batch_norm"
    fuses_activation = True
    spellings = (
        Spelling(
            (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, F.batch_norm),
            ("input", *_STATISTICS),
            _AFFINE | _SETTINGS,
        ),
        Spelling(
            (torch.batch_norm, aten.batch_norm),
            ("input", *_AFFINE, *_STATISTICS),
            _SETTINGS | {"cudnn_enabled": True},
        ),
    )

    def scale_and_shift(self, call: Call) -> tuple[torch.Tensor, torch.Tensor]:
        """float64 factors and offsets, one per channel, that the norm amounts to."""
        mean, variance, weight, bias = (setting(call, name) for name in (*_STATISTICS, *_AFFINE))
        if mean is None or setting(call, "training"):
            raise Unsupported("it normalises by each batch's own statistics")
        scale = 1 / (variance.detach().double() + setting(call, "eps")).sqrt()
        scale = scale if weight is None else scale * weight.detach()
        return scale, (0 if bias is None else bias.detach()) - mean.detach() * scale

    def step(self, call: Call, build: StepBuilder) -> steps.Affine:
        scale, shift = self.scale_and_shift(call)
        return steps.Affine(
            **build.common(call["input"]),
            scale=build.constant("scale", scale.float()),
            shift=build.constant("shift", shift.float()),
        )

    def samples(self) -> Iterator[Sample]:
        for rank, kind in enumerate((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), start=1):
            yield Sample(kind, 4, eps=0.5, shape=spatial(rank))
        yield Sample(nn.SyncBatchNorm, 4, affine=False)
        mean, variance = torch.randn(4), torch.rand(4) + 0.5
        yield Sample(F.batch_norm, mean, variance, random_weight(4))
        yield Sample(
            torch.batch_norm, random_weight(4), random_weight(4), mean, variance, False, 0.1, 1e-3, False
        )


@register_op
class LayerNorm(KernelOp):
    name = "layer_norm"
    spellings = (
        Spelling(
            (nn.LayerNorm, F.layer_norm, torch.layer_norm, aten.layer_norm),
            ("input", "normalized_shape"),
            _AFFINE | {"eps": 1e-5, "cudnn_enable": True},
            {"centred": True},
        ),
        Spelling(
            (nn.RMSNorm, F.rms_norm, torch.rms_norm, aten.rms_norm),
            ("input", "normalized_shape"),
            {"weight": None, "eps": None},
            {"bias": None, "centred": False},
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.LayerNorm:
        shape = per_axis(call, "normalized_shape", 1)
        if len(shape) != 1:
            raise Unsupported("it normalises over several axes")
        eps = setting(call, "eps")
        eps = torch.finfo(torch.float32).eps if eps is None else float(eps)
        fields = build.common(call["input"]) | _affine(call, build)
        return steps.LayerNorm(**fields, width=shape[0], eps=eps, centred=call["centred"])

    def samples(self) -> Iterator[Sample]:
        for spelling in self.spellings:
            yield from each(spelling, (6,), eps=0.01) + each(spelling.targets[1:], (6,), random_weight(6))


@register_op
class GroupNorm(KernelOp):
    name = "group_norm"
    fuses_activation = True
    spellings = (
        Spelling(
            (nn.GroupNorm, F.group_norm, torch.group_norm, aten.group_norm),
            ("input", "num_groups"),
            _AFFINE | {"eps": 1e-5, "cudnn_enabled": True},
        ),
        *(
            Spelling(
                (kind,), ("input", "num_features", "track_running_stats", *_AFFINE, "eps"), {}, {"rank": rank}
            )
            for rank, kind in enumerate((nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d), start=3)
        ),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.GroupNorm:
        common, shape = build.common(call["input"]), shape_of(call["input"])
        if "rank" in call.args and (call["track_running_stats"] or len(shape) != call["rank"]):
            raise Unsupported("it keeps running statistics, or its input has no batch axis")
        groups = setting(call, "num_groups") if "num_groups" in call.args else shape[1]
        eps = float(setting(call, "eps"))
        return steps.GroupNorm(**common, channels=shape[1], groups=groups, eps=eps, **_affine(call, build))

    def samples(self) -> Iterator[Sample]:
        yield Sample(nn.GroupNorm, 2, 4)
        yield from each(self.spellings[0].targets[1:], 2, random_weight(4), random_weight(4))
        for rank, spelling in enumerate(self.spellings[1:], start=1):
            yield from each(spelling, 4, affine=rank == 2, shape=spatial(rank))


@register_op
class UnitLength(KernelOp):
    name = "normalize"
    spellings = (Spelling((F.normalize,), optional={"p": 2, "dim": 1, "eps": 1e-12, "out": None}),)

    def step(self, call: Call, build: StepBuilder) -> steps.UnitLength:
        axes, eps = per_axis(call, "dim", 1), setting(call, "eps")
        if setting(call, "p") != 2 or len(axes) != 1 or type(axes[0]) is not int or call["out"] is not None:
            raise Unsupported("it is not by the Euclidean norm along one axis")
        if not 0 <= eps <= FLOAT32.max:
            raise Unsupported(f"its eps is {eps}")
        return steps.UnitLength(**build.common(call["input"]), axis=axes[0], eps=float(eps))

    def samples(self) -> Iterator[Sample]:
        yield from (Sample(F.normalize), Sample(F.normalize, dim=-1, eps=1.0))
        yield Sample(F.normalize, 1, in_float=True)


class _Spread(KernelOp):
    def step(self, call: Call, build: StepBuilder) -> steps.Variance:
        axes = per_axis(call, "dim", 1)
        if len(axes) != 1 or type(axes[0]) is not int or not setting(call, "keepdim"):
            raise Unsupported("it is not along one axis, with keepdim")
        given = (setting(call, name) for name in ("correction", "unbiased"))
        correction = next((float(number) for number in given if number is not None), 1.0)
        if not 0 <= correction <= LARGEST:
            raise Unsupported(f"its correction is {correction}")
        common = build.common(call["input"])
        return steps.Variance(**common, axis=axes[0], correction=correction, root=self.name == "std")

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], 1, keepdim=True) + each(self.spellings[0], -1, False, True)
        yield Sample(self.name, dim=(2,), keepdim=True, correction=2)
        yield Sample(self.name, dim=(2, 3), keepdim=True, in_float=True)


_SPREAD = {"dim": None, "unbiased": None, "keepdim": False, "correction": None}


@register_op
class Variance(_Spread):
    name = "var"
    spellings = (Spelling((torch.var, "var", aten.var), optional=_SPREAD),)


@register_op
class Deviation(_Spread):
    name = "std"
    spellings = (Spelling((torch.std, "std", aten.std), optional=_SPREAD),)


def _affine(call: Call, build: StepBuilder) -> dict[str, Any]:
    return {name: build.optional_constant(name, setting(call, name)) for name in _AFFINE}
