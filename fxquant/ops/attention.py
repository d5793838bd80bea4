"""Scaled dot-product attention, and the ops that it is spelled out in."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fxquant import steps
from fxquant.graph.edits import constant_value, is_constant
from fxquant.graph.facts import is_float32, shape_of, tensor_of
from fxquant.graph.registry import Call, Spelling, call_of, register_op
from fxquant.ops.base import KernelOp, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.layer import parameters_behind
from fxquant.ops.samples import Sample, each
from fxquant.ops.views import Expand
from fxquant.program.checks import FLOAT32

aten = torch.ops.aten
_OPERANDS = ("query", "key", "value")


@register_op
class Softmax(KernelOp):
    name = "softmax"
    spellings = (
        Spelling((nn.Softmax, torch.softmax, "softmax", aten.softmax), ("input", "dim"), {"dtype": None}),
        Spelling((F.softmax,), ("input", "dim"), {"_stacklevel": 3, "dtype": None}),
    )

    def step(self, call: Call, build: StepBuilder) -> steps.Softmax:
        if (axis := setting(call, "dim")) is None:
            raise Unsupported("it names no axis")
        return steps.Softmax(**build.common(call["input"]), axis=axis)

    def samples(self) -> Iterator[Sample]:
        for spelling in self.spellings:
            yield from each(spelling, -1) + each(spelling, dim=1)


@register_op
class MaskedFill(KernelOp):
    name = "masked_fill"
    why_no_step = "it does not fill a float32 tensor with a plain number"
    spellings = (Spelling((torch.masked_fill, "masked_fill", aten.masked_fill), ("input", "mask", "value")),)

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], torch.eye(6, dtype=torch.bool), torch.tensor(0.5), in_float=True)


def _fills_with_number(args: Mapping[str, Any]) -> bool:
    value = args["value"]
    is_number = isinstance(value, int | float) and (abs(value) <= FLOAT32.max or math.isinf(value))
    return is_number and is_float32(args["input"])


@register_op
class Fill(MaskedFill):
    name = "fill"
    spellings = (replace(MaskedFill.spellings[0], only_if=_fills_with_number),)

    def step(self, call: Call, build: StepBuilder) -> steps.MaskedFill:
        common = build.common(call["input"])
        common["inputs"] += (build.value(call["mask"], (torch.bool,)),)
        return steps.MaskedFill(**common, value=float(call["value"]))

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], torch.eye(6, dtype=torch.bool), 0.5)


@register_op
class Attention(KernelOp):
    name = "attention"
    spellings = (
        Spelling(
            (F.scaled_dot_product_attention, aten.scaled_dot_product_attention),
            _OPERANDS,
            {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False},
        ),
    )

    def normalise(self, call: Call) -> None:
        """Drop a mask that hides nothing, as exported vision transformers have. A learned one may change."""
        mask = call["attn_mask"]
        mask = spread["input"] if (spread := call_of(mask, Expand)) else mask
        if tensor_of(mask) and is_constant(mask) and not parameters_behind(mask):
            value = constant_value(mask)
            if value.all() if value.dtype == torch.bool else not value.any():
                dropped = (*_OPERANDS, "attn_mask")
                settings = {name: given for name, given in call.args.items() if name not in dropped}
                call.node.args, call.node.kwargs = tuple(call[name] for name in _OPERANDS), settings

    def step(self, call: Call, build: StepBuilder) -> steps.Attention:
        if setting(call, "dropout_p"):
            raise Unsupported("it drops values at random")
        common = build.common(call["query"], call["key"], call["value"])
        if setting(call, "enable_gqa") and shape_of(call["query"])[-3] != shape_of(call["key"])[-3]:
            raise Unsupported("its query heads share keys in groups")
        if call["attn_mask"] is not None:
            common["inputs"] += (build.value(call["attn_mask"], (torch.bool, torch.float32)),)
        scale, causal = setting(call, "scale"), bool(setting(call, "is_causal"))
        scale = None if scale is None else float(scale)
        return steps.Attention(**common, scale=scale, causal=causal, int16=True)

    def samples(self) -> Iterator[Sample]:
        operands, mask = (F.scaled_dot_product_attention, torch.tanh, torch.sigmoid), torch.ones(6, 6).tril()
        yield Sample(*operands, is_causal=True)
        yield Sample(*operands, mask.bool(), scale=0.7)
        yield Sample(*operands, attn_mask=mask)
