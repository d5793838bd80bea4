"""Softmax, attention and embeddings."""

import math

import torch
import torch.nn.functional as F

from fxquant.backends.portable.frame import Frame, portable_kernel
from fxquant.backends.portable.weights import dequantized_rows
from fxquant.core.errors import InputError
from fxquant.program import geometry
from fxquant.steps import Attention, Embedding, Softmax


@portable_kernel(Softmax)
def _softmax(step: Softmax, frame: Frame) -> torch.Tensor:
    return frame.real(step.inputs[0]).softmax(step.axis)


@portable_kernel(Attention)
def _attention(step: Attention, frame: Frame) -> torch.Tensor:
    query, key, value, *rest = (frame.real(name) for name in step.inputs)
    if (group := geometry.value_group(step, frame.shapes)) > 1:
        value = value.repeat_interleave(group, -3)
    mask = torch.atleast_2d(rest[0]) if rest else None
    if mask is not None and step.causal:
        past = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=mask.device).tril()
        mask = mask & past if mask.dtype == torch.bool else torch.where(past, mask, -math.inf)
    causal = step.causal and mask is None
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=step.scale)


@portable_kernel(Embedding)
def _embedding(step: Embedding, frame: Frame) -> torch.Tensor:
    indices, count = frame.stored[step.inputs[0]].flatten(), step.weight.shape[0]
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.numel():
        raise InputError(
            f"{step.name}: index {int(outside[0])} is outside the table. Pass indices from 0 to {count - 1}."
        )
    rows = dequantized_rows(step.weight, frame.constants[step.weight.values], frame.constants, indices)
    return rows.reshape(frame.shapes[step.output])
