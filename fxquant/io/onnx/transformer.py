"""Softmax, attention and embeddings."""

import torch

from fxquant import steps
from fxquant.io.onnx.attention import additive, attention, for_each_head
from fxquant.io.onnx.builder import FLOAT
from fxquant.io.onnx.weights import Rows, dequantized
from fxquant.io.onnx.writer import StepWriter, onnx_form


@onnx_form(steps.Softmax)
def _softmax(step: steps.Softmax, w: StepWriter) -> str:
    return w.op("Softmax", w.real(step.inputs[0]), axis=step.axis)


@onnx_form(steps.Attention)
def _attention(step: steps.Attention, w: StepWriter) -> str:
    query, key, value, *masks = step.inputs
    q, k, v = map(w.real, (query, key, value))
    heads, value_heads = ((1, *w.example_shape(name))[-3] for name in (query, value))
    if 1 < value_heads < heads:
        v = for_each_head(w.op, v, q)
    mask = w.real(masks[0]) if masks else None
    if masks and w.dtype(masks[0]) == torch.bool:
        mask = additive(w.op, mask)
    return attention(w.op, q, k, v, w.rank(key), step.scale, mask, step.causal)


@onnx_form(steps.Embedding)
def _embedding(step: steps.Embedding, w: StepWriter) -> str:
    indices, rows = w.real(step.inputs[0]), Rows.of(step.weight, w)
    if rows.scale is None:
        return w.op("Gather", rows.values, indices)
    if rows.bits == 4 or rows.group_size is not None:
        picked = w.op("Gather", dequantized(w, rows, rows.values, axis=0), indices)
        return w.padded(picked, w.rank(step.output), [(0, -rows.filler)])
    # Picking rows first spares each call the dequantizing of the whole table.
    picked = w.op("Cast", w.op("Gather", rows.values, indices), to=FLOAT)
    if rows.zero_point.any():
        picked = w.op("Sub", picked, w.op("Gather", rows.zero_point[:, None], indices))
    return w.op("Mul", picked, w.op("Gather", rows.scale[:, None], indices))
