"""timm's models."""

import math
import re
import statistics
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fxquant.cli.checkpoints import Checkpoint
from fxquant.cli.console import require
from fxquant.cli.libraries.settings import is_pretrained, picture_settings, say_inferred
from fxquant.cli.source import FloatModel
from fxquant.config.spelling import nearest
from fxquant.core.errors import ConfigError


def from_timm(name: str, checkpoint: Checkpoint | None, options: Namespace) -> FloatModel:
    timm = require("timm")
    name = name.removeprefix("timm/")
    if not re.search("[/:]", name) and not timm.is_model(name):
        raise ConfigError(f"timm has no model {name!r}. {nearest(name, timm.list_models())}")
    name = f"hf-hub:{name}" if "/" in name and ":" not in name else name

    def build(**settings: Any) -> Any:
        return timm.create_model(name, is_pretrained(options), **settings | dict(options.model_arg))

    module, settings = build(), dict[str, Any]()
    trained = _trained_pictures(checkpoint.training_options) if checkpoint else {}
    pictures = trained | picture_settings(options, "size")
    if "size" in pictures and module.pretrained_cfg.get("fixed_input_size"):
        settings["img_size"] = pictures["size"]
    if checkpoint is not None:
        settings |= _ends_of(checkpoint, module)
    module = build(**settings) if settings else module
    if checkpoint is not None:
        if "img_size" not in settings and checkpoint.misfits(module):
            module, resized = _with_fitting_size(checkpoint, module, lambda n: build(**settings, img_size=n))
            settings |= resized
        say_inferred(settings, options)
        checkpoint.load_into(module)
    size = (settings | dict(options.model_arg)).get("img_size")
    return with_preprocessing(module, ({"size": size} if size else {}) | pictures)


def _trained_pictures(training: Mapping[str, Any]) -> dict[str, Any]:
    size = training.get("img_size") or (training.get("input_size") or ())[1:]
    found = {"size": size, "mean": training.get("mean"), "std": training.get("std")}
    return {key: value for key, value in found.items() if value}


def _first(names: str | tuple[str, ...] | None) -> str | None:
    return names[0] if isinstance(names, tuple | list) else names


def _ends_of(checkpoint: Checkpoint, module: Any) -> dict[str, int]:
    """The checkpoint's numbers of classes and of input channels, where they are not the model's."""
    head, stem = (f"{_first(module.pretrained_cfg.get(key))}.weight" for key in ("classifier", "first_conv"))
    state, misfits, settings = checkpoint.state_for(module), checkpoint.misfits(module), {}
    if head in misfits:
        settings["num_classes"] = misfits[head][1][0]
    elif (head in state) != (head in module.state_dict()):
        settings["num_classes"] = len(state[head]) if head in state else 0
    if stem in misfits and (own := misfits[stem][0][1]) != (stored := misfits[stem][1][1]):
        settings["in_chans"] = stored * _channels(module) // own
    return settings


def _with_fitting_size(
    checkpoint: Checkpoint, module: Any, build: Callable[[int], Any]
) -> tuple[Any, dict[str, int]]:
    """A position table grows with the picture's area. Class tokens blur that, so sizes nearby are tried too."""
    if module.pretrained_cfg.get("fixed_input_size"):
        own, stored = next(iter(checkpoint.misfits(module).values()))
        estimate = _size(module)[0] * math.sqrt(stored.numel() / own.numel())
        patch = getattr(getattr(module, "patch_embed", None), "patch_size", (32,))[0]
        middle = round(estimate / patch)
        for size in (patch * count for count in (middle, middle - 1, middle + 1) if 0 < count <= 256):
            if not checkpoint.misfits(resized := build(size)):
                return resized, {"img_size": size}
    return module, {}


def _channels(module: Any) -> int:
    stem = dict(module.named_modules()).get(_first(module.pretrained_cfg.get("first_conv")))
    usual = module.pretrained_cfg.get("input_size", (3,))[0]
    return getattr(module, "in_chans", None) or getattr(stem, "in_channels", usual)


def _size(module: Any) -> tuple[int, int]:
    """`pretrained_cfg` describes the published weights, whatever `img_size` the model was built with."""
    config = module.pretrained_cfg
    built = (getattr(part, "img_size", None) for part in (getattr(module, "patch_embed", None), module))
    own = next(filter(None, built), None) if config.get("fixed_input_size") else None
    return _pair(own or config.get("input_size", (3, 224, 224))[1:])


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else tuple(size)


def with_preprocessing(module: nn.Module, given: Mapping[str, Any]) -> FloatModel:
    """timm's own for the model as it was built, but with the `given` size, mean and std."""
    data, channels = require("timm.data", "timm"), _channels(module)
    shape = (channels, *_pair(given.get("size") or _size(module)))
    if channels not in (1, 3):
        return FloatModel(module, shapes=(shape,))
    config = data.resolve_model_data_config(module) | {"input_size": shape}
    for key in ("mean", "std"):
        values = given.get(key, config[key])
        config[key] = tuple(values) if len(values) == channels else (statistics.fmean(values),) * channels
    transform = data.create_transform(**config)
    return FloatModel(module, lambda picture: transform(picture.convert("L" if channels == 1 else "RGB")))
