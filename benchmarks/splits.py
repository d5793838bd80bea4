"""Pretrained models with calibration and evaluation data that share no sample."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks import samples
from benchmarks.models import Recipe, Workload
from benchmarks.samples import Inputs

_TIMM_NAMES = {
    "efficientnet_lite0": "tf_efficientnet_lite0.in1k",
    "mobilenet_v2": "mobilenetv2_100.ra_in1k",
    "mobilenet_v3": "mobilenetv3_large_100.ra_in1k",
}
ENCODERS = {"minilm": "minilm", "bert": "bert_512", "dinov2": "dinov2", "whisper": "whisper_encoder"}
"""Judged by their hidden states. Each has the model of a speed workload."""
MODELS = ("resnet18", "resnet50", "distilbert", "vit", *ENCODERS, *_TIMM_NAMES)
_TOKENIZERS = {
    "distilbert": samples.SENTIMENT_MODEL,
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
}
_CENTRED_ON_GREY = ("vit", "efficientnet_lite0")


@dataclass(frozen=True)
class Samples:
    inputs: Inputs
    labels: torch.Tensor

    def __getitem__(self, chosen: torch.Tensor) -> "Samples":
        return Samples(tuple(x[chosen] for x in self.inputs), self.labels[chosen])

    def thinned_to(self, count: int) -> "Samples":
        return self[torch.linspace(0, len(self.labels) - 1, count).long()]

    def batches(self, size: int) -> list[Inputs]:
        return list(zip(*(x.split(size) for x in self.inputs), strict=True))


class Split(Workload):
    """`weights` is a folder whose `<model>.safetensors` stand in for timm's downloads."""

    def __init__(self, name: str, cache: Path, data: Path, weights: Path | None = None) -> None:
        super().__init__(ENCODERS.get(name, name), cache / "accuracy", data)
        self.name = name
        self._data: Path = data
        if name in _TIMM_NAMES:
            file = weights and weights / f"{name}.safetensors"
            self.recipe = Recipe(functools.partial(_from_timm, _TIMM_NAMES[name], file), pretrained=True)
        self.batch = 7 if name in _TOKENIZERS else 1 if name == "whisper" else 5
        """It divides the number of evaluation samples, as some engines fix the batch size."""

    def calibration(self) -> list[Inputs]:
        return self._parts[0].batches(1)

    @property
    def evaluation(self) -> Samples:
        return self._parts[1]

    def inputs(self, batch: int) -> Inputs:
        """The example that engines trace."""
        return self._parts[0][torch.arange(batch)].inputs

    @functools.cached_property
    def _parts(self) -> tuple[Samples, Samples]:
        if self.name == "whisper":
            clips = _spoken(self._data, 12)
            return clips[torch.arange(8)], clips[torch.arange(8, 12)]
        if self.name in _TOKENIZERS:
            sentences = _sentences(self._data / "sst2_dev.tsv", _TOKENIZERS[self.name])
            calibrates = torch.arange(len(sentences.labels)) % 8 == 0
            if self.name in ENCODERS:
                return sentences[calibrates].thinned_to(32), sentences[~calibrates].thinned_to(56)
            return sentences[calibrates], sentences[~calibrates]
        calibration, evaluation = (
            _photographs(self._data / "imagenet" / part, self.name in _CENTRED_ON_GREY)
            for part in ("calibration", "evaluation")
        )
        if self.name == "dinov2":
            return calibration.thinned_to(25), evaluation.thinned_to(25)
        if self.name == "vit":
            return calibration.thinned_to(50), evaluation.thinned_to(200)
        return calibration, evaluation


def _from_timm(name: str, file: Path | None) -> nn.Module:
    import timm

    source = {"checkpoint_path": file} if file is not None and file.exists() else {"pretrained": True}
    model = timm.create_model(name, **source)
    # torch.ao cannot trace timm's same padding. It comes with stride 2, here always on even sizes.
    for path, same in list(model.named_modules()):
        if isinstance(same, timm.layers.Conv2dSame):
            size = same.kernel_size[0]
            conv = nn.Conv2d(same.in_channels, same.out_channels, size, 2, groups=same.groups, bias=False)
            conv.load_state_dict(same.state_dict())
            model.set_submodule(path, nn.Sequential(nn.ZeroPad2d((size // 2 - 1, size // 2) * 2), conv))
    return model


def _photographs(folder: Path, centred_on_grey: bool) -> Samples:
    from PIL import Image

    files = sorted(folder.glob("*.jpg"))
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])) / 255
    mean, deviation = (0.5, 0.5) if centred_on_grey else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    images = ((pixels - torch.tensor(mean)) / torch.tensor(deviation)).permute(0, 3, 1, 2).contiguous()
    return Samples((images,), torch.tensor([int(file.name.split("_")[0]) for file in files]))


def _spoken(data: Path, count: int) -> Samples:
    """Whisper's features of reviews as espeak-ng reads them."""
    from transformers import AutoFeatureExtractor

    from benchmarks.jobs import speech

    clips = speech(data, count)
    extract = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    return Samples(
        (extract(clips, sampling_rate=16000, return_tensors="pt").input_features,), torch.zeros(count)
    )


def _sentences(file: Path, model: str) -> Samples:
    from transformers import AutoTokenizer

    texts, labels = zip(*(row.split("\t") for row in file.read_text().splitlines()), strict=True)
    tokenizer = AutoTokenizer.from_pretrained(model)
    encoded = tokenizer(list(texts), padding=True, return_tensors="pt")
    return Samples((encoded["input_ids"], encoded["attention_mask"]), torch.tensor(list(map(int, labels))))
