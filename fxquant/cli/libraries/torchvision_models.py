"""torchvision's models."""

import contextlib
import dataclasses
import inspect
from argparse import Namespace
from typing import Any
from unittest import mock

from torch import nn

from fxquant.cli.checkpoints import Checkpoint
from fxquant.cli.console import require, say
from fxquant.cli.libraries.settings import is_pretrained, picture_settings, say_inferred
from fxquant.cli.source import FloatModel
from fxquant.config.spelling import nearest
from fxquant.core.errors import ConfigError

_FRAMES = 16
"""The length of the clips that its video models were evaluated on."""


def from_torchvision(name: str, checkpoint: Checkpoint | None, options: Namespace) -> FloatModel:
    models = require("torchvision").models
    name, _dot, tag = name.partition(".")
    if name not in models.list_models():
        raise ConfigError(f"torchvision has no model {name!r}. {nearest(name, models.list_models())}")
    choices = models.get_model_weights(name).__members__
    if (tag := tag or "DEFAULT") not in choices:
        raise ConfigError(f"torchvision's {name} has no weights {tag!r}. {nearest(tag, choices)}")
    weights, builder, settings = choices[tag], models.get_model_builder(name), dict(options.model_arg)
    if is_pretrained(options):
        return _with_inputs(builder(weights=weights, **settings), weights, options)
    module = _like_pretrained(builder, weights, settings)
    usual = len(weights.meta.get("categories", ()))
    if checkpoint is None:
        _drop_auxiliary_heads(module, None)
    else:
        if "num_classes" not in settings and (classes := checkpoint.classes_for(module, usual)) != usual:
            say_inferred({"num_classes": classes}, options)
            module = _like_pretrained(builder, weights, settings | {"num_classes": classes})
        if getattr(module, "transform_input", False) and "transform_input" not in settings:
            say(
                f"{name} is built with transform_input=True, as for its published weights. For a model that was "
                "trained from scratch, pass --model-arg transform_input=False."
            )
        _drop_auxiliary_heads(module, checkpoint).load_into(module)  # type: ignore[union-attr]
    return _with_inputs(module, weights, options)


def _like_pretrained(builder: Any, weights: Any, settings: dict[str, Any]) -> nn.Module:
    """The model that goes with `weights`, without downloading them.

    A builder changes the model when it is given weights: `transform_input`, frozen batch norms and their `eps`,
    a ViT's size. Most of that leaves no trace in a checkpoint, and nothing but the builder knows it.
    """
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(type(weights), "get_state_dict", return_value={}))
        patches.enter_context(mock.patch.object(nn.Module, "load_state_dict"))
        if "num_classes" in settings:
            patches.enter_context(mock.patch.dict(weights.meta, categories=[""] * settings["num_classes"]))
        if "image_size" in settings:
            patches.enter_context(mock.patch.dict(weights.meta, min_size=(settings["image_size"],) * 2))
        return builder(weights=weights, **settings)


def _drop_auxiliary_heads(module: nn.Module, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """They serve training. Checkpoints often lack them, or have them with the old number of classes."""
    state = checkpoint.state_for(module) if checkpoint else {}
    misfits = checkpoint.misfits(module) if checkpoint else {}
    for name, head in list(module.named_children()):
        keys = head.state_dict(prefix=f"{name}.").keys()
        if name.lower().startswith("aux") and (keys.isdisjoint(state) or not keys.isdisjoint(misfits)):
            setattr(module, name, None)
    wanted = module.state_dict()
    kept = {key: value for key, value in state.items() if key in wanted or not key.lower().startswith("aux")}
    return checkpoint and dataclasses.replace(checkpoint, state=kept)


def _with_inputs(module: nn.Module, weights: Any, options: Namespace) -> FloatModel:
    family, preset = type(module).__module__.split(".")[2], weights.transforms()
    if family == "video":
        frames = max(_FRAMES, weights.meta.get("min_temporal_size", 1))
        return FloatModel(module, shapes=((3, frames, *preset.crop_size),))
    if family == "optical_flow":
        return FloatModel(module, shapes=((3, *weights.meta["min_size"]),) * 2)
    takes = inspect.signature(type(preset)).parameters
    given = picture_settings(options, "resize_size")
    if not given.keys() <= takes.keys():
        raise ConfigError(
            "This model resizes and normalises its own pictures. Leave out --image-size, --mean and --std."
        )
    if "crop_size" in takes and (size := options.image_size or getattr(module, "image_size", None)):
        given |= {"crop_size": size, "resize_size": round(size * preset.resize_size[0] / preset.crop_size[0])}
    return with_detection(FloatModel(module, weights.transforms(**given)))


def with_detection(source: FloatModel) -> FloatModel:
    """A detector keeps a varying number of boxes, so it is judged by the scores and offsets of all anchors."""
    if not any(
        cls.__module__.startswith("torchvision.models.detection.") for cls in type(source.module).mro()
    ):
        return source
    return dataclasses.replace(
        source,
        for_pictures=source.for_pictures or require("torchvision").transforms.ToTensor(),
        needs_class=True,
        judged_at="rpn.head" if hasattr(source.module, "rpn") else "head",
    )
