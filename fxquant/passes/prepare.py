"""The float passes in their order, from a captured graph to a plan."""

from fxquant.capture import Captured
from fxquant.config.scheme import Scheme
from fxquant.graph.edits import remove_dead_nodes
from fxquant.graph.model import Model
from fxquant.graph.watch import after_pass
from fxquant.passes.normalise.calls import give_layers_modules, simplify_ops, update_layer_settings
from fxquant.passes.normalise.custom_modules import swap_in_observed
from fxquant.passes.normalise.fold_batch_norm import fold_batch_norms
from fxquant.passes.normalise.fold_constants import fold_constants
from fxquant.passes.normalise.same_padding import make_padding_explicit
from fxquant.passes.planning.coverage import PreparedCoverage
from fxquant.passes.planning.float_layers import warn_of_float_layers
from fxquant.passes.planning.plan import Plan, make_plan
from fxquant.passes.planning.rules import Rules


def rewrite_padding(model: Model, *, every_mode: bool = False) -> Model:
    after_pass("capture", model)
    update_layer_settings(model)
    make_padding_explicit(model, every_mode=every_mode)
    after_pass("same_padding", model)
    return model


def fuse(model: Model) -> Model:
    """A float model with its batch norms folded. Needs no example."""
    give_layers_modules(rewrite_padding(model))
    fold_batch_norms(model)
    after_pass("fold_batch_norm", model)
    return model.compacted()


def normalise(captured: Captured, rules: Rules | None) -> tuple[Model, dict[str, Scheme | None]]:
    """The graph in the form that planning expects, and each call's scheme, which is resolved before fusion."""
    model = rewrite_padding(captured.model, every_mode=True)
    schemes = {} if rules is None else rules.resolve(model.graph)
    simplify_ops(model)
    remove_dead_nodes(model.graph)
    give_layers_modules(model)
    after_pass("normalise", model)
    if rules is not None:
        swap_in_observed(model, rules.observed, schemes)
    return model, schemes


def plan_model(captured: Captured, rules: Rules) -> tuple[Model, Plan]:
    model, schemes = normalise(captured, rules)
    fold_batch_norms(model)
    captured.record_tensors()
    fold_constants(model)
    model = model.compacted()
    after_pass("fold_batch_norm", model)
    plan = make_plan(model, schemes)
    warn_of_float_layers(model, plan, schemes, rules)
    PreparedCoverage.note(model, schemes)
    return model, plan
