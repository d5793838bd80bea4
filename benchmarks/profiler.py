"""Checks `fxquant.profile` against a stopwatch: python -m benchmarks.profiler

For each model, the self times must add up to within 10 % of a plain call that is timed here, and a layer
that was made slow on purpose must come first.
"""

import argparse
import statistics
import sys
import time

import torch
import torchvision
from tabulate import tabulate
from torch import nn

import fxquant
from benchmarks import architectures, machine
from benchmarks.timing import seconds

TOLERANCE = 0.10


class Pause(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.005)
        return x


def cases() -> dict[str, tuple[nn.Module, str | None]]:
    """Each model, with the name of its planted layer."""
    torch.manual_seed(0)
    batches = [torch.randn(1, 3, 224, 224)]
    wide, paused, resnet = (torchvision.models.resnet18().eval() for _ in range(3))
    wide.layer2[1].conv1 = nn.Conv2d(128, 128, 11, padding=5)
    paused.layer3[0].relu = nn.Sequential(nn.ReLU(), Pause())
    in_float = fxquant.get_default_qconfig_mapping().set_module_name("layer3.1.conv2", None)

    def int8(model: nn.Module, mapping: object = None) -> nn.Module:
        return fxquant.quantize(model.eval(), batches, mapping, progress=False)

    return {
        "resnet18": (int8(resnet), None),
        "mobilenet_v2": (int8(torchvision.models.mobilenet_v2()), None),
        "unet": (int8(architectures.UNet()), None),
        "resnet18, an 11 x 11 conv inside the region": (int8(wide), "layer2.1.conv1"),
        "resnet18, one conv left in float": (int8(resnet, in_float), "layer3.1.conv2"),
        "float resnet18, a layer that sleeps": (paused, "layer3.0.relu.1"),
    }


def measure(model: nn.Module, rounds: int) -> tuple[float, float, str]:
    """A plain call in ms, the median ratio of the self times to it, and the slowest layer."""
    x, walls, ratios, slowest = torch.randn(1, 3, 224, 224), [], [], []
    for _ in range(rounds):
        result = fxquant.profile(model, x, repeats=5)
        with torch.no_grad():
            walls.append(1000 * statistics.median(seconds(lambda: model(x)) for _ in range(7)))
        ratios.append(sum(row.self_ms for row in result.rows) / walls[-1])
        slowest.append(result.rows[0].name)
    return statistics.median(walls), statistics.median(ratios), statistics.mode(slowest)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = []
    for name, (model, planted) in cases().items():
        wall, ratio, slowest = measure(model, options.rounds)
        passes = abs(ratio - 1) <= TOLERANCE and planted in (None, slowest)
        rows.append((name, wall, ratio, planted, slowest, "ok" if passes else "MISS"))
    print(f"{machine.describe()['cpu']}, {options.threads} threads")
    print(
        tabulate(
            rows, ("model", "call, ms", "self times / call", "planted", "ranked first", ""), floatfmt=".2f"
        )
    )
    return int(any(row[-1] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
