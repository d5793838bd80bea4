"""The GraphModule that every pass takes and returns."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from fxquant.graph.edits import attribute, named_paths, set_attribute
from fxquant.graph.failures import explained
from fxquant.graph.frozen import FrozenGraph
from fxquant.graph.modes import OwnModes, by_mode, mode_graphs, running_graph
from fxquant.graph.ownership import own_weakly
from fxquant.graph.sharing import drop_repeats
from fxquant.graph.state import check_keys, check_parts
from fxquant.graph.training_state import drop_training_aliases


class Model(OwnModes, GraphModule):
    """A GraphModule that is copied and pickled node by node.

    torch's own way is to trace the generated code again, which loses `node.meta` and traces into our modules.
    `meta["stage"]` is "float", "prepared", "reference" or "lowered".
    `meta["preserved"]` names attributes that the user asked to keep though the graph does not use them.
    `meta["methods"]` holds the `Methods` among those.
    `meta["mode_graphs"]` has the `ModeGraph`s that a model for training chooses among in each call.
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
        code = super().recompile()
        own_weakly(self)
        if methods := getattr(self, "meta", {}).get("methods"):
            methods.bind(self)
        if graphs := mode_graphs(getattr(self, "meta", {})):
            own = type(self).forward
            forwards = [
                own if each.graph is None else type(_restore(each.graph, {})).forward for each in graphs
            ]
            type(self).forward = functools.wraps(own)(by_mode(graphs, forwards))
        return code

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except Exception as error:
            graphs = mode_graphs(self.meta)
            frozen = running_graph(self, graphs).graph if graphs else None
            graph = self.graph if frozen is None else frozen.thawed()
            if named := explained(error, self, graph):
                raise named from error
            raise

    @property
    def stage(self) -> str:
        return self.meta["stage"]

    def compacted(self) -> "Model":
        """After edits: the same graph and attributes, without the attributes that are no longer used."""
        return self._around(
            self.graph, {path: attribute(self, path) for path in named_paths(self.graph)}, self.stage
        )

    def derive(self, graph: Graph, stage: str, new: Mapping[str, Any]) -> "Model":
        """A model in eval mode around `graph`, with the `new` attributes and copies of the others it uses."""
        used = named_paths(graph)
        kept = copy.deepcopy({path: attribute(self, path) for path in used if path not in new})
        model = self._around(graph, kept | {path: new[path] for path in used if path in new}, stage).eval()
        if "methods" in self.meta:
            model.meta["methods"] = copy.deepcopy(self.meta["methods"])
            model.meta["methods"].bind(model)
        return model

    def _around(self, graph: Graph, attributes: Mapping[str, Any], stage: str) -> "Model":
        model = Model.build(graph, attributes, {**self.meta, "stage": stage}, self.training)
        for name in self.meta.get("preserved", ()):
            if not hasattr(model, name):
                setattr(model, name, getattr(self, name))
        return model

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self.meta.get("stage") == "lowered":
            tensors = (
                *self.named_parameters(remove_duplicate=False),
                *self.named_buffers(remove_duplicate=False),
            )
            drop_repeats(state, args[1] if len(args) > 1 else kwargs.get("prefix", ""), tensors)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if strict and self.meta.get("stage") == "lowered":
            check_keys(self, state_dict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # torch calls this before it loads any part, and also when the model lies inside another.
        if self.meta.get("trains"):
            drop_training_aliases(self, state_dict, prefix)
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


@functools.cache
def _graph_attributes() -> frozenset[str]:
    return frozenset(vars(GraphModule(nn.Module(), Graph()))) - set(vars(nn.Module())) - {"meta"}


def _restore(graph: FrozenGraph, state: dict[str, Any]) -> Model:
    model = Model(nn.Module(), Graph(), "Model")
    vars(model).update(state)
    model.graph = graph.thawed()
    return model
