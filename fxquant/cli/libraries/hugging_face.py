"""transformers' models, from the hub or from a folder."""

import functools
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fxquant.cli.checkpoints import Checkpoint
from fxquant.cli.console import require, say
from fxquant.cli.libraries.settings import is_pretrained, picture_settings, say_inferred
from fxquant.cli.source import FloatModel, Speech
from fxquant.config.spelling import nearest
from fxquant.core.errors import ConfigError

_NO_CODE = {"trust_remote_code": False}
_TRANSCRIPT_TOKENS = 64


def from_hugging_face(name: str, checkpoint: Checkpoint | None, options: Namespace) -> FloatModel:
    transformers = require("transformers")
    if options.quiet:
        transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, **_NO_CODE)
    for key, value in options.model_arg:
        if not hasattr(config, key):
            raise ConfigError(f"The config of {name} has no {key!r}. {nearest(key, config.to_dict())}")
        setattr(config, key, value)
    cls = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    build = cls.from_config if cls is transformers.AutoModel else cls
    module = cls.from_pretrained(name, config=config, **_NO_CODE) if is_pretrained(options) else build(config)
    if checkpoint is not None:
        if (labels := checkpoint.classes_for(module, config.num_labels)) != config.num_labels:
            say_inferred({"num_labels": labels}, options)
            config.num_labels = labels
            module = build(config)
        checkpoint.load_into(module)
    generate = _without_cache(module)
    return replace(_with_inputs(module, name, options), generate=generate if module.can_generate() else None)


def _without_cache(module: Any) -> Callable[[Any, Any], object]:
    """Keeps the key-value cache out of the outputs. The result has a converted model generate with it."""
    paths = [
        path for path, part in module.named_modules() if getattr(getattr(part, "config", 0), "use_cache", 0)
    ]

    def use_cache(model: Any, wanted: bool) -> None:
        for path in paths:
            model.get_submodule(path).config.use_cache = wanted

    def generate(converted: Any, batch: Any) -> None:
        prompt = {key: value for key, value in batch.items() if not key.startswith("decoder_")}
        use_cache(converted, True)
        _generated(converted, **prompt, max_new_tokens=4, min_new_tokens=4, do_sample=False)
        use_cache(converted, False)

    use_cache(module, False)
    return generate


def _generated(module: Any, **arguments: Any) -> Any:
    """Without transformers' advice on these arguments, which are not the user's."""
    logging = require("transformers").logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        return module.generate(**arguments)
    finally:
        logging.set_verbosity(verbosity)


def _with_inputs(module: Any, name: str, options: Namespace) -> FloatModel:
    transformers = require("transformers")
    if module.main_input_name == "pixel_values":
        if picture_settings(options, "size"):
            raise ConfigError(
                "This model has its own preprocessing. Leave out --image-size, --mean and --std."
            )
        processor = transformers.AutoImageProcessor.from_pretrained(name, **_NO_CODE)
        return FloatModel(module, lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0])
    if module.main_input_name in ("input_features", "input_values"):
        extractor = functools.cache(
            lambda: transformers.AutoFeatureExtractor.from_pretrained(name, **_NO_CODE)
        )
        speech = functools.cache(
            lambda: Speech(extractor().sampling_rate, functools.partial(_features, extractor(), module))
        )
        return FloatModel(module, for_sounds=speech, needs_class=module.can_generate())
    if module.main_input_name != "input_ids":
        return FloatModel(module)
    tokenizer = functools.cache(
        lambda: _padding(transformers.AutoTokenizer.from_pretrained(name, **_NO_CODE), module)
    )
    return FloatModel(
        module, None, lambda texts: _tokenized(tokenizer(), module.config, options.max_length, texts)
    )


def _padding(tokenizer: Any, module: Any) -> Any:
    """GPT-2 and its like have no pad token. Their classifiers find each text's end by the config's."""
    known = getattr(module.config, "pad_token_id", None)
    if tokenizer.pad_token is None:
        own = None if known is None else tokenizer.convert_ids_to_tokens(known)
        tokenizer.pad_token = own or tokenizer.eos_token or tokenizer.unk_token
    if known is None and not module.can_generate():
        module.config.pad_token_id = tokenizer.pad_token_id
        say(
            f"the model names no pad token, so it is given {tokenizer.pad_token!r}. Pad its inputs with that."
        )
    return tokenizer


def _tokenized(tokenizer: Any, config: Any, max_length: int, texts: list[str]) -> dict[str, torch.Tensor]:
    limit = min(max_length, tokenizer.model_max_length)
    batch = dict(tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt"))
    if config.is_encoder_decoder:
        start = torch.full((len(texts), 1), config.decoder_start_token_id)
        batch["decoder_input_ids"] = torch.cat([start, batch["input_ids"][:, :-1]], 1)
    return batch


def _features(extractor: Any, module: Any, wave: Any) -> dict[str, torch.Tensor]:
    """A decoder is fed the float model's own transcript, which is what it will see in use."""
    batch = dict(extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt"))
    if module.config.is_encoder_decoder and module.can_generate():
        room = getattr(module.config, "max_target_positions", 2 * _TRANSCRIPT_TOKENS) // 2
        said = _generated(
            module, **batch, max_new_tokens=min(_TRANSCRIPT_TOKENS, room), return_dict_in_generate=True
        )
        batch["decoder_input_ids"] = said["sequences"][:, :-1]
    return batch
