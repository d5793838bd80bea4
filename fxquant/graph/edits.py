"""Safe edits to a graph and to the attributes behind it."""

import functools
import keyword
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fxquant.graph.facts import facts

_VARIES = "fxquant_varies"
_RESERVED = {*dir(GraphModule), *vars(nn.Module()), "meta", "stage", "build", "derive", "compacted"}


def owner(node: Node) -> GraphModule:
    model = node.graph.owning_module
    assert model is not None
    return model


def attribute(root: nn.Module, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), root)


def attribute_or(root: Any, path: str, default: Any) -> Any:
    return functools.reduce(lambda part, name: getattr(part, name, default), path.split("."), root)


def target_of(node: Node) -> Any:
    """The module or attribute that a `call_module` or `get_attr` node names."""
    return attribute(owner(node), str(node.target))


def module_of(node: Node) -> nn.Module | None:
    return target_of(node) if node.op == "call_module" else None


def named_paths(graph: Graph) -> list[str]:
    """The paths of the modules and tensors that `graph` uses."""
    return [str(node.target) for node in graph.nodes if node.op in ("call_module", "get_attr")]


def place_after(node: Node) -> Node:
    """The node before which to insert one that is to follow `node`. Placeholders stay together."""
    after = node.next
    while after.op == "placeholder":
        after = after.next
    return after


def set_attribute(root: nn.Module, path: str, value: Any) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, nn.Module().train(root.training))
        root = getattr(root, parent)
    if hasattr(root, name):
        delattr(root, name)
    if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
        root.register_buffer(name, value)
    else:
        setattr(root, name, value)


def safe_name(text: str) -> str:
    """`text` as one attribute name. fx pastes these into generated code unescaped."""
    name = re.sub(r"[^0-9A-Za-z_]", "_", text) or "_"
    return f"{name}_" if keyword.iskeyword(name) or name in _RESERVED or name.startswith("__") else name


class PathChooser:
    """Hands out safe attribute paths such that none is, holds or lies inside another."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._leaves: set[str] = set()
        self._containers: set[str] = set()
        self._attempts: dict[str, int] = {}
        for path in taken:
            self._take(path.split("."))

    @classmethod
    def around(cls, graph: Graph) -> "PathChooser":
        return cls(named_paths(graph))

    def choose(self, wanted: str) -> str:
        parts: list[str] = []
        pending = ""
        for part in map(safe_name, wanted.split(".")):
            if parts and ".".join(parts) in self._leaves:
                pending = parts.pop() + "_"
            parts.append(pending + part)
            pending = ""
        stem, key = parts[-1], ".".join(parts)
        while (path := ".".join(parts)) in self._leaves or path in self._containers:
            self._attempts[key] = self._attempts.get(key, 0) + 1
            parts[-1] = f"{stem}_{self._attempts[key]}"
        self._take(parts)
        return path

    def _take(self, parts: list[str]) -> None:
        self._leaves.add(".".join(parts))
        self._containers.update(".".join(parts[:end]) for end in range(1, len(parts)))


def bypass(node: Node, source: Node) -> None:
    """Remove `node`; its users read `source`."""
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)


def respell(node: Node, op: str, target: Any, *args: Any, **kwargs: Any) -> None:
    """Make `node` another call with the same result. It keeps its place, users and facts."""
    with node.graph.inserting_before(node):
        new = node.graph.create_node(op, target, args, kwargs)
    new.meta = node.meta
    bypass(node, new)


def _is_dead(node: Node) -> bool:
    return not node.users and node.op not in ("placeholder", "output") and not facts(node).effect


def remove_if_unused(*nodes: Node) -> None:
    """Remove those of `nodes` that nothing reads, and then whatever only they read."""
    pending, removed = list(nodes), set()
    for node in pending:
        if node not in removed and _is_dead(node):
            pending += node.all_input_nodes
            removed.add(node)
            node.graph.erase_node(node)


def remove_dead_nodes(graph: Graph) -> None:
    """Only for graphs whose effects have been marked: an in-place statement has no users either."""
    for node in reversed(graph.nodes):
        if _is_dead(node):
            graph.erase_node(node)


def upstream(nodes: Iterable[Node], is_followed: Callable[[Node], object] = bool) -> Iterator[Node]:
    """`nodes` and all that they read, each once. A node that is not followed is left out, with its sources."""
    pending = list(dict.fromkeys(nodes))
    seen = set(pending)
    while pending:
        if is_followed(node := pending.pop()):
            yield node
            pending += [source for source in node.all_input_nodes if source not in seen]
            seen.update(node.all_input_nodes)


def is_constant(value: Any) -> bool:
    """Whether an argument is the same in every call: it reads no input and no mutable state."""
    nodes: list[Node] = []
    map_arg(value, nodes.append)
    for node in upstream(nodes):
        if node.op == "placeholder" or facts(node).effect or _VARIES in node.meta:
            if isinstance(value, Node):
                value.meta[_VARIES] = True  # so that asking along a chain of n nodes takes n steps, not n * n
            return False
    return True


def constant_value(value: Any) -> Any:
    """The value of an argument for which `is_constant` holds."""

    @functools.cache
    def evaluate(node: Node) -> Any:
        if node.op == "get_attr":
            return target_of(node)
        args, kwargs = map_arg((node.args, node.kwargs), evaluate)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        function: Any = target_of(node) if node.op == "call_module" else node.target
        return function(*args, **kwargs)

    with torch.no_grad():
        return map_arg(value, evaluate)
