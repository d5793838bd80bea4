"""Makes constants of a traced graph's reads of ranks and dtypes, which would otherwise keep layers unfused."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fxquant.capture.conditions import check_inputs, require
from fxquant.core.torch_private.exporting import python_assert
from fxquant.graph.edits import place_after, remove_if_unused
from fxquant.graph.facts import name_of, record, tensor_of

_ON_CONSTANTS = (
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
    *(operator.add, operator.sub, operator.mul, operator.neg, operator.and_, operator.or_, torch.sym_not),
)


def fold_rank_reads(model: GraphModule) -> None:
    """The inputs that the constants follow from are checked on each call instead."""
    known: dict[Node, Any] = {}
    inputs: dict[Node, frozenset[Node] | None] = {}  # None where the rank may depend on sizes
    relied_on: set[Node] = set()
    for node in model.graph.nodes:
        sources = [inputs[source] for source in node.all_input_nodes]
        if is_input(node):
            inputs[node] = frozenset([node])
        elif None in sources or "squeeze" in str(node.target).replace("unsqueeze", ""):
            inputs[node] = None
        else:
            inputs[node] = frozenset().union(*filter(None, sources))
        if (value := _rank_or_dtype(node)) is not None and (roots := inputs[node]) is not None:
            known[node] = value
            relied_on |= roots
        elif node.target in _ON_CONSTANTS and all(source in known for source in node.all_input_nodes):
            known[node] = node.target(*map_arg(node.args, known.get))
    for node in model.graph.nodes:
        node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda source: known.get(source, source))
        if node.target in (python_assert, require) and node.args[:1] == (True,):
            record(node, effect=False)
            remove_if_unused(node)
    for node in reversed(known):
        if not node.users:
            model.graph.erase_node(node)
    for node in [node for node in model.graph.nodes if node in relied_on]:
        check_rank_on_each_call(node)


def is_input(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    is_unpacked = isinstance(source, Node) and name_of(source).endswith(":check")
    return tensor_of(node) is not None and (node.op == "placeholder" or is_unpacked)


def _rank_or_dtype(node: Node) -> Any:
    info = tensor_of(node.args[0]) if node.args else None
    name = node.args[1] if node.target is getattr else node.target if node.op == "call_method" else None
    if info is None:
        return None
    return info.rank if name in ("ndim", "dim", "ndimension") else info.dtype if name == "dtype" else None


def check_rank_on_each_call(node: Node) -> None:
    if any(user.target is check_inputs for user in node.users):
        return
    info = tensor_of(node)
    assert info is not None
    expected = name_of(node), info.rank, info.dtype
    with node.graph.inserting_before(place_after(node)):
        check = node.graph.call_function(check_inputs, ((node,), (expected,), ()))
    record(check, name=f"{name_of(node)}:check_rank", effect=True)
