"""From a float weight to an `Int8Layer`."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from fxquant.config.scheme import Scheme
from fxquant.core.errors import ConfigError
from fxquant.core.layouts import from_rows, pack_int4, to_rows
from fxquant.core.qparams import WeightQParams
from fxquant.eager.layers.int8 import Description, Int8Layer
from fxquant.eager.layers.int8_weight import Int8Weight
from fxquant.eager.layers.marked import Slot
from fxquant.eager.layers.uses import Form
from fxquant.graph.sharing import ConstantPool
from fxquant.observers import grids
from fxquant.observers.weights import weight_qparams
from fxquant.ops.layer import table_grid
from fxquant.ops.weighted import gain_for, weighted_mode
from fxquant.program.ownership import owned_copy

_PIECE = 2**18
"""Elements that are held as float32 at a time, so that a large head does not set the peak of memory."""


def layout_of(slot: Slot, form: Form) -> torch.Tensor:
    """The weight's values as torch's own layer of that kind would hold them."""
    return form.layout(slot.weight.detach())


def weighted_gain(slot: Slot, form: Form, scheme: Scheme) -> torch.Tensor | None:
    """For a stack, or a matrix that meets a recurrent layer's input. Both directions get the same."""
    if form.axes:
        return gain_for(scheme, [layout_of(slot, form)])
    if slot.attribute.removesuffix("_reverse") not in ("weight_ih", "weight_ih_l0") or form.flipped:
        return None
    both = [
        getattr(slot.module, slot.attribute.removesuffix("_reverse") + way, None) for way in ("", "_reverse")
    ]
    other = next((x.quantizer for x in both if isinstance(x, Int8Weight)), None)
    if other is not None:  # its floats are gone
        return getattr(other, "gain", None) if other.description.mode == weighted_mode(scheme) else None
    return gain_for(scheme, [weight for weight in both if weight is not None])


def nearest_levels(
    slot: Slot, form: Form, scheme: Scheme, gain: torch.Tensor | None = None
) -> tuple[torch.Tensor, WeightQParams]:
    """The int8 rows, and their grid. `gain` is that of a linear's input."""
    is_transposed = form.kind == "conv_transpose"
    rows = to_rows(layout_of(slot, form), form.groups if is_transposed else None)
    is_per_row = getattr(scheme.weight(), "qscheme", None) in grids.PER_CHANNEL and scheme.tunable
    pieces = rows.split(max(_PIECE // rows.shape[1], 1) if is_per_row else len(rows))
    values = owned_copy(torch.zeros((), dtype=torch.int8, device=rows.device).expand(rows.shape))
    found = []
    for piece, part in zip(pieces, values.split(len(pieces[0])), strict=True):
        floats = piece.float() if gain is None else piece / gain
        try:
            found.append(weight_qparams(scheme.weight, floats, transposed=is_transposed))
        except ConfigError as error:
            raise ConfigError(f"{slot.name}: {error}") from error
        part.copy_(found[-1].quantize(floats))
    scale, zero_point = (
        torch.cat([grid.scale for grid in found]),
        torch.cat([grid.zero_point for grid in found]),
    )
    return values, WeightQParams(scale, zero_point, found[0].qmin, found[0].qmax, found[0].group_size)


def int8_layer(
    slot: Slot,
    form: Form,
    rounded: tuple[torch.Tensor, WeightQParams],
    backend: str,
    extras: Mapping[str, torch.Tensor | None] = {},
    positions: int = 1,
    **fields: Any,
) -> Int8Layer:
    """`extras` are its other buffers, and `fields` those of its description. `positions` are rows or pixels."""
    (rows, grid), shape = rounded, tuple(layout_of(slot, form).shape)
    grid = table_grid(grid, shape[1]) if form.kind == "embedding" else grid
    description = Description(
        **form._asdict(),
        shape=shape,
        limits=(grid.qmin, grid.qmax),
        group_size=grid.group_size,
        macs=0 if form.kind == "embedding" else positions * math.prod(shape),
        **fields,
    )
    constants, pool = constants_for(description, rows, grid, extras), ConstantPool()
    pool.take(constants["values"])
    return Int8Layer(slot.name, description, constants, backend, pool)


def constants_for(
    d: Description, rows: torch.Tensor, grid: WeightQParams, extras: Mapping[str, torch.Tensor | None]
) -> dict[str, torch.Tensor]:
    values = pack_int4(rows) if d.is_packed else from_rows(rows, d.shape, d.transposed_groups)
    zero_point = grid.zero_point if grid.zero_point.any() else None
    constants = {"values": values.contiguous().data, "scale": grid.scale, "zero_point": zero_point, **extras}
    return {name: x for name, x in constants.items() if x is not None}


def row_factors(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """For rows `new` that are multiples of the rows `old`."""
    largest = old.abs().argmax(1, keepdim=True)
    return (new.gather(1, largest) / old.gather(1, largest)).nan_to_num(1.0)[:, 0]
