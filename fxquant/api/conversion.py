"""The calls that take a prepared model towards int8."""

from typing import Any

from torch.fx import GraphModule

from fxquant.api.checks import check_stage, warn_of_hooks
from fxquant.backends.executor import check_backend
from fxquant.config.options import convert_options
from fxquant.graph.edits import module_of
from fxquant.graph.example import ordinary_tensors
from fxquant.graph.facts import name_of
from fxquant.graph.meta import MODULE_PATHS, PRESERVED, TRAINS
from fxquant.graph.model import COVERAGE
from fxquant.graph.watch import after_pass
from fxquant.nn.reference import ReferenceLayer
from fxquant.passes.initial_state import restore_initial_state
from fxquant.passes.lowering.coverage import ConvertedCoverage
from fxquant.passes.lowering.lower import lower
from fxquant.passes.normalise.custom_modules import swap_in_quantized
from fxquant.passes.numerics.poor_calibration import check_graph_calibration
from fxquant.passes.numerics.to_reference import to_reference
from fxquant.passes.planning.coverage import PreparedCoverage
from fxquant.passes.planning.rules import layers_set_to_float
from fxquant.passes.training.to_reference import trained_to_reference


def convert_to_reference_fx(
    graph_module: GraphModule,
    convert_custom_config: Any = None,
    _remove_qconfig: bool = True,
    qconfig_mapping: Any = None,
    backend_config: Any = None,
) -> GraphModule:
    """A model that rounds as the int8 one will, in float ops. `graph_module` stays as it is.

    `qconfig_mapping` may set layers to None, which keeps them in float.
    """
    prepared = check_stage(graph_module, "prepared", "Conversion")
    warn_of_hooks(prepared)
    options = convert_options(prepared, convert_custom_config, backend_config)
    keep_float = frozenset() if qconfig_mapping is None else layers_set_to_float(prepared, qconfig_mapping)
    if not TRAINS.get(prepared):
        check_graph_calibration(prepared)
    with ordinary_tensors():
        reference = (trained_to_reference if TRAINS.get(prepared) else to_reference)(prepared, keep_float)
        restore_initial_state(reference, bool(TRAINS.get(prepared)))
        swap_in_quantized(reference, options.quantized)
    MODULE_PATHS.pop(reference)
    if isinstance(coverage := COVERAGE.get(reference), PreparedCoverage):
        COVERAGE.set(reference, ConvertedCoverage.of(coverage.skeleton))
    for name in options.preserved:
        if not hasattr(reference, name):
            setattr(reference, name, getattr(prepared, name))
            PRESERVED.set(reference, (*PRESERVED.of(reference), name))
    if _remove_qconfig:
        for module in reference.modules():
            vars(module).pop("qconfig", None)
    after_pass("to_reference", reference)
    return reference


def lower_fx(reference: GraphModule, *, backend: str = "auto") -> GraphModule:
    """A model that runs `reference` on int8 kernels. `backend` is "auto", "native" or "portable"."""
    check_backend(backend)
    with ordinary_tensors():
        lowered = lower(check_stage(reference, "reference", "lower_fx"), backend)
    after_pass("lower", lowered)
    return lowered


def convert_fx(
    graph_module: GraphModule,
    convert_custom_config: Any = None,
    _remove_qconfig: bool = True,
    qconfig_mapping: Any = None,
    backend_config: Any = None,
    keep_original_weights: bool = False,
    *,
    backend: str = "auto",
) -> GraphModule:
    """The int8 model for a calibrated `graph_module`: `convert_to_reference_fx`, then `lower_fx`.

    With `keep_original_weights`, the result's `original_weights_lookup` holds the float weights by layer name.
    """
    reference = convert_to_reference_fx(
        graph_module, convert_custom_config, _remove_qconfig, qconfig_mapping, backend_config
    )
    lowered: Any = lower_fx(reference, backend=backend)
    if keep_original_weights:
        lowered.original_weights_lookup = _float_weights(graph_module, reference)
    return lowered


def _float_weights(prepared: GraphModule, reference: GraphModule) -> dict[str, Any]:
    """A reference layer's own weight may be rounded already, unless it was trained."""
    source = reference if TRAINS.get(prepared) else prepared
    modules: Any = {name_of(node): module_of(node) for node in source.graph.nodes}
    names = (name_of(node) for node in reference.graph.nodes if isinstance(module_of(node), ReferenceLayer))
    return {name: modules[name].weight.detach().clone() for name in names}
