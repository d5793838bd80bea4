"""Translates a call's arguments into the terms of a kernel step: value names, sizes and constants."""

import functools
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from fxquant.graph.edits import safe_name
from fxquant.graph.facts import facts, name_of, shape_of, tensor_of
from fxquant.program.sizes import OPERATIONS, OPERATORS, Arithmetic, Dim, Size

_ARITHMETIC: dict[Any, str] = {OPERATIONS[symbol]: name for name, symbol in OPERATORS.items()}


class Unsupported(Exception):
    """A call has no kernel step, and stays a torch op. The message is the reason that reports show."""


def measures(node: Node) -> bool:
    """Whether `node` reads only its input's shape."""
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim")
    is_method = node.op == "call_method" and node.target in ("size", "dim")
    return is_method or node.target is torch.ops.aten.sym_size.int


class StepBuilder:
    """Builds the step for one node, and notes what the step reads."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.reads: list[Node] = []
        self.measured: list[Node] = []
        self.constants: dict[str, torch.Tensor] = {}

    def common(self, *inputs: Any) -> dict[str, Any]:
        """The fields that every step has, for a step that reads the float32 tensors `inputs`."""
        values = tuple(map(self.value, inputs))
        return {"name": name_of(self.node), "inputs": values, "output": self.node.name}

    def value(self, argument: Any, dtypes: tuple[torch.dtype, ...] = (torch.float32,)) -> str:
        info = tensor_of(argument)
        if info is None:
            raise Unsupported("an operand is not a tensor")
        if info.dtype not in dtypes:
            raise Unsupported(f"an operand is {str(info.dtype).removeprefix('torch.')}")
        if info.rank == 0:
            raise Unsupported("an operand has no dimensions")
        self.reads.append(argument)
        return argument.name

    def constant(self, role: str, tensor: torch.Tensor) -> str:
        name = safe_name(f"{self.node.name}_{role}")
        self.constants[name] = tensor.detach().contiguous()
        return name

    def optional_constant(self, role: str, tensor: torch.Tensor | None) -> str | None:
        return None if tensor is None else self.constant(role, tensor)

    def size(self, argument: Any) -> Size:
        """An int argument, which may be computed from the shapes of tensors."""
        if type(argument) is int:
            return argument
        if isinstance(argument, Node) and tensor_of(argument) is None and not facts(argument).effect:
            operands: tuple[Any, ...] = (*argument.args, *argument.kwargs.values())
            if argument.target in _ARITHMETIC:
                return Arithmetic(_ARITHMETIC[argument.target], *map(self.size, operands))
            if argument.target is torch.sym_sum:
                return functools.reduce(functools.partial(Arithmetic, "add"), self.sizes(operands[0]))
            if argument.target in (math.ceil, math.floor) and _is_quotient(operands[0]):
                above, below = map(self.size, operands[0].args)
                if argument.target is math.floor:
                    return Arithmetic("floordiv", above, below)
                return Arithmetic("sub", 0, Arithmetic("floordiv", Arithmetic("sub", 0, above), below))
            if argument.target is operator.neg:
                return Arithmetic("sub", 0, self.size(operands[0]))
            if len(operands) == 2 and type(index := operands[1]) is int:
                if measures(argument):
                    return self._dim(operands[0], index)
                if argument.target is operator.getitem:
                    shaped = _whole_shape_of(operands[0])
                    return self.sizes(operands[0])[index] if shaped is None else self._dim(shaped, index)
        raise Unsupported("one of its sizes is not computed from tensor shapes alone")

    def sizes(self, argument: Any) -> tuple[Size, ...]:
        """A sequence of ints, such as `(n, -1)` or `skip.shape[2:]`. A lone int counts as a sequence of one."""
        if isinstance(argument, tuple | list):
            return tuple(map(self.size, argument))
        if (shaped := _whole_shape_of(argument)) is not None and tensor_of(shaped):
            return self.shape(shaped)
        if _is_sequence(argument):
            first, second = argument.args
            head = self.sizes(first)
            return head[second] if isinstance(second, slice) else head + self.sizes(second)
        return (self.size(argument),)

    def shape(self, tensor: Node) -> tuple[Size, ...]:
        rank = len(shape_of(tensor))
        return tuple(self._dim(tensor, axis, rank) for axis in range(rank))

    def _dim(self, tensor: Any, axis: int, rank: int | None = None) -> Dim:
        if tensor_of(tensor) is None:
            raise Unsupported("one of its sizes comes from something that is not a tensor")
        self.measured.append(tensor)
        return Dim(tensor.name, axis, rank)


def _is_quotient(argument: Any) -> bool:
    return isinstance(argument, Node) and argument.target is operator.truediv


def _whole_shape_of(argument: Any) -> Any:
    """`x`, if `argument` is `x.shape` or `x.size()`."""
    if not isinstance(argument, Node):
        return None
    is_attribute = argument.target is getattr and argument.args[1] == "shape"
    is_method = argument.target == "size" and len(argument.args) + len(argument.kwargs) == 1
    return argument.args[0] if is_attribute or is_method else None


def _is_sequence(argument: Any) -> bool:
    """Whether `argument` is a constant slice of a shape, or two sequences of sizes joined."""
    if not isinstance(argument, Node) or len(argument.args) != 2:
        return False
    first, second = argument.args
    if argument.target is operator.getitem and isinstance(second, slice):
        return _holds_sizes(first) and argument.all_input_nodes == [first]
    return argument.target is operator.add and _holds_sizes(first) and _holds_sizes(second)


def _holds_sizes(argument: Any) -> bool:
    is_literal = isinstance(argument, tuple | list)
    return is_literal or _whole_shape_of(argument) is not None or _is_sequence(argument)
