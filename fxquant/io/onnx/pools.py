"""Pools and means."""

from collections.abc import Callable

import torch

from fxquant import steps
from fxquant.io.onnx.builder import FLOAT
from fxquant.io.onnx.windows import Window, average_pool, counted_padding, max_pool_operands
from fxquant.io.onnx.writer import StepWriter, onnx_form
from fxquant.program.sizes import Dim


@onnx_form(steps.MaxPool)
def _max_pool(step: steps.MaxPool, w: StepWriter) -> str:
    source, rank = step.inputs[0], len(step.kernel)
    w.absorb_gain(step, range(-rank, 0))

    def pool(x: str) -> str:
        window = Window(step.kernel, step.stride, step.padding, step.dilation, step.ceil_mode)
        x, attributes = max_pool_operands(w.op, x, window)
        return w.op("MaxPool", x, **attributes)

    return w.with_batch(source, rank, w.real(source), pool)


@onnx_form(steps.AvgPool)
def _avg_pool(step: steps.AvgPool, w: StepWriter) -> str:
    source, rank = step.inputs[0], len(step.kernel)
    w.absorb_gain(step, range(-rank, 0))
    window = Window(step.kernel, step.stride, step.padding, (1,) * rank, step.ceil_mode)
    zeros = counted_padding(window, step.count_include_pad, step.divisor)
    # OpenVINO's integer pool pads with the integer 0, whatever the zero point.
    quant = w.program.formats.get(source)
    is_padded = quant is not None and quant.zero_point != 0
    x = w.real(source, zeros=zeros if is_padded else ())
    return w.with_batch(
        source, rank, x, lambda x: average_pool(w.op, x, window, zeros, step.divisor, is_padded=is_padded)
    )


@onnx_form(steps.AdaptiveAvgPool)
def _adaptive_avg_pool(step: steps.AdaptiveAvgPool, w: StepWriter) -> str:
    source, rank = step.inputs[0], len(step.size)
    w.absorb_gain(step, range(-rank, 0))
    x = w.real(source)
    if all(size == 1 for size in step.size):
        return _reduced(
            step, w, x, lambda x: w.with_batch(source, rank, x, lambda x: w.op("GlobalAveragePool", x))
        )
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
        pooled = _reduced(step, w, w.real(source), lambda x: w.op("GlobalAveragePool", x))
        return pooled if step.keepdim else w.op("Flatten", pooled)
    return _reduced(step, w, w.real(source), lambda x: w.op("ReduceMean", x, axes, keepdims=step.keepdim))


@onnx_form(steps.Reduce)
def _reduce(step: steps.Reduce, w: StepWriter) -> str:
    kind = {"sum": "ReduceSum", "norm": "ReduceL2", "max": "ReduceMax"}[step.op]
    axes = sorted(axis % w.rank(step.inputs[0]) for axis in step.axes)
    y = _reduced(step, w, w.real(step.inputs[0]), lambda x: w.op(kind, x, axes, keepdims=step.keepdim))
    # OpenVINO is wrong where it fuses a later Q node into a maximum.
    return w.fenced(y) if step.op == "max" else y


def _reduced(step: steps.Step, w: StepWriter, x: str, reduce: Callable[[str], str]) -> str:
    """`reduce(x)`. OpenVINO fuses gains into a reduction, and gets them right only between batches of images."""
    source = step.inputs[0]
    if w.rank(source) == w.rank(step.output) == 4:
        return reduce(x)
    y = reduce(x if torch.equal(w.gain, w.gain_of(source)) else w.fenced(x))
    return y if torch.equal(w.gain, w.gain_of(step.output)) else w.fenced(y)
