"""Draws samples from a folder or a file, and makes batches of them."""

import inspect
import itertools
import random
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fxquant.capture.structure import leaves_of, map_leaves
from fxquant.cli import pictures, sounds, tensors
from fxquant.cli.console import require
from fxquant.cli.folders import files_in
from fxquant.cli.models import named_callable
from fxquant.cli.source import FloatModel, Preprocess
from fxquant.cli.texts import read_texts
from fxquant.core.errors import ConfigError
from fxquant.graph.facts import tensor_of
from fxquant.io.files import FileError

_SENTENCE = "A quantized model should give the same answers as the float one, only sooner."
_AS_TENSORS = "Save its inputs in a .npy, .npz or .pt file, and pass that as --data."
_LABELS = ("label", "labels", "y", "target", "targets")


@dataclass(frozen=True)
class Samples:
    items: Sequence[Any]
    join: Callable[[Sequence[Any]], list[Any]]
    """From items to batches: one, unless they cannot be joined."""

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, part: slice) -> "Samples":
        return Samples(self.items[part], self.join)

    def batches(self, size: int) -> list[Any]:
        return [b for start in range(0, len(self), size) for b in self.join(self.items[start : start + size])]


NO_SAMPLES = Samples((), list)


def draw(path: Path, count: int, model: nn.Module, source: FloatModel | None, options: Namespace) -> Samples:
    """Up to `count` samples, picked evenly, and the same ones in every run."""
    if not path.exists():
        raise FileError(f"The data {path} does not exist. Check the path.")
    suffix, speech = path.suffix.lower(), source and source.for_sounds
    kind, suffixes = ("recording", sounds.SUFFIXES) if speech else ("picture", pictures.SUFFIXES)
    if suffix in sounds.SUFFIXES or (speech and path.is_dir()):
        if not speech:
            raise ConfigError(
                f"{path} is a recording, and the model is no speech model from Hugging Face. {_AS_TENSORS}"
            )
        rate, batch_of = speech().rate, speech().batch_of
        waves = _opened(path, suffixes, lambda file: sounds.open_sound(file, rate), count, options.quiet)
        samples = Samples([batch_of(wave) for wave in waves], list)  # padding would change what a model hears
    elif path.is_dir() or suffix in pictures.SUFFIXES:
        transform = _picture_transform(source, options)
        opened = _opened(path, suffixes, pictures.open_picture, count, options.quiet)
        samples = Samples([transform(picture) for picture in opened], _stacked)
    elif suffix in tensors.SUFFIXES:
        samples = _tensors(path, count, model)
    else:
        dialect = {name: getattr(options, name) for name in ("encoding", "delimiter", "quotes")}
        texts = read_texts(path, options.column, **dialect)
        encode = _text_encoder(source, options)
        samples = Samples(_shuffled(texts)[:count], lambda items: [encode(list(items))])
    if not samples:
        what = f"{kind} that can be read ({', '.join(suffixes[:6])}, ...)" if path.is_dir() else "sample"
        raise FileError(f"{path} holds no {what}. Pass data like that which the model will see.")
    return samples


def _shuffled(items: Iterable[Any]) -> list[Any]:
    """Files are often sorted by class, so the first few would not stand for the rest."""
    listed = list(items)
    random.Random(0).shuffle(listed)
    return listed


def _picture_transform(source: FloatModel | None, options: Namespace) -> Preprocess:
    own = None if source is None else source.for_pictures
    own = named_callable(options.preprocess) if options.preprocess else own
    if own is None and source is not None and source.shapes:
        shapes = " and ".join("x".join(map(str, ("N", *shape))) for shape in source.shapes)
        raise ConfigError(f"The data is pictures, and the model takes {shapes}. {_AS_TENSORS}")
    if own is None:
        return pictures.plain_transform(None if source is None else source.module, options)
    if options.preprocess and (options.mean or options.std):
        raise ConfigError("--preprocess does all the preprocessing. Leave out --mean and --std.")
    return own


def _text_encoder(source: FloatModel | None, options: Namespace) -> Preprocess:
    encode = None if source is None else source.for_texts
    encode = named_callable(options.preprocess) if options.preprocess else encode
    if encode is None:
        raise ConfigError(
            "The data is text, and the model has no tokenizer. Pass --preprocess module:function, which takes "
            "a list of strings and returns a batch."
        )
    return encode


def _opened(
    path: Path, suffixes: tuple[str, ...], open_file: Callable[[Path], Any], count: int, quiet: bool
) -> Iterable[Any]:
    """`open_file` gives None for one that it cannot read."""
    from tqdm import tqdm

    files = _shuffled(files_in(path, suffixes)) if path.is_dir() else [path]
    readable = itertools.islice((item for item in map(open_file, files) if item is not None), count)
    return tqdm(readable, "Reading", min(count, len(files)), disable=quiet or not files, unit="file")


def _stacked(items: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not isinstance(items[0], torch.Tensor):
        raise ConfigError(
            f"The preprocessing made a {type(items[0]).__name__} of a picture. Return a tensor."
        )
    return [torch.stack(list(alike)) for _, alike in itertools.groupby(items, lambda item: item.shape)]


def _tensors(path: Path, count: int, model: nn.Module) -> Samples:
    content = tensors.read_tensors(path)
    if isinstance(content, list):
        return Samples(_shuffled(content)[:count], list)  # its items are batches already
    if isinstance(content, Mapping) and content.keys().isdisjoint(
        inspect.signature(model.forward).parameters
    ):
        inputs = [value for key, value in content.items() if key not in _LABELS]
        content = inputs[0] if len(inputs) == 1 else content
    leaves = leaves_of(content)
    lengths = {len(x) if isinstance(x, torch.Tensor) and x.dim() else None for x in leaves}
    if None in lengths or len(lengths) != 1:
        raise FileError(
            f"{path} does not hold tensors of one length. Save the samples along the first axis of one tensor, "
            "or of a tuple or dict of them; or save a list of batches."
        )
    indices = _shuffled(range(len(leaves[0])))[:count]
    return Samples(indices, lambda chosen: [map_leaves(content, lambda x: x[list(chosen)])])


def stand_in_samples(source: FloatModel) -> Samples | None:
    """A sentence, to check a language model on. Noise would tell nothing of another kind of model."""
    if (encode := source.for_texts) is None:
        return None
    return Samples([_SENTENCE], lambda texts: [encode(list(texts))])


def one_batch(model: nn.Module, source: FloatModel | None, options: Namespace) -> Any:
    """From `--data`, else random: of `--shape`, or like what the model takes."""
    size, generator = options.batch_size, torch.Generator().manual_seed(0)
    if options.data is not None:
        if options.shape:
            raise ConfigError("--data and --shape both give the input. Pass one.")
        return draw(options.data, size, model, source, options).batches(size)[0]
    if isinstance(model, GraphModule) and (source is None or model is not source.module):
        return _like_example(model, options, generator)
    assert source is not None  # a model that keeps its class is loaded into the float one
    if shapes := options.shape or [(size, *shape) for shape in source.shapes]:
        return tuple(torch.randn(shape, generator=generator) for shape in shapes)
    if source.for_sounds is not None:
        speech = source.for_sounds()
        return speech.batch_of(torch.randn(5 * speech.rate, generator=generator).numpy() / 10)
    if source.for_texts is not None and source.for_pictures is None:
        return source.for_texts([_SENTENCE * 8] * size)
    if source.for_pictures is not None and source.for_texts is None:
        noise = torch.randint(256, (256, 256, 3), dtype=torch.uint8, generator=generator).numpy()
        return torch.stack([source.for_pictures(require("PIL.Image", "pillow").fromarray(noise))] * size)
    raise ConfigError("The model's input is not known. Pass --data, or a shape such as --shape 1x3x224x224.")


def _like_example(model: Any, options: Namespace, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """A saved model knows the shapes and dtypes of the tensors that it was made with."""
    inputs = model.graph.find_nodes(op="placeholder")
    known = {str(node.target): info for node in inputs if (info := tensor_of(node))}
    if not known or any(not node.args and "*" not in node.target and not tensor_of(node) for node in inputs):
        raise ConfigError(
            "The model takes more than plain tensors, so its input cannot be made up. Pass --data."
        )
    shapes = options.shape or [(options.batch_size, *info.shape[1:])[: info.rank] for info in known.values()]
    if len(shapes) != len(known):
        raise ConfigError(f"The model takes {', '.join(known)}. Pass --shape once for each.")
    return {
        name: torch.randn(shape, generator=generator).to(info.dtype)
        if info.dtype.is_floating_point
        else torch.ones(shape, dtype=info.dtype)
        for (name, info), shape in zip(known.items(), shapes, strict=True)
    }
