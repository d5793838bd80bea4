"""Follows code that gives a watched or int8 layer a new weight, as a library's own batch norm folding does."""

from typing import Any

import torch
from torch import nn

from fxquant.core.layouts import to_rows
from fxquant.core.torch_private.modules import children_table
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.int8_weight import Int8Weight
from fxquant.eager.layers.marked import SUFFIX, Marked, Quantizer
from fxquant.eager.layers.rounding import constants_for, row_factors
from fxquant.eager.layers.watched import mark


def follow_new_weight(module: nn.Module, name: str, new: torch.Tensor) -> Any:
    """A hook for every parameter's registration. It returns what is to stand in for `new`, if anything."""
    quantizer = children_table(module).get(name + SUFFIX)
    if not isinstance(quantizer, Quantizer) or isinstance(new, Marked):
        return None
    if type(new) is nn.Parameter and new.shape == getattr(getattr(module, name, None), "shape", None):
        if not isinstance(quantizer, Int8Layer):
            return mark(new, quantizer)
        if not new.is_meta and (layer := _rescaled(quantizer, new.detach())) is not None:
            children_table(module)[name + SUFFIX] = layer.eval()
            return Int8Weight(layer, new.dtype)
    del children_table(module)[name + SUFFIX]  # it is a float layer now
    return None


def _rescaled(layer: Int8Layer, weight: torch.Tensor) -> Int8Layer | None:
    """None unless each output channel of `weight` is a multiple of the layer's."""
    d = layer.description
    old, new = (
        to_rows(d.form.layout(each), d.transposed_groups).float()
        for each in (layer.dequantized().to(weight), weight)
    )
    factors = row_factors(old, new)
    if not torch.allclose(old * factors[:, None], new, rtol=4 * torch.finfo(weight.dtype).eps, atol=1e-30):
        return None
    grid, extras = layer.grid.times(factors), dict(layer.named_buffers())
    values = layer.weight.rows(extras, d.transposed_groups).floats() * factors[:, None]
    shift = extras.get("bias_shift")
    kept = {"gain": extras.get("gain"), "bias_shift": None if shift is None else shift * factors}
    return Int8Layer(layer.name, d, constants_for(d, grid.quantize(values), grid, kept), layer.backend)


nn.modules.module.register_module_parameter_registration_hook(follow_new_weight)
