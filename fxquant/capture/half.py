"""A model in bfloat16 or float16 is captured in float32, which kernels take, with casts at its boundary."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.fx import Node
from torch.fx.node import map_arg

from fxquant.capture.batches import Arguments
from fxquant.capture.boundary import Boundary
from fxquant.capture.capture import Captured, capture
from fxquant.capture.checks.oracle import Oracle
from fxquant.capture.copies import copy_model
from fxquant.capture.structure import Assemble, leaves_of, map_leaves, unpack_argument
from fxquant.core.errors import CaptureError
from fxquant.graph.edits import module_of, place_after
from fxquant.graph.facts import facts, is_float32, name_of, record, tensor_of

HALF = (torch.float16, torch.bfloat16)


def is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in HALF


def widened(value: Any) -> Any:
    return value.float() if is_half(value) else value


def capture_widened(model: nn.Module, example: Arguments, **options: Any) -> Captured:
    own = copy_model(model).eval()
    boundary = Boundary.of(own, *example)
    outputs = [y for y in leaves_of(Oracle(own, boundary).calls[0].output) if isinstance(y, torch.Tensor)]
    wide = capture(copy_model(model).float(), *map_leaves(example, widened), **options).model
    unpackings = wide.graph.find_nodes(op="call_function", target=unpack_argument)
    for node in (
        *wide.graph.find_nodes(op="placeholder"),
        *(leaf for each in unpackings for leaf in each.users),
    ):
        if is_float32(node):
            if facts(node).effect:
                raise CaptureError(
                    f"forward writes to {name_of(node)}, which in half precision would be lost."
                )
            cast = _cast(node, torch.float32, place_after(node))
            node.replace_all_uses_with(cast, lambda user: user is not cast and user not in unpackings)  # noqa: B023
    _cast_results(wide.graph.output_node(), (y.dtype for y in outputs))
    wide.recompile()
    captured = Captured(wide, boundary.arguments)
    captured.record_tensors()
    return captured


def _cast(node: Node, dtype: torch.dtype, place: Node) -> Node:
    with node.graph.inserting_before(place):
        cast = node.graph.call_method("to", (node, dtype))
    record(cast, name=f"{name_of(node)}:cast")
    return cast


def _cast_results(holder: Node, dtypes: Iterator[torch.dtype]) -> None:
    """`dtypes` are those of the model's output tensors, in order."""

    def cast(node: Node) -> Node:
        if isinstance(module_of(node), Assemble):
            _cast_results(node, dtypes)
        elif tensor_of(node) and (dtype := next(dtypes)) in HALF:
            return _cast(node, dtype, holder)
        return node

    holder.args = map_arg(holder.args, cast)
