"""What a call whose input holds NaN costs, against float torch on the same input.

python -m benchmarks.nan [--models unet ...] [--modes auto ...] [--cpu-time]

Memory is how far the process grows during its first call at that size. Linux only.
"""

import argparse
import functools
import math
import time
from collections.abc import Callable

import torch
from torch import nn

import fxquant
from benchmarks import architectures, machine, timing
from benchmarks.models import MAIN


def _plain() -> nn.Module:
    first, second, third = (nn.Conv2d(a, b, 3, padding=1) for a, b in ((3, 64), (64, 64), (64, 3)))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)


def _encoder() -> nn.Module:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True), 4)


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], tuple[int, ...]]] = {
    "plain": (_plain, (2, 3, 64, 64), (1, 3, 512, 512)),
    "unet": (architectures.UNet, (2, 3, 64, 64), (1, 3, 512, 512)),
    "resnet18": (MAIN["resnet18"].build, (2, 3, 224, 224), (1, 3, 224, 224)),
    "mobilenet_v3": (MAIN["mobilenet_v3"].build, (2, 3, 224, 224), (1, 3, 224, 224)),
    "encoder": (_encoder, (2, 32, 384), (1, 256, 384)),
}
"""Each model, the shape that it is calibrated on, and the shape that is measured."""


def _spoilt(shape: tuple[int, ...]) -> dict[str, torch.Tensor]:
    one, many, batch = torch.randn(shape), torch.randn(shape), torch.randn(4, *shape[1:])
    one.view(-1)[one.numel() // 2 + shape[-1] // 2] = math.nan
    many[torch.rand(shape) < 0.002] = math.nan
    batch[-1] = math.nan
    return {"one NaN": one, "many": many, "1 sample of 4": batch}


def _cpu_seconds(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    least = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.process_time()
            call()
            least[name] = min(least[name], time.process_time() - start)
    return least


@torch.no_grad()
def report(name: str, mode: str, measure: Callable[..., dict[str, float]], rounds: int) -> None:
    torch.manual_seed(0)
    build, small, large = MODELS[name]
    model, sample = build().eval(), torch.randn(small)
    prepared = fxquant.prepare_fx(model, fxquant.get_default_qconfig_mapping(mode=mode), (sample,))
    prepared(sample)
    quantized = fxquant.convert_fx(prepared)
    quantized(sample), model(sample)
    for case, x in _spoilt(large).items():
        calls = {
            "NaN": functools.partial(quantized, x),
            "float": functools.partial(model, x),
            "clean": functools.partial(quantized, x.nan_to_num()),
        }
        memory = [machine.growth_megabytes(calls[kind]) for kind in ("NaN", "float")]
        as_float = torch.equal(quantized(x).isnan(), model(x).isnan())
        seconds = measure(calls, rounds)
        print(
            f"| {name} | {mode} | {case} | {1e3 * seconds['float']:.1f} | {seconds['NaN'] / seconds['float']:.2f} "
            f"| {seconds['clean'] / seconds['float']:.2f} | {memory[0]:.0f} | {memory[1]:.0f} "
            f"| {'yes' if as_float else 'NO'} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--modes", nargs="+", choices=("auto", "static", "dynamic", "weight_only"), default=["auto"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, for a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
    print(
        "| Model | Mode | Input | Float, ms | With NaN / float | Clean / float | MB | Float MB | Same NaN |"
    )
    print("|---" * 9 + "|")
    for name in options.models:
        for mode in options.modes:
            report(name, mode, _cpu_seconds if options.cpu_time else timing.interleaved, options.rounds)


if __name__ == "__main__":
    main()
