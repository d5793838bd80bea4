"""Scaled dot-product attention."""

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxquant.graph.edits import constant_value, is_constant
from fxquant.graph.facts import shape_of, tensor_of
from fxquant.graph.registry import Call, Spelling, recognise, register_op
from fxquant.kernels import steps
from fxquant.ops.base import KernelOp, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.views import Expand

_OPERANDS = ("query", "key", "value")


@register_op
class Attention(KernelOp):
    name = "attention"
    spellings = (
        Spelling(
            (F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention),
            _OPERANDS,
            {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False},
        ),
    )

    def normalise(self, call: Call) -> None:
        """Drop a mask that hides nothing, as exported vision transformers have."""
        mask = call["attn_mask"]
        spread = recognise(mask) if isinstance(mask, Node) else None
        mask = spread["input"] if spread and isinstance(spread.op, Expand) else mask
        if tensor_of(mask) and is_constant(mask):
            value = constant_value(mask)
            if value.all() if value.dtype == torch.bool else not value.any():
                settings = {
                    name: given for name, given in call.args.items() if name not in (*_OPERANDS, "attn_mask")
                }
                call.node.args, call.node.kwargs = tuple(call[name] for name in _OPERANDS), settings

    def step(self, call: Call, build: StepBuilder) -> steps.Attention:
        if setting(call, "dropout_p"):
            raise Unsupported("it drops values at random")
        common = build.common(call["query"], call["key"], call["value"])
        if setting(call, "enable_gqa") and shape_of(call["query"])[-3] != shape_of(call["key"])[-3]:
            raise Unsupported("its query heads share keys in groups")
        if call["attn_mask"] is not None:
            common["inputs"] += (build.value(call["attn_mask"], (torch.bool, torch.float32)),)
        scale = setting(call, "scale")
        return steps.Attention(
            **common, scale=None if scale is None else float(scale), causal=bool(setting(call, "is_causal"))
        )
