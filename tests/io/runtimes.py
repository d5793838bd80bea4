"""Runs ONNX models in other people's engines."""

import onnxruntime
import torch


def session(model, optimized_path=None, exact=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Without VNNI, ONNX Runtime's default kernels saturate on int8 weights. That error is not the exporter's.
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    # By default it also rounds the inputs of weight-only layers to int8.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if optimized_path is not None:
        options.optimized_model_filepath = str(optimized_path)
    source = model if isinstance(model, bytes) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def in_onnx_runtime(model, inputs, exact=True):
    running = session(model, exact=exact)
    feeds = {value.name: x.numpy() for value, x in zip(running.get_inputs(), inputs, strict=True)}
    return [torch.as_tensor(y) for y in running.run(None, feeds)]


def in_openvino(path, inputs):
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [torch.as_tensor(y) for y in compiled([x.numpy() for x in inputs]).to_tuple()]
