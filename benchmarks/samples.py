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
        pictures = []
        for index in range(count):
            source = sources[index % len(sources)]
            top, left = (random.integers(length - 224) for length in source.shape[:2])
            pictures.append(source[top : top + 224, left : left + 224])
    else:
        from PIL import Image

        files = sorted((data / "imagenet").rglob("*.jpg"))
        pictures = [
            np.asarray(Image.open(file).convert("RGB")) for file in files[:: len(files) // count][:count]
        ]
    pixels = torch.from_numpy(np.stack(pictures)) / 255
    normalised = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return (normalised.permute(0, 3, 1, 2).contiguous(),)


def crops(count: int, data: Path | None, size: int) -> Inputs:
    return (photographs(count, data)[0][..., :size, :size].contiguous(),)


def frame_pairs(count: int, data: Path | None) -> Inputs:
    """Each photograph, and the same moved by a few pixels."""
    (frames,) = photographs(count, data)
    return frames, frames.roll((3, 5), (2, 3))


def spectrograms(count: int, data: Path | None) -> Inputs:
    """Whisper's features of 30 seconds of tones whose pitch and loudness wander."""
    from transformers import AutoFeatureExtractor

    random, times = np.random.default_rng(0), np.arange(30 * 16000) / 16000
    clips = []
    for _ in range(count):
        pitch, loudness = (np.interp(times, np.linspace(0, 30, 150), random.random(150)) for _ in range(2))
        phase = 2 * np.pi * np.cumsum(100 + 200 * pitch) / 16000
        tone = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 9))
        clips.append(0.2 * loudness**2 * tone + 0.003 * random.standard_normal(len(times)))
    extract = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    return (extract(clips, sampling_rate=16000, return_tensors="pt").input_features,)


def sentences(count: int, data: Path | None, length: int = 128, model: str = SENTIMENT_MODEL) -> Inputs:
    """Passages of `length` tokens and their attention masks: film reviews, or the Zen of Python."""
    from transformers import AutoTokenizer

    if data is None:
        with contextlib.redirect_stdout(io.StringIO()):
            import this
        lines = codecs.decode(this.s, "rot13").splitlines()
    else:
        lines = [row.split("\t")[0] for row in (data / "sst2_dev.tsv").read_text().splitlines()]
    passages = [
        " ".join(lines[(23 * i + j) % len(lines)] for j in range(max(20, length // 6))) for i in range(count)
    ]
    tokenizer = AutoTokenizer.from_pretrained(model)
    encoded = tokenizer(
        passages, max_length=length, truncation=True, padding="max_length", return_tensors="pt"
    )
    return encoded["input_ids"], encoded["attention_mask"]


def noise(count: int, shape: tuple[int, ...]) -> Inputs:
    return (torch.randn(count, *shape, generator=torch.Generator().manual_seed(0)),)
