"""A model's signature. Front ends capture a function from leaves to leaves; this puts the signature back."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node, Proxy

from fxquant.capture import changes, structure
from fxquant.capture.changes import Outcome, Place
from fxquant.capture.structure import is_literal, leaves_of, map_leaves, parts_of
from fxquant.core.errors import ConfigError
from fxquant.graph.edits import PathChooser, bypass
from fxquant.graph.facts import name_of, record

_Parameter = inspect.Parameter
_STARS: dict[Any, str] = {_Parameter.VAR_POSITIONAL: "*", _Parameter.VAR_KEYWORD: "**"}


class _Unknown:
    """Stands for a required argument when there are no example inputs."""


@dataclass(frozen=True)
class Boundary:
    signature: inspect.Signature
    arguments: Mapping[str, Any]
    """The example's value for every parameter, defaults included."""
    given: tuple[str, ...]
    """The parameters that the example gives a value."""
    by_keyword: frozenset[str] = frozenset()
    free_numbers: bool = False
    """Whether the ints and floats in `given` are inputs of the graph, as tensors are. Other leaves are fixed."""

    @classmethod
    def of(cls, model: nn.Module, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> "Boundary":
        signature = inspect.signature(model.forward)
        if args is None and kwargs is None:
            bound = signature.bind_partial()
            bound.arguments.update({name: _Unknown() for name in required_parameters(signature)})
        else:
            try:
                bound = signature.bind(*(args or ()), **(kwargs or {}))
            except TypeError as error:
                raise ConfigError(
                    f"The example inputs do not fit {type(model).__name__}.forward: {error}. Pass a tuple with "
                    f"one item per positional argument ({', '.join(signature.parameters)}), and keyword "
                    "arguments as example_kwargs."
                ) from error
        given = tuple(bound.arguments)
        bound.apply_defaults()
        arguments = {
            name: value if name in given or signature.parameters[name].kind in _STARS else _as_default(value)
            for name, value in bound.arguments.items()
        }
        return cls(signature, arguments, given, frozenset(kwargs or ()))

    @property
    def has_example(self) -> bool:
        return not any(isinstance(value, _Unknown) for value in self.arguments.values())

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Boundary":
        return replace(self, arguments=arguments)

    def as_called(self) -> dict[str, Any]:
        """The given arguments by name, with those in `**kwargs` under their own."""
        found: dict[str, Any] = {}
        for name in self.given:
            is_open = self.signature.parameters[name].kind == _Parameter.VAR_KEYWORD
            found.update(self.arguments[name] if is_open else {name: self.arguments[name]})
        return found

    def is_free(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor | _Unknown) or (self.free_numbers and type(leaf) in (int, float))

    def leaves(self) -> list[Any]:
        return [leaf for leaf in leaves_of(self.arguments) if self.is_free(leaf)]

    def leaf_names(self) -> list[str]:
        def names(name: str, value: Any) -> Iterator[str]:
            if (found := parts_of(value)) is None:
                yield from [name] if self.is_free(value) else []
            else:
                for key, part in found[1].items():
                    yield from names(f"{name}[{key!r}]", part)

        return [leaf for name, value in self.arguments.items() for leaf in names(name, value)]

    def variants(self) -> Iterator["Boundary"]:
        """With numbers left free, if there are any, and then with them fixed."""
        loose = replace(self, free_numbers=True)
        if len(loose.leaves()) > len(self.leaves()):
            yield loose
        yield self

    def call(self, model: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        """Call `model` as the example does, with `leaves` in place of the free leaves."""
        return self.apply(model, self._filled(leaves))

    def traced_call(self, model: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        """Like `call`, but if the model changes its arguments, the result is an `Outcome` that tells how."""
        arguments = self._filled(leaves)
        places = changes.places_in(arguments)
        return changes.outcome_of(self.apply(model, arguments), places)

    def _filled(self, leaves: Sequence[Any]) -> dict[str, Any]:
        supply = iter(leaves)

        def fill(leaf: Any) -> Any:
            return next(supply) if self.is_free(leaf) else changes.private_copy(leaf)

        return {name: map_leaves(value, fill) for name, value in self.arguments.items()}

    def apply(self, model: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Call `model` as the example does, with these very objects."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for name, value in arguments.items():
            if name not in self.given and not any(map(self.is_free, leaves_of(self.arguments[name]))):
                continue
            kind = self.signature.parameters[name].kind
            if kind == _Parameter.VAR_KEYWORD:
                kwargs.update(value)
            elif name in self.by_keyword or name not in self.given or kind == _Parameter.KEYWORD_ONLY:
                kwargs[name] = value
            else:
                args += value if kind == _Parameter.VAR_POSITIONAL else [value]
        return model(*args, **kwargs)

    def attach_inputs(self, graph: Graph) -> None:
        """Replace the graph's placeholders, one per free leaf, by the model's parameters."""
        old = list(graph.find_nodes(op="placeholder"))
        parameters = self._graph_parameters()
        leaves: list[Node] = []
        with graph.inserting_before(next(iter(graph.nodes))):
            inputs = [
                graph.placeholder(_STARS.get(p.kind, "") + p.name, default_value=p.default)
                for p in parameters
            ]
            nodes = {parameter.name: node for parameter, node in zip(parameters, inputs, strict=True)}
            for name, value in self.arguments.items():
                record(nodes[name], name=name)
                leaves += self._unpack(nodes[name], name, value)
        for placeholder, leaf in zip(old, leaves, strict=True):
            bypass(placeholder, leaf)

    def _graph_parameters(self) -> list[inspect.Parameter]:
        """fx has no keyword-only marker, so those become ordinary parameters, and need a default."""
        parameters = []
        for p in self.signature.parameters.values():
            is_required = p.default is p.empty and p.kind != p.KEYWORD_ONLY
            parameters.append(p if is_required else p.replace(default=_as_default(p.default)))
        return parameters

    def _unpack(self, node: Node, name: str, value: Any) -> list[Node]:
        is_optional = self.signature.parameters[name].default is not _Parameter.empty
        if self.is_free(value) and not (is_optional and isinstance(value, torch.Tensor)):
            return [node]
        pattern = structure.pattern_of(value, self.is_free)
        unpacked = node.graph.call_function(structure.unpack_argument, (node, name, pattern))
        record(unpacked, name=f"{name}:check", effect=True)
        if self.is_free(value):
            return [node]
        leaves = []
        for index in range(sum(map(self.is_free, leaves_of(value)))):
            leaves.append(node.graph.call_function(operator.getitem, (unpacked, index)))
            record(leaves[-1], name=f"{name}[{index}]")
        return leaves


def _as_default(value: Any) -> Any:
    """A graph's signature holds only literals. `...` stands for any other default."""
    return value if is_literal(value) else ...


def required_parameters(signature: inspect.Signature) -> list[str]:
    return [p.name for p in signature.parameters.values() if p.default is p.empty and p.kind not in _STARS]


def returned_leaves(output: Any) -> list[Any]:
    """What a flat graph returns for `output`. `attach_outputs` puts back the leaves that graphs cannot hold."""
    return [None if _is_foreign(leaf) else leaf for leaf in leaves_of(output)]


def _is_foreign(leaf: Any) -> bool:
    traced = (torch.Tensor, Proxy, torch.SymInt, torch.SymFloat, torch.SymBool)
    return parts_of(leaf) is None and not isinstance(leaf, traced) and not is_literal(leaf)


def attach_outputs(graph: Graph, template: Any, attributes: dict[str, Any]) -> None:
    """Make a graph that returns a list of leaves return them in the structure of `template`.

    For an `Outcome`, it first stores the new parts in its arguments. Call `attach_inputs` before this.
    """
    output = graph.output_node()
    supply = iter(output.args[0])  # type: ignore[arg-type]
    paths = PathChooser(attributes)
    given = template.ledger.places if isinstance(template, Outcome) else {}
    inputs = {name_of(node): node for node in graph.find_nodes(op="placeholder")}

    @functools.cache
    def callers(place: Place) -> Node:
        where = inputs[place.argument], place.path, place.name, changes.expected_contents(place)
        node = graph.call_function(changes.container_at, where)
        record(node, name=f"{place.name}:container", effect=True)
        return node

    def build(value: Any) -> Any:
        if id(value) in given:
            for _ in leaves_of(value):
                next(supply)
            return callers(given[id(value)])
        found = parts_of(value)
        if found is None:
            return next(supply)
        parts = {key: build(part) for key, part in found[1].items()}
        foreign = {key: part for key, part in found[1].items() if _is_foreign(part)}
        constants = {key: part for key, part in foreign.items() if id(part) not in given}
        if type(value) in (tuple, list) and not constants:
            return type(value)(parts.values())
        if type(value) is dict and not constants:
            return parts
        path = paths.choose("assemble_output")
        attributes[path] = structure.Assemble(type(value), constants)
        node = graph.create_node("call_module", path, (parts,))
        record(node, name="output")
        return node

    with graph.inserting_before(output):
        output.args = (build(template.output if given else template),)
        if given:
            changed = template.ledger.changed
            names, removed = tuple(p.name for p in changed), tuple(p.removed() for p in changed)
            what = tuple(map(callers, changed)), names, build(template.stored), removed
            record(graph.call_function(changes.store_parts, what), name="output", effect=True)
    output.type = None
