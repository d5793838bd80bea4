"""From a float model and data to an int8 model."""

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.fx import GraphModule

from fxquant.accuracy.kept import measure_kept
from fxquant.accuracy.recipe import refine
from fxquant.accuracy.refinement import Recorder, Refinement
from fxquant.api.calibration import calibrate
from fxquant.api.checks import check_module, check_stage
from fxquant.api.conversion import convert_to_reference_fx, lower_fx
from fxquant.api.eager import convert, is_prepared, prepare
from fxquant.api.preparation import prepare_fx
from fxquant.backends.executor import check_backend
from fxquant.capture.batches import Batches, ToInputs, as_arguments, calls_from, guess_arguments
from fxquant.capture.copies import copy_model
from fxquant.config import get_default_qconfig_mapping
from fxquant.core.errors import CaptureError, ConfigError, InputError
from fxquant.debug.self_check import SelfCheck
from fxquant.eager.conversion import copy_statistics
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.settings import settings_of
from fxquant.graph.example import ordinary_tensors
from fxquant.graph.meta import TRAINS
from fxquant.passes.lowering.lower import lower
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
) -> Any:
    """Prepare, calibrate and convert in one call. The first batch is the example.

    `recipe="accurate"` also fits gains, ranges and the weights' rounding to the batches, which takes longer.
    The result is a graph. A model that no single graph can stand for keeps its class instead, as with `prepare`.
    It is held against the float model on the first samples, and a warning says if it is poor.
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
    options: Any = {"recipe": recipe, "to_inputs": to_inputs, "backend": backend, "progress": progress}
    items = Batches(batches)
    try:
        prepared = prepare_on(model, items.first, qconfig_mapping, to_inputs)
    except CaptureError:
        return quantize_layers(model, items, qconfig_mapping, **options)
    try:
        return _checked_graph(model, prepared, items, **options)
    except InputError:  # as when a later batch takes another branch than the first
        if isinstance(batches, Iterator):
            raise
    return quantize_layers(model, batches, qconfig_mapping, **options)


def quantize_graph(
    model: nn.Module, batches: Iterable[Any], mapping: Any, recipe: str = "default", progress: bool = False
) -> GraphModule:
    """`quantize`, for a result that has to stand without the model's code."""
    items, mapping = Batches(batches), mapping or get_default_qconfig_mapping()
    prepared = prepare_on(model, items.first, mapping, None)
    return _checked_graph(model, prepared, items, recipe, None, "auto", progress)


def _checked_graph(
    model: nn.Module,
    prepared: GraphModule,
    items: Batches,
    recipe: str,
    to_inputs: ToInputs | None,
    backend: str,
    progress: bool,
) -> GraphModule:
    check = SelfCheck(model)
    reference: Any = convert_to_reference_fx(_fitted(prepared, items, recipe, to_inputs, progress, check))
    result = lower_fx(reference, backend=backend)
    check.judge(lambda: reference, lambda: lower(reference, "portable"))
    return result


def _fitted(
    prepared: Any, items: Any, recipe: str, to_inputs: ToInputs | None, progress: bool, check: SelfCheck
) -> Any:
    if recipe == "default" and (is_prepared(prepared) or PLAN.of(prepared).points):
        with check.noting(prepared):
            return calibrate(prepared, items, to_inputs=to_inputs, progress=progress)
    # This warns of an input that is left out. The accurate recipe's calibration does that itself.
    with warnings.catch_warnings(action="ignore") if recipe == "accurate" else contextlib.nullcontext():
        check.note(next(calls_from(prepared, [items.first], to_inputs)))
    if recipe == "default":
        return prepared
    refinement = measure_layers(prepared, items, to_inputs=to_inputs, progress=progress)
    with ordinary_tensors():
        refine(refinement)
    return refinement.model


def quantize_layers(
    model: nn.Module,
    items: Any,
    mapping: Any,
    recipe: str,
    to_inputs: ToInputs | None,
    backend: str,
    progress: bool,
) -> Any:
    check, items = SelfCheck(model), Batches(items)
    calibrated = _fitted(prepare(model, qconfig_mapping=mapping), items, recipe, to_inputs, progress, check)
    result = convert_afresh(model, calibrated, mapping, backend)
    del calibrated
    portable = functools.partial(_portable_copy, result)
    check.judge(portable, portable)
    return result


def _portable_copy(converted: nn.Module) -> nn.Module:
    copied = copy_model(converted)
    for layer in copied.modules():
        if isinstance(layer, Int8Layer):
            layer.backend = "portable"
    return copied


def convert_afresh(model: nn.Module, calibrated: nn.Module, mapping: Any, backend: str) -> Any:
    """`model` with the statistics of `calibrated`, but without the state that calibration's calls left there."""
    with warnings.catch_warnings(action="ignore"):  # the user has had them
        fresh = prepare(model, qconfig_mapping=mapping)
    copy_statistics(calibrated, fresh)
    return convert(fresh, inplace=True, backend=backend)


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
    settings = settings_of(prepared)
    if TRAINS.get(prepared) or (settings and settings.trains):
        raise ConfigError(
            "measure_layers needs a model from prepare_fx or prepare, not one from prepare_qat_fx."
        )
    with ordinary_tensors():
        if is_prepared(prepared):
            run = functools.partial(calibrate, prepared, batches, to_inputs=to_inputs, progress=progress)
            return measure_kept(prepared, run, progress)
        prepared = check_stage(prepared, "prepared", "measure_layers")
        recorder = Recorder(prepared)
        with recorder.recording():
            calibrate(prepared, batches, to_inputs=to_inputs, progress=progress)
        return Refinement(recorder, progress)
