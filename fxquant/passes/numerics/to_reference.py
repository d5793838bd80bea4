"""From a calibrated graph to the reference graph, which defines the numerics in float ops."""

import copy

from torch import nn
from torch.fx import Node

from fxquant.core.errors import listed, warn
from fxquant.graph.edits import PathChooser, bypass, module_of, safe_name
from fxquant.graph.facts import add_notes, name_of, record
from fxquant.graph.model import Model
from fxquant.graph.registry import call_of
from fxquant.nn.rounding import DynamicRounding, StaticRounding
from fxquant.observers.site import ObserverSite
from fxquant.ops.embedding import Embedding
from fxquant.ops.layer import layer_call
from fxquant.passes.numerics.decide import decide_layers
from fxquant.passes.numerics.decisions import DECIDED, Decisions
from fxquant.passes.numerics.few_bits import plan_for_few_bits
from fxquant.passes.numerics.operands import round_operands
from fxquant.passes.numerics.quantize_weights import reference_layer
from fxquant.passes.numerics.weighted import Grids, replace_weighted_calls
from fxquant.passes.planning.insert_observers import interpose
from fxquant.passes.planning.plan import PLAN, Plan


def to_reference(prepared: Model, keep_float: frozenset[str] = frozenset()) -> Model:
    """`keep_float` holds the graph's names for layers to leave in float."""
    model, sites = without_observers(prepared)
    nodes = {node.name: node for node in model.graph.nodes}
    plan = plan_for_few_bits(PLAN.of(prepared), nodes)
    # The accurate recipe leaves its own choices for the layers.
    decided = DECIDED.pop(model) or decide_layers(plan, nodes, sites, keep_float)
    decisions = decided.with_float_layers(keep_float)
    round_operands(decisions, plan, nodes, sites)
    warn_of_gaps(decisions)
    return apply_decisions(model, plan.without_tables(keep_float), decisions)


def without_observers(prepared: Model) -> tuple[Model, dict[str, ObserverSite]]:
    """The graph as it was planned, sharing `prepared`'s modules; and the observers by name."""
    model = copy.copy(prepared)
    sites = {}
    for node in model.graph.find_nodes(op="call_module"):
        if isinstance(site := module_of(node), ObserverSite):
            sites[site.name] = site
            bypass(node, node.all_input_nodes[0])
    return model, sites


def apply_decisions(model: Model, plan: Plan, decisions: Decisions, grids: Grids | None = None) -> Model:
    """The reference model. `model` comes from `without_observers`, and its graph is used up."""
    nodes = {node.name: node for node in model.graph.nodes}
    folder, names = PathChooser.around(model.graph).choose("rounding"), PathChooser()
    modules: dict[str, nn.Module] = {}

    def insert(module: nn.Module, name: str, value: Node, readers: list[Node]) -> None:
        path = f"{folder}.{names.choose(safe_name(name))}"
        modules[path] = module
        interpose(model.graph, path, name, value, readers)

    roundings = decisions.roundings.values()
    scales = {reader: each.qparams.scale for each in roundings if each.qparams for reader in each.readers}
    for name, choice in decisions.layers.items():
        call, scheme = layer_call(nodes[name]), plan.groups[name].scheme
        add_notes(call.node, *choice.notes)
        if choice.mode != "float":
            modules[str(call.node.target)] = reference_layer(call, scheme, choice, scales.get(name))
        if choice.mode == "dynamic":
            axis = call.op.channel_axis(call.module)
            dynamic = DynamicRounding(
                axis, choice.input_qmax(scheme), choice.input_gain, choice.input_rotation
            )
            insert(dynamic, f"{name_of(call.node)}:in", call["input"], [call.node])
    for name, table_scheme in plan.tables.items():
        if table := call_of(nodes[name], Embedding):
            modules[str(table.node.target)] = table.op.reference_module(table, table_scheme.weight)
    for name, rounding in decisions.roundings.items():
        static = StaticRounding(name, rounding.qparams, rounding.gain, rounding.point.channel_axis)
        insert(static, name, nodes[rounding.point.value], [nodes[reader] for reader in rounding.readers])
    for name, note in decisions.notes.items():
        add_notes(nodes[name], note)
    for node in nodes.values():
        record(node, origin=None)  # it mentions the user's classes, which a converted model must not need
    modules |= replace_weighted_calls(list(nodes.values()), plan.tables, grids)
    reference = model.derive(model.graph, "reference", modules)
    PLAN.pop(reference)
    return reference


def warn_of_gaps(decisions: Decisions) -> None:
    if any(rounding.qparams is None for rounding in decisions.roundings.values()):
        warn(
            "The model was converted without calibration, so it will raise when called. Run it on sample data "
            "before converting, or give the result a calibrated model's state with load_state_dict."
        )
    elif decisions.unreached_dynamic:
        warn(
            f"Calibration never reached {listed(decisions.unreached_dynamic, 20)}, so no static range is known "
            'and each is dynamic. Calibrate with data that reaches them, or ask for mode="dynamic".'
        )
    if decisions.unreached:
        warn(
            f"Calibration never reached {listed(decisions.unreached, 20)}, so no static range is known and each "
            "stays in float. Calibrate with data that reaches them."
        )
