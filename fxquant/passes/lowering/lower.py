"""From the reference graph to one whose kernel ops run in regions."""

import operator
from collections import defaultdict
from collections.abc import Container, Mapping

from torch import nn
from torch.fx import Graph, Node

from fxquant import steps
from fxquant.graph.edits import PathChooser
from fxquant.graph.facts import Facts, facts, name_of, record, set_facts, tensor_of
from fxquant.graph.model import Model
from fxquant.graph.sharing import ConstantPool
from fxquant.passes.lowering.programs import Unit, build_region, is_rounding, units_of, wrongly_channels_last


def lower(reference: Model, backend: str, pool: ConstantPool | None = None) -> Model:
    units = units_of(reference)
    inside = {*units, *(result for unit in units.values() for result in unit.results)}
    needs = {
        node: units[node].needs if node in units else node.all_input_nodes
        for node in reference.graph.nodes
        if not is_rounding(node) and (node in inside or not facts(node).kernel)
    }
    stages = _partition(_live(needs), inside, _scores(units))
    stage_of = {node: number for number, nodes in stages.items() for node in nodes}
    crossing = {source for node in stage_of for source in needs[node] if stage_of[source] != stage_of[node]}

    graph, paths, pool = Graph(), PathChooser.around(reference.graph), pool or ConstantPool()
    new: dict[Node, Node] = {}
    regions: dict[str, nn.Module] = {}
    for number, nodes in sorted(stages.items()):
        if not _is_region(number):
            for node in nodes:
                new[node] = graph.node_copy(node, new.__getitem__)
            continue
        inputs = list(dict.fromkeys(s for node in nodes for s in needs[node] if stage_of[s] != number))
        outputs = [node for node in nodes if node in crossing]
        path = paths.choose(f"region_{len(regions)}")
        regions[path] = region = build_region(
            [units[node] for node in nodes if node in units], inputs, outputs, backend, pool
        )
        contiguous = wrongly_channels_last(region.program, inputs, outputs)
        call = graph.create_node("call_module", path, tuple(new[source] for source in inputs))
        record(call, name=path)
        for index, node in enumerate(outputs):
            new[node] = graph.create_node("call_function", operator.getitem, (call, index), name=node.name)
            set_facts(new[node], Facts(name_of(node), tensor=tensor_of(node), kernel=True))
            if node in contiguous:
                new[node] = graph.call_method("contiguous", (new[node],))
                record(new[node], name=f"{name_of(node)}:contiguous", tensor=tensor_of(node))
    return reference.derive(graph, "lowered", regions)


def _live(needs: Mapping[Node, list[Node]]) -> dict[Node, list[Node]]:
    """Without the size arithmetic that steps now do for themselves."""
    live: set[Node] = set()
    for node in reversed(list(needs)):
        if node in live or node.op in ("placeholder", "output") or facts(node).effect:
            live.update((node, *needs[node]))
    return {node: sources for node, sources in needs.items() if node in live}


def _is_region(stage: int) -> bool:
    return stage % 2 == 1


def _scores(units: Mapping[Node, Unit]) -> set[Node]:
    """Products of activations, what is made of each on its one way to a softmax, and the views that products read."""
    scores: set[Node] = set()
    for node in (node for node, unit in units.items() if isinstance(unit.step, steps.MatMul)):
        way = [node]
        while len(way[-1].users) == 1 and (unit := units.get(user := next(iter(way[-1].users)))):
            way.append(user)
            if isinstance(unit.step, steps.Softmax):
                scores.update(way)
            if isinstance(unit.step, steps.Softmax | steps.MatMul | steps.Layer):
                break
    for node, unit in reversed(list(units.items())):
        is_cheap = isinstance(unit.step, steps.ViewStep | steps.WithSize)
        readers = (user for user in node.users if user in units)
        if is_cheap and any(user in scores or isinstance(units[user].step, steps.MatMul) for user in readers):
            scores.add(node)
    return scores


def _partition(
    needs: Mapping[Node, list[Node]], kernels: Container[Node], late: Container[Node]
) -> dict[int, list[Node]]:
    """The nodes of each stage. Stages run in the order of their numbers: torch ops, a region, torch ops, and so on.

    Each node, in graph order, goes to the earliest stage of its own kind that comes no sooner than any of its
    sources. So a new region begins only where a kernel needs a torch op that itself needs the region before, and
    kernels on parallel branches share one. Nodes with side effects also keep their order, and the output comes last.

    The kernels in `late` then move to the first region that reads them. Otherwise attention whose mask is made by torch
    would be cut in two, and its scores stored.
    """
    stage_of: dict[Node, int] = {}
    stages: dict[int, list[Node]] = defaultdict(list)
    last_effect = 0
    for node, sources in needs.items():
        earlier = stage_of if node.op == "output" else sources
        stage = max((stage_of[source] for source in earlier), default=0)
        if facts(node).effect:
            stage = max(stage, last_effect)
        if _is_region(stage) != (node in kernels):
            stage += 1
        if facts(node).effect:
            last_effect = stage
        stage_of[node] = stage
    first_use: dict[Node, int] = {}
    for node, sources in reversed(list(needs.items())):
        if node in late and _is_region(first_use[node]):
            stage_of[node] = first_use[node]
        first_use |= {
            source: min(first_use.get(source, stage_of[node]), stage_of[node]) for source in sources
        }
    for node in needs:
        stages[stage_of[node]].append(node)
    return stages
