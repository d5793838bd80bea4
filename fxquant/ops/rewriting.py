"""Replaces one call by several, written as ordinary tensor code."""

import functools
from collections.abc import Callable
from typing import Any

from torch.fx import Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from fxquant.graph.edits import bypass, remove_if_unused
from fxquant.graph.facts import facts, name_of, record


def rewrite(node: Node, formula: Callable[..., Any], *arguments: Any) -> None:
    """Let `formula(*arguments)` compute `node`'s value. The new calls follow `node`'s config rules."""
    tracer, previous, sources = GraphAppendingTracer(node.graph), node.prev, node.all_input_nodes
    as_proxy: Any = functools.partial(Proxy, tracer=tracer)
    with node.graph.inserting_before(node):
        result = formula(*map_arg(arguments, as_proxy)).node
    new, count = previous.next, 0
    while new is not node:
        if new is result:
            new.meta = node.meta
        else:
            record(new, name=f"{name_of(node)}:part{count}", origin=facts(node).origin)
        new, count = new.next, count + 1
    bypass(node, result)
    for source in sources:
        remove_if_unused(source)
