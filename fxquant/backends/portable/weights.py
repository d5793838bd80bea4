"""Stored weights, turned back into numbers."""

import math

import torch

from fxquant.core.layouts import from_rows, to_rows, unpack_int4
from fxquant.core.qparams import WeightQParams
from fxquant.program.program import Constants
from fxquant.steps import ConvTranspose, Layer, Weight


def centred(layer: Layer, constants: Constants) -> torch.Tensor:
    """A layer's integer weight less its zero points, as float64."""
    weight, groups = layer.weight, _transposed_groups(layer)
    values = constants[weight.values].double()
    if weight.zero_point is None:
        return values
    return from_rows(to_rows(values, groups) - constants[weight.zero_point][:, None], weight.shape, groups)


def dequantized(layer: Layer, constants: Constants) -> torch.Tensor:
    """A layer's weight as float32."""
    weight, groups = layer.weight, _transposed_groups(layer)
    values = constants[weight.values]
    if weight.scale is None:
        return values
    rows = values if weight.bits == 4 else to_rows(values, groups)
    return from_rows(dequantized_rows(weight, rows, constants, slice(None)), weight.shape, groups)


def dequantized_rows(
    weight: Weight, rows: torch.Tensor, constants: Constants, chosen: torch.Tensor | slice
) -> torch.Tensor:
    """The `chosen` ones of a weight's stored `rows`, as float32."""
    rows = rows[chosen]
    if weight.scale is None:
        return rows
    if weight.bits == 4:
        rows = unpack_int4(rows, math.prod(weight.shape) // len(constants[weight.scale]))
    scale = constants[weight.scale][chosen]
    zero_point = (
        torch.zeros_like(scale) if weight.zero_point is None else constants[weight.zero_point][chosen]
    )
    return WeightQParams(scale, zero_point, group_size=weight.group_size).dequantize(rows)


def _transposed_groups(layer: Layer) -> int | None:
    return layer.groups if isinstance(layer, ConvTranspose) else None
