"""Pools and means."""

import math
from typing import Any

from fxquant.io.onnx.builder import FLOAT
from fxquant.io.onnx.writer import ExportError, StepWriter, onnx_form
from fxquant.kernels import steps
from fxquant.kernels.sizes import Dim


def _pooled(step: steps.Pool, w: StepWriter, op: str, **options: Any) -> str:
    rank = len(step.kernel)
    w.absorb_gain(step, range(-rank, 0))
    options |= {"kernel_shape": step.kernel, "strides": step.stride, "pads": step.padding * 2}
    source = step.inputs[0]
    return w.with_batch(
        source, rank, w.real(source), lambda x: w.op(op, x, ceil_mode=step.ceil_mode, **options)
    )


@onnx_form(steps.MaxPool)
def _max_pool(step: steps.MaxPool, w: StepWriter) -> str:
    return _pooled(step, w, "MaxPool", dilations=step.dilation)


@onnx_form(steps.AvgPool)
def _avg_pool(step: steps.AvgPool, w: StepWriter) -> str:
    if step.divisor is None:
        counts_padding = step.count_include_pad and any(step.padding)
        y = _pooled(step, w, "AveragePool", count_include_pad=counts_padding)
        # ONNX Runtime's integer pool miscounts these windows. Any node before the Q keeps it in float.
        return w.op("Max", y, -math.inf) if counts_padding and step.ceil_mode else y
    if step.ceil_mode:
        raise ExportError(
            f"{step.name}: ONNX has no pool with both ceil_mode and a divisor. Drop one of them."
        )
    return w.op(
        "Mul", _pooled(step, w, "AveragePool", count_include_pad=1), math.prod(step.kernel) / step.divisor
    )


@onnx_form(steps.AdaptiveAvgPool)
def _adaptive_avg_pool(step: steps.AdaptiveAvgPool, w: StepWriter) -> str:
    source, rank = step.inputs[0], len(step.size)
    w.absorb_gain(step, range(-rank, 0))
    x = w.real(source)
    if all(size == 1 for size in step.size):
        return w.with_batch(source, rank, x, lambda x: w.op("GlobalAveragePool", x))
    for axis, size in enumerate(step.size, w.rank(source) - rank):
        if size is not None:
            swap = [
                {axis: w.rank(source) - 1, w.rank(source) - 1: axis}.get(i, i) for i in range(w.rank(source))
            ]
            averages = _averaging_matrix(w, w.float_length(Dim(source, axis)), w.float_length(size))
            x = w.op("Transpose", w.op("MatMul", w.op("Transpose", x, perm=swap), averages), perm=swap)
    return x


def _averaging_matrix(w: StepWriter, n: str, m: str) -> str:
    """(n, m). Output j averages the inputs i that overlap it: i * m < (j + 1) * n and j * n < (i + 1) * m."""
    inputs = w.op("Unsqueeze", w.op("Mul", w.op("Range", 0.0, n, 1.0), m), [1])
    offsets = w.op("Sub", inputs, w.op("Mul", w.op("Range", 0.0, m, 1.0), n))
    overlaps = w.op(
        "Cast", w.op("And", w.op("Less", offsets, n), w.op("Greater", offsets, w.op("Neg", m))), to=FLOAT
    )
    return w.op("Div", overlaps, w.op("ReduceSum", overlaps, [0]))


@onnx_form(steps.Mean)
def _mean(step: steps.Mean, w: StepWriter) -> str:
    source, rank = step.inputs[0], w.rank(step.inputs[0])
    axes = sorted(axis % rank for axis in step.axes)
    if step.keepdim:
        w.absorb_gain(step, axes)
    if axes == list(range(2, rank)):  # runtimes have integer kernels for this one
        pooled = w.op("GlobalAveragePool", w.real(source))
        return pooled if step.keepdim else w.op("Flatten", pooled)
    return w.op("ReduceMean", w.real(source), axes, keepdims=step.keepdim)


@onnx_form(steps.Reduce)
def _reduce(step: steps.Reduce, w: StepWriter) -> str:
    kind = {"sum": "ReduceSum", "norm": "ReduceL2", "max": "ReduceMax"}[step.op]
    axes = sorted(axis % w.rank(step.inputs[0]) for axis in step.axes)
    return w.op(kind, w.real(step.inputs[0]), axes, keepdims=step.keepdim)
