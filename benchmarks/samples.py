"""Inputs for the benchmark's models. `data` is an optional folder with `imagenet/` and `sst2_dev.tsv`."""

import codecs
import contextlib
import io
from pathlib import Path

import numpy as np
import torch

Inputs = tuple[torch.Tensor, ...]

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")


def photographs(count: int, data: Path | None) -> Inputs:
    """Normalised 224 x 224 images: ImageNet's, or crops of scikit-image's photographs."""
    if data is None:
        import skimage.data

        random, sources = np.random.default_rng(0), [getattr(skimage.data, name)() for name in _PHOTOGRAPHS]
        crops = []
        for index in range(count):
            source = sources[index % len(sources)]
            top, left = (random.integers(length - 224) for length in source.shape[:2])
            crops.append(source[top : top + 224, left : left + 224])
    else:
        from PIL import Image

        files = sorted((data / "imagenet").rglob("*.jpg"))
        crops = [
            np.asarray(Image.open(file).convert("RGB")) for file in files[:: len(files) // count][:count]
        ]
    pixels = torch.from_numpy(np.stack(crops)) / 255
    normalised = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return (normalised.permute(0, 3, 1, 2).contiguous(),)


def sentences(count: int, data: Path | None) -> Inputs:
    """Passages of 128 tokens and their attention masks: film reviews, or the Zen of Python."""
    from transformers import AutoTokenizer

    if data is None:
        with contextlib.redirect_stdout(io.StringIO()):
            import this
        lines = codecs.decode(this.s, "rot13").splitlines()
    else:
        lines = [row.split("\t")[0] for row in (data / "sst2_dev.tsv").read_text().splitlines()]
    passages = [" ".join(lines[(23 * i + j) % len(lines)] for j in range(20)) for i in range(count)]
    tokenizer = AutoTokenizer.from_pretrained(SENTIMENT_MODEL)
    encoded = tokenizer(passages, max_length=128, truncation=True, padding="max_length", return_tensors="pt")
    return encoded["input_ids"], encoded["attention_mask"]


def noise(count: int, shape: tuple[int, ...]) -> Inputs:
    return (torch.randn(count, *shape, generator=torch.Generator().manual_seed(0)),)
