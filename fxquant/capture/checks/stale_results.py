"""Whether a graph takes a dict or object again, after a call has changed it.

`batch["features"] = ...` gives the caller's dict a key that the example lacked. The float model takes that dict
a second time and overwrites the entry, so the graph must take it too. A counter that export has fixed cannot be
taken again, and the user should know that before the second call.
"""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fxquant.capture.boundary import Boundary
from fxquant.capture.changes import Path, container_at, contents_of, store_parts
from fxquant.capture.checks.oracle import Oracle, agree, varied
from fxquant.capture.copies import sibling
from fxquant.capture.structure import Pattern, cloned, leaves_of, pattern_of, unpack_argument
from fxquant.core.errors import warn
from fxquant.graph.example import trial_run
from fxquant.graph.facts import name_of


def allow_stale_results(graph: GraphModule, model: nn.Module, boundary: Boundary, oracle: Oracle) -> None:
    """`model` is not run itself. Warns of a counter that stays fixed."""
    _warn_of_fixed_counters(graph, oracle)
    if not oracle.results_left or not graph.graph.find_nodes(op="call_function", target=store_parts):
        return
    if not _are_unread(sibling(model), boundary, oracle):
        return
    after = oracle.calls[0].arguments_after
    for node in graph.graph.find_nodes(op="call_function", target=unpack_argument):
        args: Any = node.args
        for argument, *path in oracle.results_left:
            if argument == args[1]:
                node.update_arg(2, _allowing(node.args[2], tuple(path), after[argument]))
    for node in graph.graph.find_nodes(op="call_function", target=container_at):
        args = node.args
        place = name_of(args[0]), *args[1]
        if args[3] is not None and any(key[:-1] == place for key in oracle.results_left):
            contents = contents_of(container_at(after[name_of(args[0])], args[1], args[2], None))
            node.update_arg(3, ("either", args[3], pattern_of(contents, _is_tensor)))
    graph.recompile()


def _warn_of_fixed_counters(graph: GraphModule, oracle: Oracle) -> None:
    checks = graph.graph.find_nodes(op="call_function", target=unpack_argument)
    patterns: dict[Any, Any] = {node.args[1]: node.args[2] for node in checks}
    for argument, *path in oracle.advanced:
        pattern = patterns[argument]
        for key in path:
            if pattern[2:]:
                pattern = dict(zip(pattern[1], pattern[2], strict=True)).get(key, ("fixed",))
        if pattern[0] == "fixed":
            warn(
                f"Each call changes the number {argument}{''.join(f'[{key!r}]' for key in path)}, and the graph "
                "holds only for the example's, so it will refuse that argument a second time. Make it a tensor."
            )
            return


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor)


def _are_unread(model: nn.Module, boundary: Boundary, oracle: Oracle) -> bool:
    """Whether the example gives the same results and changes, when other values lie in those places."""
    arguments = cloned(dict(boundary.arguments))
    for (argument, *path, key), value in oracle.results_left.items():
        stale = varied({"": value})[""]
        pairs = zip(leaves_of(stale), leaves_of(value), strict=True)
        if any(_is_tensor(a) and torch.equal(a, b) for a, b in pairs):
            return False  # reading it would not show
        store_parts([container_at(arguments[argument], tuple(path), "", None)], [""], [{key: stale}], [()])
    with contextlib.suppress(Exception), trial_run(model):  # the user's code can fail in any way
        torch.set_rng_state(oracle.generator)
        output = boundary.apply(model, arguments)
        return agree((output, arguments), oracle.calls[0][1:])
    return False


def _allowing(pattern: Any, path: Path, after: Any) -> Pattern:
    """`after` is the value that `pattern` describes, as a call leaves it."""
    if pattern[0] in ("described", "either"):
        return pattern if pattern[0] == "either" else ("either", pattern, pattern_of(after, _is_tensor))
    kind, keys, parts = pattern
    by_key, (key, *rest) = dict(zip(keys, parts, strict=True)), path
    part = (contents_of(after) or {})[key]
    if rest:
        by_key[key] = _allowing(by_key[key], tuple(rest), part)
    else:
        by_key[key] = "stale", pattern_of(part, _is_tensor), key not in by_key
    return kind, tuple(by_key), tuple(by_key.values())
