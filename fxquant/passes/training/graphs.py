"""The graphs that a model runs while it trains.

Dropout and `if self.training` give each mode a graph of its own, and so do `no_grad` blocks, custom Functions
and hooks, which have no place in the graph that will be converted. Each further capture of the float model is
made to call the layers and fake quantizers of the planned graph.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from fxquant.capture import Captured
from fxquant.capture.checks.survey import Survey
from fxquant.core.errors import CaptureError
from fxquant.core.torch_private.autograd import backward_hooks
from fxquant.core.torch_private.graphs import BatchNormBase
from fxquant.graph.edits import PathChooser, module_of, respell, set_attribute, target_of
from fxquant.graph.facts import facts, inherit, name_of, record, shape_of, tensor_of
from fxquant.graph.frozen import FrozenGraph
from fxquant.graph.model import Model
from fxquant.graph.modes import MODE_GRAPHS, ModeGraph
from fxquant.graph.registry import Call, call_of, calls_of, recognise
from fxquant.graph.training_state import TRAINING_ONLY
from fxquant.nn.gradients import pause_gradients, resume_gradients
from fxquant.nn.qat import FunctionalNorm, TrainingLayer
from fxquant.nn.qat_weights import TrainingModule
from fxquant.observers.fake_quant import FakeQuantSite
from fxquant.ops.layer import LayerOp
from fxquant.ops.norms import BatchNorm
from fxquant.passes.normalise.fold_batch_norm import remove_norm
from fxquant.passes.planning.insert_observers import interpose
from fxquant.passes.prepare import normalise
from fxquant.passes.training.modes import Counterparts
from fxquant.passes.training.prepare import NORM_TENSORS
from fxquant.passes.training.weighted import copy_weight_roundings

_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


@dataclass(frozen=True)
class _Entry:
    graph: Graph | None
    training: bool
    assumes: dict[str, bool]
    sets: dict[str, bool]
    """Both by the float model's paths."""


class TrainingGraphs:
    """Collects graphs for `model`, which was planned from a capture of `source` and holds its very layers."""

    def __init__(self, model: Model, source: nn.Module) -> None:
        self.model, self.source = model, source
        self.entries: list[_Entry] = []
        self.made_for: dict[nn.Module, str] = {}
        self._paths = PathChooser.around(model.graph)
        self._folder, self._names = self._paths.choose(TRAINING_ONLY), PathChooser()
        self._known = {id(target_of(node)): str(node.target) for node in _naming_nodes(model.graph)}
        wrappers = ((path, part) for path, part in model.named_modules() if isinstance(part, TrainingModule))
        self._known |= {id(wrapper.wrapped[0]): path for path, wrapper in wrappers}
        self._note_modules(model.graph)

    def add_planned(self, modes: Mapping[str, bool]) -> None:
        """Let the planned graph run in eval mode. `modes` are the flags that the model's code reads then."""
        self.entries.append(_Entry(None, False, _assumed(modes, self._called(self.model.graph)), {}))

    def add(self, captured: Captured, training: bool, found: Survey) -> None:
        """Add a capture of `source`, in the modes in which `found` was made."""
        _shield_gradients(captured.model.graph)
        graph = normalise(captured, None)[0].graph
        layers = {name_of(node): node for node in self.model.graph.nodes if _is_layer(node)}
        nodes = [call.node for call in calls_of(graph, LayerOp)]
        planned_as = {node: layers[name_of(node)] for node in nodes if name_of(node) in layers}
        norms = {own: (node, _norm_after(node)) for node, own in planned_as.items() if facts(own).folded}
        for planned, (layer, norm) in norms.items():
            self._fold(norm, target_of(planned))
            remove_norm(norm.node, layer)
        self._note_modules(graph)
        following = self._called(graph)
        separate = [call for call in calls_of(graph, BatchNorm) if _stands_for_a_norm_module(call)]
        self._move_attributes(graph, planned_as)
        for norm in separate:
            following |= self._call_as_module(norm)
        copy_weight_roundings(self.model.graph, graph)
        self._insert_sites(graph, planned_as)
        assumes = _assumed(found.modes, following | set(found.sets))
        self.entries.append(_Entry(graph, training, assumes, found.sets))

    def fits(self, modes: Mapping[str, bool]) -> bool:
        return any(entry.assumes.items() <= modes.items() for entry in self.entries)

    def install(self, modes: Mapping[str, bool]) -> None:
        """Make the model run these graphs, with its modules in `modes`, which are by the float model's paths."""
        parts = Counterparts(self.model, self.source, self.made_for)
        homes = parts.homes({path for entry in self.entries for path in entry.assumes})
        graphs = tuple(
            ModeGraph(
                None if entry.graph is None else FrozenGraph.of(entry.graph),
                entry.training,
                {homes[path]: mode for path, mode in entry.assumes.items()},
                {path: entry.sets[own] for path, own in parts.float_paths().items() if own in entry.sets},
            )
            for entry in self.entries
        )
        MODE_GRAPHS.set(self.model, graphs)
        parts.keep_own_train()
        parts.set_modes(modes)
        self.model.recompile()

    def _note_modules(self, graph: Graph) -> None:
        for node in graph.find_nodes(op="call_module"):
            if origin := facts(node).origin:
                self.made_for.setdefault(module := target_of(node), origin.path)
                if isinstance(norm := getattr(module, "bn", None), FunctionalNorm):
                    self.made_for[norm] = norm.scope

    def _called(self, graph: Graph) -> set[str]:
        """The paths of the float modules that `graph` calls whole, or has folded into a layer."""
        nodes = [node for node in graph.find_nodes(op="call_module") if facts(node).origin]
        origins = (facts(node).origin for node in nodes)
        whole = {self.source.get_submodule(o.path) for o in origins if o and o.kind == "module"}
        layers = (layer for layer in self.model.modules() if isinstance(layer, TrainingLayer))
        folded = {layer.bn for layer in layers if isinstance(layer.bn, BatchNormBase)}
        inside = {part for module in whole | folded for part in module.modules()}
        own = {path for path, module in self.source.named_modules() if module in inside}
        return own | {self.made_for[norm] for norm in folded if norm in self.made_for}

    def _fold(self, norm: Call, layer: TrainingLayer) -> None:
        if isinstance(layer.bn, FunctionalNorm) and norm["training"] is True:
            layer.bn.learns_statistics = True
            if _stands_for_a_norm_module(norm):
                scope, layer.bn = self.made_for[layer.bn], _norm_like(norm, layer.bn)
                self.made_for[layer.bn] = scope

    def _call_as_module(self, norm: Call) -> set[str]:
        """Replace the container of a functional norm's tensors by a batch norm, and call that."""
        path = str(norm["running_mean"].target).rpartition(".")[0]
        container, origin = self.model.get_submodule(path), facts(norm.node).origin
        targets = ((name, norm[name]) for name in NORM_TENSORS if norm[name] is not None)
        if origin is None or any(node.target != f"{path}.{name}" for name, node in targets):
            return set()
        if type(container) is nn.Module and not hasattr(container, "num_batches_tracked"):
            module = _norm_like(norm, container)
            self.model.set_submodule(path, module)
            self.made_for[module] = origin.path
        elif not isinstance(container, BatchNormBase):
            return set()
        respell(norm.node, "call_module", path, norm.node.all_input_nodes[0])
        return {origin.path}

    def _move_attributes(self, graph: Graph, planned_as: Mapping[Node, Node]) -> None:
        """Let `graph` name attributes of the model, which gets those that only training uses."""
        for path, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            self._known.setdefault(id(tensor), path)
        for node in _naming_nodes(graph):
            if node in planned_as:
                node.target = planned_as[node].target
            else:
                if id(value := target_of(node)) not in self._known:
                    self._known[id(value)] = self._adopt(str(node.target), value)
                node.target = self._known[id(value)]
        graph.owning_module = self.model

    def _adopt(self, wanted: str, value: Any) -> str:
        if isinstance(value, nn.Module) and not value.state_dict():
            path = self._paths.choose(wanted)  # so that a dropout is reached through the modules around it
        else:
            path = f"{self._folder}.{self._names.choose(wanted)}"
        set_attribute(self.model, path, value)
        if self.entries and not isinstance(value, nn.Module | nn.Parameter):
            # A checkpoint fits the model in whatever modes that was prepared.
            owner, _, name = path.rpartition(".")
            self.model.get_submodule(owner).register_buffer(name, value, persistent=False)
        return path

    def _insert_sites(self, graph: Graph, planned_as: Mapping[Node, Node]) -> None:
        by_name = {name_of(node): node for node in graph.nodes}
        for site in [node for node in self.model.graph.nodes if isinstance(module_of(node), FakeQuantSite)]:
            readers = [by_name[name_of(user)] for user in site.users if name_of(user) in by_name]
            values = (reader.all_input_nodes[0] for reader in readers if reader in planned_as)
            for value in dict.fromkeys(values):
                sharing = [reader for reader in readers if value in reader.all_input_nodes]
                interpose(graph, str(site.target), name_of(site), value, sharing)


def _assumed(modes: Mapping[str, bool], following: set[str]) -> dict[str, bool]:
    """`following` are the modules that look at their own mode when the graph calls them."""
    return {path: mode for path, mode in modes.items() if path not in following}


def _naming_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op in ("call_module", "get_attr")]


def _is_layer(node: Node) -> bool:
    call = call_of(node, LayerOp)
    return isinstance(module_of(node), TrainingLayer) or bool(call and call.module)


def _shield_gradients(graph: Graph) -> None:
    """Keep normalising from dropping a call that has hooks, and from fusing ops across a `no_grad` block's end."""
    block: list[Node] = []
    for node in graph.nodes:
        if (module := module_of(node)) and any(backward_hooks(module)) and not module.state_dict():
            record(node, effect=True)
        if node.target is resume_gradients:
            for value in [value for value in block if tensor_of(value) and not facts(value).effect]:
                _detach_after(value, node)
        block = [] if node.target is pause_gradients else block
        block += [node] if node.op.startswith("call_") else []


def _detach_after(value: Node, end: Node) -> None:
    if readers := [user for user in value.users if user > end]:
        with value.graph.inserting_before(end):
            detached = value.graph.call_method("detach", (value,))
        inherit(detached, value, "detach")
        record(detached, tensor=tensor_of(value))
        for reader in readers:
            reader.replace_input_with(value, detached)


def _norm_after(layer: Node) -> Call:
    norms = [recognise(user) for user in layer.users]
    if len(norms) != 1 or norms[0] is None or not isinstance(norms[0].op, BatchNorm):
        raise CaptureError(f"{name_of(layer)} is followed by its batch norm alone only in eval mode")
    return norms[0]


def _stands_for_a_norm_module(norm: Call) -> bool:
    """Whether this is the functional norm, in train mode, inside a subclass of torch's batch norms."""
    origin, mean = facts(norm.node).origin, norm["running_mean"]
    is_subclass = origin is not None and issubclass(origin.module_type or object, BatchNormBase)
    has_statistics = isinstance(mean, Node) and mean.op == "get_attr" and isinstance(norm["momentum"], float)
    return is_subclass and norm.module is None and norm["training"] is True and has_statistics


def _norm_like(norm: Call, holder: nn.Module) -> nn.Module:
    """A plain batch norm around what `holder` holds. Training scripts look for norms by their class."""
    shape, mean = shape_of(norm.node), holder.get_buffer("running_mean")
    module = _NORMS[len(shape)](shape[1], norm["eps"], norm["momentum"], affine=False, device=mean.device)
    tensors = (*holder.named_parameters(recurse=False), *holder.named_buffers(recurse=False))
    for name, part in (*tensors, *holder.named_children()):
        set_attribute(module, name, part)
    module.affine = module.weight is not None
    return module
