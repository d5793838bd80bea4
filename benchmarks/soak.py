"""Checks that are too long or too large for the test suite: flat memory, and tensors above 2 GiB.

python -m benchmarks.soak
"""

import argparse
import gc
import resource
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import fxquant


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def small_model(width: int = 32) -> nn.Module:
    first = (nn.Conv2d(3, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU())
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    return nn.Sequential(*first, nn.Conv2d(width, width, 3, 1, 1), nn.SiLU(), *head).eval()


def report_growth(title: str, action: Callable[[int], object], count: int) -> None:
    """Resident memory after each fifth of the run. The first fifth fills the bounded caches."""
    readings = []
    for index in range(1, count + 1):
        action(index)
        if index % (count // 5) == 0:
            readings.append(f"{resident_megabytes():.1f}")
    print(f"{count:,} {title}: {', '.join(readings)} MB", flush=True)


def calls() -> None:
    inputs = [torch.randn(1, 3, 8 + size % 20, 8 + size // 20) for size in range(400)]
    model = fxquant.quantize(small_model(), inputs[:4], progress=False)
    report_growth("calls at 400 sizes", lambda index: model(inputs[index % len(inputs)]), 100_000)


def conversions() -> None:
    x = torch.randn(2, 3, 16, 16)
    report_growth("conversions", lambda _: fxquant.quantize(small_model(256), [x], progress=False)(x), 200)


def huge_tensors() -> None:
    """The input, the uint8 value between the layers and the output each pass 2 GiB."""
    model = nn.Sequential(nn.Conv2d(8, 32, 1), nn.ReLU(), nn.Conv2d(32, 8, 3, padding=1)).eval()
    strip = torch.randn(1, 8, 16, 8400)
    quantized = fxquant.quantize(model, [strip], backend="native", progress=False)
    x = strip.repeat(1, 1, 525, 1)
    y = quantized(x)
    is_right = torch.equal(y[:, :, -15:], quantized(strip)[:, :, 1:]) and torch.equal(
        y[:, :, 16:32], y[:, :, -32:-16]
    )
    print(
        f"{x.nbytes / 2**30:.2f} GiB in and out: {'equal to' if is_right else 'DIFFERENT FROM'} a small call"
    )


CHECKS = {"calls": calls, "conversions": conversions, "huge": huge_tensors}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    for name in parser.parse_args().checks:
        CHECKS[name]()
