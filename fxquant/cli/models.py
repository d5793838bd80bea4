"""Finds a float model by its name, with the preprocessing that belongs to it."""

import functools
import importlib
import importlib.util
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxquant.cli.console import require, say
from fxquant.cli.tensors import load_weights
from fxquant.config.spelling import nearest
from fxquant.core.errors import ConfigError, FxQuantError

Preprocess = Callable[[Any], Any]


@dataclass(frozen=True)
class FloatModel:
    module: nn.Module
    for_pictures: Preprocess | None = None
    """From one PIL picture to a tensor."""
    for_texts: Preprocess | None = None
    """From a list of strings to a batch."""


def float_model(name: str, options: Namespace) -> FloatModel:
    library, separator, rest = name.partition(":")
    pretrained = options.weights is None and not options.random_weights
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # so that `--float` builds the very model that was quantized
            if separator and library in _LIBRARIES:
                found = _LIBRARIES[library](rest, pretrained, options)
            elif separator and not Path(name).exists():
                found = _built(name)
            else:
                library = _library_of(name)
                say(f"taking {name} as {library}:{name}")
                found = _LIBRARIES[library](name, pretrained, options)
    except FxQuantError:
        raise
    except Exception as error:  # a download, or the user's own code
        raise ConfigError(
            f"Cannot build the model {name}: {type(error).__name__}: {error}. Check the name, and the "
            "network if it has to be downloaded."
        ) from error
    if options.weights is not None:
        load_weights(found.module, options.weights)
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


def _built(name: str) -> FloatModel:
    build = named_callable(name)
    built = build if isinstance(build, nn.Module) else build()
    module, preprocess = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    if not isinstance(module, nn.Module):
        raise ConfigError(
            f"{name} returned a {type(module).__name__}. Return a model, or (model, preprocess)."
        )
    if preprocess is None and hasattr(module, "pretrained_cfg"):
        return FloatModel(module, _timm_transform(module))
    return FloatModel(module, preprocess, preprocess)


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


def _from_timm(name: str, pretrained: bool, _: Namespace) -> FloatModel:
    timm = require("timm")
    name = name.removeprefix("timm/")
    if not re.search("[/:]", name) and not timm.is_model(name):
        raise ConfigError(f"timm has no model {name!r}. {nearest(name, timm.list_models())}")
    module = timm.create_model(f"hf-hub:{name}" if "/" in name and ":" not in name else name, pretrained)
    return FloatModel(module, _timm_transform(module))


def _timm_transform(module: nn.Module) -> Preprocess:
    data = require("timm.data", "timm")
    return data.create_transform(**data.resolve_model_data_config(module))


def _from_torchvision(name: str, pretrained: bool, _: Namespace) -> FloatModel:
    models = require("torchvision").models
    name, _dot, tag = name.partition(".")
    if name not in models.list_models():
        raise ConfigError(f"torchvision has no model {name!r}. {nearest(name, models.list_models())}")
    choices = models.get_model_weights(name).__members__
    if (tag := tag or "DEFAULT") not in choices:
        raise ConfigError(f"torchvision's {name} has no weights {tag!r}. {nearest(tag, choices)}")
    # Left alone, segmentation and detection models would download a backbone all the same.
    has_backbone = models.get_model_builder(name).__module__.count(".") > 2 and not pretrained
    settings = {"weights_backbone": None} if has_backbone else {}
    module = models.get_model(name, weights=choices[tag] if pretrained else None, **settings)
    return FloatModel(module, choices[tag].transforms())


def _from_hugging_face(name: str, pretrained: bool, options: Namespace) -> FloatModel:
    transformers = require("transformers")
    if options.quiet:
        transformers.logging.disable_progress_bar()
    trust = {"trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(name, **trust)
    config.use_cache = False
    cls = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    if pretrained:
        module = cls.from_pretrained(name, config=config, **trust)
    else:
        module = cls.from_config(config) if cls is transformers.AutoModel else cls(config)
    if module.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(name, **trust)
        return FloatModel(module, lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0])
    if module.main_input_name != "input_ids":
        return FloatModel(module)
    tokenizer = functools.cache(lambda: transformers.AutoTokenizer.from_pretrained(name, **trust))
    return FloatModel(module, None, lambda texts: _tokenized(tokenizer(), config, options.max_length, texts))


def _tokenized(tokenizer: Any, config: Any, max_length: int, texts: list[str]) -> dict[str, torch.Tensor]:
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    limit = min(max_length, tokenizer.model_max_length)
    batch = dict(tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt"))
    if config.is_encoder_decoder:
        start = torch.full((len(texts), 1), config.decoder_start_token_id)
        batch["decoder_input_ids"] = torch.cat([start, batch["input_ids"][:, :-1]], 1)
    return batch


_LIBRARIES = {"timm": _from_timm, "torchvision": _from_torchvision, "hf": _from_hugging_face}
