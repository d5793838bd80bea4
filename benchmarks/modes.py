"""Single layers in float and in each mode, from float input to float output: `python -m benchmarks.modes`."""

import argparse
import functools

import torch
from tabulate import tabulate
from torch import nn

import fxquant
from benchmarks import timing

MODES = ("weight_only", "dynamic", "int16")


def layers() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    return {
        "Linear, 768 to 3,072, 128 rows": (nn.Linear(768, 3072), (128, 768)),
        "Linear, 768 to 3,072, 1 row": (nn.Linear(768, 3072), (1, 768)),
        "Linear, 64 to 64, 4,096 rows": (nn.Linear(64, 64), (4096, 64)),
        "Conv 3 x 3, 64 channels, 56 x 56": (nn.Conv2d(64, 64, 3, padding=1), (1, 64, 56, 56)),
        "Conv 1 x 1, 256 to 64, 56 x 56": (nn.Conv2d(256, 64, 1), (1, 256, 56, 56)),
        "Conv 7 x 7, 3 to 64, 224 x 224": (nn.Conv2d(3, 64, 7, 2, 3), (1, 3, 224, 224)),
        "Depthwise 3 x 3, 144 channels, 56 x 56": (
            nn.Conv2d(144, 144, 3, 1, 1, groups=144),
            (1, 144, 56, 56),
        ),
        "Transposed 4 x 4, 128 to 64, 28 x 28": (nn.ConvTranspose2d(128, 64, 4, 2, 1), (1, 128, 28, 28)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    rows = []
    for name, (layer, shape) in layers().items():
        model, x = nn.Sequential(layer).eval(), torch.randn(shape)
        if x.dim() == 4:
            x = x.contiguous(memory_format=torch.channels_last)
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        models = {"float": model} | {
            mode: fxquant.quantize(model, [x], mode=mode, progress=False) for mode in MODES
        }
        calls = {mode: functools.partial(each, x) for mode, each in models.items()}
        seconds = timing.interleaved(calls, options.rounds)
        rows.append([name, *(1e3 * seconds[mode] for mode in models)])
    print(tabulate(rows, ["Time in ms", "float", *MODES], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
