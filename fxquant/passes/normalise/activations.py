"""Finds activations that are spelled out in arithmetic, such as GPT-2's GELU or `x * sigmoid(x)`.

There are too many ways to write each to list them, so a formula is recognised by its values.
"""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.node import map_arg

from fxquant.graph.edits import module_of
from fxquant.graph.facts import facts, is_float32, shape_of
from fxquant.graph.model import Model
from fxquant.graph.registry import call_of, calls_of
from fxquant.ops.activations import Activation
from fxquant.ops.arithmetic import Add, Div, Mul, Sub
from fxquant.ops.rewriting import rewrite

_KNOWN = (functools.partial(F.gelu, approximate="tanh"), F.gelu, F.silu, F.hardswish, F.hardsigmoid)
_OTHER_STEPS = (operator.pow, torch.pow, "pow", torch.erf, "erf", torch.ops.aten.pow, torch.ops.aten.erf)
_LONGEST = 12


def name_activations(model: Model) -> None:
    position = {node: index for index, node in enumerate(model.graph.nodes)}
    for call in [*calls_of(model.graph, Mul), *calls_of(model.graph, Div)]:
        if call.node.users:  # otherwise it was a part of an earlier find
            _try_formulas_ending_at(call.node, position)


def _try_formulas_ending_at(result: Node, position: Mapping[Node, int]) -> None:
    formula: list[Node] = []
    inputs = {result}
    while inputs and len(formula) < _LONGEST and inputs <= position.keys():
        latest = max(inputs, key=position.__getitem__)
        if not _is_elementwise(latest):
            return
        formula.insert(0, latest)
        inputs = inputs - {latest} | set(latest.all_input_nodes)
        if len(inputs) == 1 and len(formula) > 1 and is_float32(source := next(iter(inputs))):
            values = _evaluate(formula, source)
            for known in _KNOWN:
                if torch.allclose(values, known(_probe()), rtol=1e-6, atol=1e-6):
                    return rewrite(result, known, source)


def _is_elementwise(node: Node) -> bool:
    is_known = call_of(node, (Activation, Add, Sub, Mul, Div)) is not None
    is_other = getattr(node.target, "overloadpacket", node.target) in _OTHER_STEPS and not facts(node).effect
    return (is_known or is_other) and is_float32(node) and bool(shape_of(node))


@functools.cache
def _probe() -> torch.Tensor:
    with torch.inference_mode(False):
        large = torch.logspace(1, 12, 45, dtype=torch.float64)
        return torch.cat([-large, torch.linspace(-10, 10, 2001, dtype=torch.float64), large])


def _evaluate(formula: list[Node], source: Node) -> torch.Tensor:
    values: dict[Node, Any] = {source: _probe().clone()}
    for node in formula:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        function: Any = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target  # type: ignore[arg-type]
        values[node] = (module_of(node) or function)(*args, **kwargs)
    return values[formula[-1]]
