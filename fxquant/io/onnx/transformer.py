"""Softmax, attention and embeddings."""

import math

import torch

from fxquant.io.onnx.builder import FLOAT
from fxquant.io.onnx.weights import Rows, dequantized
from fxquant.io.onnx.writer import StepWriter, onnx_form
from fxquant.kernels import steps
from fxquant.kernels.sizes import Dim


@onnx_form(steps.Softmax)
def _softmax(step: steps.Softmax, w: StepWriter) -> str:
    return w.op("Softmax", w.real(step.inputs[0]), axis=step.axis)


@onnx_form(steps.Attention)
def _attention(step: steps.Attention, w: StepWriter) -> str:
    query, key, value, *masks = step.inputs
    scale = w.op("Pow", w.float_length(Dim(query, -1)), -0.5) if step.scale is None else float(step.scale)
    order = [*range(w.rank(key) - 2), w.rank(key) - 1, w.rank(key) - 2]
    scores = w.op("Mul", w.op("MatMul", w.real(query), w.op("Transpose", w.real(key), perm=order)), scale)
    mask = w.real(masks[0]) if masks else None
    if masks and w.dtype(masks[0]) == torch.bool:
        mask = w.op("Where", mask, 0.0, -math.inf)
    if step.causal:
        rows, columns = (w.op("Range", 0.0, w.float_length(Dim(name, -2)), 1.0) for name in (query, key))
        is_past = w.op("LessOrEqual", columns, w.op("Unsqueeze", rows, [1]))
        mask = w.op("Where", is_past, mask or 0.0, -math.inf)
    weights = w.op("Softmax", scores if mask is None else w.op("Add", scores, mask), axis=-1)
    result = w.op("MatMul", weights, w.real(value))
    if not masks:
        return result
    # torch gives zeros, not NaN, for a query that may see no key.
    sees_none = w.op("IsInf", w.op("ReduceMax", w.op("Add", mask, [0.0]), [-1]), detect_positive=0)
    return w.op("Where", sees_none, 0.0, result)


@onnx_form(steps.Embedding)
def _embedding(step: steps.Embedding, w: StepWriter) -> str:
    indices, rows = w.real(step.inputs[0]), Rows.of(step.weight, w)
    if rows.scale is None:
        return w.op("Gather", rows.values, indices)
    if rows.bits == 4 or rows.group_size is not None:
        return w.op("Gather", dequantized(w, rows, rows.values, axis=0), indices)
    # Picking rows first spares each call the dequantizing of the whole table.
    picked = w.op("Cast", w.op("Gather", rows.values, indices), to=FLOAT)
    if rows.zero_point.any():
        picked = w.op("Sub", picked, w.op("Gather", rows.zero_point[:, None], indices))
    return w.op("Mul", picked, w.op("Gather", rows.scale[:, None], indices))
