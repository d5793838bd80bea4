"""`prepare` and `convert` against `quantize`, on models that both take; and the memory of `quantize_dynamic`.

python -m benchmarks.routes DATA_FOLDER [--rounds 15]
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fxquant
from benchmarks import machine, samples, timing
from benchmarks.models import MAIN
from fxquant.debug.parts import stored_bytes


def _minilm() -> nn.Module:
    from transformers import AutoModel

    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


SAMPLES = 256
"""An eighth of them calibrate."""
MODELS = {
    "resnet50": (MAIN["resnet50"].build, samples.photographs),
    "minilm": (_minilm, samples.sentences),
    "distilbert": (MAIN["distilbert"].build, samples.sentences),
}


def compare_routes(name: str, data: Path, rounds: int) -> None:
    model, inputs = MODELS[name][0]().eval(), MODELS[name][1](SAMPLES, data)
    batches = [tuple(x[start : start + 8] for x in inputs) for start in range(0, SAMPLES, 8)]
    prepared = fxquant.prepare(model)
    for batch in batches[::8]:
        prepared(*batch)
    routes = {
        "quantize": fxquant.quantize(model, batches[::8], to_inputs=tuple, progress=False),
        "kept": fxquant.convert(prepared),
    }

    def answers(each: Any) -> torch.Tensor:
        outputs = (each(*batch) for index, batch in enumerate(batches) if index % 8)
        return torch.cat([getattr(output, "last_hidden_state", output) for output in outputs])

    expected, one = answers(model), [x[-1:] for x in inputs]
    decibels = {
        key: 20 * (expected.norm() / (expected - answers(each)).norm()).log10()
        for key, each in routes.items()
    }
    times = timing.interleaved({key: functools.partial(each, *one) for key, each in routes.items()}, rounds)
    for key in routes:
        ratio = times[key] / times["quantize"]
        print(f"{name:11}{key:9}{decibels[key]:5.1f} dB {1000 * times[key]:7.2f} ms  {ratio:.3f}", flush=True)


def peak_of_quantize_dynamic() -> None:
    from transformers import AutoModelForCausalLM

    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=dtype)
        for parameter in model.parameters():
            parameter.data = (
                parameter.data.clone()
            )  # so that all of it is in memory, and none in a mapped file
        size = stored_bytes(model) / 2**20
        growth = machine.growth_megabytes(functools.partial(fxquant.quantize_dynamic, model, inplace=True))
        print(f"GPT-2 in {dtype}: {size:.0f} MB, and {growth / size:.0%} more at the peak")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with imagenet/ and sst2_dev.tsv")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(machine.describe())
    peak_of_quantize_dynamic()
    for name in MODELS:
        compare_routes(name, options.data, options.rounds)


if __name__ == "__main__":
    main()
