"""A converted model's `forward` that remembers what follows from constants and sizes alone.

The model's graph stays as it is, so files, copies, reports and every tracer see the plain calls.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from fxquant.backends.library import is_direct
from fxquant.core.torch_private.graphs import has_forward_hooks
from fxquant.core.torch_private.stamps import Stamp
from fxquant.graph.by_size import Part, SizeOnly
from fxquant.graph.example import ordinary_tensors, tensors_in
from fxquant.graph.facts import tensor_of

_BYTES_KEPT = 256 << 20
"""For one model. The masks of 3-d shifted windows take over 100 MiB."""
_OLDER_BYTES_KEPT = 8 << 20
"""Of those, for other sizes than the latest. A decoder has a small position bias for every length."""
_BOOKKEEPING = 1024
"""Bytes of Python objects around a result."""

Forward = Callable[..., Any]


def remembering(model: GraphModule, plain: Forward) -> Forward:
    """`plain` is the code of `model`'s graph, and is the result if there is nothing to remember."""
    found = SizeOnly(model.graph)
    if not (parts := found.parts()):
        return plain
    store, returned, differentiated = _Store(model), found.returned(), found.differentiated()
    recalls = [_recaller(part, store, returned, differentiated) for part in parts]
    quick = _code_of(_with_recalls(model.graph, found, parts, recalls))

    @functools.wraps(plain)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Autocast and modes such as `with torch.device(...)` change what the same calls give.
        if is_direct(args) and not (
            torch.is_autocast_enabled("cpu") or torch.overrides.has_torch_function((0,))
        ):
            return quick(self, self, *args, **kwargs)
        return plain(self, *args, **kwargs)

    return forward


class _Entry(NamedTuple):
    results: Sequence[Any]
    tensors: list[torch.Tensor]
    stamp: Stamp
    """Of the constants, and then of the results' `tensors`, which a hook might write to."""
    size: int


class _Store:
    """Threads share it without a lock: a race can only drop an entry, or miscount until the next eviction."""

    def __init__(self, model: nn.Module) -> None:
        entries = self.entries = dict[Hashable, _Entry]()
        self._latest: dict[Hashable, Hashable] = {}
        self._older_size = 0
        # The code belongs to the model's class, which lasts until the cycle collector runs.
        self._owner = weakref.ref(model, lambda _: entries.clear())

    def add(self, part: Hashable, key: Hashable, entry: _Entry) -> None:
        entries, before = self.entries, self._latest.get(part)
        self._latest[part] = key
        if before != key and (older := entries.get(before)):
            self._older_size += older.size
        latest = set(self._latest.values())
        if self._older_size > _OLDER_BYTES_KEPT:
            self._older_size = 0
            for stale in set(entries) - latest:
                entries.pop(stale, None)
        entries.pop(key, None)
        sizes = (other.size for other in map(entries.get, latest) if other)
        if self._older_size + sum(sizes) + entry.size <= _BYTES_KEPT:
            entries[key] = entry


def _recaller(part: Part, store: _Store, returned: set[Node], differentiated: set[Node]) -> Forward:
    compute = _code_of(_graph_of(part))
    tables = [str(node.target) for node in part.calls if node.op == "call_module"]
    paths = [*(str(node.target) for node in part.constants), *(f"{table}.weight" for table in tables)]
    read_tables, read_constants = ([operator.attrgetter(path) for path in each] for each in (tables, paths))
    is_copied = [node in returned for node in part.results]
    passes_gradients = not differentiated.isdisjoint(part.results)

    def recall(model: nn.Module, *keys: Hashable) -> Sequence[Any]:
        constants = [read(model) for read in read_constants]
        is_trained = passes_gradients and torch.is_grad_enabled() and any(x.requires_grad for x in constants)
        if is_trained or any(has_forward_hooks(read(model)) for read in read_tables):
            return compute(model, *keys)
        key = compute, torch.get_default_dtype(), keys
        entry = store.entries.get(key)
        if entry is None or not entry.stamp.fits(constants + entry.tensors):
            if not all(map(_shows_writes, constants)):
                return compute(model, *keys)
            stamp = Stamp(constants)  # first, in case another thread loads a state meanwhile
            with ordinary_tensors():
                tensors = tensors_in(results := compute(model, *keys))
            if not all(map(_shows_writes, tensors)):
                return [_copied(x) for x in results]
            stamp.add(tensors)
            store.add(compute, key, entry := _Entry(results, tensors, stamp, _size_of(tensors, constants)))
        return [_copied(x) if copies else x for x, copies in zip(entry.results, is_copied, strict=True)]

    return recall


def _shows_writes(x: Any) -> bool:
    is_dense = type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested
    return is_dense and not x.is_inference()


def _size_of(results: list[torch.Tensor], constants: list[torch.Tensor]) -> int:
    own = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in results}
    for constant in constants:
        own.pop(constant.untyped_storage().data_ptr(), None)
    return sum(own.values()) + _BOOKKEEPING * (1 + len(results))


def _copied(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)([_copied(item) for item in value])
    return value.clone() if isinstance(value, torch.Tensor) else value


def _kind_of(x: torch.Tensor) -> tuple[torch.dtype, torch.device]:
    return x.dtype, x.device


def _empty_of(kind: tuple[torch.dtype, torch.device]) -> torch.Tensor:
    return torch.empty(0, dtype=kind[0], device=kind[1])


def _graph_of(part: Part) -> Graph:
    graph = Graph()
    new = {key: graph.placeholder(key.name) for key in part.keys}
    new |= {key: graph.call_function(_empty_of, (new[key],)) for key in part.keys if tensor_of(key)}
    for node in (*part.constants, *part.calls):
        new[node] = graph.node_copy(node, new.__getitem__)
    graph.output([new[node] for node in part.results])
    return graph


def _with_recalls(source: Graph, found: SizeOnly, parts: list[Part], recalls: list[Forward]) -> Graph:
    """It takes the model as its first argument. Each part is recalled just before its first reader."""
    part_of = {node: index for index, part in enumerate(parts) for node in part.results}
    moved = {node for part in parts for node in (*part.calls, *part.constants)}
    kept: set[Node] = set()
    for node in reversed(source.nodes):
        if node in kept or node not in moved:
            kept.update([node], (s for s in found.needs(node) if node in found.calls or s not in part_of))
    graph = Graph()
    model = graph.placeholder("fxquant_model")
    lenders = {key for part in parts for key in part.keys if tensor_of(key)}
    new, kinds, recalled = dict[Node, Node](), dict[Node, Node](), dict[Node, Node]()

    def read(node: Node) -> Node:
        if node in part_of and node not in recalled:
            part = parts[part_of[node]]
            keys = [kinds.get(key, new[key]) for key in part.keys]
            call = graph.call_function(recalls[part_of[node]], (model, *keys))
            for index, result in enumerate(part.results):
                recalled[result] = graph.create_node(
                    "call_function", operator.getitem, (call, index), name=f"recalled_{result.name}"
                )
        return recalled[node] if node in part_of else new[node]

    for node in filter(kept.__contains__, source.nodes):
        new[node] = graph.node_copy(node, new.__getitem__ if node in found.calls else read)
        if node in lenders:
            kinds[node] = graph.call_function(_kind_of, (new[node],))
    return graph


def _code_of(graph: Graph) -> Forward:
    holder = GraphModule(nn.Module(), Graph())
    holder.graph = graph
    return type(holder).forward
