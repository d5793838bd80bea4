"""Users' jobs, each through its own library's entry point. A model that no hub serves has random weights."""

import functools
import io
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.models import MAIN
from benchmarks.samples import SENTIMENT_MODEL, photographs

os.environ.update(CI="true", YOLO_OFFLINE="true", YOLO_CONFIG_DIR=tempfile.gettempdir())


@dataclass(frozen=True)
class Job:
    model: nn.Module
    entry: Callable[[Any], Callable[[Any], Any]]
    """Hands a model to the library, and returns the call that its users make."""
    inputs: Sequence[Any]
    """The first half calibrates, and the second is for quality. The last is timed."""
    outcome: Callable[[Any], Any] = lambda result: result
    """A tensor, whose SQNR is reported, or a list, for the share of its items that equal float's."""


def reviews(data: Path, count: int) -> list[str]:
    return [row.split("\t")[0] for row in (data / "sst2_dev.tsv").read_text().splitlines()[:count]]


def speech(data: Path, count: int) -> list[np.ndarray]:
    """Reviews as espeak-ng reads them, at 16 kHz."""
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    clips = []
    for text in reviews(data, count):
        rate, wave = wavfile.read(
            io.BytesIO(subprocess.check_output(["espeak-ng", "-s140", "--stdout", text]))
        )
        clips.append(resample_poly(wave / 2**15, 16000, rate).astype(np.float32))
    return clips


def _pictures(data: Path, count: int, side: int) -> list[torch.Tensor]:
    images = nn.functional.interpolate(photographs(count, data)[0], side, mode="bilinear")
    return list(images.sigmoid()[:, None])


def _pipeline(task: str, name: str, inputs: Sequence[Any], outcome: Callable[[Any], Any]) -> Job:
    from transformers import pipeline

    base = pipeline(task, name)
    parts = {"tokenizer": base.tokenizer, "feature_extractor": base.feature_extractor}
    return Job(base.model, lambda model: pipeline(task, model, **parts), inputs, outcome)


def classification(data: Path) -> Job:
    return _pipeline(
        "text-classification", SENTIMENT_MODEL, reviews(data, 200), lambda rows: [rows[0]["label"]]
    )


def ner(data: Path) -> Job:
    texts = [text.title() for text in reviews(data, 60)]
    return _pipeline(
        "ner", "dslim/bert-base-NER", texts, lambda rows: [[(r["index"], r["entity"]) for r in rows]]
    )


def wav2vec2(data: Path) -> Job:
    name = "facebook/wav2vec2-base-960h"
    return _pipeline("automatic-speech-recognition", name, speech(data, 8), lambda r: r["text"].split())


def sentence_transformer(data: Path) -> Job:
    from sentence_transformers import SentenceTransformer

    texts = reviews(data, 128)
    batches = [texts[start : start + 16] for start in range(0, len(texts), 16)]
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return Job(model, lambda model: model.encode, batches, torch.from_numpy)


def _generation(model: nn.Module, inputs: Sequence[Any]) -> Job:
    def entry(model: Any) -> Callable[[Any], Any]:
        return lambda given: model.generate(**given, max_new_tokens=24, do_sample=False)

    return Job(model, entry, inputs, lambda tokens: tokens[0].tolist())


def _text_generation(kind: str, name: str, prompt: str, data: Path) -> Job:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = [tokenizer(prompt + text, return_tensors="pt") for text in reviews(data, 16)]
    return _generation(getattr(transformers, kind).from_pretrained(name), inputs)


def whisper(data: Path) -> Job:
    from transformers import AutoFeatureExtractor, WhisperForConditionalGeneration

    features = AutoFeatureExtractor.from_pretrained(name := "openai/whisper-tiny")
    inputs = [
        {**features(x, sampling_rate=16000, return_tensors="pt"), "language": "en"} for x in speech(data, 8)
    ]
    return _generation(WhisperForConditionalGeneration.from_pretrained(name), inputs)


def encodec(data: Path) -> Job:
    from transformers import EncodecConfig, EncodecModel

    model = EncodecModel(EncodecConfig()).eval()
    for layer in model.quantizer.layers:
        layer.codebook.embed.normal_(0, 0.02)
    inputs = [
        torch.from_numpy(x[: 48000 + 500 * index])[None, None] for index, x in enumerate(speech(data, 6))
    ]
    return Job(model, lambda model: model, inputs, lambda output: output.audio_values)


def _detector(name: str, data: Path) -> Job:
    """Its backbone is pretrained for classification."""
    import torchvision

    model = torchvision.models.get_model(name, weights_backbone=None, min_size=512, max_size=512).eval()
    model.backbone.body.load_state_dict(MAIN["resnet50"].build().state_dict(), strict=False)
    images, scorer = _pictures(data, 6, 512), getattr(model, "roi_heads", model)
    # A random head's scores are all alike, so the threshold is put where it leaves about a hundred boxes.
    scorer.score_thresh = 0.01
    scorer.score_thresh = float(model(list(images[-1]))[0]["scores"][-1])
    return Job(model, lambda model: lambda x: model(list(x)), images, lambda found: found[0]["scores"][:20])


def yolo(data: Path) -> Job:
    from ultralytics import YOLO

    images, model = _pictures(data, 6, 640), YOLO("yolo11n.yaml").eval()
    # Random weights give sane ranges once batch norm has seen real inputs. With a bias of 0 they would also
    # magnify any error until nothing else is left.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
            module.bias.fill_(2)
    model.model(torch.cat(images))

    def entry(model: Any) -> Callable[[Any], Any]:
        return functools.partial(model.predict, conf=1e-3, max_det=20, verbose=False)

    return Job(model.eval(), entry, images, lambda found: found[0].boxes.conf)


def _diffusion(scheduler: str, data: Path) -> Job:
    import diffusers

    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    }
    model = diffusers.UNet2DModel(32, block_out_channels=(64, 128, 128), **blocks).eval()

    def entry(model: Any) -> Callable[[Any], Any]:
        # A random network's estimate of the noise would make the samples grow a hundredfold.
        pipeline = diffusers.DDPMPipeline(
            model, getattr(diffusers, scheduler)(prediction_type="v_prediction")
        )
        pipeline.set_progress_bar_config(disable=True)
        return lambda seed: pipeline(1, torch.Generator().manual_seed(seed), 8, output_type="np")

    return Job(model, entry, range(6), lambda output: torch.from_numpy(output.images))


def segmentation(data: Path) -> Job:
    import segmentation_models_pytorch as smp

    model = smp.Unet("resnet18", encoder_weights=None, classes=3).eval()
    model.encoder.load_state_dict(MAIN["resnet18"].build().state_dict())
    return Job(model, lambda model: model.predict, _pictures(data, 8, 256))


JOBS: dict[str, Callable[[Path], Job]] = {
    "classification": classification,
    "ner": ner,
    "wav2vec2": wav2vec2,
    "sentence_transformer": sentence_transformer,
    "t5": functools.partial(
        _text_generation, "AutoModelForSeq2SeqLM", "google-t5/t5-small", "translate English to German: "
    ),
    "whisper": whisper,
    "distilgpt2": functools.partial(_text_generation, "AutoModelForCausalLM", "distilbert/distilgpt2", ""),
    "encodec": encodec,
    "retinanet": functools.partial(_detector, "retinanet_resnet50_fpn"),
    "faster_rcnn": functools.partial(_detector, "fasterrcnn_resnet50_fpn"),
    "yolo": yolo,
    "diffusion_ddpm": functools.partial(_diffusion, "DDPMScheduler"),
    "diffusion_dpm_solver": functools.partial(_diffusion, "DPMSolverMultistepScheduler"),
    "segmentation": segmentation,
}
