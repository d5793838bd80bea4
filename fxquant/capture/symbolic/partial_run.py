"""Lets symbolic tracing answer questions about sizes and types, by running the graph so far on the example."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Interpreter, Node

from fxquant.graph.example import tensors_in, trial_run
from fxquant.ops.builder import measures

_SIZED_BY_VALUES = (
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"),
    *("bincount", "repeat_interleave", "nms", "batched_nms", "pack_padded_sequence", "pad_packed_sequence"),
)
_ABOUT_FORM = ("numel", "nelement", "ndimension", "len", "is_floating_point", "is_complex")
_FORM = ("dtype", "device", "is_cuda", "is_cpu")


class PartialRun:
    def __init__(self, root: nn.Module, graph: Graph, leaves: Sequence[Any]) -> None:
        self.interpreter = Interpreter(root, garbage_collect_values=False, graph=graph)
        self.interpreter.args_iter = (
            x.detach().clone() if isinstance(x, torch.Tensor) else x for x in leaves
        )
        self.from_inputs: set[Node] = set()
        """All but what follows from the model's own tensors alone."""
        self.from_data: set[Node] = set()
        """Numbers that depend on the values in tensors, and tensors whose sizes do."""

    def value(self, wanted: Node) -> Any:
        interpreter, values = self.interpreter, self.interpreter.env
        if wanted not in values:
            with trial_run(interpreter.module):
                for node in [node for node in interpreter.graph.nodes if node not in values]:
                    generator = torch.get_rng_state()
                    values[node] = interpreter.run_node(node)
                    is_new = node.op == "placeholder" or not torch.equal(generator, torch.get_rng_state())
                    if is_new or not self.from_inputs.isdisjoint(node.all_input_nodes):
                        self.from_inputs.add(node)
                    if self._reads_data(node):
                        self.from_data.add(node)
        return values[wanted]

    def outcome(self, condition: Node, raising_answer: bool | None) -> bool | None:
        """The condition's value on the example. None if the values in the inputs may choose another path.

        A path that only raises is none to be missed.
        """
        value = self.value(condition)
        reads_values = condition in self.from_data or tensors_in(value)
        if reads_values and condition in self.from_inputs and raising_answer is None:
            return None
        return bool(value)

    def _reads_data(self, node: Node) -> bool:
        values, name = self.interpreter.env, getattr(node.target, "__name__", node.target)
        tensors = tensors_in([values[source] for source in node.all_input_nodes])
        if not self.from_data.isdisjoint(node.all_input_nodes):
            return True
        if not tensors_in(values[node]):
            is_about_form = name in _ABOUT_FORM or (node.target is getattr and node.args[1] in _FORM)
            return bool(tensors) and not (measures(node) or is_about_form)
        is_masking = node.target is operator.getitem and any(t.dtype == torch.bool for t in tensors[1:])
        return is_masking or name in _SIZED_BY_VALUES or (name == "where" and len(node.args) == 1)
