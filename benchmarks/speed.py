"""Times whole calls, float tensor in to float tensor out: `python -m benchmarks.speed --help`."""

import argparse
import functools
import json
import statistics
import sys
import warnings
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import engines, machine, timing
from benchmarks.models import GROUPS, RECIPES, Workload


def add_workload_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--data", type=Path, help="a folder with imagenet/ and sst2_dev.tsv")
    parser.add_argument(
        "--cache", type=Path, default=Path("build/benchmarks"), help="where built engines are kept"
    )


def sqnr(expected: torch.Tensor, actual: torch.Tensor) -> float:
    return float(
        10 * torch.log10(expected.double().square().sum() / (actual - expected).double().square().sum())
    )


def measure(workload: Workload, options: argparse.Namespace) -> dict:
    """Each engine's milliseconds and SQNR. A peer that cannot take the model is reported and left out."""
    batch = options.batch or workload.recipe.batch
    inputs, expected = workload.inputs(batch), workload.expected(batch)
    calls, quality = {}, {}
    for name in options.engines:
        try:
            calls[name] = functools.partial(engines.load(name, workload, batch, options.threads), *inputs)
            quality[name] = sqnr(expected, calls[name]())
        except Exception as error:
            if name == "fxquant":
                raise
            calls.pop(name, None)
            print(f"{name} failed on {workload.name}: {str(error)[:300]}", file=sys.stderr)
    times = timing.interleaved(calls, options.rounds) if options.rounds and calls else {}
    results = {
        name: {"ms": 1e3 * seconds, "sqnr": min(quality[name], 999)} for name, seconds in times.items()
    }
    return {"macs": workload.macs * batch, "engines": results}


def lead(results: dict[str, dict]) -> float | None:
    """How many times as fast fxquant is as the fastest other engine."""
    peers = [result["ms"] for name, result in results.items() if name != "fxquant"]
    return min(peers) / results["fxquant"]["ms"] if peers and "fxquant" in results else None


def table(report: dict) -> str:
    names = [
        name for name in engines.ENGINES if any(name in row["engines"] for row in report["models"].values())
    ]
    rows, leads = [], []
    for model, row in report["models"].items():
        results, cells = row["engines"], [model]
        for name in names:
            result = results.get(name)
            quality = f" ({result['sqnr']:.0f} dB)" if result and name != "float" else ""
            cells.append(
                f"{result['ms']:.{1 + (result['ms'] < 10) + (result['ms'] < 0.1)}f}{quality}"
                if result
                else "fails"
            )
        if (ratio := lead(results)) is not None:
            leads.append(ratio)
            cells += [f"{ratio:.2f}x", f"{1e3 * row['macs'] / results['fxquant']['ms'] / report['peak']:.0%}"]
        rows.append(cells)
    headers = ["ms (SQNR)", *names, *(["vs fastest peer", "of peak"] if leads else [])]
    lines = [
        ", ".join(f"{key} {value}" for key, value in report["machine"].items()),
        f"batch {report['batch']}, threads {report['threads']}, peak {report['peak'] / 1e9:.0f} GMAC/s\n",
        tabulate(rows, headers, tablefmt="github", disable_numparse=True),
    ]
    if leads:
        lines.append(f"\ngeometric mean against the fastest peer: {statistics.geometric_mean(leads):.2f}x")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["main", "kinds"], choices=[*GROUPS, *RECIPES])
    parser.add_argument("--engines", nargs="+", default=list(engines.ENGINES), choices=list(engines.ENGINES))
    parser.add_argument("--batch", type=int, help="by default the workload's own, mostly 1")
    parser.add_argument("--rounds", type=int, default=9, help="0 only builds the engines")
    parser.add_argument("--json", type=Path, help="where to write the results, for benchmarks.chart")
    add_workload_options(parser)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module=r"(?!fxquant|benchmarks\.engines\.fx_quant)")
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)

    models = {}
    for name in (name for choice in options.models for name in GROUPS.get(choice, [choice])):
        print(f"{name} ...", file=sys.stderr)
        models[name] = measure(Workload(name, options.cache, options.data), options)
    if options.rounds:
        report = {"machine": machine.describe(), "peak": machine.int8_peak(options.threads), "models": models}
        report |= {"batch": options.batch or "default", "threads": options.threads}
        print(table(report))
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
