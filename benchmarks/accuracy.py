"""Compares each engine's outputs with float's on held-out data: `python -m benchmarks.accuracy --help`."""

import argparse
import json
import math
import sys
import time
import warnings
from pathlib import Path

import torch
from tabulate import tabulate

import fxquant
from benchmarks import engines, machine
from benchmarks.engines.onnx_file import feeds
from benchmarks.speed import sqnr
from benchmarks.splits import ENCODERS, MODELS, Split

PEERS = ("torch.ao", "onnxruntime", "openvino")
RECIPES = ("default", "accurate")


def _logits(run: engines.Runner, split: Split) -> torch.Tensor:
    # Some engines write each result over the one before.
    return torch.cat([run(*inputs).clone() for inputs in split.evaluation.batches(split.batch)])


def _load(engine: str, split: Split) -> engines.Runner:
    run = engines.load(engine, split, split.batch, torch.get_num_threads())
    if engine != "onnxruntime":
        return run
    import onnxruntime

    # Without VNNI its fast kernels saturate. It is judged on the exact ones.
    exact = onnxruntime.SessionOptions()
    exact.intra_op_num_threads = torch.get_num_threads()
    exact.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(split.folder / "onnxruntime.onnx", exact)
    return lambda *inputs: torch.as_tensor(session.run(None, feeds(inputs))[0])


def _cached_logits(engine: str, split: Split) -> torch.Tensor:
    def write(path: Path) -> None:
        torch.save(_logits(_load(engine, split), split), path)

    return torch.load(split.cached(f"logits-{engine}.pt", write))


def _score(logits: torch.Tensor, split: Split) -> dict[str, float]:
    expected, classes = _cached_logits("float", split), logits.argmax(1)
    if split.name in ENCODERS:
        tokens = split.evaluation.inputs[1].bool() if len(split.evaluation.inputs) > 1 else ...
        return {"sqnr": min(sqnr(expected[tokens], logits[tokens]), 999)}
    return {
        "sqnr": min(sqnr(expected, logits), 999),
        "agreement": 100 * float((classes == expected.argmax(1)).float().mean()),
        "top1": 100 * float((classes == split.evaluation.labels).float().mean()),
    }


def _run_recipe(recipe: str, split: Split) -> dict[str, float]:
    model, batches = split.model(), split.calibration()
    wall, cpu = time.perf_counter(), time.process_time()
    quantized = fxquant.quantize(model, batches, recipe=recipe, progress=sys.stderr.isatty())
    costs = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    fxquant.save(quantized, split.folder / f"{recipe}.fxq")
    logits = _logits(quantized, split)
    torch.save(logits, split.folder / f"logits-{recipe}.pt")
    return {**_score(logits, split), **costs, "int8_share": fxquant.summary(quantized).int8_share}


def measure(split: Split, names: list[str]) -> dict[str, dict[str, float]]:
    """A peer that cannot take the model is reported and left out."""
    results = {}
    for name in ("float", *names):
        try:
            is_ours = name in RECIPES
            results[name] = (
                _run_recipe(name, split) if is_ours else _score(_cached_logits(name, split), split)
            )
            print(split.name, name, results[name], file=sys.stderr)
        except Exception as error:
            if name not in PEERS:
                raise
            print(f"{name} failed on {split.name}: {str(error)[:300]}", file=sys.stderr)
    return results


def table(models: dict[str, dict[str, dict[str, float]]], names: list[str]) -> str:
    def cell(result: dict[str, float] | None) -> str:
        if not result:
            return "fails"
        return ("{sqnr:.1f} ({agreement:.1f}, {top1:.1f})" if "top1" in result else "{sqnr:.1f}").format(
            **result
        )

    rows = [
        [
            model,
            f"{results['float'].get('top1', math.nan):.1f}".replace("nan", ""),
            *(cell(results.get(name)) for name in names),
        ]
        for model, results in models.items()
    ]
    return tabulate(rows, ["dB (agreement %, top-1 %)", "float", *names], "github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with imagenet/ and sst2_dev.tsv")
    parser.add_argument("--models", nargs="+", default=MODELS[:8], choices=MODELS)
    parser.add_argument("--engines", nargs="*", default=[*PEERS, *RECIPES], choices=[*PEERS, *RECIPES])
    parser.add_argument("--weights", type=Path, help="a folder of <model>.safetensors, in place of timm's")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cache", type=Path, default=Path("build/benchmarks"), help="keeps peers' results")
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module=r"(?!fxquant)")
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)

    models = {
        name: measure(Split(name, options.cache, options.data, options.weights), options.engines)
        for name in options.models
    }
    print(", ".join(f"{key} {value}" for key, value in machine.describe().items()))
    print(table(models, options.engines))
    if options.json:
        options.json.write_text(json.dumps({"machine": machine.describe(), "models": models}, indent=1))


if __name__ == "__main__":
    main()
