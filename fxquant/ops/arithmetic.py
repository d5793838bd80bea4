"""Add, subtract, multiply, divide and concatenate."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch.fx import Node

from fxquant import steps
from fxquant.graph.edits import is_constant, respell
from fxquant.graph.facts import facts, is_float32, shape_of, tensor_of
from fxquant.graph.registry import Call, Spelling, call_of, recognise, register_op
from fxquant.ops.base import KernelOp, Operands, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.rewriting import rewrite
from fxquant.ops.samples import Sample, each, random_weight
from fxquant.ops.views import Expand

aten = torch.ops.aten
_PAIR = ("input", "other")
_QUOTIENTS = (operator.truediv, torch.div, torch.divide, torch.true_divide, "div")


class _Binary(KernelOp):
    name: Literal["add", "sub", "mul"]
    operands = Operands.ROUNDED
    fuses_activation = True

    def normalise(self, call: Call) -> None:
        """`a * b.expand_as(a)` broadcasts by itself."""
        for operand, other in itertools.permutations(call[name] for name in _PAIR):
            if isinstance(other, Node) and (spread := call_of(operand, Expand)) and spread["other"] is other:
                call.node.replace_input_with(operand, spread["input"])

    def step(self, call: Call, build: StepBuilder) -> steps.Binary:
        if setting(call, "alpha") != 1:
            raise Unsupported("it has an alpha")
        left, right = call["input"], call["other"]
        if not isinstance(left, Node) and self.name != "sub":
            left, right = right, left
        if isinstance(right, int | float) and math.isfinite(right):
            return steps.Binary(**build.common(left), op=self.name, scalar=float(right))
        return steps.Binary(**build.common(left, right), op=self.name)

    def roundable(self, call: Call) -> list[Node]:
        # A broadcast operand is small, so rounding it would cost accuracy and save nothing.
        pair = [call[name] for name in _PAIR]
        if not all(map(tensor_of, pair)):
            return []
        return [operand for operand in pair if shape_of(operand) == shape_of(call.node)]

    def samples(self) -> Iterator[Sample]:
        for spelling in self.spellings:
            yield from each(spelling, torch.tanh) + each(spelling, 1.5)
            yield from each(spelling, random_weight(4, 1, 1))


@register_op
class Add(_Binary):
    name = "add"
    spellings = (Spelling((operator.add, torch.add, "add", aten.add), _PAIR, {"alpha": 1}),)


@register_op
class Sub(_Binary):
    name = "sub"
    spellings = (
        Spelling(
            (operator.sub, torch.sub, torch.subtract, "sub", aten.sub, aten.subtract), _PAIR, {"alpha": 1}
        ),
        Spelling((torch.rsub, aten.rsub), _PAIR[::-1], {"alpha": 1}),
    )

    def normalise(self, call: Call) -> None:
        if isinstance(call["input"], int | float) and is_float32(call["other"]) and call["alpha"] == 1:
            rewrite(call.node, lambda number, x: x * -1.0 + number, call["input"], call["other"])


@register_op
class Mul(_Binary):
    name = "mul"
    weighs_operands = True
    spellings = (
        Spelling(
            (operator.mul, torch.mul, torch.multiply, "mul", aten.mul, aten.multiply), _PAIR, {}, {"alpha": 1}
        ),
    )

    def error_gain(self, call: Call, operand: Node, peak: Callable[[Node], float]) -> float:
        return peak(call["other"] if operand is call["input"] else call["input"])


@register_op
class Div(KernelOp):
    name = "div"
    spellings = (
        Spelling((*_QUOTIENTS, aten.div, aten.divide, aten.true_divide), _PAIR),
        Spelling((operator.neg, torch.neg, "neg", aten.neg), implied={"other": -1}),
    )

    def normalise(self, call: Call) -> None:
        """Times 1 / 41 can differ in the last bit, as `floor(position / 41)` shows. A layer's error hides that."""
        divisor = call["other"]
        if not (is_float32(call["input"]) and _is_ordinary(divisor)):
            return
        if abs(math.frexp(divisor)[0]) == 0.5 or _follows_product(call["input"]):
            respell(call.node, "call_function", operator.mul, call["input"], 1 / divisor)

    def step(self, call: Call, build: StepBuilder) -> steps.Binary:
        if _is_ordinary(call["other"]):
            return steps.Binary(**build.common(call["input"]), op="truediv", scalar=float(call["other"]))
        return steps.Binary(**build.common(call["input"], call["other"]), op="truediv")

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], 3) + each(self.spellings[0], lambda x: x.sigmoid() + 1)
        yield from each(self.spellings[1])


def _is_ordinary(divisor: object) -> bool:
    return isinstance(divisor, int | float) and 1e-30 < abs(divisor) < 1e30


def _follows_product(value: Node) -> bool:
    """Whether a layer's result, or another matrix product's, flows into `value`."""
    found = [value]
    for node in found:
        if call := recognise(node):
            if facts(node).macs or call.op.name in ("matmul", "product"):
                return True
            operands = [call.args.get(name) for name in _PAIR[: 2 if isinstance(call.op, _Binary) else 1]]
            found += [operand for operand in operands if is_float32(operand) and operand not in found]  # type: ignore[misc]
    return False


@register_op
class AddProduct(KernelOp):
    name = "addcmul"
    why_no_step = "it scales its product"
    spellings = (
        Spelling((torch.addcmul, "addcmul", aten.addcmul), ("input", "tensor1", "tensor2"), {"value": 1}),
    )

    def normalise(self, call: Call) -> None:
        if call["value"] == 1:
            rewrite(call.node, lambda a, b, c: b * c + a, call["input"], call["tensor1"], call["tensor2"])

    def samples(self) -> Iterator[Sample]:
        yield from each(self.spellings[0], torch.tanh, random_weight(4, 1, 1))
        yield Sample(torch.addcmul, torch.tanh, torch.sigmoid, value=2, in_float=True)


@register_op
class Cat(KernelOp):
    name = "cat"
    operands = Operands.COMMUTE
    spellings = (
        Spelling(
            (torch.cat, torch.concat, aten.cat, aten.concat, aten.concatenate), ("tensors",), {"dim": 0}
        ),
        Spelling((torch.cat, torch.concatenate), ("tensors",), {"axis": 0}),
    )

    def normalise(self, call: Call) -> None:
        """torch skips a tensor of shape (0,), which is how caches start out."""
        tensors = call["tensors"]
        if isinstance(tensors, Node) or not all(map(is_float32, tensors)):
            return
        kept = [tensor for tensor in tensors if shape_of(tensor) != (0,) or not is_constant(tensor)]
        if len(kept) == 1:
            respell(call.node, "call_function", torch.clone, kept[0])
        elif 0 < len(kept) < len(tensors):
            axis = call["dim" if "dim" in call.args else "axis"]
            respell(call.node, "call_function", torch.cat, kept, axis)

    def step(self, call: Call, build: StepBuilder) -> steps.Cat:
        if isinstance(call["tensors"], Node):
            raise Unsupported("its list of tensors is built at run time")
        common = build.common(*call["tensors"])
        if len({len(shape_of(tensor)) for tensor in call["tensors"]}) > 1:
            raise Unsupported("its tensors differ in rank")
        return steps.Cat(**common, axis=setting(call, "dim" if "dim" in call.args else "axis"))

    def roundable(self, call: Call) -> list[Node]:
        return list(call["tensors"])

    def keeps_range(self, call: Call) -> bool:
        return False

    def samples(self) -> Iterator[Sample]:
        yield Sample(lambda x: torch.cat([x, x.tanh()], 1))
        yield Sample(lambda x: torch.concat((x, x), dim=-1))
        yield Sample(lambda x: torch.concatenate([x.relu(), x], 2))
