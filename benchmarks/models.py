"""The models that are timed, with their inputs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import architectures, samples
from benchmarks.samples import Inputs

CALIBRATION_SAMPLES = 8
LARGEST_BATCH = 16


@dataclass(frozen=True)
class Recipe:
    build: Callable[[], nn.Module]
    sample: Callable[[int, Path | None], Inputs] = samples.photographs
    pretrained: bool = False
    transformer: bool = False
    batch: int = 1


def _timm(name: str, pretrained: bool = False) -> Recipe:
    def build() -> nn.Module:
        import timm

        return timm.create_model(name, pretrained=pretrained)

    return Recipe(build, pretrained=pretrained)


def _torchvision(name: str, **options: object) -> Recipe:
    def build() -> nn.Module:
        import torchvision

        return torchvision.models.get_model(name, **options)

    return Recipe(build)


def _distilbert() -> nn.Module:
    from transformers import AutoModelForSequenceClassification

    return architectures.MaskedLogits(
        AutoModelForSequenceClassification.from_pretrained(samples.SENTIMENT_MODEL)
    )


def _vit() -> nn.Module:
    from transformers import AutoModelForImageClassification

    return architectures.Logits(
        AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    )


def _encoder(name: str, sample: Callable[[int, Path | None], Inputs], part: str = "") -> Recipe:
    def build() -> nn.Module:
        from transformers import AutoModel

        return architectures.Picked(AutoModel.from_pretrained(name).get_submodule(part), "last_hidden_state")

    return Recipe(build, sample, pretrained=True, transformer=True)


def _text_encoder(name: str, length: int, batch: int = 1) -> Recipe:
    def build() -> nn.Module:
        from transformers import AutoModel

        return architectures.PickedOfPair(AutoModel.from_pretrained(name), "last_hidden_state")

    sample = functools.partial(samples.sentences, length=length, model=name)
    return Recipe(build, sample, pretrained=True, transformer=True, batch=batch)


def _noise(*shape: int) -> Callable[[int, Path | None], Inputs]:
    return lambda count, _: samples.noise(count, shape)


def _swin_unetr() -> nn.Module:
    from monai.networks.nets import SwinUNETR

    return SwinUNETR(in_channels=1, out_channels=4, feature_size=24)


def _nafnet() -> nn.Module:
    from spandrel.architectures.NAFNet import NAFNet

    model = NAFNet(width=32, middle_blk_num=2, enc_blk_nums=[1, 1, 2, 4], dec_blk_nums=[1, 1, 1, 1])
    for name, parameter in model.named_parameters():
        # These start at zero, which would switch every block off.
        if name.endswith(("beta", "gamma")):
            nn.init.constant_(parameter, 0.3)
    return model


def _raft() -> nn.Module:
    from torchvision.models.optical_flow import raft_large

    return architectures.PickedOfPair(raft_large(), -1)


def _vae_decoder() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (32, 64), layers_per_block=1)


def _yolo() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    return architectures.Picked(DetectionModel("yolo11n.yaml", verbose=False), 0)


MAIN = {
    "resnet18": _timm("resnet18.a1_in1k", pretrained=True),
    "resnet50": _timm("resnet50.a1_in1k", pretrained=True),
    "mobilenet_v2": _torchvision("mobilenet_v2"),
    "efficientnet_lite0": _timm("efficientnet_lite0"),
    "mobilenet_v3": _torchvision("mobilenet_v3_large"),
    "unet": Recipe(architectures.UNet),
    "decoder": Recipe(architectures.decoder, _noise(512, 8, 8)),
    "vocoder": Recipe(architectures.Vocoder, _noise(80, 128)),
    "distilbert": Recipe(_distilbert, samples.sentences, pretrained=True, transformer=True),
    "vit": Recipe(_vit, pretrained=True, transformer=True),
}
FAMILIES = {
    "vgg11": _torchvision("vgg11_bn"),
    "densenet121": _torchvision("densenet121"),
    "googlenet": _torchvision("googlenet", aux_logits=False, init_weights=True),
    "resnext50": _torchvision("resnext50_32x4d"),
    "regnet_y": _torchvision("regnet_y_800mf"),
    "efficientnet_b0": _torchvision("efficientnet_b0"),
    "shufflenet_v2": _torchvision("shufflenet_v2_x1_0"),
    "squeezenet": _torchvision("squeezenet1_1"),
    "convnext_tiny": _torchvision("convnext_tiny", layer_scale=0.1),
    "inception_v3": _timm("inception_v3"),
    "resnetv2_50": _timm("resnetv2_50"),
    "seresnet50": _timm("seresnet50"),
    "res2net50_26w_4s": _timm("res2net50_26w_4s"),
    "skresnet18": _timm("skresnet18"),
}
KINDS = {
    "mlp": Recipe(architectures.mlp, _noise(64)),
    "segnet": Recipe(architectures.SegNet),
    "upscaler": Recipe(architectures.Upscaler, functools.partial(samples.crops, size=96)),
    "unet_3d": Recipe(architectures.UNet3d, _noise(1, 48, 48, 48)),
    "depthwise_3d": Recipe(architectures.depthwise_3d, _noise(32, 32, 32, 32)),
    "whisper_encoder": _encoder("openai/whisper-tiny", samples.spectrograms, "encoder"),
    "minilm": _text_encoder("sentence-transformers/all-MiniLM-L6-v2", 64, batch=16),
    "bert_512": _text_encoder("google-bert/bert-base-uncased", 512),
    "swin_t": Recipe(_torchvision("swin_t").build, transformer=True),
}
ENCODERS = {
    "dinov2": _encoder("facebook/dinov2-small", samples.photographs),
    "roberta": _text_encoder("FacebookAI/roberta-base", 256),
    "mpnet": _text_encoder("sentence-transformers/all-mpnet-base-v2", 128, batch=4),
}
THIRD_PARTY = {
    "swin_unetr": Recipe(_swin_unetr, _noise(1, 64, 64, 64)),
    "nafnet": Recipe(_nafnet),
    "raft": Recipe(_raft, samples.frame_pairs),
    "vae_decoder": Recipe(_vae_decoder, _noise(4, 64, 64)),
    "yolo11n": Recipe(_yolo),
}
"""These need the `libraries` extra."""
GROUPS = {
    "main": MAIN,
    "kinds": KINDS,
    "encoders": ENCODERS,
    "families": FAMILIES,
    "third-party": THIRD_PARTY,
}
RECIPES = {name: recipe for group in GROUPS.values() for name, recipe in group.items()}


class Workload:
    """A model and its inputs. They are built once and then read from `folder`, as are the engines' files."""

    def __init__(self, name: str, cache: Path, data: Path | None = None) -> None:
        self.name, self.recipe, self._data = name, RECIPES[name], data
        self.folder = cache / (name if data is None else f"{name}-own-data")
        self.folder.mkdir(parents=True, exist_ok=True)

    def cached(self, file_name: str, write: Callable[[Path], object]) -> Path:
        """The path of a file, which `write` makes the first time."""
        path = self.folder / file_name
        if not path.exists():
            partial = path.with_stem(f"{path.stem}.partial")
            write(partial)
            partial.rename(path)
        return path

    def model(self) -> nn.Module:
        """A fresh copy of the float model."""
        return torch.load(
            self.cached("float.pt", lambda path: torch.save(self._build(), path)), weights_only=False
        )

    def calibration(self) -> list[Inputs]:
        return [tuple(x[i : i + 1] for x in self._samples) for i in range(CALIBRATION_SAMPLES)]

    def inputs(self, batch: int) -> Inputs:
        """Samples that calibration has not seen."""
        chosen = CALIBRATION_SAMPLES + torch.arange(batch) % LARGEST_BATCH
        return tuple(x[chosen] for x in self._samples)

    @torch.no_grad()
    def expected(self, batch: int) -> torch.Tensor:
        def write(path: Path) -> None:
            torch.save(self.model()(*self.inputs(batch)), path)

        return torch.load(self.cached(f"float-output-{batch}.pt", write))

    @property
    @torch.no_grad()
    def macs(self) -> int:
        """Multiply-adds of the convs and linears, for one sample."""

        def write(path: Path) -> None:
            with FlopCounterMode(display=False) as counter:
                self.model()(*self.inputs(1))
            path.write_text(str(counter.get_total_flops() // 2))

        return int(self.cached("macs.txt", write).read_text())

    @functools.cached_property
    def _samples(self) -> Inputs:
        count = CALIBRATION_SAMPLES + LARGEST_BATCH
        return torch.load(
            self.cached("inputs.pt", lambda path: torch.save(self.recipe.sample(count, self._data), path))
        )

    @torch.no_grad()
    def _build(self) -> nn.Module:
        torch.manual_seed(0)
        model = self.recipe.build().eval().requires_grad_(False)
        norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]
        if norms and not self.recipe.pretrained:
            # Random weights give sane ranges once batch norm has seen real inputs.
            for norm in norms:
                norm.train().momentum = 1.0
            model(*(x[:CALIBRATION_SAMPLES] for x in self._samples))
        return model.eval()
