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


MAIN = {
    "resnet18": _timm("resnet18.a1_in1k", pretrained=True),
    "resnet50": _timm("resnet50.a1_in1k", pretrained=True),
    "mobilenet_v2": _torchvision("mobilenet_v2"),
    "efficientnet_lite0": _timm("efficientnet_lite0"),
    "mobilenet_v3": _torchvision("mobilenet_v3_large"),
    "unet": Recipe(architectures.UNet),
    "decoder": Recipe(architectures.decoder, lambda count, _: samples.noise(count, (512, 8, 8))),
    "vocoder": Recipe(architectures.Vocoder, lambda count, _: samples.noise(count, (80, 128))),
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
RECIPES = MAIN | FAMILIES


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

    def expected(self, batch: int) -> torch.Tensor:
        return self._float_run["output"][torch.arange(batch) % LARGEST_BATCH]

    @property
    def macs(self) -> int:
        """Multiply-adds of the convs and linears, for one sample."""
        return self._float_run["macs"]

    @functools.cached_property
    def _samples(self) -> Inputs:
        count = CALIBRATION_SAMPLES + LARGEST_BATCH
        return torch.load(
            self.cached("inputs.pt", lambda path: torch.save(self.recipe.sample(count, self._data), path))
        )

    @functools.cached_property
    def _float_run(self) -> dict:
        @torch.no_grad()
        def write(path: Path) -> None:
            model = self.model()
            with FlopCounterMode(display=False) as counter:
                model(*self.inputs(1))
            torch.save(
                {"output": model(*self.inputs(LARGEST_BATCH)), "macs": counter.get_total_flops() // 2}, path
            )

        return torch.load(self.cached("float-run.pt", write))

    @torch.no_grad()
    def _build(self) -> nn.Module:
        torch.manual_seed(0)
        model = self.recipe.build().eval().requires_grad_(False)
        if not self.recipe.pretrained:
            # Random weights give sane ranges once batch norm has seen real inputs.
            for module in model.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    module.train().momentum = 1.0
            model(*(x[:CALIBRATION_SAMPLES] for x in self._samples))
        return model.eval()
