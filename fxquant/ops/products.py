"""Matrix products, which become linears or attention where they spell one out."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from fxquant.graph.edits import constant_value, is_constant
from fxquant.graph.facts import is_float32, shape_of, tensor_of
from fxquant.graph.registry import Call, Spelling, recognise, register_op
from fxquant.kernels import steps
from fxquant.kernels.program import Step
from fxquant.ops.arithmetic import Add, Mul
from fxquant.ops.base import KernelOp, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.layer import parameters_behind
from fxquant.ops.rewriting import rewrite
from fxquant.ops.views import Copy, Transpose

aten = torch.ops.aten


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


@register_op
class MaskedFill(KernelOp):
    name = "masked_fill"
    spellings = (Spelling((torch.masked_fill, "masked_fill", aten.masked_fill), ("input", "mask", "value")),)

    def step(self, call: Call, build: StepBuilder) -> Step:
        raise Unsupported("there is no kernel for it outside attention")


@register_op
class Product(KernelOp):
    name = "matmul"
    spellings = (
        Spelling(
            (
                operator.matmul,
                torch.matmul,
                torch.mm,
                torch.bmm,
                "matmul",
                "mm",
                "bmm",
                aten.matmul,
                aten.mm,
                aten.bmm,
            ),
            ("input", "other"),
            implied={"added": None, "beta": 1, "alpha": 1},
        ),
        Spelling(
            (torch.addmm, torch.baddbmm, "addmm", "baddbmm", aten.addmm, aten.baddbmm),
            ("added", "input", "other"),
            {"beta": 1, "alpha": 1},
        ),
    )

    def normalise(self, call: Call) -> None:
        if not (_is_plain(call) and is_float32(call["input"]) and is_float32(call["other"])):
            return
        x, other, added = call["input"], call["other"], call["added"]
        if (
            len(shape_of(other)) == 2
            and is_constant(other)
            and parameters_behind(other)
            and not is_constant(x)
        ):
            if added is None or (
                tensor_of(added) and is_constant(added) and shape_of(added) == shape_of(other)[1:]
            ):
                rewrite(call.node, lambda x, weight, bias: F.linear(x, weight.t(), bias), x, other, added)
        elif added is None:
            _rewrite_attention(call)

    def step(self, call: Call, build: StepBuilder) -> Step:
        raise Unsupported("it is neither a linear with fixed weights nor part of plain attention")


def _is_plain(product: Call) -> bool:
    return product["beta"] == 1 and product["alpha"] == 1


def _private(value: Any, op: type[KernelOp]) -> Call | None:
    """The call behind `value`, looking through copies, if it is an `op` whose result has no other use."""
    while isinstance(value, Node) and len(value.users) == 1 and (call := recognise(value)):
        if isinstance(call.op, op):
            return call
        if not (isinstance(call.op, Copy) and is_float32(call["input"])):
            break
        value = call["input"]
    return None


def _rewrite_attention(product: Call) -> None:
    """`softmax(query @ key * scale + mask) @ value`, where the scale and the mask are optional."""
    softmax = _private(product["input"], Softmax)
    if softmax is None or not is_float32(softmax["input"]):
        return
    scores, shape = softmax["input"], shape_of(softmax["input"])
    if len(shape) < 3 or softmax["dim"] not in (-1, len(shape) - 1):
        return
    mask, hidden = None, None
    scale: Any = 1.0
    if (fill := _private(scores, MaskedFill)) and fill["value"] == -math.inf:
        scores, hidden = fill["input"], fill["mask"]
    elif (add := _private(scores, Add)) and add["alpha"] == 1 and is_float32(add["other"]):
        scores, mask = add["input"], add["other"]
    if scaling := _private(scores, Mul):
        scores, scale = sorted((scaling["input"], scaling["other"]), key=lambda x: not isinstance(x, Node))
        scale = constant_value(scale) if is_constant(scale) and not tensor_of(scale) else None
    first = _private(scores, Product)
    if first is None or not _is_plain(first) or not isinstance(scale, int | float) or not scale > 0:
        return
    if first["added"] is not None:
        if mask is not None or hidden is not None or scale != 1:
            return
        mask = first["added"]
    operands = (first["input"], first["other"], product["other"])
    if shape_of(first.node) != shape or any(len(shape_of(operand)) != len(shape) for operand in operands):
        return
    if any(each is not None and len(shape_of(each)) < 2 for each in (mask, hidden)):
        return
    key = _before_transpose(first["other"])

    def attention(query: Any, columns: Any, value: Any, key: Any, mask: Any, hidden: Any) -> Any:
        key = columns.transpose(-2, -1) if key is None else key
        return F.scaled_dot_product_attention(
            query, key, value, mask if hidden is None else ~hidden, scale=scale
        )

    rewrite(product.node, attention, *operands, key, mask, hidden)


def _before_transpose(node: Node) -> Node | None:
    call, rank = recognise(node), len(shape_of(node))
    if call is None or not isinstance(call.op, Transpose) or call.node.all_input_nodes != [call["input"]]:
        return None
    return call["input"] if {call["dim0"] % rank, call["dim1"] % rank} == {rank - 2, rank - 1} else None
