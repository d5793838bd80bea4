"""Train a small U-Net to denoise photographs, quantize it, and compare it with float.

python examples/denoise_demo.py
"""

import argparse
import io
import statistics
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from skimage import data
from tabulate import tabulate
from torch import nn
from tqdm import trange

import fxquant

NOISE = 25 / 255
# These ship inside scikit-image's wheel. Its other photographs would be downloaded.
TRAINING_PHOTOS = ("chelsea", "coffee", "rocket", "immunohistochemistry")
TEST_PHOTO = "astronaut"


def conv_block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding="same", bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding="same", bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class Denoiser(nn.Module):
    """An ordinary float model, with nothing in it for quantization's sake."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(2)
        self.down1 = conv_block(3, width)
        self.down2 = conv_block(width, 2 * width)
        self.middle = conv_block(2 * width, 4 * width)
        self.up2 = nn.ConvTranspose2d(4 * width, 2 * width, 2, stride=2)
        self.join2 = conv_block(4 * width, 2 * width)
        self.up1 = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.join1 = conv_block(2 * width, width)
        self.noise = nn.Conv2d(width, 3, 1)
        nn.init.zeros_(self.noise.weight)  # starts as the identity, which trains faster

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        full = self.down1(image)
        half = self.down2(self.pool(full))
        quarter = self.middle(self.pool(half))
        half = self.join2(torch.cat([self.up2(quarter), half], 1))
        full = self.join1(torch.cat([self.up1(half), full], 1))
        return image - self.noise(full)


def photograph(name: str) -> torch.Tensor:
    return torch.from_numpy(getattr(data, name)()).permute(2, 0, 1).contiguous() / 255


def random_patches(photos: list[torch.Tensor], count: int, size: int) -> torch.Tensor:
    patches = []
    for index in torch.randint(len(photos), (count,)):
        photo = photos[index]
        top, left = (int(torch.randint(length - size, ())) for length in photo.shape[1:])
        # Shuffling the colours makes up for having so few photographs.
        patches.append(photo[torch.randperm(3), top : top + size, left : left + size])
    return torch.stack(patches)


def add_noise(images: torch.Tensor) -> torch.Tensor:
    return images + NOISE * torch.randn_like(images)


def train(photos: list[torch.Tensor], steps: int) -> nn.Module:
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps, pct_start=0.15)
    for _ in trange(steps, desc="Training"):
        clean = random_patches(photos, 12, 32)
        optimizer.zero_grad()
        nn.functional.l1_loss(model(add_noise(clean)), clean).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def psnr(image: torch.Tensor, clean: torch.Tensor) -> float:
    return float(-10 * (image.clamp(0, 1) - clean).square().mean().log10())


def kilobytes(model: nn.Module) -> float:
    buffer = io.BytesIO()
    torch.save(model.state_dict(), buffer)
    return buffer.tell() / 1000


def milliseconds(models: dict[str, nn.Module], image: torch.Tensor, rounds: int = 7) -> dict[str, float]:
    """Median times. The models take turns, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            start = time.perf_counter()
            model(image)
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def draw(images: dict[str, torch.Tensor], clean: torch.Tensor, path: Path) -> None:
    """Each image whole, above a close-up."""
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    columns = figure.subplots(2, len(images) + 1).T
    titled = {f"{name}: {psnr(image, clean):.2f} dB": image for name, image in images.items()}
    for (whole, detail), (title, image) in zip(columns, {"original": clean, **titled}.items(), strict=True):
        pixels = image[0].clamp(0, 1).permute(1, 2, 0).numpy()
        whole.set_title(title)
        for axes, part in ((whole, pixels), (detail, pixels[50:190, 155:295])):
            axes.imshow(part)
            axes.set_axis_off()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600, help="training steps (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the picture (default: out)")
    options = parser.parse_args()

    torch.manual_seed(0)
    photos = [photograph(name) for name in TRAINING_PHOTOS]
    model = train(photos, options.steps)
    batches = [add_noise(random_patches(photos, 8, 96)) for _ in range(8)]

    # Quantization is these three calls.
    prepared = fxquant.prepare_fx(model, fxquant.get_default_qconfig_mapping(), (batches[0],))
    fxquant.calibrate(prepared, batches)
    quantized = fxquant.convert_fx(prepared)
    print(f"\n{fxquant.summary(quantized)}\n")

    clean = photograph(TEST_PHOTO)[None]
    noisy = add_noise(clean)
    models = {"float": model, "int8": quantized}
    with torch.no_grad():
        outputs = {name: each(noisy) for name, each in models.items()}
        times = milliseconds(models, noisy)
    rows = [["noisy input", psnr(noisy, clean)]]
    rows += [[name, psnr(outputs[name], clean), kilobytes(models[name]), times[name]] for name in models]
    print(tabulate(rows, ["", "PSNR, dB", "size, kB", "time, ms"], floatfmt=("", ".2f", ".0f", ".1f")))
    speedup, shrink = times["float"] / times["int8"], kilobytes(model) / kilobytes(quantized)
    print(f"\nint8 is {speedup:.1f}x as fast and {shrink:.1f}x as small.")
    print(f"Measured on an unseen 512 x 512 photograph, on {torch.get_num_threads()} threads.")

    options.out.mkdir(parents=True, exist_ok=True)
    draw({"noisy": noisy, **outputs}, clean, options.out / "denoise.png")
    print(f"Before and after: {options.out / 'denoise.png'}")


if __name__ == "__main__":
    main()
