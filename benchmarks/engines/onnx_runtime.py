"""ONNX Runtime as its manual advises: static per-channel QDQ for CNNs, dynamic for transformers."""

import tempfile
from pathlib import Path

import onnxruntime
import torch

from benchmarks.engines import Runner
from benchmarks.engines.onnx_file import feeds, float_onnx
from benchmarks.machine import peers_saturate
from benchmarks.models import Workload


def _quantize(workload: Workload, path: Path) -> None:
    from onnxruntime import quantization

    batches = map(feeds, workload.calibration())

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(batches, None)

    options = {
        "per_channel": True,
        "reduce_range": peers_saturate() and not getattr(workload, "exact", False),
    }
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder) / "prepared.onnx"
        quantization.quant_pre_process(float_onnx(workload), prepared, skip_symbolic_shape=True)
        if workload.recipe.transformer:
            kinds = ["MatMul", "Gemm", "Attention"]
            quantization.quantize_dynamic(prepared, path, op_types_to_quantize=kinds, **options)
        else:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(prepared, path, Reader(), **options, activation_type=unsigned)


def load(workload: Workload, batch: int, threads: int) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_free_dimension_override_by_name("batch", batch)
    path = workload.cached("onnxruntime.onnx", lambda path: _quantize(workload, path))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda *inputs: torch.from_numpy(session.run(None, feeds(inputs))[0])
