"""ONNX's numbers, and the graph as the forms see it, in which a value is known by its name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from fxquant.core.errors import FxQuantError

FLOAT, INT64, BOOL, DOUBLE = 1, 7, 9, 11
"""ONNX's numbers for these element types."""
END = 2**63 - 1
"""Where a Slice stops that takes the rest of an axis."""

Op = Callable[..., Any]
"""Adds a node, as `Nodes.op` does. What is written with one serves both steps and ops left to torch."""


class ExportError(FxQuantError, RuntimeError):
    """A model, or a part of one, that cannot be written as ONNX."""


@dataclass(frozen=True)
class Int4:
    """A constant whose int8 `values` are written with four bits each."""

    values: torch.Tensor


class Nodes(Protocol):
    scope: str
    """Starts the names of new values."""
    last_op: str

    def op(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input is a value's name, None for one left out, or anything that `constant` takes."""

    def op_with_results(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """Like `op`, for a node with `count` outputs."""

    def constant(self, value: Any, shared: bool = True) -> str:
        """A tensor, number or list. Python's ints become int64, and every float becomes float32.

        Unless it is `shared`, a runtime sees it as this caller's alone, though the file holds it once.
        """
