"""The models that the coverage benchmark takes as their libraries build them, with their inputs."""

import functools
import pydoc_data.topics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import samples

Batch = dict[str, torch.Tensor] | tuple[torch.Tensor, ...]
Sampler = Callable[[int, int, Path | None], Batch]
"""From a count, a size and the data folder to that many samples."""

TORCHVISION = """
alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t@224 mnasnet0_5
mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t
swin_v2_t vgg11_bn vit_b_32@224 wide_resnet50_2 deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large
"""
TIMM = """
resnet18.a1_in1k resnet50.a1_in1k tf_efficientnet_lite0 tf_mobilenetv3_small_100 mobilenetv4_conv_small
convnextv2_atto ghostnet_100 repvgg_a0 resnest14d res2net50_48w_2s nf_regnet_b0 dla34 cspresnet50 rexnet_100
eca_resnet33ts legacy_xception mixnet_s edgenext_xx_small poolformer_s12 pvt_v2_b0
deit_tiny_distilled_patch16_224@224 levit_128s@224 resmlp_12_224@224 swin_tiny_patch4_window7_224@224 mobilevit_xxs
"""
DETECTORS = """
fasterrcnn_mobilenet_v3_large_320_fpn fcos_resnet50_fpn keypointrcnn_resnet50_fpn maskrcnn_resnet50_fpn
retinanet_resnet50_fpn ssd300_vgg16@300 ssdlite320_mobilenet_v3_large
"""
# These models' code branches on the size of their last feature map, so 96 and 128 need a graph each.
_SAME_BRANCH = {"swin_t": 112, "swin_v2_t": 112, "mobilevit_xxs": 160}


@dataclass(frozen=True)
class Entry:
    build: Callable[[], nn.Module]
    sample: Sampler
    size: int
    other_size: int
    pretrained: bool = False
    backbone_only: bool = False


def images(count: int, size: int, data: Path | None) -> Batch:
    return (F.interpolate(samples.photographs(count, data)[0], size, mode="bilinear", antialias=True),)


def _lines(data: Path | None) -> list[str]:
    if data is None:
        return [line for line in pydoc_data.topics.topics["execmodel"].split(".") if len(line) > 40]
    return [row.split("\t")[0] for row in (data / "sst2_dev.tsv").read_text().splitlines()]


def _text(name: str) -> Sampler:
    def sample(count: int, size: int, data: Path | None) -> Batch:
        from transformers import AutoTokenizer

        tokenizer, lines = AutoTokenizer.from_pretrained(name), _lines(data)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        passages = [f"{lines[2 * i % len(lines)]} {lines[(2 * i + 1) % len(lines)]}" for i in range(count)]
        options = {"max_length": size, "truncation": True, "padding": "max_length"}
        return dict(tokenizer(passages, return_tensors="pt", **options))

    return sample


def _sound(count: int, size: int, data: Path | None) -> Batch:
    """Voice-like: the harmonics of a wandering pitch, in bursts, over noise."""
    generator = torch.Generator().manual_seed(0)

    def smooth() -> torch.Tensor:
        return F.interpolate(torch.rand(count, 1, size // 1600, generator=generator), size, mode="linear")[
            :, 0
        ]

    phase = (2 * torch.pi * (100 + 120 * smooth()) / 16000).cumsum(1)
    voice = sum(smooth() ** 3 * (harmonic * phase).sin() / harmonic for harmonic in range(1, 24))
    wave = voice * smooth() + 0.02 * torch.randn(count, size, generator=generator)
    return (wave / wave.std(1, keepdim=True),)


def _spectrograms(count: int, size: int, data: Path | None) -> Batch:
    from transformers import WhisperFeatureExtractor

    waves = list((0.1 * _sound(count, size * 160, data)[0]).numpy())  # type: ignore[index]
    features = WhisperFeatureExtractor()(waves, sampling_rate=16000, return_tensors="pt").input_features
    return (features[..., :size],)


def _torchvision(name: str) -> nn.Module:
    import torchvision

    options: dict[str, Any] = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    if (
        "detection" in (module := torchvision.models.get_model_builder(name).__module__)
        or "segmentation" in module
    ):
        options["weights_backbone"] = None
    if "detection" in module and "ssd" not in name:
        options |= {"min_size": 128, "max_size": 192, "rpn_post_nms_top_n_test": 8}
    return torchvision.models.get_model(name, **options)


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained="." in name)


def _transformers(cls: str, name: str, part: str = "") -> nn.Module:
    import transformers

    return getattr(transformers, cls).from_pretrained(name).get_submodule(part)


def _image_models(
    library: str, names: str, build: Callable[[str], nn.Module], **options: Any
) -> dict[str, Entry]:
    entries = {}
    for name, _, size in (item.partition("@") for item in names.split()):
        sizes = (int(size), int(size) + 32) if size else (96, _SAME_BRANCH.get(name, 128))
        entries[f"{library}/{name}"] = Entry(
            functools.partial(build, name), images, *sizes, "." in name, **options
        )
    return entries


def _pretrained(cls: str, name: str, sample: Sampler | None, sizes: tuple[int, int], part: str = "") -> Entry:
    return Entry(functools.partial(_transformers, cls, name, part), sample or _text(name), *sizes, True)


ZOO = {
    **_image_models("torchvision", TORCHVISION, _torchvision),
    **_image_models("timm", TIMM, _timm),
    "transformers/bert": _pretrained("BertModel", "google-bert/bert-base-uncased", None, (32, 45)),
    "transformers/distilbert": _pretrained("DistilBertModel", samples.SENTIMENT_MODEL, None, (32, 45)),
    "transformers/vit": _pretrained(
        "ViTForImageClassification", "google/vit-base-patch16-224", images, (224, 256)
    ),
    "transformers/gpt2": _pretrained("GPT2LMHeadModel", "openai-community/gpt2", None, (32, 45)),
    "transformers/t5_encoder": _pretrained("T5EncoderModel", "google-t5/t5-small", None, (32, 45)),
    "transformers/whisper_encoder": _pretrained(
        "WhisperModel", "openai/whisper-tiny", _spectrograms, (3000, 2000), "encoder"
    ),
    "transformers/wav2vec2": _pretrained(
        "Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", _sound, (8000, 11200)
    ),
    **_image_models("detection", DETECTORS, _torchvision, backbone_only=True),
}


def settle(model: nn.Module, batch: Batch) -> None:
    """Make random weights act like trained ones: no branch is switched off, and batch norms fit their inputs."""
    for name, parameter in model.named_parameters():
        if name.endswith("weight") and not parameter.any() and "grn" not in name:
            parameter.normal_(0, parameter[0].numel() ** -0.5) if parameter.dim() > 1 else parameter.fill_(
                0.2
            )
    norms = [module for module in model.modules() if hasattr(module, "reset_running_stats")]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(*batch)
    model.eval()
