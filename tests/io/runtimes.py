"""Runs ONNX models in other people's engines."""

import functools
import importlib.util
import os
from unittest import mock

import onnx
import onnxruntime
import pytest
import torch


def session(model, optimized_path=None, exact=True, fuses=True):
    options = onnxruntime.SessionOptions()
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Without VNNI, ONNX Runtime's default kernels saturate on int8 weights. That error is not the exporter's.
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    # By default it also rounds the inputs of weight-only layers to int8.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if optimized_path is not None:
        options.optimized_model_filepath = str(optimized_path)
    source = model if isinstance(model, bytes) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def in_onnx_runtime(model, inputs, exact=True, fuses=True):
    running = session(model, exact=exact, fuses=fuses)
    feeds = {value.name: x.numpy() for value, x in zip(running.get_inputs(), inputs, strict=True)}
    return [torch.as_tensor(y) for y in running.run(None, feeds)]


@functools.cache
def openvino_core():
    with mock.patch.dict(os.environ, CI="true"):  # or importing it sends telemetry
        return pytest.importorskip("openvino").Core()


def in_openvino(model, inputs):
    core = openvino_core()
    # By default it computes in bfloat16 where the CPU can, and rounds the inputs of weight-only layers.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    compiled = core.compile_model(core.read_model(model), "CPU", settings)
    return [torch.as_tensor(y) for y in compiled([x.numpy() for x in inputs]).to_tuple()]


def with_fixed_sizes(model, inputs):
    """The model as a user would fix it for these inputs. Runtimes then infer shapes ahead, and fuse more."""
    proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
    for value, x in zip(proto.graph.input, inputs, strict=True):
        for dim, length in zip(value.type.tensor_type.shape.dim, x.shape, strict=True):
            dim.dim_value = length
    return proto.SerializeToString()


def in_each_runtime(model, inputs):
    """Yields a label and the outputs, with free and with fixed sizes. OpenVINO is left out if it is missing."""
    runtimes = [in_onnx_runtime, *([in_openvino] if importlib.util.find_spec("openvino") else [])]
    for sizes, source in (("free", model), ("fixed", with_fixed_sizes(model, inputs))):
        for run in runtimes:
            yield f"{run.__name__}, {sizes} sizes", run(source, inputs)
