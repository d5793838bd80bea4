"""An engine is a module whose `load(workload, batch, threads)` gives a function of the inputs."""

import importlib
import os
from collections.abc import Callable

import torch

from benchmarks.models import Workload

# OpenVINO and NNCF send telemetry unless these are set before they are imported.
os.environ.update(CI="true", NNCF_CI="1")

Runner = Callable[..., torch.Tensor]

ENGINES = {
    "float": "float_torch",
    "torch.ao": "torch_ao",
    "pt2e": "pt2e",
    "onnxruntime": "onnx_runtime",
    "openvino": "open_vino",
    "fxquant": "fx_quant",
}


def load(engine: str, workload: Workload, batch: int, threads: int) -> Runner:
    return importlib.import_module(f"{__name__}.{ENGINES[engine]}").load(workload, batch, threads)
