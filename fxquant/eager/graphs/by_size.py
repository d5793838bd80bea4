"""Remembers what a graph works out from sizes alone, such as T5's relative position bias.

That is some thirty small torch ops for each token, and the same in every reply.
"""

import operator
from collections.abc import Callable

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from fxquant.capture.conditions import check_inputs
from fxquant.core.torch_private.operators import is_pure
from fxquant.graph.edits import module_of
from fxquant.graph.model import Model
from fxquant.nn.region import Region

_LEAST_CALLS = 8
_BYTES_KEPT = 8 << 20
_PURE = (operator.add, operator.sub, operator.mul, operator.eq, operator.getitem, torch.where, check_inputs)
_PURE_METHODS = ("all", "to", "unsqueeze")


def remember_by_size(model: Model) -> None:
    """`model`'s tensors must stay as they are, which its guard sees to. It is left alone if it may write to any."""
    nodes = list(model.graph.nodes)
    sizes = [node for node in nodes if node.target is torch.ops.aten.sym_size.int]
    if not sizes or not all(map(_is_pure, nodes)):
        return
    known: dict[Node, None] = dict.fromkeys(sizes)
    for node in nodes:
        is_own = node.op in ("placeholder", "output") or isinstance(module_of(node), Region)
        if not is_own and known.keys() >= set(node.all_input_nodes):
            known[node] = None
    moved = [node for node in known if node not in sizes]
    results = [node for node in moved if node.op != "get_attr" and not known.keys() >= node.users.keys()]
    readers = [node for node in nodes if node not in known and set(node.all_input_nodes) & set(results)]
    if len(moved) < _LEAST_CALLS or not readers or nodes.index(readers[0]) < nodes.index(sizes[-1]):
        return
    part = Graph()
    copies = {size: part.placeholder(size.name) for size in sizes}
    for node in moved:
        copies[node] = part.node_copy(node, copies.__getitem__)
    part.output([copies[node] for node in results])
    with model.graph.inserting_before(readers[0]):
        call = model.graph.call_function(_remembering(GraphModule(model, part).forward), tuple(sizes))
        for index, node in enumerate(results):
            node.replace_all_uses_with(model.graph.call_function(operator.getitem, (call, index)))
    for node in reversed(moved):
        if not node.users:
            model.graph.erase_node(node)


def _is_pure(node: Node) -> bool:
    if node.op == "call_module":
        module = module_of(node)
        return isinstance(module, Region) or (type(module) is nn.Embedding and module.max_norm is None)
    return not node.op.startswith("call") or node.target in _PURE + _PURE_METHODS or is_pure(node.target)


def _remembering(compute: Callable[..., list[object]]) -> Callable[..., list[object]]:
    known: dict[tuple[int, ...], list[object]] = {}
    room = _BYTES_KEPT

    def by_size(*sizes: int) -> list[object]:
        nonlocal room
        if (values := known.get(sizes)) is None:
            values = compute(*sizes)
            size = sum(x.nbytes for x in values if isinstance(x, torch.Tensor))
            if size > _BYTES_KEPT // 8:
                return values
            if size > room:
                known.clear()
                room = _BYTES_KEPT
            known[sizes], room = values, room - size - 1024
        return [x.clone() if isinstance(x, torch.Tensor) else x for x in values]  # the caller may get them

    return by_size
