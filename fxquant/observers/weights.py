"""The grid of a weight, from an observer or from torch.ao's description of one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxquant.core.errors import ConfigError
from fxquant.core.qparams import WeightQParams
from fxquant.observers import grids
from fxquant.observers.base import Factory
from fxquant.observers.range_search import RangeSearch


def weight_qparams(factory: Factory, rows: torch.Tensor, *, transposed: bool = False) -> WeightQParams:
    """What a fresh observer from `factory` chooses for a weight with one row per output channel.

    Per-channel always means per output channel. Torch keeps those of a `transposed` conv on axis 1,
    so there an observer may name that axis.
    """
    observer: Any = factory()
    qmin, qmax = grids.byte_limits(observer)
    for part in observer.modules():  # a fake-quantize module keeps its observer inside
        if getattr(part, "qscheme", None) in grids.PER_CHANNEL and getattr(part, "ch_axis", 0) != 0:
            if not (transposed and part.ch_axis == 1):
                raise ConfigError(
                    f"{type(observer).__name__} asks for a scale along weight axis {part.ch_axis}, but "
                    "integer kernels need one per output channel. Use ch_axis=0."
                )
            part.ch_axis = 0
    rows = rows.detach().float()
    if rows.numel() == 0:
        return WeightQParams(rows.new_ones(len(rows)), rows.new_zeros(len(rows)))
    observer.to(rows.device)(rows)
    scale, zero_point = observer.calculate_qparams()
    qparams = _signed(scale, zero_point, qmin, qmax, len(rows), getattr(observer, "group_size", None))
    check_qparams(qparams, rows)
    qparams = replace(qparams, scale=qparams.scale.to(rows), zero_point=qparams.zero_point.to(rows))
    return factory.improved(qparams, rows) if isinstance(factory, RangeSearch) else qparams


def qparams_from_dict(
    given: Mapping[str, Any], shape: Sequence[int], transposed_groups: int | None = None
) -> WeightQParams:
    """Read the `weight_qparams` dict of torch.ao's reference modules, for a weight of the given shape."""
    if "scale" not in given:
        raise ConfigError("weight_qparams needs a 'scale'. Pass None to have one chosen from the weight.")
    dtype = given.get("dtype", torch.qint8)
    qmin, qmax = grids.integer_limits(dtype, given.get("quant_min"), given.get("quant_max"))
    scale, zero_point = torch.as_tensor(given["scale"]), torch.as_tensor(given.get("zero_point", 0))
    output_axis = 0 if transposed_groups is None else 1
    outputs = shape[output_axis] * (transposed_groups or 1)
    if scale.numel() > 1:
        axis = int(given.get("axis", output_axis)) % len(shape)
        if axis != output_axis:
            raise ConfigError(
                f"weight_qparams has a scale along axis {axis}, but integer kernels need one per output "
                f"channel. For this layer, use axis {output_axis}."
            )
        if transposed_groups and scale.numel() == shape[1]:  # the groups share the scales of axis 1
            scale, zero_point = (
                value.flatten().repeat(transposed_groups) if value.numel() > 1 else value
                for value in (scale, zero_point)
            )
    return _signed(scale, zero_point, qmin, qmax, outputs)


def check_qparams(qparams: WeightQParams, rows: torch.Tensor) -> None:
    """Refuse a grid that does not fit the weight, and a weight that no grid can hold."""
    if not isinstance(qparams, WeightQParams):
        raise ConfigError(f"weight_qparams must be a dict or None, not a {type(qparams).__name__}.")
    if not rows.sum().isfinite() and not rows.isfinite().all():
        raise ConfigError(
            "The weight holds NaN or infinity, which integers cannot. Repair it, or keep the layer in float."
        )
    groups = () if qparams.group_size is None else (-(-rows.shape[1] // qparams.group_size),)
    if not qparams.scale.shape == qparams.zero_point.shape == (len(rows), *groups):
        raise ConfigError(
            f"The weight needs one scale and zero point, or {[len(rows), *groups]} of each, but has "
            f"{list(qparams.scale.shape)} and {list(qparams.zero_point.shape)}."
        )
    if not ((qparams.scale > 0) & qparams.scale.isfinite() & qparams.zero_point.isfinite()).all():
        raise ConfigError("A weight's scales must be positive and finite, and its zero points finite.")
    if not -128 <= qparams.qmin < qparams.qmax <= 127:
        raise ConfigError(f"A weight's grid must fit 8 bits, and {qparams.qmin}..{qparams.qmax} does not.")


def _signed(
    scale: Any, zero_point: Any, qmin: int, qmax: int, outputs: int, group_size: int | None = None
) -> WeightQParams:
    """One entry per row, with an unsigned grid moved down to lie around zero."""
    scale, zero_point = (torch.as_tensor(value).detach().float() for value in (scale, zero_point))
    if group_size is None:
        scale = scale.flatten().expand(outputs) if scale.numel() == 1 else scale.flatten()
        zero_point = zero_point.flatten()
    if zero_point.numel() == 1:
        zero_point = zero_point.reshape(()).expand(scale.shape)
    shift = (qmax + 1) // 2 if qmin >= 0 else 0
    return WeightQParams(scale.contiguous(), zero_point - shift, qmin - shift, qmax - shift, group_size)
