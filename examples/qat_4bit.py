"""Win back, by training, the quality that 4-bit weights cost the demo's denoiser.

python examples/qat_4bit.py
"""

import argparse

import torch
from denoise_demo import TEST_PHOTO, TRAINING_PHOTOS, add_noise, photograph, psnr, random_patches, train
from tabulate import tabulate
from torch import nn
from tqdm import trange

import fxquant


def train_quantized(model: nn.Module, photos: list[torch.Tensor], bits: int, steps: int) -> nn.Module:
    mapping = fxquant.get_default_qat_qconfig_mapping(weight_bits=bits)
    prepared = fxquant.prepare_qat_fx(model, mapping, (random_patches(photos, 2, 32),)).train()
    optimizer = torch.optim.Adam(prepared.parameters(), 3e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in trange(steps, desc="Training with rounding"):
        if step == steps // 3:  # from here on the weights adapt to exactly what will be deployed
            prepared.apply(fxquant.freeze_bn_stats).apply(fxquant.disable_observer)
        clean = random_patches(photos, 12, 32)
        optimizer.zero_grad()
        nn.functional.l1_loss(prepared(add_noise(clean)), clean).backward()
        optimizer.step()
        schedule.step()
    return fxquant.convert_fx(prepared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, default=4, help="bits per weight (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=600, help="float training steps (default: %(default)s)")
    options = parser.parse_args()

    torch.manual_seed(0)
    photos = [photograph(name) for name in TRAINING_PHOTOS]
    model = train(photos, options.steps)
    batches = [add_noise(random_patches(photos, 8, 96)) for _ in range(8)]
    mapping = fxquant.get_default_qconfig_mapping(weight_bits=options.bits)
    models = {
        "float": model,
        f"{options.bits}-bit weights, calibrated": fxquant.quantize(model, batches, mapping),
        f"{options.bits}-bit weights, trained": train_quantized(
            model, photos, options.bits, options.steps // 4
        ),
    }

    clean = photograph(TEST_PHOTO)[None]
    noisy = add_noise(clean)
    with torch.no_grad():
        rows = [(name, psnr(each(noisy), clean)) for name, each in models.items()]
    print(tabulate(rows, ["", "PSNR on an unseen photograph, dB"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
