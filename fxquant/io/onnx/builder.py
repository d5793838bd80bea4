"""Adds nodes and constants to an ONNX graph."""

import hashlib
from collections import Counter
from typing import Any

import onnx_ir as ir
import torch

from fxquant.program.onnx.nodes import END, Int4


class GraphBuilder:
    """The `Nodes` of a graph. New ones go before `place`, or else at the end."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.scope, self.last_op = graph, "", ""
        self.place: ir.Node | None = None
        self.values = ir.convenience.create_value_mapping(graph)
        self._taken = {*self.values, *(node.name for node in graph)}
        self._counts: Counter[str] = Counter()
        self._by_content: dict[object, str] = {}
        self._readers: Counter[str] = Counter()

    def op(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.op_with_results(op, 1, *inputs, **attributes)[0]

    def op_with_results(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        names = [x if x is None or isinstance(x, str) else self.constant(x) for x in inputs]
        attributes = {
            key: int(value) if isinstance(value, bool) else value for key, value in attributes.items()
        }
        results, self.last_op = [self._name(op) for _ in range(count)], op
        self.values.update({name: ir.Value(name=name) for name in results})
        operands = [self.values[each] if each else None for each in names]
        node = ir.node(
            op, operands, attributes, outputs=[self.values[name] for name in results], name=results[0]
        )
        self.graph.append(node) if self.place is None else self.graph.insert_before(self.place, node)
        return results

    def constant(self, value: Any, shared: bool = True) -> str:
        """Later callers that do not share it get a Slice of all of it, which runtimes fold on loading.

        No two of those are alike, or they would merge.
        """
        is_int4 = isinstance(value, Int4)
        tensor = value.values if is_int4 else torch.as_tensor(value, device="cpu").detach()
        tensor = (tensor.float() if tensor.is_floating_point() else tensor).cpu().contiguous()
        key = is_int4, tensor.dtype, tensor.shape, hashlib.sha256(tensor.numpy().data).digest()
        if key not in self._by_content:
            self._by_content[key] = self._initializer(tensor, is_int4)
        name = self._by_content[key]
        self._readers[name] += not shared
        if shared or self._readers[name] == 1:
            return name
        if tensor.dim() == 0:
            return self._initializer(tensor, is_int4)
        return self.op("Slice", name, [0], [END - self._readers[name]])

    def name_of(self, value: ir.Value | None) -> str:
        """For a value that is in the graph already, under whichever name it has now."""
        assert value is not None and value.name
        self.values[value.name] = value
        return value.name

    def _initializer(self, tensor: torch.Tensor, is_int4: bool) -> str:
        name = self._name("constant")
        stored = ir.tensor(tensor.numpy(), ir.DataType.INT4 if is_int4 else None, name)
        self.values[name] = ir.Value(name=name, const_value=stored)
        self.graph.register_initializer(self.values[name])
        return name

    def _name(self, stem: str) -> str:
        name = stem = f"{self.scope}/{stem}"
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name
