"""Finds a float model by its name, with the preprocessing that belongs to it."""

import functools
import importlib
import importlib.util
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxquant.cli.checkpoints import Checkpoint
from fxquant.cli.console import require, say
from fxquant.cli.libraries.hugging_face import from_hugging_face
from fxquant.cli.libraries.settings import picture_settings
from fxquant.cli.libraries.timm_models import from_timm, with_preprocessing
from fxquant.cli.libraries.torchvision_models import from_torchvision, with_detection
from fxquant.cli.source import FloatModel
from fxquant.config.spelling import nearest
from fxquant.core.errors import ConfigError, FxQuantError


def float_model(name: str, options: Namespace) -> FloatModel:
    library, separator, rest = name.partition(":")
    checkpoint = options.weights and Checkpoint.read(options.weights)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # so that `--float` builds the very model that was quantized
            if separator and library in _LIBRARIES:
                found = _LIBRARIES[library](rest, checkpoint, options)
            elif separator and not Path(name).exists():
                found = _built(name, checkpoint, options)
            else:
                library = _library_of(name)
                say(f"taking {name} as {library}:{name}")
                found = _LIBRARIES[library](name, checkpoint, options)
    except FxQuantError:
        raise
    except Exception as error:  # a download, or the user's own code
        raise ConfigError(
            f"Cannot build the model {name}: {type(error).__name__}: {error}. Check the name, any "
            "--model-arg, and the network if it has to be downloaded."
        ) from error
    found.module.cpu().float().eval()
    return found


def named_callable(name: str) -> Callable[..., Any]:
    """What `package.module:attribute` or `file.py:attribute` names."""
    where, _, attribute = name.rpartition(":")
    if not where or not attribute:
        raise ConfigError(f"{name!r} does not name a callable. Write package.module:name or file.py:name.")
    file = Path(where) if where.endswith(".py") else None
    if file and not file.is_file():
        raise ConfigError(f"There is no file {where}. Check the path.")
    # As for a script: its neighbours can be imported, and its classes are known by its name.
    folder = file.parent if file else Path()
    if str(folder.resolve()) not in sys.path:
        sys.path.insert(0, str(folder.resolve()))
    try:
        found: Any = _import_file(file.stem, file.resolve()) if file else importlib.import_module(where)
    except ImportError as error:
        raise ConfigError(
            f"Cannot import {where}: {error}. Check the name, and run from its folder."
        ) from error
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise ConfigError(f"{where} has no {attribute!r}. {nearest(part, public)}")
        found = getattr(found, part)
    if not callable(found):
        raise ConfigError(f"{name} is a {type(found).__name__}, which cannot be called. Name a function.")
    return found


@functools.cache
def _import_file(module: str, path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(module, path)
    loaded = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(module, loaded)
    spec.loader.exec_module(loaded)
    return loaded


def _built(name: str, checkpoint: Checkpoint | None, options: Namespace) -> FloatModel:
    build = named_callable(name)
    built = build if isinstance(build, nn.Module) else build(**dict(options.model_arg))
    module, preprocess = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    if not isinstance(module, nn.Module):
        raise ConfigError(
            f"{name} returned a {type(module).__name__}. Return a model, or (model, preprocess)."
        )
    if checkpoint is not None:
        checkpoint.load_into(module)
    given = picture_settings(options, "size")
    if preprocess is None and hasattr(module, "pretrained_cfg"):
        return with_preprocessing(module, given)
    found = with_detection(FloatModel(module, preprocess, preprocess))
    if given and found.for_pictures is not None:
        raise ConfigError("This model has its own preprocessing. Leave out --image-size, --mean and --std.")
    return found


def _library_of(name: str) -> str:
    path = Path(name)
    if path.is_file() or name.endswith((".py", ".fxq", ".pt", ".pth", ".safetensors", ".onnx")):
        problem = "is not a float model's name" if path.exists() else "does not exist"
        raise ConfigError(
            f"{name} {problem}. For your own model write file.py:callable, and pass a checkpoint as --weights."
        )
    if "/" in name or path.is_dir():
        return "timm" if name.startswith("timm/") else "hf"
    known: list[str] = []
    if importlib.util.find_spec("timm"):
        timm = require("timm")
        if timm.is_model(name) and timm.is_model_pretrained(name.partition(".")[0]):
            return "timm"
        known += timm.list_models(pretrained=True)
    if importlib.util.find_spec("torchvision"):
        if name in (listed := require("torchvision").models.list_models()):
            return "torchvision"
        known += listed
    if importlib.util.find_spec("transformers") and re.search(r"-|^gpt2$|^distilgpt2$", name):
        return "hf"
    hint = nearest(name, known) if known else "Install timm, torchvision or transformers for pretrained ones."
    raise ConfigError(f"There is no model {name!r}. {hint} For Hugging Face's, write hf:{name}.")


_LIBRARIES = {"timm": from_timm, "torchvision": from_torchvision, "hf": from_hugging_face}
