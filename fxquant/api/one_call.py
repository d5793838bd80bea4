"""From a float model and data to an int8 model."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.fx import GraphModule

from fxquant.accuracy.recipe import refine
from fxquant.accuracy.refinement import Recorder, Refinement
from fxquant.api.calibration import calibrate
from fxquant.api.checks import check_module, check_stage, ordinary_tensors
from fxquant.api.conversion import convert_fx
from fxquant.api.preparation import prepare_fx
from fxquant.backends.executor import check_backend
from fxquant.capture.batches import Batches, ToInputs, as_arguments, calls_from, guess_arguments
from fxquant.config import get_default_qconfig_mapping
from fxquant.core.errors import ConfigError
from fxquant.graph.meta import TRAINS
from fxquant.passes.planning.plan import PLAN


def quantize(
    model: nn.Module,
    batches: Iterable[Any],
    qconfig_mapping: Any = None,
    *,
    mode: str = "auto",
    recipe: str = "default",
    to_inputs: ToInputs | None = None,
    backend: str = "auto",
    progress: bool = True,
) -> GraphModule:
    """Prepare, calibrate and convert in one call. The first batch is the example.

    `recipe="accurate"` also fits gains, ranges and the weights' rounding to the batches, which takes longer.
    """
    if recipe not in ("default", "accurate"):
        raise ConfigError(f'There is no recipe {recipe!r}. Use "default" or "accurate".')
    if qconfig_mapping is None:
        qconfig_mapping = get_default_qconfig_mapping(mode=mode)  # type: ignore[arg-type]
    elif mode != "auto":
        raise ConfigError(
            f"Both a qconfig_mapping and mode={mode!r} were given. Pass one, or start the mapping from "
            f"get_default_qconfig_mapping(mode={mode!r})."
        )
    check_backend(backend)  # so that a slip does not show only after a long calibration
    items = Batches(batches)
    prepared = prepare_on(model, items.first, qconfig_mapping, to_inputs)
    if recipe == "accurate":
        refinement = measure_layers(prepared, items, to_inputs=to_inputs, progress=progress)
        with ordinary_tensors():
            refine(refinement)
        prepared = refinement.model
    elif PLAN.of(prepared).points:
        calibrate(prepared, items, to_inputs=to_inputs, progress=progress)
    elif to_inputs is None:
        # This warns of an input that is left out, as calibration would.
        next(calls_from(prepared, [items.first]))
    return convert_fx(prepared, backend=backend)


def prepare_on(model: nn.Module, batch: Any, qconfig_mapping: Any, to_inputs: ToInputs | None) -> GraphModule:
    """`prepare_fx` with the first batch, or None if there is none, as the example."""
    if batch is None:
        raise ConfigError("batches is empty. Pass at least one batch: the first is the example for tracing.")
    args, kwargs = (
        guess_arguments(check_module(model), batch) if to_inputs is None else as_arguments(to_inputs(batch))
    )
    return prepare_fx(model, qconfig_mapping, args, example_kwargs=kwargs)


def measure_layers(
    prepared: nn.Module, batches: Iterable[Any], *, to_inputs: ToInputs | None = None, progress: bool = True
) -> Refinement:
    """Calibrate `prepared`, and record its layers' inputs for the accurate recipe's passes.

    Give the result to any of those passes, and then its `model` to `convert_fx`.
    """
    prepared = check_stage(prepared, "prepared", "measure_layers")
    if TRAINS.get(prepared):
        raise ConfigError("measure_layers needs a model from prepare_fx, not one from prepare_qat_fx.")
    with ordinary_tensors():
        recorder = Recorder(prepared)
        with recorder.recording():
            calibrate(prepared, batches, to_inputs=to_inputs, progress=progress)
        return Refinement(recorder, progress)
