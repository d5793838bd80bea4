"""The conditions on input sizes that a captured branch relies on, as nodes that fail when one is broken."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph

from fxquant.capture.conditions import check_inputs, require
from fxquant.capture.export.guards import term_of
from fxquant.core.errors import CaptureError, warn
from fxquant.graph.model import Model
from fxquant.program.onnx.nodes import Nodes
from fxquant.program.onnx.sizes import NotWhole, write_term
from fxquant.program.sizes import Term, describe


class SizeChecks:
    """Notes the checks within a traced graph while torch.onnx runs it, as torch.onnx would drop them."""

    def __init__(self) -> None:
        self.inputs: Sequence[torch.Tensor] = ()
        """Those of the export in progress."""
        self.terms: dict[Term, None] = {}
        self.unchecked_lines: dict[str, None] = {}

    def take_over(self, graph: Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=require):
            arguments: Any = node.args
            (value, where), relation = arguments, None
            if getattr(value, "target", None) in (operator.eq, operator.ne) and value.args[1] == 0:
                value, relation = value.args[0], value.target.__name__
            with graph.inserting_before(node):
                graph.call_function(self.require, (value, where, relation))
            graph.erase_node(node)

    def require(self, value: Any, where: str, relation: str | None) -> None:
        """Require `value`, or that it is equal ("eq") or unequal ("ne") to 0."""
        if isinstance(value, torch.SymBool):  # which is unequal to every number
            value = torch.sym_not(value) if relation == "eq" else value
        elif relation is not None:
            value = getattr(operator, relation)(value, 0)
        if isinstance(value, torch.SymBool):
            try:
                self.terms[term_of(value, self.inputs)] = None
            except CaptureError:
                self.unchecked_lines[where] = None
        elif isinstance(value, torch.Tensor) and where:
            self.unchecked_lines[where] = None
        require(value, where)


def checked(builder: Nodes, model: Model, inner: SizeChecks, inputs: Mapping[str, str], output: str) -> str:
    """`output`, through nodes that fail for the wrong sizes. `inputs` gives each argument's ONNX name."""

    def length_of(names: Sequence[str], number: int, axis: int) -> str:
        return builder.op("Shape", inputs[names[number]], start=axis, end=axis + 1)

    builder.scope, tests = "the model was captured for other input sizes", []
    conditions = [(term, list(inputs)) for term in inner.terms if term is not True]
    for node in model.graph.find_nodes(op="call_function", target=check_inputs):
        names = [name for name, _, _ in node.args[1]]
        # A condition without a line of the model's code is one that torch's own ops check.
        conditions += [(term, names) for term, line in node.args[2] if line]
    for term, names in conditions:
        try:
            tests.append(write_term(builder.op, term, functools.partial(length_of, names)))
        except NotWhole:
            warn(f"The ONNX model is right only where {describe(term, names)}, and does not check that.")
    _warn_of_unchecked(list(inner.unchecked_lines))
    if not tests:
        return output
    # Broadcasting is what every runtime checks: OpenVINO carries out a Reshape that does not fit.
    length = builder.op("Where", functools.reduce(functools.partial(builder.op, "And"), tests), [2], [3])
    zeros = builder.op("Mul", builder.op("Range", 0, builder.op("Squeeze", length), 1), [1, 0])
    zero = builder.op("ReduceSum", zeros)
    return builder.op("Reshape", output, builder.op("Add", builder.op("Shape", output), zero), allowzero=1)


def _warn_of_unchecked(lines: Sequence[str]) -> None:
    if lines:
        more = f" and at {len(lines) - 1} more lines" if len(lines) > 1 else ""
        warn(
            f"The ONNX model takes the example's path at {lines[0]}{more}, and does not check that an input "
            "does too. Run it only on inputs that the converted model accepts."
        )
