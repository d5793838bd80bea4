"""The float model as ONNX, which ONNX Runtime and OpenVINO both start from."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.models import Workload
from benchmarks.samples import Inputs


def feeds(inputs: Inputs) -> dict[str, np.ndarray]:
    return {f"input{index}": x.numpy() for index, x in enumerate(inputs)}


class _Scatter(torch.nn.Module):
    """A 2-d unpool whose windows lie side by side, in ops that the exporter knows."""

    def __init__(self, unpool: torch.nn.MaxUnpool2d) -> None:
        super().__init__()
        self.kernel = unpool.kernel_size

    def forward(self, x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        height, width = (int(n) * k for n, k in zip(x.shape[2:], self.kernel, strict=True))
        zeros = x.new_zeros(*x.shape[:2], height * width)
        return zeros.scatter(2, indices.flatten(2), x.flatten(2)).reshape(-1, int(x.shape[1]), height, width)


def _exportable(model: torch.nn.Module) -> torch.nn.Module:
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.MaxUnpool2d):
            model.set_submodule(name, _Scatter(module))
    return model


def float_onnx(workload: Workload) -> Path:
    """Only the batch axis is free, and each engine fixes it before it runs."""

    def write(path: Path) -> None:
        example = workload.inputs(2)
        axes = {name: {0: "batch"} for name in feeds(example)}
        options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(_exportable(workload.model()), example, str(path), dynamo=False, **options)

    return workload.cached("float.onnx", write)
