"""Lets a dict or object be passed again after a call has left results in it, if the model never reads those.

`batch["features"] = ...` gives the caller's dict a key that the example lacked. The float model takes that dict
a second time and overwrites the entry, so the graph must take it too.
"""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fxquant.capture.boundary import Boundary
from fxquant.capture.changes import Path, container_at, store_parts
from fxquant.capture.oracle import Oracle, agree, varied
from fxquant.capture.structure import Pattern, cloned, leaves_of, pattern_of, unpack_argument
from fxquant.capture.twin import sibling
from fxquant.graph.example import trial_run


def allow_stale_results(graph: GraphModule, model: nn.Module, boundary: Boundary, oracle: Oracle) -> None:
    """`model` is not run itself."""
    if not oracle.results_left or not graph.graph.find_nodes(op="call_function", target=store_parts):
        return
    if not _are_unread(sibling(model), boundary, oracle):
        return
    for node in graph.graph.find_nodes(op="call_function", target=unpack_argument):
        pattern: Any = node.args[2]
        for (argument, *path), value in oracle.results_left.items():
            if argument == node.args[1]:
                pattern = _allowing(pattern, tuple(path), pattern_of(value, _is_tensor))
        node.update_arg(2, pattern)
    graph.recompile()


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor)


def _are_unread(model: nn.Module, boundary: Boundary, oracle: Oracle) -> bool:
    """Whether the example gives the same results and changes, when other values lie in those places."""
    arguments = cloned(dict(boundary.arguments))
    for (argument, *path, key), value in oracle.results_left.items():
        stale = varied({"": value})[""]
        if any(
            _is_tensor(a) and torch.equal(a, b) for a, b in zip(*map(leaves_of, (stale, value)), strict=True)
        ):
            return False  # reading it would not show
        store_parts([container_at(arguments[argument], tuple(path), "", None)], [""], [{key: stale}], [()])
    with contextlib.suppress(Exception), trial_run(model):  # the user's code can fail in any way
        torch.set_rng_state(oracle.generator)
        output = boundary.apply(model, arguments)
        return agree((output, arguments), oracle.calls[0][1:])
    return False


def _allowing(pattern: Pattern, path: Path, stale: Pattern) -> Pattern:
    kind, keys, parts = pattern
    by_key = dict(zip(keys, parts, strict=True))
    key, *rest = path
    by_key[key] = _allowing(by_key[key], tuple(rest), stale) if rest else ("stale", stale, key not in by_key)
    return kind, tuple(by_key), tuple(by_key.values())
