"""One identity per op, however a call is spelled: module, function or method, by position or keyword."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
from torch import nn
from torch.fx import Graph, Node
from typing_extensions import TypeVar

from fxquant.graph.edits import module_of
from fxquant.graph.facts import facts


@dataclass(frozen=True)
class Spelling:
    """Module classes, functions, operators and method names that take the same parameters.

    A module's parameters come from its call's arguments, and then from its attributes of the same names.
    """

    targets: Sequence[Any]
    required: Sequence[str] = ("input",)
    """Leading parameters. A last one written `*name` takes a sequence, or the remaining arguments."""
    optional: Mapping[str, Any] = field(default_factory=dict)
    """Further parameters in order, with their defaults."""
    implied: Mapping[str, Any] = field(default_factory=dict)
    """What this spelling leaves no choice about, such as the limits of `relu6`."""
    only_if: Callable[[Mapping[str, Any]], bool] | None = None
    """Given the arguments: for a new op that takes over some of the calls that an older one has no step for."""

    def bind(self, node: Node, module: nn.Module | None) -> dict[str, Any] | None:
        """The call's arguments by name, or None if they don't fit."""
        names = [name.lstrip("*") for name in (*self.required, *self.optional)]
        args: Sequence[Any] = node.args
        last = len(self.required) - 1
        if self.required[last].startswith("*") and len(args) > last + 1:
            args = (*args[:last], args[last:])
        if len(args) > len(names) or not set(node.kwargs) <= set(names[len(args) :]):
            return None
        settings = {name: _plain(getattr(module, name)) for name in names[1:] if hasattr(module, name)}
        bound = {**self.optional, **settings, **dict(zip(names, args, strict=False)), **node.kwargs}
        fits = len(bound) == len(names) and (self.only_if is None or self.only_if(bound))
        return {**bound, **self.implied} if fits else None


def _plain(setting: Any) -> Any:
    """Sizes that were worked out with NumPy stay its numbers in a module."""
    if type(setting) in (tuple, list):
        return type(setting)(map(_plain, setting))
    return setting.item() if isinstance(setting, np.generic) else setting


class Op:
    name: str
    spellings: Sequence[Spelling]


AnyOp = TypeVar("AnyOp", bound=Op, default=Op, covariant=True)
AnyModule = TypeVar("AnyModule", default=nn.Module | None, covariant=True)
SomeOp = TypeVar("SomeOp", bound=Op)


@dataclass(frozen=True)
class Call(Generic[AnyOp, AnyModule]):
    """A node, recognised."""

    node: Node
    op: AnyOp
    args: Mapping[str, Any]
    module: AnyModule
    """The called module, or None."""

    def __getitem__(self, name: str) -> Any:
        return self.args[name]


_SPELLINGS: dict[Any, list[tuple[Op, Spelling]]] = {}
OpType = TypeVar("OpType", bound=type[Op])


def register_op(cls: OpType) -> OpType:
    """Class decorator: make an op's spellings known. A later op wins a spelling from an earlier one."""
    op = cls()
    for spelling in op.spellings:
        for target in spelling.targets:
            _SPELLINGS.setdefault(target, []).insert(0, (op, spelling))
    return cls


def registered_ops() -> list[Op]:
    return list(dict.fromkeys(op for entries in _SPELLINGS.values() for op, _ in entries))


def is_spelling(target: Any) -> bool:
    return target in _SPELLINGS


def recognise(node: Node) -> Call | None:
    """The op that `node` calls. Classes match exactly: a subclass may compute something else."""
    if not node.op.startswith("call_") or facts(node).effect:
        return None
    module = module_of(node)
    target = node.target if module is None else type(module)
    packet = getattr(target, "overloadpacket", None)
    for op, spelling in (*_SPELLINGS.get(target, []), *_SPELLINGS.get(packet, [])):
        if (args := spelling.bind(node, module)) is not None:
            return Call(node, op, args, module)
    return None


def call_of(value: Any, op: type[SomeOp] | tuple[type[SomeOp], ...]) -> Call[SomeOp] | None:
    """The call that gives the argument `value`, if its op is an instance of `op`."""
    call: Any = recognise(value) if isinstance(value, Node) else None
    return call if call is not None and isinstance(call.op, op) else None


def calls_of(graph: Graph, op: type[SomeOp]) -> list[Call[SomeOp]]:
    """In graph order."""
    return [call for node in graph.nodes if (call := call_of(node, op))]
