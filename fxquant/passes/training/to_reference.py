"""From a trained model to its reference graph: the same grids, at the same places."""

import copy
import functools
from dataclasses import replace

from fxquant.graph.edits import module_of, set_attribute
from fxquant.graph.meta import TRAINS
from fxquant.graph.model import Model
from fxquant.graph.modes import MODE_GRAPHS, TRAINING_GRAPH
from fxquant.nn.qat import TrainingLayer
from fxquant.observers.fake_quant import LastGrid
from fxquant.passes.numerics.decisions import KEPT_IN_FLOAT, Decisions, LayerChoice, RoundingChoice
from fxquant.passes.numerics.to_reference import apply_decisions, warn_of_gaps, without_observers
from fxquant.passes.planning.plan import PLAN
from fxquant.passes.training.weighted import remove_weight_roundings


def trained_to_reference(trained: Model, keep_float: frozenset[str] = frozenset()) -> Model:
    model, sites = without_observers(copy.deepcopy(trained).eval())
    plan = PLAN.of(model).without_tables(keep_float)
    grids = remove_weight_roundings(model, plan.tables)
    groups, decisions = dict(plan.groups), Decisions()
    for node in model.graph.nodes:
        if isinstance(layer := module_of(node), TrainingLayer):
            set_attribute(model, str(node.target), layer.folded())
            group = groups[node.name]
            layer.rounded_weight()  # the last optimizer step moved the weight; its grid follows, as in a forward
            weight = functools.partial(LastGrid, layer.weight_fake_quant)
            groups[node.name] = replace(group, scheme=replace(group.scheme, weight=weight))
    inputs = {layer: sites[point.name] for point in plan.points for layer in point.layers}
    is_trained = any(site.has_data for site in sites.values())
    for name, group in groups.items():
        if name in keep_float:
            decisions.layers[name] = KEPT_IN_FLOAT
        elif name in inputs and is_trained and not inputs[name].has_range:
            decisions.layers[name] = LayerChoice("float", "training never reached it")
            decisions.unreached.append(inputs[name].name)
        else:
            assert group.scheme.mode != "auto"  # training settled it
            decisions.layers[name] = LayerChoice(group.scheme.mode)
    for point in plan.points:
        site = sites[point.name]
        if layers := [name for name in point.layers if decisions.layers[name].mode == "static"]:
            grid = site.qparams() if site.has_range else None
            decisions.roundings[point.name] = RoundingChoice(point, grid, (*layers, *point.readers))
    warn_of_gaps(decisions)
    for entry in (TRAINS, TRAINING_GRAPH, MODE_GRAPHS):
        entry.pop(model)
    return apply_decisions(model, replace(plan, groups=groups), decisions, grids)
