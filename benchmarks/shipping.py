"""Sizes, errors and times of saved and exported models: `python -m benchmarks.shipping --help`."""

import argparse
import functools
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import onnx
import onnxruntime
import torch
from tabulate import tabulate

import fxquant
from benchmarks import engines, machine, timing
from benchmarks.models import LARGEST_BATCH, RECIPES, Workload
from benchmarks.samples import Inputs
from benchmarks.speed import add_workload_options, sqnr

_IN_NEW_PROCESS = """
import sys, torch, fxquant
inputs, expected = torch.load(sys.argv[2])
sys.exit(not torch.equal(fxquant.load(sys.argv[1])(*inputs), expected))
"""


def paths(workload: Workload) -> dict[str, Path]:
    names = {"saved": "saved.fxq", "plain": "plain.onnx", "integer": "integer.onnx", "run": "saved-run.pt"}
    return {role: workload.folder / name for role, name in names.items()}


def build(workload: Workload) -> None:
    files, batches = paths(workload), workload.calibration()
    model = fxquant.quantize(workload.model(), batches, to_inputs=lambda batch: batch, progress=False)
    fxquant.save(model, files["saved"])
    inputs = workload.inputs(LARGEST_BATCH)
    torch.save((inputs, model(*inputs)), files["run"])
    fxquant.export_onnx(model, batches[0], files["plain"])
    if not workload.recipe.transformer:
        fxquant.export_onnx(model, batches[0], files["integer"], quantize_outputs=True, calibration=batches)


def in_onnx_runtime(path: Path, threads: int, exact: bool) -> Callable[..., torch.Tensor]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return lambda *inputs: torch.from_numpy(
        session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})[0]
    )


def in_openvino(path: Path, inputs: Inputs, threads: int) -> torch.Tensor:
    import openvino

    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    return torch.from_numpy(
        openvino.Core().compile_model(path, "CPU", options)([x.numpy() for x in inputs])[0]
    )


def accuracy_row(workload: Workload, threads: int) -> dict[str, str]:
    files, expected = paths(workload), workload.expected(LARGEST_BATCH)
    inputs, own = torch.load(files["run"])
    float_file = workload.cached(
        "float-state.pt", lambda path: torch.save(workload.model().state_dict(), path)
    )
    reloaded = subprocess.run(
        [sys.executable, "-c", _IN_NEW_PROCESS, files["saved"], files["run"]], check=False
    )
    outputs = {"fxquant": own}
    for role in ("plain",) if workload.recipe.transformer else ("plain", "integer"):
        onnx.checker.check_model(files[role], full_check=True)
        outputs[f"ORT {role}"] = in_onnx_runtime(files[role], threads, exact=role == "integer")(*inputs)
    outputs["ORT's own"] = engines.load("onnxruntime", workload, LARGEST_BATCH, threads)(*inputs)
    if not workload.recipe.transformer:
        outputs["ORT integer, saturating"] = in_onnx_runtime(files["integer"], threads, exact=False)(*inputs)
    outputs["OpenVINO plain"] = in_openvino(files["plain"], inputs, threads)
    return {
        "model": workload.name,
        "saved / float": f"{files['saved'].stat().st_size / float_file.stat().st_size:.1%}",
        "equal after load": "no" if reloaded.returncode else "yes",
    } | {name: f"{sqnr(expected, y):.1f} dB" for name, y in outputs.items()}


def speed_row(workload: Workload, threads: int, rounds: int) -> dict[str, str]:
    """All in ONNX Runtime with its default kernels, at batch 1."""
    files = paths(workload)
    roles = ("plain",) if workload.recipe.transformer else ("plain", "integer")
    runners = {"ORT's own": engines.load("onnxruntime", workload, 1, threads)}
    runners |= {role: in_onnx_runtime(files[role], threads, exact=False) for role in roles}
    calls = {name: functools.partial(runner, *workload.inputs(1)) for name, runner in runners.items()}
    times = timing.interleaved(calls, rounds)
    peer = times["ORT's own"]
    return {"model": workload.name} | {
        name: f"{1e3 * t:.1f} ms ({t / peer:.2f}x)" for name, t in times.items()
    }


def main() -> None:
    stages = ["build", "accuracy", "speed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=["resnet18", "resnet50", "unet", "distilbert"], choices=RECIPES
    )
    parser.add_argument("--stages", nargs="+", default=stages, choices=stages)
    parser.add_argument("--rounds", type=int, default=9)
    add_workload_options(parser)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module=r"(?!fxquant)")
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)

    workloads = [Workload(name, options.cache, options.data) for name in options.models]
    print(", ".join(f"{key} {value}" for key, value in machine.describe().items()))
    print('"plain" is the default export; "integer" has quantize_outputs=True and calibration.')
    for workload in workloads if "build" in options.stages else ():
        build(workload)
    if "accuracy" in options.stages:
        print("\n" + tabulate([accuracy_row(w, options.threads) for w in workloads], "keys", "github"))
    if "speed" in options.stages:
        rows = [speed_row(w, options.threads, options.rounds) for w in workloads]
        print("\n" + tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main()
