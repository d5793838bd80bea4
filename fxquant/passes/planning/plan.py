"""Planning: which nodes run in kernels, which are fused, and where values are observed. It edits nothing."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from torch.fx import Node

from fxquant.config.scheme import Scheme
from fxquant.graph.by_size import LEAST_ELEMENTS, SizeOnly
from fxquant.graph.edits import is_constant
from fxquant.graph.facts import add_notes, facts, is_float32, name_of, record, tensor_of
from fxquant.graph.matcher import Link, Match, match_chain
from fxquant.graph.meta import Meta
from fxquant.graph.model import Model
from fxquant.graph.registry import call_of
from fxquant.ops.base import KernelCall, KernelOp
from fxquant.ops.embedding import Embedding
from fxquant.ops.layer import LayerOp
from fxquant.ops.versions import is_addition
from fxquant.ops.weighted import WeightedOp
from fxquant.passes.planning.patterns import ACTIVATION, NORM, RESIDUAL, refusal
from fxquant.passes.planning.points import Point, place_points

_SET_TO_FLOAT = "its config is None"


@dataclass(frozen=True)
class Group:
    """A quantized layer."""

    scheme: Scheme


@dataclass(frozen=True)
class Plan:
    """Nodes are given by name, so a plan holds for any copy of its graph."""

    groups: Mapping[str, Group]
    kernels: frozenset[str]
    """The nodes that run inside regions. Statistics never change this, only where values are rounded."""
    fused: Mapping[str, tuple[str, ...]]
    """For a layer, or a lone elementwise op, the add and the activation that its kernel applies too."""
    points: tuple[Point, ...]
    notes: Mapping[str, list[str]] = field(default_factory=dict)
    tables: Mapping[str, Scheme] = field(default_factory=dict)
    """The calls whose weights are rounded without statistics: embeddings, and those of a `WeightedOp`."""

    def without_tables(self, names: Container[str]) -> "Plan":
        return replace(
            self, tables={name: scheme for name, scheme in self.tables.items() if name not in names}
        )


PLAN = Meta[Plan]("plan")


def record_plan(model: Model, plan: Plan) -> None:
    for node in model.graph.nodes:
        record(node, kernel=node.name in plan.kernels, fused=plan.fused.get(node.name, ()))
        add_notes(node, *plan.notes.get(node.name, ()))
    PLAN.set(model, plan)


def make_plan(model: Model, schemes: Mapping[str, Scheme | None], uncovered: Container[str] = ()) -> Plan:
    """`schemes` is keyed by the names of the nodes' origins. The calls named in `uncovered` stay in float."""
    notes: dict[str, list[str]] = defaultdict(list)
    scheme_of = {
        node: schemes.get(origin.name) for node in model.graph.nodes if (origin := facts(node).origin)
    }
    calls: dict[Node, KernelCall] = {}
    size_only = SizeOnly(model.graph).calls
    for node in model.graph.nodes:
        if node not in calls and node.op.startswith("call_") and (node in scheme_of or tensor_of(node)):
            call = call_of(node, KernelOp)
            if name_of(node) in uncovered:
                notes[node.name].append("the loaded state is from before it had a kernel; calibrate afresh")
            elif reason := _why_float(node, call, scheme_of.get(node)):
                notes[node.name].append(reason)
            elif call is not None and node in size_only and _is_better_remembered(call):
                notes[node.name].append("it follows from constants and sizes, and is remembered")
            elif call is not None:
                calls |= dict.fromkeys((node, *call.op.results(call)), call)
    calls = {node: calls[node] for node in model.graph.nodes if node in calls}
    layers = {
        node: s for node, call in calls.items() if isinstance(call.op, LayerOp) and (s := scheme_of[node])
    }
    for node in _stranded(calls):
        del calls[node]
        notes[node.name].append("it does not lie between kernels")
    matches = _match_groups(calls, layers)
    for node, match in matches.items():
        if match.rejection and node in layers:
            notes[node.name].append(match.rejection)
    by_name = {node.name: scheme for node, scheme in scheme_of.items() if node not in layers}
    return Plan(
        groups={node.name: Group(scheme) for node, scheme in layers.items()},
        kernels=frozenset(node.name for node in calls),
        fused={node.name: tuple(link.node.name for link in m.links.values()) for node, m in matches.items()},
        points=tuple(_with_fixed_grid(point, by_name) for point in place_points(calls, layers, matches)),
        notes=dict(notes),
        tables={
            call.node.name: scheme
            for call in calls.values()
            if isinstance(call.op, Embedding | WeightedOp) and (scheme := scheme_of[call.node])
        },
    )


def _with_fixed_grid(point: Point, schemes: Mapping[str, Scheme | None]) -> Point:
    """A fixed grid on an op such as sigmoid describes that op's result, whoever reads it."""
    producer = schemes.get(point.value)
    if producer is None or not producer.fixed or point.scheme.mode == "dynamic":
        return point
    return replace(point, scheme=producer, readers={} if producer.is_wide else point.readers)


def is_table(call: KernelCall) -> bool:
    return isinstance(call.op, Embedding) or (isinstance(call.op, WeightedOp) and call.op.is_table)


def _why_float(node: Node, call: KernelCall | None, scheme: Scheme | None) -> str | None:
    if facts(node).effect:
        return "it has a side effect, or touches a tensor that is written in place"
    if call is None:
        return "there is no kernel for it"
    if scheme is None:
        return _SET_TO_FLOAT
    if scheme.embeddings_only and not is_table(call):
        return "its config suits only embedding tables"
    if is_table(call) and scheme.mode != "weight_only":
        return 'tables are quantized only in mode "weight_only"'
    if call.op.starts_region and scheme.weight_bits is None:
        return "its config leaves the weight in float"
    if isinstance(call.op, WeightedOp):
        return refusal(call, call.op.check)
    if not is_float32(node):
        if tensor_of(node):
            return "its result is not a float32 tensor"
        return refusal(call) or (None if call.op.results(call) else "it gives no tensor")
    return "it is a constant" if is_constant(node) else refusal(call)


def _is_better_remembered(call: KernelCall) -> bool:
    """The ops of version 0.1 keep their kernels, since its stored states rely on those borders."""
    info, op = tensor_of(call.node), call.op
    return bool(info and math.prod(info.shape) >= LEAST_ELEMENTS and is_addition(op) and not op.starts_region)


def _stranded(calls: Mapping[Node, KernelCall]) -> list[Node]:
    """Calls that torch runs as well or better: those with no path to or from a layer, and views at the edges."""
    after_layer: set[Node] = set()
    for node, call in calls.items():
        if call.op.starts_region or any(source in after_layer for source in node.all_input_nodes):
            after_layer.add(node)
    before_layer: set[Node] = set()
    before_work: set[Node] = set()
    for node, call in reversed(list(calls.items())):
        if call.op.starts_region or any(user in before_layer for user in node.users):
            before_layer.add(node)
        if not call.op.is_view or any(user in before_work for user in node.users):
            before_work.add(node)
    kept: set[Node] = set()
    for node, call in calls.items():
        is_inner = not call.op.is_view or (node in before_work and call["input"] in kept)
        joins = call.op.joins_readers and any(user in after_layer for user in node.users)
        if is_inner and (node in after_layer or node in before_layer or joins):
            kept.add(node)
    return [node for node in calls if node not in kept]


def _match_groups(calls: Mapping[Node, KernelCall], layers: Mapping[Node, Scheme]) -> dict[Node, Match]:
    owners: dict[Node, Node] = {}

    def if_free(link: Link) -> Link:
        def objection(match: Match, call: KernelCall) -> str | None:
            if call.node in owners:
                return f"it is fused with {name_of(owners[call.node])}"
            return link.objection(match, call) or (None if call.node in calls else _SET_TO_FLOAT)

        return replace(link, objection=objection)

    # A norm that is still here was not folded; its link is there only to say why.
    norm = replace(NORM, objection=lambda match, call: NORM.objection(match, call) or "it trains separately")
    after_layer = norm, if_free(RESIDUAL), if_free(ACTIVATION)
    chains: dict[Node, tuple[Link, ...]] = dict.fromkeys(layers, after_layer)
    chains |= {node: (if_free(ACTIVATION),) for node, call in calls.items() if call.op.fuses_activation}
    matches = {}
    for root, links in chains.items():
        if root not in owners:
            matches[root] = match_chain(calls[root], links)
            owners.update((link.node, root) for link in matches[root].links.values())
    return matches
