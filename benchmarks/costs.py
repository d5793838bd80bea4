"""What quantizing costs besides the steady call: `python -m benchmarks.costs --help`."""

import argparse
import ctypes
import gc
import multiprocessing
import re
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fxquant
from benchmarks import engines, timing
from benchmarks.models import RECIPES, Workload
from benchmarks.speed import add_workload_options


def start_up(workload: Workload) -> str:
    """`convert_fx` and the first call, in a process that has generated no code yet."""
    inputs = workload.inputs(1)
    prepared = fxquant.prepare_fx(workload.model(), None, inputs)
    fxquant.calibrate(prepared, workload.calibration())
    converted: list[nn.Module] = []
    convert = timing.seconds(lambda: converted.append(fxquant.convert_fx(prepared)))
    first = timing.seconds(lambda: converted[0](*inputs))
    return f"convert_fx {convert:.2f} s + first call {first:.2f} s = {convert + first:.2f} s"


def preparation(workload: Workload) -> str:
    """Each stage of `quantize` and the first call, in a process that has captured nothing yet."""
    model, inputs, batches = workload.model(), workload.inputs(1), list(workload.calibration())
    stages: dict[str, Callable[[Any], Any]] = {
        "prepare_fx": lambda model: fxquant.prepare_fx(model, None, inputs),
        f"calibrate on {len(batches)} batches": partial(fxquant.calibrate, batches=batches, progress=False),
        "convert_fx": fxquant.convert_fx,
        "first call": lambda converted: converted(*inputs),
    }
    reports = []
    for name, stage in stages.items():
        start = time.perf_counter()
        model = stage(model)
        reports.append(f"{name} {time.perf_counter() - start:.1f} s")
    return ", ".join(reports)


def new_sizes(workload: Workload) -> str:
    """Two passes over 200 sizes. The smaller the images, the more their planning weighs."""
    model = engines.load("fxquant", workload, 1, torch.get_num_threads())
    model(*workload.inputs(1))
    reports = []
    for least in (64, 160):
        images = [
            torch.randn(1, 3, least + 8 * (index // 20), least + 4 * (index % 20)) for index in range(200)
        ]
        first, second = (timing.seconds(partial(list, map(model, images))) for _ in range(2))
        reports.append(
            f"{least} to {least + 76} pixels {first:.2f} s, then {second:.2f} s ({first / second:.2f}x)"
        )
    return "; ".join(reports)


def calibration(workload: Workload) -> str:
    model, inputs = workload.model(), workload.inputs(8)
    prepared = fxquant.prepare_fx(model, None, inputs)
    prepared(*inputs)
    times = timing.interleaved({"float": lambda: model(*inputs), "prepared": lambda: prepared(*inputs)}, 5)
    return f"batch of 8: {times['prepared']:.2f} s, {times['prepared'] / times['float']:.2f}x a float forward"


def _resident_megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def _forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _memory(workload: Workload, engine: str) -> str:
    """Peak resident memory above that of the imports, through loading a model and calling it. Linux only."""
    workload.inputs(1)
    workload.model()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    _forget_peak()
    before = _resident_megabytes("VmRSS")
    model = (
        workload.model() if engine == "float" else engines.load(engine, workload, 1, torch.get_num_threads())
    )
    stored = sum(tensor.nbytes for tensor in model.state_dict().values()) / 2**20
    reports = [f"state {stored:.0f} MiB"]
    for label, batch in (("load and first call", 1), ("later calls", 1), ("batch 16", 16)):
        model(*workload.inputs(batch))
        reports.append(f"{label} {_resident_megabytes('VmHWM') - before:.0f} MiB")
        _forget_peak()
    return ", ".join(reports)


def float_memory(workload: Workload) -> str:
    return _memory(workload, "float")


def int8_memory(workload: Workload) -> str:
    return _memory(workload, "fxquant")


def _prepare_and_convert(prepare: Callable, convert: Callable, mapping: object, blocks: int) -> float:
    layers = (
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(blocks)
    )
    model, x, prepared = nn.Sequential(*layers).eval(), torch.randn(1, 8, 8, 8), []
    seconds = timing.seconds(lambda: prepared.append(prepare(model, mapping, (x,))))
    prepared[0](x)
    return seconds + timing.seconds(lambda: convert(prepared[0]))


def scaling(_: Workload) -> str:
    """`prepare_fx` and `convert_fx` of a chain of conv, batch norm and ReLU blocks."""
    _, small, large = (
        _prepare_and_convert(fxquant.prepare_fx, fxquant.convert_fx, None, n) for n in (5, 100, 1000)
    )
    return f"100 blocks {small:.2f} s, 1,000 blocks {large:.2f} s: {large / small:.1f}x"


def torch_ao_scaling(_: Workload) -> str:
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    mapping = get_default_qconfig_mapping("x86")
    return f"1,000 blocks {_prepare_and_convert(quantize_fx.prepare_fx, quantize_fx.convert_fx, mapping, 1000):.1f} s"


MEASURES = {
    measure.__name__: measure
    for measure in (
        start_up,
        preparation,
        new_sizes,
        calibration,
        float_memory,
        int8_memory,
        scaling,
        torch_ao_scaling,
    )
}


def _run(name: str, options: argparse.Namespace) -> str:
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    with torch.no_grad():
        return MEASURES[name](Workload(options.model, options.cache, options.data))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measures", nargs="+", default=list(MEASURES), choices=list(MEASURES))
    parser.add_argument("--model", default="resnet50", choices=list(RECIPES))
    add_workload_options(parser)
    options = parser.parse_args()
    if {"new_sizes", "int8_memory"} & set(options.measures):
        # Converting now keeps it out of these measures, each of which gets a fresh process.
        engines.load("fxquant", Workload(options.model, options.cache, options.data), 1, options.threads)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in options.measures:
            print(f"{name}: {pool.submit(_run, name, options).result()}", flush=True)


if __name__ == "__main__":
    main()
