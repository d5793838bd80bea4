"""Sizes, errors and times of saved and exported models: `python -m benchmarks.shipping --help`."""

import argparse
import functools
import subprocess
import sys
import warnings
from pathlib import Path

import onnxruntime
import torch
from tabulate import tabulate

import fxquant
from benchmarks import engines, machine, timing
from benchmarks.models import LARGEST_BATCH, RECIPES, Workload
from benchmarks.speed import add_workload_options, sqnr

_IN_NEW_PROCESS = """
import sys, torch, fxquant
inputs, expected = torch.load(sys.argv[2])
sys.exit(not torch.equal(fxquant.load(sys.argv[1])(*inputs), expected))
"""


MODELS = ["resnet18", "resnet50", "mobilenet_v2", "efficientnet_lite0", "mobilenet_v3", "distilbert"]


def in_onnx_runtime(path: Path, threads: int) -> engines.Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return lambda *inputs: torch.from_numpy(
        session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})[0]
    )


def in_openvino(path: Path, threads: int) -> engines.Runner:
    import openvino

    request = (
        openvino.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": threads}).create_infer_request()
    )
    return lambda *inputs: torch.from_numpy(request.infer([x.numpy() for x in inputs], share_inputs=True)[0])


RUNTIMES = {"onnxruntime": in_onnx_runtime, "openvino": in_openvino}


def exported(workload: Workload, runtime: str) -> Path:
    return workload.folder / f"for-{runtime}.onnx"


def build(workload: Workload) -> None:
    model, inputs = engines.load("fxquant", workload, 1, 1), workload.inputs(LARGEST_BATCH)
    fxquant.save(model, workload.folder / "saved.fxq")
    torch.save((inputs, model(*inputs)), workload.folder / "saved-run.pt")
    for runtime in RUNTIMES:
        fxquant.export_onnx(model, workload.inputs(1), exported(workload, runtime), runtime=runtime)


def saved_row(workload: Workload) -> dict[str, str]:
    saved, run = workload.folder / "saved.fxq", workload.folder / "saved-run.pt"
    float_file = workload.cached(
        "float-state.pt", lambda path: torch.save(workload.model().state_dict(), path)
    )
    reloaded = subprocess.run([sys.executable, "-c", _IN_NEW_PROCESS, saved, run], check=False)
    return {
        "model": workload.name,
        "saved / float": f"{saved.stat().st_size / float_file.stat().st_size:.1%}",
        "equal after load": "no" if reloaded.returncode else "yes",
    }


def onnx_row(workload: Workload, threads: int, rounds: int) -> dict[str, str]:
    """At batch 1. The runtimes' own models have fixed sizes; ours have free ones, and no setting but the threads."""
    expected, inputs = workload.expected(LARGEST_BATCH), workload.inputs(LARGEST_BATCH)
    samples = list(zip(*(x.split(1) for x in inputs), strict=True))
    row = {
        "model": workload.name,
        "fxquant": f"{sqnr(expected, torch.load(workload.folder / 'saved-run.pt')[1]):.1f} dB",
    }
    for runtime, load in RUNTIMES.items():
        runners = {
            "own": engines.load(runtime, workload, 1, threads),
            "ours": load(exported(workload, runtime), threads),
        }
        times = timing.interleaved(
            {name: functools.partial(run, *samples[0]) for name, run in runners.items()}, rounds
        )
        for name, run in runners.items():
            quality = sqnr(expected, torch.cat([run(*sample) for sample in samples]))
            row[f"{runtime}, {name}"] = f"{1e3 * times[name]:.1f} ms, {quality:.1f} dB"
        row[f"{runtime}, time"] = f"{times['ours'] / times['own']:.2f}x"
    return row


def main() -> None:
    stages = ["build", "saved", "onnx"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=RECIPES)
    parser.add_argument("--stages", nargs="+", default=stages, choices=stages)
    parser.add_argument("--rounds", type=int, default=9)
    add_workload_options(parser)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module=r"(?!fxquant)")
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)

    workloads = [Workload(name, options.cache, options.data) for name in options.models]
    print(", ".join(f"{key} {value}" for key, value in machine.describe().items()))
    for workload in workloads if "build" in options.stages else ():
        build(workload)
    if "saved" in options.stages:
        print("\n" + tabulate(list(map(saved_row, workloads)), "keys", "github"))
    if "onnx" in options.stages:
        rows = [onnx_row(workload, options.threads, options.rounds) for workload in workloads]
        print("\n" + tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main()
