"""The GraphModule that every pass takes and returns."""

import copy
import functools
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Protocol

from torch import nn
from torch.fx import Graph, GraphModule

from fxquant.core.torch_private.graphs import forget_source
from fxquant.core.torch_private.modules import CHILDREN_TABLE
from fxquant.graph.edits import attribute, named_paths, set_attribute
from fxquant.graph.failures import explained
from fxquant.graph.frozen import FrozenGraph
from fxquant.graph.memo import remembering
from fxquant.graph.meta import PRESERVED, STAGE, TRAINS, Meta, Stage
from fxquant.graph.modes import OwnModes, by_mode, mode_graphs, running_graph
from fxquant.graph.ownership import own_weakly
from fxquant.graph.sharing import drop_repeats
from fxquant.graph.state import check_keys, check_parts
from fxquant.graph.training_state import drop_training_aliases


class Methods(Protocol):
    """The float model's methods that the user asked to keep."""

    def bind(self, model: "Model") -> None: ...

    def push(self, model: "Model") -> None: ...

    def call(self, model: "Model", name: str, args: Any, kwargs: Any) -> Any: ...


class Coverage(Protocol):
    """Fits a model to state that was written when other ops had kernels."""

    def write(self, model: "Model", state: MutableMapping[str, Any], prefix: str) -> None:
        """Make `state` say which calls it covers."""

    def fit(self, model: "Model", state: MutableMapping[str, Any], prefix: str, strict: bool) -> None:
        """Change the model so that `state` loads. `strict` is for a state that holds this model alone."""


METHODS = Meta[Methods]("methods")
COVERAGE = Meta[Coverage]("coverage")


class Model(OwnModes, GraphModule):
    """A GraphModule that is copied and pickled node by node.

    torch's own way is to trace the generated code again, which loses `node.meta` and traces into our modules.
    """

    __jit_unused_properties__ = (*GraphModule.__jit_unused_properties__, "stage")  # type: ignore[assignment]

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
        forget_source(self.graph)
        code = super().recompile()
        del type(self).__call__  # fx's wrapper prints a failing line, where ours names the layer
        own_weakly(self)
        if methods := METHODS.get(self):
            methods.bind(self)
        if graphs := mode_graphs(self):
            own = type(self).forward
            forwards = [
                own if each.graph is None else type(_restore(each.graph, {})).forward for each in graphs
            ]
            type(self).forward = functools.wraps(own)(by_mode(graphs, forwards))
        elif STAGE.get(self) == "lowered":
            type(self).forward = remembering(self, type(self).forward)
        return code

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except Exception as error:
            graphs = mode_graphs(self)
            frozen = running_graph(self, graphs).graph if graphs else None
            graph = self.graph if frozen is None else frozen.thawed()
            if named := explained(error, self, graph):
                raise named from error
            raise

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in (children := vars(self).get(CHILDREN_TABLE, ())):  # each region's call starts here
                return children[name]
            try:
                return super().__getattr__(name)
            except AttributeError as error:
                hint = "A graph has only the model's forward and plain data; fxquant.prepare keeps its whole class."
                raise AttributeError(f"{error}. {hint}", name=name, obj=self) from None

    @property
    def stage(self) -> Stage:
        return STAGE.of(self)

    def compacted(self) -> "Model":
        """After edits: the same graph and attributes, without the attributes that are no longer used."""
        used = {path: attribute(self, path) for path in named_paths(self.graph)}
        return self._around(self.graph, used, self.stage)

    def derive(self, graph: Graph, stage: Stage, new: Mapping[str, Any]) -> "Model":
        """A model in eval mode around `graph`, with the `new` attributes and copies of the others it uses."""
        used = named_paths(graph)
        kept = copy.deepcopy({path: attribute(self, path) for path in used if path not in new})
        model = self._around(graph, kept | {path: new[path] for path in used if path in new}, stage).eval()
        if methods := copy.deepcopy(METHODS.get(self)):
            METHODS.set(model, methods)
            methods.bind(model)
        return model

    def _around(self, graph: Graph, attributes: Mapping[str, Any], stage: Stage) -> "Model":
        model = Model.build(graph, attributes, {**self.meta, STAGE.key: stage}, self.training)
        for name in PRESERVED.get(self) or ():
            if not hasattr(model, name):
                setattr(model, name, getattr(self, name))
        return model

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        prefix = args[1] if len(args) > 1 else kwargs.get("prefix", "")
        if coverage := COVERAGE.get(self):
            coverage.write(self, state, prefix)
        if STAGE.get(self) == "lowered":
            parameters = self.named_parameters(remove_duplicate=False)
            drop_repeats(state, prefix, (*parameters, *self.named_buffers(remove_duplicate=False)))
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if strict and STAGE.get(self) == "lowered":
            if coverage := COVERAGE.get(self):
                coverage.fit(self, dict(state_dict), "", strict=True)
            check_keys(self, state_dict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # torch calls this before it loads any part, and also when the model lies inside another.
        if TRAINS.get(self):
            drop_training_aliases(self, state_dict, prefix)
        if coverage := COVERAGE.get(self):
            coverage.fit(self, state_dict, prefix, strict=False)
        check_parts(self, state_dict, prefix, whole=STAGE.get(self) == "lowered")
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


@functools.cache
def _graph_attributes() -> frozenset[str]:
    return frozenset(vars(GraphModule(nn.Module(), Graph()))) - set(vars(nn.Module())) - {"meta"}


def _restore(graph: FrozenGraph, state: dict[str, Any]) -> Model:
    model = Model(nn.Module(), Graph(), "Model")
    vars(model).update(state)
    model.graph = graph.thawed()
    return model
