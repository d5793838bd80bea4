"""Models that keep their class, inside their libraries: quality, speed, and the time of the first call.

python -m benchmarks.libraries DATA_FOLDER [--jobs t5 yolo ...] [--rounds 5] [--summary]

It needs the extra `libraries`, and the program espeak-ng. torch.ao's entry is its `quantize_dynamic`, the one call
of its that takes these models unchanged.
"""

import argparse
import copy
import difflib
import functools
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch.ao.quantization import quantize_dynamic

import fxquant
from benchmarks import machine, timing
from benchmarks.jobs import JOBS, Job

COLUMNS = ("job", "int8", "quality", "torch.ao's", "float ms", "vs float", "vs torch.ao", "first call s")


def quality(expected: list[Any], actual: list[Any]) -> str:
    pairs = list(zip(expected, actual, strict=True))
    if isinstance(expected[0], list):
        matchers = (
            difflib.SequenceMatcher(None, list(map(str, a)), list(map(str, b)), False) for a, b in pairs
        )
        matched = sum(block.size for matcher in matchers for block in matcher.get_matching_blocks())
        return f"{matched / sum(max(map(len, pair)) for pair in pairs):.1%}"
    noise = sum(float((a[: len(b)] - b[: len(a)]).square().sum()) for a, b in pairs)
    return (
        f"{10 * math.log10(sum(float(a.square().sum()) for a in expected) / noise):.1f} dB"
        if noise
        else "float"
    )


def measure(job: Job, rounds: int, shows_summary: bool) -> list[Any]:
    calibration, evaluation = job.inputs[: len(job.inputs) // 2], job.inputs[len(job.inputs) // 2 :]
    prepared = fxquant.prepare(job.model)
    for _ in map(job.entry(prepared), calibration):
        pass
    int8 = fxquant.convert(prepared, inplace=True)
    calls = {"float": job.entry(job.model), "int8": job.entry(int8)}
    first = timing.seconds(lambda: calls["int8"](evaluation[0]))
    try:
        theirs = job.entry(quantize_dynamic(copy.deepcopy(job.model), inplace=True))
        theirs(evaluation[0])
        calls["torch.ao"] = theirs
    except (AttributeError, RuntimeError, TypeError) as error:
        print(f"torch.ao fails: {error}")
    outcomes = {name: [job.outcome(call(x)) for x in evaluation] for name, call in calls.items()}
    times = timing.interleaved(
        {name: functools.partial(calls[name], evaluation[-1]) for name in calls}, rounds
    )
    summary, has_peer = fxquant.summary(int8), "torch.ao" in calls
    if shows_summary:
        print(summary)
    return [
        f"{summary.int8_share:.0%}",
        quality(outcomes["float"], outcomes["int8"]),
        quality(outcomes["float"], outcomes["torch.ao"]) if has_peer else "fails",
        f"{1000 * times['float']:.0f}",
        f"{times['float'] / times['int8']:.2f}x",
        f"{times['torch.ao'] / times['int8']:.2f}x" if has_peer else "",
        f"{first:.1f}",
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with imagenet/ and sst2_dev.tsv")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--summary", action="store_true", help="also print what is fused")
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name in options.jobs:
        torch.manual_seed(0)
        rows.append([name, *measure(JOBS[name](options.data), options.rounds, options.summary)])
        print(*rows[-1], sep="  ", flush=True)
    print(machine.describe(), tabulate(rows, COLUMNS, "github", disable_numparse=True), sep="\n")


if __name__ == "__main__":
    main()
