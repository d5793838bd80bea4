"""ONNX nodes and constants as plain data, so that only the last stage needs the onnx package."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

FLOAT, INT64, BOOL, DOUBLE = 1, 7, 9, 11
"""ONNX's numbers for these element types."""
END = 2**63 - 1
"""Where a Slice stops that takes the rest of an axis."""

Op = Callable[..., Any]
"""Adds a node, as `GraphBuilder.op` does. What is written with one serves both steps and ops left to torch."""


@dataclass(frozen=True)
class OnnxNode:
    op: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Int4:
    """A constant whose int8 `values` are written with four bits each."""

    values: torch.Tensor


class GraphBuilder:
    """Values are known by their names, which start with `scope`."""

    def __init__(self, taken: Sequence[str] = ()) -> None:
        self.nodes: list[OnnxNode] = []
        self.initializers: dict[str, torch.Tensor | Int4] = {}
        self.scope = ""
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()
        self._by_content: dict[object, str] = {}
        self._readers: Counter[str] = Counter()

    def op(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input is a value's name, None for one left out, or anything that `constant` takes."""
        names = tuple(x if isinstance(x, str) else "" if x is None else self.constant(x) for x in inputs)
        self.nodes.append(OnnxNode(op, names, self._name(op), attributes))
        return self.nodes[-1].output

    def constant(self, value: Any, shared: bool = True) -> str:
        """A tensor, number or list. Python's ints become int64, and every float becomes float32.

        Unless it is `shared`, a runtime sees it as this caller's alone, though the file holds it once: later
        callers get a Slice of all of it, which is folded on loading. No two are alike, or they would merge.
        """
        tensor = value.values if isinstance(value, Int4) else torch.as_tensor(value, device="cpu").detach()
        tensor = (tensor.float() if tensor.is_floating_point() else tensor).cpu().contiguous()
        key = (
            isinstance(value, Int4),
            tensor.dtype,
            tensor.shape,
            hashlib.sha256(tensor.numpy().data).digest(),
        )
        if key not in self._by_content:
            self._by_content[key] = name = self._name("constant")
            self.initializers[name] = Int4(tensor) if isinstance(value, Int4) else tensor
        name = self._by_content[key]
        if shared:
            return name
        self._readers[name] += 1
        if self._readers[name] == 1:
            return name
        if tensor.dim() == 0:
            self.initializers[name := self._name("constant")] = tensor
            return name
        return self.op("Slice", name, [0], [END - self._readers[name]])

    def _name(self, stem: str) -> str:
        name = stem = f"{self.scope}/{stem}"
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name
