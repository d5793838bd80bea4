"""Draws the results of `benchmarks.speed --json`: `python -m benchmarks.chart results.json chart.svg`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {
    "torch.ao": "#c9ced6",
    "pt2e": "#a3abb8",
    "onnxruntime": "#748094",
    "openvino": "#414d63",
    "fxquant": "#e8590c",
}
LABELS = {"pt2e": "PT2E + Inductor", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def draw(report: dict, path: Path) -> None:
    models = {name: row["engines"] for name, row in report["models"].items() if "float" in row["engines"]}
    engines = [engine for engine in COLOURS if any(engine in results for results in models.values())]
    width = 0.84 / len(engines)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fxquant", "font.size": 9})
    figure, axes = plt.subplots(figsize=(1.1 * len(models) + 1, 3.6), layout="constrained")
    for index, engine in enumerate(engines):
        speedups = {
            place + (index - (len(engines) - 1) / 2) * width: results["float"]["ms"] / results[engine]["ms"]
            for place, results in enumerate(models.values())
            if engine in results
        }
        bars = axes.bar(
            list(speedups),
            list(speedups.values()),
            width,
            color=COLOURS[engine],
            label=LABELS.get(engine, engine),
        )
        if engine == "fxquant":
            axes.bar_label(bars, fmt="%.1f", color=COLOURS[engine], fontweight="bold")
    axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_xticks(range(len(models)), list(models))
    axes.set_ylabel("times as fast as float torch")
    machine = f"{report['machine']['cpu']}, {report['machine']['target']}"
    axes.set_title(f"{machine}, batch {report['batch']}, {report['threads']} threads", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    draw(json.loads(options.results.read_text()), options.chart)


if __name__ == "__main__":
    main()
