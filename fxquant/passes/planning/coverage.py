"""Lets statistics outlive the plan that they were gathered for.

Giving an op a kernel adds observers, and lets more ops read rounded values. So the state of a model that calls an
op which was added later (`ops.versions`) lists the calls of such ops that it covers. On loading, the model is planned
again with only those. That is the plan of the version that wrote the state, so the answers are the same; the
observers that the state lacks are left out, and their values stay in float.
"""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from fxquant.config.scheme import Scheme
from fxquant.core.errors import StateError
from fxquant.core.json_tensor import json_tensor, read_json_tensor
from fxquant.core.typed_json import Unfit, at, expect_all
from fxquant.graph.edits import attribute, is_constant, module_of, named_paths, target_of
from fxquant.graph.facts import facts, name_of, record
from fxquant.graph.frozen import FrozenGraph
from fxquant.graph.meta import STAGE, TRAINS
from fxquant.graph.model import COVERAGE, Model
from fxquant.graph.registry import call_of, recognise
from fxquant.nn.qat_weights import WeightRounding, roundings_of
from fxquant.observers.site import ObserverSite
from fxquant.ops.versions import is_addition, is_built_in
from fxquant.ops.weighted import WeightedOp
from fxquant.passes.planning.plan import PLAN, Plan, make_plan, record_plan

KEY = "coverage"
"""In a state_dict. Observer state has it as the one entry of a site of that name."""


@dataclass(frozen=True)
class Skeleton:
    """A planned float graph without its weights, from which a model can be planned or lowered again."""

    graph: FrozenGraph
    attributes: Mapping[str, Any]
    """Those of the ops that could get a kernel. Their parameters are zeros that take no memory."""

    @classmethod
    def of(cls, model: Model) -> Self:
        calls = [node for node in model.graph.nodes if recognise(node)]
        nodes = (each for node in calls for each in (node, *node.all_input_nodes))
        used = {
            str(node.target): target_of(node)
            for node in nodes
            if node.op == "get_attr" or (node.op == "call_module" and recognise(node))
        }
        parts = (part.parameters() if isinstance(part, nn.Module) else [part] for part in used.values())
        hollow = {id(x): _hollow(x) for tensors in parts for x in tensors if isinstance(x, nn.Parameter)}
        # A weight that the model transposes first has become a buffer.
        read = (each for node in calls if call_of(node, WeightedOp) for each in node.all_input_nodes)
        folded = (target_of(node) for node in read if node.op == "get_attr")
        hollow |= {id(x): _hollow(x) for x in folded if isinstance(x, torch.Tensor) and x.is_floating_point()}
        return cls(FrozenGraph.of(model.graph), copy.deepcopy(used, hollow))

    def around(self, model: Model, is_own: Callable[[str], bool]) -> Model:
        """The float graph, with the attributes of `model` where this has none, or where `is_own` says so."""
        graph = self.graph.thawed()
        kept = {path: value for path, value in self.attributes.items() if not is_own(path)}
        attributes = {p: kept[p] if p in kept else attribute(model, p) for p in named_paths(graph)}
        return Model.build(graph, attributes, {STAGE.key: "float"}, training=False)


def _hollow(tensor: torch.Tensor) -> torch.Tensor:
    zeros = tensor.new_zeros(()).expand(tensor.shape)
    return nn.Parameter(zeros, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else zeros


@dataclass(frozen=True)
class PreparedCoverage:
    skeleton: Skeleton
    schemes: Mapping[str, Scheme | None]
    additions: Mapping[str, bool]
    """By the user's names, the calls of added ops, and whether each op is built in."""
    covered: frozenset[str]

    @classmethod
    def note(cls, model: Model, schemes: Mapping[str, Scheme | None]) -> None:
        """For a model that was just planned. Most need none."""
        calls = filter(None, map(recognise, model.graph.nodes))
        if additions := {name_of(call.node): is_built_in(call.op) for call in calls if is_addition(call.op)}:
            COVERAGE.set(model, cls(Skeleton.of(model), schemes, additions, frozenset(additions)))

    def stored(self) -> torch.Tensor:
        return json_tensor(sorted(self.covered))

    def plan_for(self, model: Model, stored: Any, has_site: Callable[[str], bool]) -> tuple[Self, Plan]:
        """The coverage and the plan of a state. `stored` is its list, or None if it comes from version 0.1."""
        if stored is not None:
            try:
                with at("its list of the ops that it covers"):
                    choices = [frozenset(expect_all(str, read_json_tensor(stored)))]
            except Unfit as error:
                raise StateError(
                    f"The state is damaged: {error}. Nothing was changed. Save it again."
                ) from None
        else:  # The user's own ops may have been registered then, or not yet.
            users = frozenset(name for name, built_in in self.additions.items() if not built_in)
            choices = [users, frozenset()]
        planned = self.skeleton.around(model, lambda path: False)
        for covered in choices:
            plan = make_plan(planned, self.schemes, self.additions.keys() - covered)
            if TRAINS.get(model):
                plan = replace(plan, points=tuple(point for point in plan.points if point.layers))
            if all(has_site(point.name) for point in plan.points):
                break
        return replace(self, covered=covered.intersection(self.additions)), plan

    def adopt(self, model: Model, plan: Plan) -> None:
        for node in model.graph.nodes:
            outdated = PLAN.of(model).notes.get(node.name, ())
            record(node, notes=tuple(note for note in facts(node).notes if note not in outdated))
        record_plan(model, plan)
        tables = (node for node in model.graph.nodes if node.name in plan.tables)
        modules = (
            module_of(each)
            for node in tables
            for each in (node, *node.all_input_nodes)
            if each is node or is_constant(each)
        )
        covered = {rounding for module in modules for rounding in roundings_of(module)}
        for rounding in roundings_of(model):
            rounding.is_covered = rounding in covered
        COVERAGE.set(model, self)

    def write(self, model: Model, state: MutableMapping[str, Any], prefix: str) -> None:
        state[prefix + KEY] = self.stored()

    def fit(self, model: Model, state: MutableMapping[str, Any], prefix: str, strict: bool) -> None:
        sites = {
            site.name: site.state_dict(prefix=f"{prefix}{path}.")
            for path, site in model.named_modules()
            if isinstance(site, ObserverSite)
        }
        present = {name for name, entries in sites.items() if not entries.keys().isdisjoint(state)}
        is_trained = any(str(key).startswith(prefix) and ".weight_fake_quant." in str(key) for key in state)
        if (stored := state.pop(prefix + KEY, None)) is not None or present or is_trained:
            coverage, plan = self.plan_for(model, stored, present.__contains__)
            coverage.adopt(model, plan)
            for name in sites.keys() - present - site_names(plan):
                state.update(sites[name])
            for path, part in model.named_modules():
                if isinstance(part, WeightRounding) and not part.is_covered:
                    state.update(part.state_dict(prefix=f"{prefix}{path}."))


def site_names(plan: Plan) -> set[str]:
    return {point.name for point in plan.points}
