"""The calls that take a float model and return a float graph."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.fx import GraphModule

from fxquant.api.checks import check_float_model, check_module, warn_if_training
from fxquant.api.preserved import preserve
from fxquant.capture import capture
from fxquant.capture.batches import CALL_FORM, Arguments, CallForm, as_arguments, guess_arguments
from fxquant.capture.copies import unwrapped
from fxquant.capture.half import HALF, capture_widened, is_half
from fxquant.config.options import PrepareOptions, fuse_options, prepare_options
from fxquant.graph.example import ordinary_tensors
from fxquant.graph.meta import MODULE_PATHS
from fxquant.graph.model import Model
from fxquant.graph.watch import after_pass
from fxquant.passes.initial_state import record_initial_state
from fxquant.passes.planning.insert_observers import insert_observers, weights_fingerprint
from fxquant.passes.planning.rules import Rules
from fxquant.passes.prepare import fuse, plan_model, rewrite_padding
from fxquant.passes.training.capture import capture_for_training


def prepare_fx(
    model: nn.Module,
    qconfig_mapping: Any,
    example_inputs: Any,
    prepare_custom_config: Any = None,
    _equalization_config: Any = None,
    backend_config: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    frontend: str = "auto",
    dynamic_shapes: Any = None,
) -> GraphModule:
    """A float copy of `model` with observers in it. Run it on sample data, then pass it to `convert_fx`.

    `qconfig_mapping=None` is the default mapping. `example_inputs` is a tuple of positional arguments.
    """
    check_float_model(model, HALF)
    warn_if_training(model)
    options = prepare_options(
        unwrapped(model), qconfig_mapping, prepare_custom_config, _equalization_config, backend_config
    )
    example, rules = _example(model, example_inputs, example_kwargs), Rules.of(options, model)
    with ordinary_tensors():
        how: Any = {"frontend": frontend, "dynamic_shapes": dynamic_shapes, "is_opaque": options.is_opaque}
        is_narrow = any(map(is_half, model.parameters()))
        captured = capture_widened(model, example, **how) if is_narrow else capture(model, *example, **how)
        prepared, plan = plan_model(captured, rules)
        insert_observers(prepared, plan, weights_fingerprint(model))
        return _finish(prepared, model, example, rules, options).eval()


def prepare_qat_fx(
    model: nn.Module,
    qconfig_mapping: Any,
    example_inputs: Any,
    prepare_custom_config: Any = None,
    backend_config: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    frontend: str = "auto",
    dynamic_shapes: Any = None,
) -> GraphModule:
    """A copy of `model`, in the same modes, that rounds as int8 will. Train it, then pass it to `convert_fx`."""
    check_float_model(model)
    options = prepare_options(unwrapped(model), qconfig_mapping, prepare_custom_config, None, backend_config)
    example, rules = _example(model, example_inputs, example_kwargs), Rules.of(options, model)
    with ordinary_tensors():
        how = {"frontend": frontend, "dynamic_shapes": dynamic_shapes, "is_opaque": options.is_opaque}
        prepared = capture_for_training(model, example, rules, **how)
        return _finish(prepared, model, example, rules, options)


def fuse_fx(model: nn.Module, fuse_custom_config: Any = None, backend_config: Any = None) -> GraphModule:
    """A float copy of `model` with each batch norm folded into the conv or linear before it."""
    warn_if_training(check_module(model))
    preserved = fuse_options(unwrapped(model), fuse_custom_config, backend_config)
    with ordinary_tensors():
        return preserve(fuse(capture(model).model), model, preserved)


def rewrite_same_padding(model: nn.Module, example_inputs: Any = None) -> GraphModule:
    """A float copy of `model` in which each `padding="same"` is an `F.pad` node and an unpadded conv."""
    args, kwargs = (None, None) if example_inputs is None else as_arguments(example_inputs)
    with ordinary_tensors():
        return rewrite_padding(capture(check_module(model), args, kwargs, training=None).model).compacted()


def _example(model: nn.Module, inputs: Any, keywords: Mapping[str, Any] | None) -> Arguments:
    if isinstance(inputs, Mapping):
        args, kwargs = guess_arguments(model, inputs)
    else:
        args, kwargs = as_arguments(() if inputs is None else inputs)
    return args, {**kwargs, **(keywords or {})}


def _finish(
    prepared: Model, source: nn.Module, example: Arguments, rules: Rules, options: PrepareOptions
) -> Model:
    CALL_FORM.set(prepared, CallForm.of(*example))
    MODULE_PATHS.set(prepared, rules.paths)
    prepared.recompile()
    record_initial_state(prepared, source, *example)
    after_pass("insert_observers", prepared)
    return preserve(prepared, source, options.preserved)
