"""For rewrites that are right only at the example's rank, as when they take axis 2 for the last one."""

from collections.abc import Iterable

from torch.fx import Node

from fxquant.capture.symbolic.ranks import check_rank_on_each_call, is_input
from fxquant.graph.facts import tensor_of
from fxquant.graph.registry import recognise
from fxquant.ops.views import Copy, Flatten, Reshape


def rely_on_ranks(values: Iterable[Node]) -> None:
    """Make each call check the inputs whose ranks plainly decide those of `values`."""
    pending = list(values)
    seen = set(pending)
    while pending:
        node = pending.pop()
        if is_input(node):
            check_rank_on_each_call(node)
        elif (call := recognise(node)) and not isinstance(call.op, Copy | Flatten | Reshape):
            fresh = [source for source in node.all_input_nodes if tensor_of(source) and source not in seen]
            seen.update(fresh)
            pending += fresh
