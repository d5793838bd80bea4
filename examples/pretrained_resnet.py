"""Quantize a pretrained ImageNet model from timm, and compare it with float.

    python examples/pretrained_resnet.py [--images FOLDER] [--model resnet50.a1_in1k]

The weights are downloaded from Hugging Face. A quarter of the pictures calibrate the model, and the rest
test it. Without a folder, they are crops of the photographs that come with scikit-image.
"""

import argparse
import time
from pathlib import Path

import timm
import torch
from PIL import Image
from skimage import data
from torchvision.transforms import RandomResizedCrop

import fxquant


def load_pictures(folder: Path | None, limit: int) -> list[Image.Image]:
    if folder is None:
        photos = [Image.fromarray(get()) for get in (data.astronaut, data.chelsea, data.coffee, data.rocket)]
        crop = RandomResizedCrop(256, scale=(0.4, 1))
        return [crop(photo) for photo in photos for _ in range(16)]
    suffixes = (".jpg", ".jpeg", ".png", ".webp")
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in suffixes)
    if len(paths) < 2:
        raise SystemExit(f"{folder} needs at least two pictures, ending in one of {', '.join(suffixes)}.")
    return [Image.open(path).convert("RGB") for path in paths[:limit]]


def best_milliseconds(model: torch.nn.Module, image: torch.Tensor) -> float:
    times = []
    for _ in range(20):
        start = time.perf_counter()
        model(image)
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm name (default: %(default)s)")
    parser.add_argument("--images", type=Path, help="a folder of photographs")
    parser.add_argument("--limit", type=int, default=256, help="use at most this many (default: %(default)s)")
    options = parser.parse_args()

    torch.manual_seed(0)
    pictures = load_pictures(options.images, options.limit)
    model = timm.create_model(options.model, pretrained=True).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([preprocess(picture) for picture in pictures])
    calibrates = torch.arange(len(images)) % 4 == 0

    quantized = fxquant.quantize(model, images[calibrates].split(8))
    print(fxquant.summary(quantized))

    expected, actual = (
        torch.cat([each(batch) for batch in images[~calibrates].split(8)]) for each in (model, quantized)
    )
    sqnr = 10 * (expected.square().sum() / (actual - expected).square().sum()).log10()
    agreement = (actual.argmax(1) == expected.argmax(1)).float().mean()
    print(
        f"\nOn {len(expected)} pictures: logits {sqnr:.1f} dB from float, same top class in {agreement:.1%}"
    )
    float_time, int8_time = (best_milliseconds(each, images[:1]) for each in (model, quantized))
    print(f"One picture: float {float_time:.1f} ms, int8 {int8_time:.1f} ms ({float_time / int8_time:.1f}x)")


if __name__ == "__main__":
    main()
