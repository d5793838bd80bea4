"""Lets a converted state_dict outlive the region borders that it was written with.

Each stored region says which of the model's calls it covers. If they are not those of the model's own regions, as
when an op has gained a kernel since, the model's float graph is lowered again with exactly those. That gives the
stored borders, and the usual checks of a state follow.
"""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from fxquant.config.qconfig import get_default_qconfig
from fxquant.config.scheme import scheme_of
from fxquant.core.json_tensor import read_json_tensor
from fxquant.core.typed_json import Unfit, at
from fxquant.graph.edits import attribute, attribute_or, named_paths, set_attribute
from fxquant.graph.facts import name_of, record
from fxquant.graph.frozen import FrozenGraph
from fxquant.graph.model import Model
from fxquant.graph.state import check_keys, check_parts
from fxquant.nn.region import DESCRIPTION, Region, StepNote, read_notes
from fxquant.passes.lowering.lower import lower
from fxquant.passes.numerics.weighted import replace_weighted_calls
from fxquant.passes.planning.coverage import Skeleton


@dataclass(frozen=True)
class ConvertedCoverage:
    skeleton: Skeleton

    @classmethod
    def of(cls, skeleton: Skeleton) -> Self:
        graph = skeleton.graph.thawed()
        for node in graph.nodes:
            record(node, origin=None)  # it mentions the user's classes, which a converted model must not need
        return cls(Skeleton(FrozenGraph.of(graph), skeleton.attributes))

    def write(self, model: Model, state: MutableMapping[str, Any], prefix: str) -> None:
        """The regions' descriptions say it all."""

    def fit(self, model: Model, state: MutableMapping[str, Any], prefix: str, strict: bool) -> None:
        regions = [module for module in model.children() if isinstance(module, Region)]
        if model.stage != "lowered" or not regions:
            return
        try:
            with at("its regions"):
                stored = _stored_notes(state, prefix)
                own = {name: note for region in regions for name, note in region.notes.items()}
                if not stored or _covered(stored) == _covered(own):
                    return
                lowered = self._lowered(model, stored, regions[0].backend)
        except Unfit:
            return  # The checks of the model as it is say what is wrong.
        if strict:
            check_keys(lowered, state)
        check_parts(lowered, dict(state), prefix, whole=True)
        _become(model, lowered)

    def _lowered(self, model: Model, notes: Mapping[str, StepNote], backend: str) -> Model:
        own = set(named_paths(model.graph))
        planned = self.skeleton.around(model, own.__contains__)
        nodes, covered = {name_of(node): node for node in planned.graph.nodes}, _covered(notes)
        for name, node in nodes.items():
            # A note also lists a pad, which has a note of its own, and a batch norm, which is no node any more.
            linked = [link for link in notes[name].fused if link not in notes] if name in notes else []
            fused = tuple(nodes[link].name for link in linked if link in nodes)
            record(node, kernel=name in covered, fused=fused)
        # Any grid will do, as the state brings the program and its constants.
        scheme: Any = scheme_of(get_default_qconfig(mode="weight_only"))
        schemes = {node.name: scheme for name, node in nodes.items() if name in covered}
        regions = replace_weighted_calls(list(planned.graph.nodes), schemes)
        lowered = lower(planned.derive(planned.graph, "reference", regions), backend)
        for parameter in (*lowered.parameters(), *lowered.buffers()):
            if 0 in parameter.stride():
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        return lowered


def _stored_notes(state: Mapping[str, Any], prefix: str) -> dict[str, StepNote]:
    start = f"{prefix}region_"
    keys = (key for key in map(str, state) if key.startswith(start) and key.endswith(DESCRIPTION))
    return {name: note for key in keys for name, note in read_notes(read_json_tensor(state[key])).items()}


def _covered(notes: Mapping[str, StepNote]) -> set[str]:
    return {name for step, note in notes.items() for name in (step, *note.fused)}


def _become(model: Model, lowered: Model) -> None:
    """Take on the graph and the regions of `lowered`. The float parts that both have stay the same objects."""
    wanted, device = named_paths(lowered.graph), next(iter(model.buffers()), torch.empty(0)).device
    for path in set(named_paths(model.graph)):
        if isinstance(attribute(model, path), Region) or path not in wanted:
            folder, _, name = path.rpartition(".")
            delattr(model.get_submodule(folder), name)
    for path in wanted:
        if attribute_or(model, path, None) is None:
            set_attribute(model, path, attribute(lowered.to(device), path))
    model.graph = FrozenGraph.of(lowered.graph).thawed()
