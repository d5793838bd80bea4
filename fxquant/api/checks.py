"""What the public calls ask of the models that they are given."""

from typing import Any

import torch
from torch import nn

from fxquant.core.errors import ConfigError, warn
from fxquant.core.torch_private.graphs import BatchNormBase, DropoutBase, has_forward_hooks
from fxquant.eager.layers.marked import quantizers_in
from fxquant.graph.edits import module_of
from fxquant.graph.facts import facts, name_of
from fxquant.graph.model import Model

_MADE_BY = {"prepared": "prepare_fx", "reference": "convert_to_reference_fx", "lowered": "convert_fx"}


def check_module(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model is a {type(model).__name__}. Pass an instance of torch.nn.Module.")
    if isinstance(model, Model) and model.stage != "float":
        raise ConfigError(f"This model came from {_MADE_BY[model.stage]} already. Pass the float model.")
    if quantizers := quantizers_in(model):
        raise ConfigError(f"{quantizers[0].name} is prepared or converted already. Pass the float model.")
    return model


def check_float_model(model: Any, also: tuple[torch.dtype, ...] = ()) -> None:
    for name, parameter in check_module(model).named_parameters():
        if parameter.is_meta:
            raise ConfigError(f"{name} is on the meta device, so it has no values. Load the weights first.")
        if parameter.is_floating_point() and parameter.dtype not in (torch.float32, *also):
            raise ConfigError(
                f"{name} is {parameter.dtype}, and int8 kernels take and give float32. "
                "Call model.float() first, and pass float32 inputs."
            )


def warn_if_training(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if module.training and isinstance(module, BatchNormBase | DropoutBase):
            warn(f"{path} is in train mode. The result computes what the model does with it in eval mode.")
            return


def warn_of_hooks(prepared: Model) -> None:
    layers = {name_of(node): module_of(node) for node in prepared.graph.nodes if facts(node).kernel}
    for name, module in {"the prepared model": prepared, **layers}.items():
        if module is not None and has_forward_hooks(module):
            warn(
                f"A hook on {name} will not run with the converted model. If it changes values, register it "
                "on the float model before preparing that."
            )
            return


def check_stage(model: Any, stage: str, action: str) -> Model:
    if not isinstance(model, Model) or model.stage != stage:
        is_ours = isinstance(model, Model) and model.stage in _MADE_BY
        got = f"one from {_MADE_BY[model.stage]}" if is_ours else f"a {type(model).__name__}"
        raise ConfigError(f"{action} needs a model from fxquant's {_MADE_BY[stage]}, but got {got}.")
    return model
