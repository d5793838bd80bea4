"""Quantizes many libraries' models with no edits to them, and prints the error of those with trained weights.

    python -m benchmarks.coverage [--data FOLDER] [--cache FOLDER] [REGEX ...]

It exits with 1 if a model fails or has less than 95 % of its multiply-adds in int8.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

import fxquant
from benchmarks.zoo import ZOO, Batch, Entry, settle
from fxquant.capture.structure import leaves_of, map_leaves
from fxquant.nn.region import Region

CALIBRATION = 8
LEAST_SHARE = 0.95
LEAST_CAPTURED_DB = 60
HEADERS = ("Model", "Front end", "Regions", "SQNR of the first output, dB", "At a second size")


def measure(entry: Entry, data: Path | None) -> dict[str, Any]:
    """The example has batch 1 and calibration batch 4. SQNR is taken on 3 other samples."""
    torch.manual_seed(0)
    whole = entry.build().eval()
    model: Any = whole.backbone if entry.backbone_only else whole
    pool = entry.sample(CALIBRATION + 3, entry.size, data)
    if not entry.pretrained:
        settle(model, pool)  # on all: a random network can blow up a hundredfold on an image it has not met
    example, held_out = _part(pool, 0, 1), _part(pool, -3, None)
    prepared = fxquant.prepare_fx(model, None, example)
    batches = [_part(pool, start, start + 4) for start in range(0, CALIBRATION, 4)]
    quantized = fxquant.convert_fx(fxquant.calibrate(prepared, batches, progress=False))
    expected = _call(model, held_out)
    result = {
        "frontend": prepared.meta["frontend"],
        "regions": sum(isinstance(module, Region) for module in quantized.modules()),
        "share": fxquant.summary(quantized).int8_share,
        "sqnr": _sqnr(expected, _call(quantized, held_out)),
        "captured": _sqnr(expected, _call(prepared, held_out)),
    }
    if not result["captured"] > LEAST_CAPTURED_DB:
        raise RuntimeError(f"the captured float graph is only {result['captured']:.1f} dB from the model")
    other = entry.sample(1, entry.other_size, data)
    try:
        expected = _call(model, other)
    except (AssertionError, RuntimeError, ValueError):
        result["other_size"] = None
    else:
        result["other_size"] = _sqnr(expected, _call(quantized, other))
    if entry.backbone_only:
        _check_detector(whole, quantized, list(held_out[0][:2].sigmoid()))  # type: ignore[index]
    return result


def _check_detector(detector: Any, backbone: nn.Module, pictures: list[torch.Tensor]) -> None:
    expected = detector(pictures)
    detector.backbone = backbone
    for want, got in zip(expected, detector(pictures), strict=True):
        if want.keys() != got.keys() or not got["boxes"].isfinite().all():
            raise RuntimeError("the detector's results have another form with the quantized backbone")


def _part(batch: Batch, start: int, stop: int | None) -> Batch:
    return map_leaves(batch, lambda tensor: tensor[start:stop])


def _call(model: nn.Module, batch: Batch) -> torch.Tensor:
    """The model's first output; for padded text, at the real tokens."""
    if isinstance(batch, dict):
        return leaves_of(model(**batch))[0][batch["attention_mask"].bool()]
    return leaves_of(model(*batch))[0]


def _sqnr(expected: torch.Tensor, actual: torch.Tensor) -> float:
    if expected.shape != actual.shape:
        raise RuntimeError(f"the output has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    return float(20 * torch.log10(expected.double().norm() / (expected.double() - actual.double()).norm()))


def _result_for(name: str, data: Path | None, cache: Path | None) -> dict[str, Any]:
    file = cache and cache / f"{name.replace('/', '-')}.json"
    if file and file.exists():
        return json.loads(file.read_text())
    try:
        with torch.no_grad():
            result = measure(ZOO[name], data)
    except Exception as error:  # one model's failure is a row of the table
        result = {"error": f"{type(error).__name__}: {error}"}
    print(name, result, file=sys.stderr, flush=True)
    if file and "error" not in result:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result))
    return result


def _row(name: str, result: dict[str, Any]) -> list[Any]:
    other = "fixed in float" if result["other_size"] is None else f"{result['other_size']:.1f}"
    return [name, result["frontend"], result["regions"], f"{result['sqnr']:.1f}", other]


def _by_library(results: dict[str, dict[str, Any]]) -> list[tuple[str, str]]:
    """Only names and regions: a random network magnifies any error, so its SQNR says nothing of a trained one's."""
    models = defaultdict(list)
    for name, result in results.items():
        library, _, model = name.partition("/")
        models[library].append(model + f" ({result['regions']})" * (result["regions"] > 1))
    return [(library, ", ".join(names)) for library, names in models.items()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=[""], help="run only the models whose names match one")
    parser.add_argument("--data", type=Path, help="a folder with imagenet/ and sst2_dev.tsv")
    parser.add_argument("--cache", type=Path, help="keep each model's result here, and reuse it")
    options = parser.parse_args()
    names = [name for name in ZOO if any(re.search(pattern, name) for pattern in options.patterns)]
    results = {name: _result_for(name, options.data, options.cache) for name in names}
    passed = {name: result for name, result in results.items() if result.get("share", 0) >= LEAST_SHARE}
    trained = [_row(name, result) for name, result in passed.items() if ZOO[name].pretrained]
    random = _by_library({name: result for name, result in passed.items() if not ZOO[name].pretrained})
    for rows, headers in ((trained, HEADERS), (random, ("Library", "Models"))):
        print(tabulate(rows, headers, tablefmt="github", disable_numparse=True), end="\n\n")
    print(f"Least int8 share: {min((result['share'] for result in passed.values()), default=0):.1%}.")
    if failed := [name for name in results if name not in passed]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
