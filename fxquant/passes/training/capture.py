"""Captures a float model for training, once for each mode, and warns of whatever its graphs cannot keep."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fxquant.capture import Captured, capture
from fxquant.capture.autograd_watch import SkippingTensorHooks
from fxquant.capture.batches import Arguments
from fxquant.capture.checks.survey import Survey, survey
from fxquant.capture.copies import copy_model, unwrapped
from fxquant.core.errors import CaptureError, ConfigError, warn
from fxquant.core.torch_private.autograd import copy_gradient_hooks
from fxquant.graph.model import Model
from fxquant.passes.planning.insert_observers import weights_fingerprint
from fxquant.passes.planning.rules import Rules
from fxquant.passes.training.check import first_difference
from fxquant.passes.training.computed_weights import ComputedWeights
from fxquant.passes.training.graphs import TrainingGraphs
from fxquant.passes.training.modes import modes_of
from fxquant.passes.training.prepare import prepare_for_training


def capture_for_training(model: nn.Module, example: Arguments, rules: Rules, **how: Any) -> Model:
    """A prepared copy of `model`, with each module in its mode. `how` is passed on to `capture`."""
    working = _WorkingCopy(model, example, how)
    evaluating = working.surveyed(False)
    captured = working.captured(evaluating, with_gradients=False)
    computed = ComputedWeights(model, captured.model.graph)
    prepared = prepare_for_training(captured, rules, weights_fingerprint(model))
    plain_weights = not computed.warn(prepared)
    graphs, surveys = TrainingGraphs(prepared, working.model), [evaluating]
    try:
        surveys.append(working.surveyed(True))
        working.add_graph(graphs, surveys[-1])
    except (CaptureError, ConfigError) as error:
        warn(
            "The model's code for train mode cannot be captured, so training runs its code for eval mode, "
            f"without dropout: {error}"
        )
        evaluating.modes.clear()
    can_train = bool(graphs.entries)
    if evaluating.steers_gradients:
        working.set_mode(False)
        working.add_graph(graphs, evaluating)
    else:
        graphs.add_planned(evaluating.modes)
    if not graphs.fits(working.given_modes):
        with contextlib.suppress(CaptureError, ConfigError):  # then calls in these modes will warn
            working.add_graph(graphs, working.surveyed(working.given_modes))
    working.set_mode(working.given_modes)
    working.restore_parameters()
    graphs.install(working.given_modes)
    _warn_of_losses(surveys)
    modes = [True, False] if can_train else [False]
    if not working.lost_gradients and (
        what := first_difference(prepared, working.model, example, modes, plain_weights)
    ):
        warn(
            f"The prepared model will not train as the float model does. With rounding off, on the example {what}. "
            "Name the module whose code causes that in non_traceable_module_names, which keeps it whole, in float."
        )
    working.copy_parameter_hooks(prepared)
    return prepared


class _WorkingCopy:
    """The private copy of the model, whose layers all the graphs share."""

    def __init__(self, model: nn.Module, example: Arguments, how: Mapping[str, Any]) -> None:
        self.model, self.example, self.how = copy_model(model), example, how
        self.given_modes = modes_of(self.model)
        self.originals = dict(zip(self.model.parameters(), unwrapped(model).parameters(), strict=True))
        self.lost_gradients = False

    def set_mode(self, mode: bool | Mapping[str, bool]) -> None:
        """Call the model's own `train`, which may freeze parameters too. Those stay as they were given."""
        self.model.train(mode if isinstance(mode, bool) else mode[""])
        for path, module in () if isinstance(mode, bool) else self.model.named_modules():
            module.training = mode.get(path, module.training)  # type: ignore[union-attr]
        for parameter, original in self.originals.items():
            parameter.requires_grad_(original.requires_grad)

    def restore_parameters(self) -> None:
        """Capture has called the model many times, and `forward` may update a teacher or a codebook."""
        for parameter, original in self.originals.items():
            parameter.copy_(original)

    def copy_parameter_hooks(self, prepared: nn.Module) -> None:
        kept = set(prepared.parameters())
        for name, own in self.model.named_parameters():
            if copy_gradient_hooks(self.originals.get(own, torch.empty(0)), own) and own not in kept:
                warn(
                    f"The gradient hook on {name} is not kept. Register it on the prepared model's parameter."
                )

    def surveyed(self, mode: bool | Mapping[str, bool]) -> Survey:
        self.set_mode(mode)
        return survey(self.model, self.example)

    def captured(self, found: Survey, with_gradients: bool) -> Captured:
        inlined = found.with_layers if with_gradients else None
        with SkippingTensorHooks() if found.hooks_tensors else contextlib.nullcontext():
            return capture(self.model, *self.example, training=None, copy=False, inlined=inlined, **self.how)

    def add_graph(self, graphs: TrainingGraphs, found: Survey) -> None:
        """For the present modes. A graph that has lost how gradients are steered is better than none."""
        for path, mode in found.sets.items():
            self.model.get_submodule(path).training = mode
        failure = None
        if found.steers_gradients:
            try:
                return graphs.add(self.captured(found, True), self.model.training, found)
            except (CaptureError, ConfigError) as error:
                failure = error
        graphs.add(self.captured(found, False), self.model.training, found)
        if failure is not None and not self.lost_gradients:
            self.lost_gradients = True
            warn(
                "The model's no_grad blocks, custom autograd Functions and backward hooks cannot be kept, "
                f"so its gradients will differ from the float model's: {failure}"
            )


def _warn_of_losses(surveys: list[Survey]) -> None:
    if any(found.recomputes for found in surveys):
        warn(
            "Gradient checkpointing and saved-tensor hooks inside forward are not kept, so training needs the "
            "memory that it would without them. Use smaller batches, and accumulate their gradients."
        )
    if paths := [path or "the model" for found in surveys for path in found.legacy_hooks]:
        warn(
            f"The hook from register_backward_hook on {paths[0]} is not kept. Use register_full_backward_hook."
        )
