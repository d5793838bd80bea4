"""The GraphModule that every pass takes and returns."""

import copy
import functools
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from fxquant.graph.edits import attribute, set_attribute
from fxquant.graph.facts import Facts, facts, set_facts
from fxquant.graph.state import check_keys, check_parts
from fxquant.graph.targets import dotted_name, lookup


class Model(GraphModule):
    """A GraphModule that is copied and pickled node by node.

    torch's own way is to trace the generated code again, which loses `node.meta` and traces into our modules.
    `meta["stage"]` is "float", "prepared", "reference" or "lowered".
    `meta["preserved"]` names attributes that the user asked to keep though the graph does not use them.
    `meta["training_graph"]` is a `FrozenGraph` that runs in place of `graph` in train mode.
    """

    @classmethod
    def build(
        cls, graph: Graph, attributes: Mapping[str, Any], meta: Mapping[str, Any], training: bool
    ) -> "Model":
        model = cls(nn.Module(), Graph(), "Model")
        model.training = training
        for path in sorted(attributes, key=lambda path: path.count(".")):
            set_attribute(model, path, attributes[path])
        model.meta.update(meta)
        model.graph = graph
        return model

    def recompile(self) -> Any:
        code = super().recompile()
        if frozen := getattr(self, "meta", {}).get("training_graph"):
            evaluating, training = type(self).forward, frozen.compile()

            @functools.wraps(evaluating)
            def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
                return (training if model.training else evaluating)(model, *args, **kwargs)

            type(self).forward = forward
        return code

    @property
    def stage(self) -> str:
        return self.meta["stage"]

    def compacted(self) -> "Model":
        """After edits: the same graph and attributes, without the attributes that are no longer used."""
        return self._around(
            self.graph, {path: attribute(self, path) for path in _paths(self.graph)}, self.stage
        )

    def derive(self, graph: Graph, stage: str, new: Mapping[str, Any]) -> "Model":
        """A model in eval mode around `graph`, with the `new` attributes and copies of the others it uses."""
        used = _paths(graph)
        kept = copy.deepcopy({path: attribute(self, path) for path in used if path not in new})
        return self._around(graph, kept | {path: new[path] for path in used if path in new}, stage).eval()

    def _around(self, graph: Graph, attributes: Mapping[str, Any], stage: str) -> "Model":
        model = Model.build(graph, attributes, {**self.meta, "stage": stage}, self.training)
        for name in self.meta.get("preserved", ()):
            if not hasattr(model, name):
                setattr(model, name, getattr(self, name))
        return model

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if strict and self.meta.get("stage") == "lowered":
            check_keys(self, state_dict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # torch calls this before it loads any part, and also when the model lies inside another.
        check_parts(self, state_dict, prefix, whole=self.meta.get("stage") == "lowered")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _state(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in _graph_attributes()}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (FrozenGraph.of(self.graph), self._state())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return _restore(FrozenGraph.of(self.graph), copy.deepcopy(self._state(), memo))

    def __copy__(self) -> "Model":
        state = {key: copy.copy(v) if isinstance(v, dict | set) else v for key, v in self._state().items()}
        return _restore(FrozenGraph.of(self.graph), state)


def _paths(graph: Graph) -> list[str]:
    return [str(node.target) for node in graph.nodes if node.op in ("call_module", "get_attr")]


@functools.cache
def _graph_attributes() -> frozenset[str]:
    return frozenset(vars(GraphModule(nn.Module(), Graph()))) - set(vars(nn.Module())) - {"meta"}


@dataclass(frozen=True)
class _Reference:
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


@functools.lru_cache(maxsize=256)
def _if_picklable(target: Any) -> Any:
    """Origins mention the user's classes, which need not be importable."""
    try:
        pickle.dumps(_by_name(target))
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return _by_name(target)


@dataclass(frozen=True)
class _NodeRecord:
    name: str
    op: str
    target: Any
    args: Any
    kwargs: Any
    facts: Facts

    @classmethod
    def of(cls, node: Node) -> "_NodeRecord":
        args, kwargs = map_arg((node.args, node.kwargs), _Reference.to)
        return cls(node.name, node.op, node.target, args, dict(kwargs), facts(node))

    def for_pickle(self) -> "_NodeRecord":
        origin = self.facts.origin
        if origin is not None:
            spellings = tuple(map(_if_picklable, origin.spellings))
            origin = replace(origin, module_type=_if_picklable(origin.module_type), spellings=spellings)
        return replace(self, target=_by_name(self.target), facts=replace(self.facts, origin=origin))


@dataclass(frozen=True)
class FrozenGraph:
    """A graph as data, which can be copied and pickled with a model."""

    records: list[_NodeRecord]

    @classmethod
    def of(cls, graph: Graph) -> "FrozenGraph":
        return cls([_NodeRecord.of(node) for node in graph.nodes])

    def compile(self) -> Callable[..., Any]:
        """The graph as a `forward` function, for any module that has the attributes that it names."""
        return type(_restore(self, {})).forward

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenGraph, ([saved.for_pickle() for saved in self.records],)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenGraph":
        return self


def _graph_from(records: list[_NodeRecord]) -> Graph:
    graph = Graph()
    nodes: dict[str, Node] = {}
    for saved in records:
        args, kwargs = map_aggregate(
            (saved.args, saved.kwargs), lambda a: nodes[a.name] if isinstance(a, _Reference) else a
        )
        nodes[saved.name] = graph.create_node(saved.op, saved.target, args, kwargs, saved.name)
        set_facts(nodes[saved.name], saved.facts)
    return graph


def _restore(graph: FrozenGraph, state: dict[str, Any]) -> Model:
    model = Model(nn.Module(), Graph(), "Model")
    vars(model).update(state)
    model.graph = _graph_from(graph.records)
    return model
