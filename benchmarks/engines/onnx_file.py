"""The float model as ONNX, which ONNX Runtime and OpenVINO both start from."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.models import Workload
from benchmarks.samples import Inputs


def feeds(inputs: Inputs) -> dict[str, np.ndarray]:
    return {f"input{index}": x.numpy() for index, x in enumerate(inputs)}


def float_onnx(workload: Workload) -> Path:
    """Only the batch axis is free, and each engine fixes it before it runs."""

    def write(path: Path) -> None:
        example = workload.inputs(2)
        axes = {name: {0: "batch"} for name in feeds(example)}
        options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(workload.model(), example, str(path), dynamo=False, **options)

    return workload.cached("float.onnx", write)
