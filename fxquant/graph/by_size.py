"""Finds what a graph works out from constants and sizes alone: masks, grids, position tables at another size."""

import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.fx import Graph, Node

from fxquant.core.torch_private.graphs import is_overload
from fxquant.graph.edits import module_of
from fxquant.graph.facts import facts, tensor_of

_LEAST_CALLS, LEAST_ELEMENTS = 8, 1 << 14
"""Either takes torch about 15 us, which is three times as long as looking the results up."""

_FORM_ATTRIBUTES = ("shape", "ndim", "dtype", "device")
_FORM_CALLS = ("size", "dim", "numel", "sym_size", "sym_numel")
_FACTORIES = ("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor")
_LIBRARIES = (
    *("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._ops.aten"),
    *("builtins", "math", "_operator"),
)
_NEVER_VIEWS = (
    *("add", "sub", "mul", "div", "truediv", "matmul", "baddbmm", "where", "masked_fill", "clone"),
    *("cat", "stack", "grid_sample", "grid_sampler", "scaled_dot_product_attention"),
)


@dataclass(frozen=True)
class Part:
    """Calls that can be made together, as soon as the last of their `keys` is known."""

    calls: list[Node]
    results: list[Node]
    """Those that the rest of the graph reads."""
    keys: list[Node]
    """Sizes, dtypes and devices, and tensors that only lend their dtype and device."""
    constants: list[Node]


class SizeOnly:
    """The `calls` of a graph that read no values of its inputs and no state, and draw no random numbers.

    A mask is often filled in place. Such writes, and all that shares memory with them, are marked as effects and
    linked by edges. So each connected group of effects is taken whole or not at all, and keeps its order.
    """

    def __init__(self, graph: Graph) -> None:
        self._nodes: list[Node] = list(graph.nodes)
        self._groups = _effect_groups(self._nodes)
        self._previous = {
            later: earlier for group in self._groups for earlier, later in itertools.pairwise(group)
        }
        candidates = list(filter(_is_repeatable, self._nodes))
        while True:
            self.calls = self._known(candidates)
            broken = {node for group in self._groups if not self.calls.issuperset(group) for node in group}
            if self.calls.isdisjoint(broken):
                break
            candidates = [node for node in candidates if node not in broken]

    @staticmethod
    def _known(candidates: Iterable[Node]) -> set[Node]:
        known: set[Node] = set()
        for node in candidates:
            sources = [source for source in node.all_input_nodes if not _only_lends(source, node)]
            if all(source in known or _is_fixed(source) or _reads_form(source) for source in sources):
                known.add(node)
        return known

    def needs(self, node: Node) -> list[Node]:
        """Its sources, and the write or read of the same memory that has to come first."""
        return [*node.all_input_nodes, *([self._previous[node]] if node in self._previous else [])]

    def parts(self) -> list[Part]:
        """Those that are worth remembering. Calls that several need are in each."""
        last_key: dict[Node, int] = {}
        makes_tensors: set[Node] = set()
        results: dict[int, list[Node]] = {}
        for position, node in enumerate(self._nodes):
            if node not in self.calls:
                last_key[node] = -1 if _is_fixed(node) else position
                continue
            last_key[node] = max(map(last_key.__getitem__, self.needs(node)), default=-1)
            if tensor_of(node) or not makes_tensors.isdisjoint(node.all_input_nodes):
                makes_tensors.add(node)
                if not self.calls.issuperset(node.users):
                    results.setdefault(last_key[node], []).append(node)
        return [part for part in map(self._part_for, results.values()) if _is_costly(part.calls)]

    def _part_for(self, results: list[Node]) -> Part:
        needed = set(results)
        for node in reversed(self._nodes):
            if node in needed and node in self.calls:
                needed.update(self.needs(node))
        nodes = [node for node in self._nodes if node in needed]
        keys = [node for node in nodes if node not in self.calls and not _is_fixed(node)]
        return Part([n for n in nodes if n in self.calls], results, keys, list(filter(_is_fixed, nodes)))

    def returned(self) -> set[Node]:
        """The nodes whose memory the caller may get."""
        return self._reaching_caller(lambda node: _name(node) in _NEVER_VIEWS)

    def differentiated(self) -> set[Node]:
        """The nodes that a gradient from the caller may reach."""
        return self._reaching_caller(lambda node: False)

    def _reaching_caller(self, stops: Callable[[Node], bool]) -> set[Node]:
        reaching: set[Node] = set()
        for node in reversed(self._nodes):
            is_region = any(facts(user).kernel for user in node.users)
            passes_on = node.op == "output" or facts(node).effect or node in reaching
            if passes_on and not (is_region or stops(node) or _reads_form(node)):
                reaching.update(node.all_input_nodes)
        return reaching


def _name(node: Node) -> str:
    """One name for a function, a method and an aten operator. Empty for the user's own functions."""
    if node.op == "call_method":
        return str(node.target)
    is_known = node.op == "call_function" and getattr(node.target, "__module__", None) in _LIBRARIES
    return getattr(node.target, "__name__", "").partition(".")[0] if is_known else ""


def _is_fixed(node: Node) -> bool:
    return node.op == "get_attr" and not facts(node).effect and tensor_of(node) is not None


def _reads_form(node: Node) -> bool:
    sources = node.all_input_nodes
    is_attribute = node.target is getattr and node.args[-1] in _FORM_ATTRIBUTES
    return (is_attribute or _name(node) in _FORM_CALLS) and bool(sources) and bool(tensor_of(sources[0]))


def _only_lends(source: Node, node: Node) -> bool:
    """As `x` does in `x.new_zeros(size)`."""
    if _name(node) not in _FACTORIES or node.args[:1] != (source,) or not tensor_of(source):
        return False
    others: list[Node] = []
    torch.fx.map_arg((node.args[1:], node.kwargs), others.append)
    return source not in others


def _is_repeatable(node: Node) -> bool:
    if node.op == "call_module":
        module = module_of(node)
        return type(module) is nn.Embedding and module.max_norm is None and not facts(node).effect
    if not (name := _name(node)) or not facts(node).effect:
        return bool(name)
    if not tensor_of(node) and not any(facts(source).effect for source in node.all_input_nodes):
        return False  # a check, or a write to something that is no tensor
    if node.target in (operator.getitem, operator.setitem):
        return True
    if not is_overload(packet := getattr(torch.ops.aten, name, None)):
        return False
    overloads = (getattr(packet, overload) for overload in packet.overloads())  # type: ignore[union-attr]
    return not any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def _effect_groups(nodes: list[Node]) -> list[list[Node]]:
    """Each in running order. The output counts as an effect, since it sees the last write."""
    effects = dict.fromkeys(node for node in nodes if facts(node).effect or node.op == "output")
    first_of: dict[Node, Node] = {}
    groups: dict[Node, list[Node]] = {}
    for node in effects:
        if node not in first_of:
            first_of |= dict.fromkeys(_connected(node, effects), node)
        groups.setdefault(first_of[node], []).append(node)
    return list(groups.values())


def _connected(start: Node, among: Container[Node]) -> set[Node]:
    found, pending = {start}, [start]
    for node in pending:
        new = {other for other in (*node.all_input_nodes, *node.users) if other in among} - found
        found |= new
        pending += new
    return found


def _is_costly(calls: list[Node]) -> bool:
    sizes = [math.prod(info.shape) for info in map(tensor_of, calls) if info]
    return len(sizes) >= _LEAST_CALLS or sum(sizes) >= LEAST_ELEMENTS
