"""A graph as data, with its facts. Copies, pickles and saved models all hold a graph in this form."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from fxquant.graph.facts import Facts, facts, set_facts
from fxquant.graph.targets import dotted_name, lookup


@dataclass(frozen=True)
class Reference:
    name: str

    @classmethod
    def to(cls, node: Node) -> Any:
        return cls(node.name)


@dataclass(frozen=True)
class _PickledByName:
    name: str

    def __reduce__(self) -> tuple[Callable[[str], Any], tuple[str]]:
        return lookup, (self.name,)


def _by_name(target: Any) -> Any:
    name = dotted_name(target)
    return target if name is None else _PickledByName(name)


def _layout_by_name(value: Any) -> Any:
    return _PickledByName(str(value)) if isinstance(value, torch.memory_format | torch.layout) else value


@functools.lru_cache(maxsize=256)
def _if_picklable(target: Any) -> Any:
    """Origins mention the user's classes, which need not be importable."""
    try:
        pickle.dumps(_by_name(target))
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return _by_name(target)


@dataclass(frozen=True)
class NodeRecord:
    name: str
    op: str
    target: Any
    args: Any
    kwargs: Any
    facts: Facts

    @classmethod
    def of(cls, node: Node) -> "NodeRecord":
        args, kwargs = map_arg((node.args, node.kwargs), Reference.to)
        return cls(node.name, node.op, node.target, args, dict(kwargs), facts(node))

    def add_to(self, graph: Graph, nodes: dict[str, Node]) -> Node:
        """`nodes` has the earlier ones by name, and gets this one."""
        args, kwargs = map_aggregate(
            (self.args, self.kwargs), lambda a: nodes[a.name] if isinstance(a, Reference) else a
        )
        node = nodes[self.name] = graph.create_node(self.op, self.target, args, kwargs, self.name)
        set_facts(node, self.facts)
        return node

    def for_pickle(self) -> "NodeRecord":
        origin = self.facts.origin
        if origin is not None:
            spellings = tuple(map(_if_picklable, origin.spellings))
            origin = replace(origin, module_type=_if_picklable(origin.module_type), spellings=spellings)
        args, kwargs = map_aggregate((self.args, self.kwargs), _layout_by_name)
        known = replace(self.facts, origin=origin)
        return replace(self, target=_by_name(self.target), args=args, kwargs=dict(kwargs), facts=known)


@dataclass(frozen=True)
class FrozenGraph:
    records: list[NodeRecord]

    @classmethod
    def of(cls, graph: Graph) -> "FrozenGraph":
        return cls([NodeRecord.of(node) for node in graph.nodes])

    def thawed(self) -> Graph:
        graph = Graph()
        nodes: dict[str, Node] = {}
        for saved in self.records:
            saved.add_to(graph, nodes)
        return graph

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenGraph, ([saved.for_pickle() for saved in self.records],)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenGraph":
        return self


_NodeRecord, _Reference = NodeRecord, Reference  # as pickles of version 0.1 name them
