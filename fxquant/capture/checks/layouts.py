"""A model that writes to the result of `contiguous()` or `reshape` can depend on its inputs' memory layout.

A graph keeps the aliasing that the example showed, so for such a model it must refuse the other layout.
"""

import operator
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from fxquant.capture.boundary import Boundary
from fxquant.capture.checks.oracle import Oracle, agree
from fxquant.capture.conditions import require
from fxquant.capture.structure import cloned, leaves_of, map_leaves
from fxquant.capture.symbolic.ranks import is_input
from fxquant.graph.edits import place_after
from fxquant.graph.example import plain_run, trial_run
from fxquant.graph.facts import name_of, record, tensor_of


def guard_layout(graph: GraphModule, model: nn.Module, boundary: Boundary, oracle: Oracle) -> None:
    """`model` is a fresh copy of the float model."""
    if not any(map(_has_two_layouts, leaves_of(boundary.arguments))):
        return
    turned = map_leaves(dict(boundary.arguments), _in_other_layout)
    arguments = cloned(turned)
    try:
        with trial_run(model):
            torch.set_rng_state(oracle.generator)
            expected = boundary.apply(model, arguments), arguments
    except Exception:  # the float model refuses that layout itself
        return
    if agree(expected, oracle.calls[0][1:]):
        return
    try:
        with trial_run(graph):
            torch.set_rng_state(oracle.generator)
            if agree((plain_run(graph, turned), turned), expected):
                return
    except Exception:  # then the graph refuses it already
        return
    examples = list(filter(_has_two_layouts, leaves_of(boundary.arguments)))
    for node in list(filter(is_input, graph.graph.nodes)):
        info = tensor_of(node)
        layouts = {x.is_contiguous() for x in examples if info and x.shape == tuple(info.shape)}
        if len(layouts) == 1:
            _insist_on(node, layouts.pop())
    graph.recompile()


def _has_two_layouts(leaf: Any) -> bool:
    is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested
    return is_dense and leaf.dim() >= 3 and leaf.is_floating_point()


def _in_other_layout(leaf: Any) -> Any:
    if not _has_two_layouts(leaf):
        return cloned(leaf)
    axis = -1 if leaf.is_contiguous() else 1
    return leaf.detach().movedim(1, axis).clone(memory_format=torch.contiguous_format).movedim(axis, 1)


def _insist_on(node: Node, is_contiguous: bool) -> None:
    graph, layout = node.graph, "contiguous" if is_contiguous else "not contiguous"
    where = f"a write that is seen or not by the memory layout of {name_of(node)}, which was {layout}"
    with graph.inserting_before(place_after(node)):
        found = graph.call_method("is_contiguous", (node,))
        holds = graph.call_function(operator.eq, (found, is_contiguous))
        check = graph.call_function(require, (holds, where))
    for index, part in enumerate((found, holds, check)):
        record(part, name=f"{name_of(node)}:check_layout{index}", effect=True)
