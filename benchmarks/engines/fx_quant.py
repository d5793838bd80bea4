"""fxquant with its defaults."""

import hashlib
import os
from pathlib import Path

import torch

import fxquant
from benchmarks.engines import Runner
from benchmarks.models import Workload


def _source_digest() -> str:
    """Changes with any code that decides what a converted model holds. Kernels are generated afresh."""
    files = [
        file for file in sorted(Path(fxquant.__file__).parent.rglob("*.py")) if "cpu" not in file.parts[-3:-1]
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def load(workload: Workload, batch: int, threads: int) -> Runner:
    def write(path: Path) -> None:
        for stale in sorted(workload.folder.glob("fxquant-*.pt"), key=os.path.getmtime)[:-2]:
            stale.unlink()
        torch.save(fxquant.quantize(workload.model(), workload.calibration()), path)

    return torch.load(workload.cached(f"fxquant-{_source_digest()}.pt", write), weights_only=False)
