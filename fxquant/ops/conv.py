"""Convs and transposed convs of one to three dimensions."""

from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from fxquant import steps
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.nn import reference
from fxquant.nn.same import SameConv1d, SameConv2d, SameConv3d
from fxquant.ops.base import one_per_axis, per_axis, setting
from fxquant.ops.builder import StepBuilder
from fxquant.ops.layer import LayerOp, constant_weights, set_weights
from fxquant.ops.samples import Sample, each, random_weight, spatial

aten = torch.ops.aten

CONVS: tuple[Any, ...] = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
SAME_CONVS = (SameConv1d, SameConv2d, SameConv3d)
_REFERENCES = (reference.Conv1d, reference.Conv2d, reference.Conv3d)
_TRANSPOSED: tuple[Any, ...] = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_TRANSPOSED_GEOMETRY = ("stride", "padding", "output_padding", "dilation")
_TRANSPOSED_REFERENCES = (reference.ConvTranspose1d, reference.ConvTranspose2d, reference.ConvTranspose3d)


class _Convolution(LayerOp):
    def update_settings(self, module: Any) -> None:
        whole, per_group, *kernel = module.weight.shape
        module.groups, module.kernel_size = int(module.groups), tuple(kernel)
        channels = (per_group * module.groups, whole)
        module.in_channels, module.out_channels = channels[::-1] if module.transposed else channels
        for name in ("stride", "padding", "dilation", "output_padding"):
            if not isinstance(value := getattr(module, name), str):
                setattr(module, name, tuple(map(int, one_per_axis(value, len(kernel)))))


@register_op
class Conv(_Convolution):
    name = "conv"
    spellings = (
        Spelling((*CONVS, *SAME_CONVS, *_REFERENCES)),
        *(
            Spelling(
                functions,
                ("input", "weight"),
                {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
                {"rank": rank},
            )
            for rank, functions in enumerate(
                ((F.conv1d, aten.conv1d), (F.conv2d, aten.conv2d), (F.conv3d, aten.conv3d)), start=1
            )
        ),
    )

    def to_module(self, call: Call) -> tuple[nn.Module, Node]:
        weight, bias = constant_weights(call)
        rank, groups = call["rank"], setting(call, "groups")
        geometry: Any = {name: per_axis(call, name, rank) for name in ("stride", "padding", "dilation")}
        channels = (weight.shape[1] * groups, weight.shape[0])
        module = CONVS[rank - 1](*channels, tuple(weight.shape[2:]), groups=groups, device="meta", **geometry)
        return set_weights(module, weight, bias), call["input"]

    def reference_class(self, module: Any) -> Any:
        return _REFERENCES[len(module.kernel_size) - 1]

    def step(self, call: Call, build: StepBuilder) -> steps.Conv:
        fields, conv = self.layer_fields(call, build), cast(Any, call.module)
        padding = tuple((amount, amount) for amount in conv.padding)
        geometry = {"stride": conv.stride, "dilation": conv.dilation, "groups": conv.groups}
        return steps.Conv(**fields, **geometry, padding=padding)

    def samples(self) -> Iterator[Sample]:
        for rank, functions in enumerate(self.spellings[1:], start=1):
            shape = spatial(rank)
            yield Sample(CONVS[rank - 1], 4, 6, 2, padding="same", padding_mode="reflect", shape=shape)
            yield Sample(SAME_CONVS[rank - 1], 4, 4, 3, 2, "same_minimal", groups=4, shape=shape)
            yield from each(
                functions, random_weight(6, 2, *[3] * rank), random_weight(6), 2, 1, groups=2, shape=shape
            )


@register_op
class ConvTranspose(_Convolution):
    name = "conv_transpose"
    spellings = (
        Spelling((*_TRANSPOSED, *_TRANSPOSED_REFERENCES), optional={"output_size": None}),
        Spelling(
            (
                *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
                *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
            ),
            ("input", "weight"),
            {"bias": None, "stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1},
        ),
    )

    def to_module(self, call: Call) -> tuple[nn.Module, Node]:
        weight, bias = constant_weights(call)
        rank, groups = weight.dim() - 2, setting(call, "groups")
        geometry: Any = {name: per_axis(call, name, rank) for name in _TRANSPOSED_GEOMETRY}
        channels = (weight.shape[0], weight.shape[1] * groups)
        kernel = tuple(weight.shape[2:])
        module = _TRANSPOSED[rank - 1](*channels, kernel, groups=groups, device="meta", **geometry)
        return set_weights(module, weight, bias), call["input"]

    def reference_class(self, module: Any) -> Any:
        return _TRANSPOSED_REFERENCES[len(module.kernel_size) - 1]

    def transposed_groups(self, module: Any) -> int:
        return module.groups

    def step(self, call: Call, build: StepBuilder) -> steps.ConvTranspose:
        fields, conv = self.layer_fields(call, build), cast(Any, call.module)
        size = call["output_size"]
        geometry = {name: getattr(conv, name) for name in (*_TRANSPOSED_GEOMETRY, "groups")}
        output_size = None if size is None else build.sizes(size)[-len(conv.stride) :]
        return steps.ConvTranspose(**fields, **geometry, output_size=output_size)

    def samples(self) -> Iterator[Sample]:
        for rank, function in enumerate(self.spellings[1].targets[:3], start=1):
            yield Sample(_TRANSPOSED[rank - 1], 4, 6, 3, 2, 1, 1, shape=spatial(rank))
            yield Sample(function, random_weight(4, 3, *[2] * rank), stride=2, groups=2, shape=spatial(rank))
