"""OpenVINO with NNCF's default static quantization, fixed shapes and the latency hint."""

from pathlib import Path

import openvino
import torch

from benchmarks.engines import Runner
from benchmarks.engines.onnx_file import feeds, float_onnx
from benchmarks.models import Workload


def _quantize(workload: Workload, path: Path) -> None:
    import nncf

    batches = [feeds(inputs) for inputs in workload.calibration()]
    kind = nncf.ModelType.TRANSFORMER if workload.recipe.transformer else None
    model = openvino.Core().read_model(float_onnx(workload))
    quantized = nncf.quantize(model, nncf.Dataset(batches), subset_size=len(batches), model_type=kind)
    openvino.serialize(quantized, path, workload.folder / "openvino.bin")


def load(workload: Workload, batch: int, threads: int) -> Runner:
    core = openvino.Core()
    model = core.read_model(workload.cached("openvino.xml", lambda path: _quantize(workload, path)))
    model.reshape({name: list(array.shape) for name, array in feeds(workload.inputs(batch)).items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda *inputs: torch.from_numpy(request.infer(feeds(inputs), share_inputs=True)[0])
