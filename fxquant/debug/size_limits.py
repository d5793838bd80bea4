"""What a model's graphs ask of the sizes of their inputs, read from the checks that they run in each call."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from fxquant.capture.conditions import check_inputs, require
from fxquant.core.torch_private.exporting import python_assert
from fxquant.debug.parts import graphs_in, inside
from fxquant.graph.edits import upstream
from fxquant.graph.facts import name_of, tensor_of
from fxquant.ops.builder import measures
from fxquant.program.sizes import OPERATIONS, Term, describe, value_of

_NAMES: dict[Any, str] = {function: name for name, function in OPERATIONS.items()} | {max: "max", min: "min"}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


@dataclass(frozen=True)
class SizeLimit:
    condition: str
    """Such as `x.shape[0] == 1`. A name is an argument's, or that of the op whose result is measured."""
    line: str
    """The model's code that relies on it, if that is known."""


def size_limits(model: nn.Module) -> tuple[SizeLimit, ...]:
    """Those that fix one size outright come first. One that only rules out empty inputs is not listed."""
    found: dict[str, tuple[bool, str]] = {}
    for path, graph in graphs_in(model).items():
        for term, names, line in _conditions(graph.graph):
            for part in _conjuncts(term):
                if not _always_holds(part):
                    is_pin = isinstance(part, tuple) and part[0] == "==" and len(_sizes_in(part)) == 1
                    text = describe(part, [inside(path, name) for name in names])
                    found.setdefault(text, (not is_pin, line))
    return tuple(SizeLimit(text, found[text][1]) for text in sorted(found, key=lambda text: found[text][0]))


def _conditions(graph: Graph) -> Iterator[tuple[Term, list[str], str]]:
    for node in graph.nodes:
        args: Any = node.args
        if node.target is check_inputs:
            yield from ((term, [name for name, _, _ in args[1]], line) for term, line in args[2])
        elif node.target in (require, python_assert) and args and _is_about_sizes(args[0]):
            reader = _TermReader()
            line = args[1] if node.target is require and len(args) > 1 and isinstance(args[1], str) else ""
            yield reader.term(args[0]), reader.names, line


def _is_about_sizes(condition: Any) -> bool:
    """A check of tensors' values, dtypes or layouts measures nothing."""
    nodes = upstream([condition] if isinstance(condition, Node) else [], lambda node: tensor_of(node) is None)
    return any(_measured(node) is not None for node in nodes)


def _measured(node: Node) -> Node | None:
    """The tensor whose sizes `node` reads."""
    source = node.args[0] if node.op.startswith("call_") and node.args else None
    reads_sizes = node.target in ("numel", "nelement") or (source is not None and measures(node))
    return source if reads_sizes and isinstance(source, Node) and tensor_of(source) else None


class _TermReader:
    """Symbolic tracing leaves a condition as nodes. A shape is read as a list of terms."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def term(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self.term(part) for part in value]
        if not isinstance(value, Node):
            return value
        if (source := _measured(value)) is not None:
            return self._sizes(value, source)
        if tensor_of(value) or value.op != "call_function":
            return name_of(value)
        operands = self.term(value.args)
        if value.target is operator.getitem and isinstance(operands[0], list):
            try:
                return operands[0][operands[1]]
            except (IndexError, TypeError):  # an index that is computed
                return name_of(value)
        name = _NAMES.get(value.target)
        if name == "not":
            return _negated(operands[0])
        if name in ("==", "!="):
            same = _equality(*operands)
            return same if name == "==" else _negated(same)
        return name_of(value) if name is None or list in map(type, operands) else (name, *operands)

    def _sizes(self, node: Node, source: Node) -> Any:
        if name_of(source) not in self.names:
            self.names.append(name_of(source))
        info = tensor_of(source)
        assert info is not None
        shape: list[Term] = [("size", self.names.index(name_of(source)), axis) for axis in range(info.rank)]
        what = node.args[1] if node.target is getattr else node.target
        if what in ("ndim", "dim"):
            return info.rank
        if what in ("numel", "nelement"):
            return functools.reduce(lambda left, right: ("*", left, right), shape) if shape else 1
        axis = None if what == "shape" else next(iter((*node.args[1:], *node.kwargs.values())), None)
        return shape if axis is None else shape[axis] if isinstance(axis, int) else name_of(node)


def _is_truth(term: Term) -> bool:
    return type(term) is bool or (isinstance(term, tuple) and term[0] in (*_OPPOSITES, "and", "or", "not"))


def _equality(left: Any, right: Any) -> Term:
    if isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
        return functools.reduce(lambda a, b: ("and", a, b), map(_equality, left, right)) if left else True
    if isinstance(left, list) or isinstance(right, list) or left is None or right is None:
        return False
    return _negated(left) if _is_truth(left) and right == 0 else ("==", left, right)


def _negated(term: Term) -> Term:
    match term:
        case bool():
            return not term
        case (operation, left, right) if operation in _OPPOSITES:
            return _OPPOSITES[operation], left, right
        case ("and" | "or" as operation, left, right):
            return "or" if operation == "and" else "and", _negated(left), _negated(right)
        case ("not", inner):
            return inner
    return "not", term


def _conjuncts(term: Term) -> list[Term]:
    is_both = isinstance(term, tuple) and term[0] == "and"
    return [part for operand in term[1:] for part in _conjuncts(operand)] if is_both else [term]


def _subterms(term: Term) -> list[Term]:
    is_compound = isinstance(term, tuple) and term[0] != "size"
    return [term, *(part for operand in (term[1:] if is_compound else ()) for part in _subterms(operand))]


def _sizes_in(term: Term) -> set[Term]:
    return {part for part in _subterms(term) if isinstance(part, tuple) and part[0] == "size"}


def _always_holds(term: Term) -> bool:
    """For sizes from 1 up. Comparisons of one size with numbers can change their answer only at those numbers."""
    if isinstance(term, tuple) and term[0] == "or" and any(map(_always_holds, term[1:])):
        return True
    parts, sizes = _subterms(term), _sizes_in(term)
    if len(sizes) > 1 or not all(_is_truth(part) or type(part) is int or part in [*sizes] for part in parts):
        return False
    _, number, axis = next(iter(sizes), ("size", 0, 0))
    lengths = {max(part + step, 1) for part in (1, *parts) if type(part) is int for step in (-1, 0, 1)}
    return all(value_of(term, [[length] * (axis + 1)] * (number + 1)) for length in lengths)
