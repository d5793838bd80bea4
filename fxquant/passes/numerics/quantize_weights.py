"""Makes a layer's reference module: the weight's grid, and the bias that makes up for its mean error."""

from dataclasses import replace

import torch
from torch import nn

from fxquant.config.scheme import Scheme
from fxquant.core.errors import ConfigError
from fxquant.core.layouts import per_column
from fxquant.core.qparams import WeightQParams
from fxquant.core.rotation import rotated, unrotated
from fxquant.graph.facts import name_of, shape_of
from fxquant.observers.weights import weight_qparams
from fxquant.ops.layer import LayerCall
from fxquant.passes.numerics.balanced_rounding import balanced_values
from fxquant.passes.numerics.decisions import LayerChoice

_LARGEST_BIAS = 2.0**30
"""In steps of the sum. Runtimes that add the bias in int32 keep the other half for the products."""


def over_gain(call: LayerCall, gain: torch.Tensor | None) -> torch.Tensor:
    """The rows that the kernel multiplies with an input that has been scaled by `gain`."""
    rows = call.op.rows(call.module)
    if gain is None:
        return rows
    groups = call.op.groups(call.module)
    by_channel = rows.reshape(groups, len(rows) // groups, len(gain) // groups, -1)
    return (by_channel / gain.to(rows).view(groups, 1, -1, 1)).view(rows.shape)


def weight_grid(
    call: LayerCall, scheme: Scheme, rows: torch.Tensor, input_scale: float | None
) -> WeightQParams:
    """`input_scale` is that of a static layer's input."""
    op, module = call.op, call.module
    try:
        grid = weight_qparams(scheme.weight, rows, transposed=op.transposed_groups(module) is not None)
    except ConfigError as error:
        raise ConfigError(f"{name_of(call.node)}: {error}") from error
    if not scheme.tunable or input_scale is None or module.bias is None:
        return grid
    least = (module.bias.detach().abs() / (input_scale * _LARGEST_BIAS)).nan_to_num(0, 0)
    return replace(grid, scale=grid.scale.maximum(least))


def correctable_rows(call: LayerCall, is_wide: bool = False) -> torch.Tensor:
    """The output channels whose bias may be corrected, as bools.

    A token of zeros, such as padding, must still give zeros where it did: a later norm would blow up the rest.
    Nor does a layer with 16-bit inputs get a new bias, which would drown the quiet samples that it is there for.
    """
    weight, bias = call.module.weight, call.module.bias
    every = torch.ones(shape_of(call.node)[1 - weight.dim()], dtype=torch.bool, device=weight.device)
    if not is_wide and (weight.dim() > 2 or len(shape_of(call.node)) <= 2):
        return every
    return ~every if bias is None else bias != 0


def reference_layer(
    call: LayerCall, scheme: Scheme, choice: LayerChoice, input_scale: float | None = None
) -> nn.Module:
    op, module, gain = call.op, call.module, choice.input_gain
    size, groups = choice.input_rotation, op.groups(module)
    rows = unrotated(over_gain(call, gain), size)
    values, grid = choice.rounded or (None, weight_grid(call, scheme, rows, input_scale))
    if values is None and choice.input_mean is not None:
        values = balanced_values(module, rows, grid)
    layer = op.reference_class(module).from_float(module, grid, input_gain=gain)
    layer.set_rotation(size)
    if values is None and choice.input_mean is None:
        return layer
    rounded = grid.dequantize(grid.quantize(rows) if values is None else values)
    if values is not None:
        factors = 1.0 if gain is None else per_column(gain.to(rows), rows, groups)
        layer.weight.data = op.weight_from_rows(module, rotated(rounded, size) * factors)
    correctable = correctable_rows(call, choice.wide or scheme.is_wide) | choice.off_centre
    if choice.input_mean is not None and correctable.any():
        mean = choice.input_mean.to(rows)
        if gain is not None:
            mean = (mean.view(len(gain), -1) * gain.to(rows)[:, None]).view(groups, -1)
        shift = (
            ((rounded - rows).unflatten(0, (groups, -1)) @ rotated(mean, size)[:, :, None])
            .flatten()
            .nan_to_num(0, 0, 0)
        )
        shift *= correctable
        layer.bias = nn.Parameter(-shift if layer.bias is None else layer.bias.detach() - shift)
    return layer
