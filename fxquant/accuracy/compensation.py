"""Weight rounding in which later columns make up for the errors of earlier ones (GPTQ)."""

import functools
from dataclasses import replace

import torch

from fxquant.accuracy.records import InputRecord
from fxquant.accuracy.refinement import Refinement
from fxquant.core.qparams import WeightQParams
from fxquant.passes.numerics.quantize_weights import correctable_rows, over_gain, weight_grid

_PANEL = 64
"""Columns are rounded one by one, and their errors are passed on to the rest so many at a time."""
_LEAST_DAMPING = 0.01


@torch.no_grad()
def compensate_rounding(refinement: Refinement) -> None:
    """Round each weight so that the errors cancel in the layer's output, given how its inputs vary together."""
    for first in refinement.layers("compensated rounding"):
        if (calls := refinement.calls_like(first))[0] is not first:
            continue
        gain, input_grid = refinement.choice(first).input_gain, refinement.grid(first)
        rows = over_gain(first.call, gain)
        grid = weight_grid(first.call, first.scheme, rows, input_grid.scale if input_grid else None)
        # A corrected bias takes out the mean's part of the error, but only for data with the same mean.
        mean_share = 0.05 if correctable_rows(first.call, first.scheme.is_wide).all() else 1.0
        covariances = (_damped_covariance(layer.record, gain, mean_share) for layer in calls)
        covariance = functools.reduce(torch.Tensor.add_, covariances)
        if (values := _compensated(rows, grid, first.record, covariance)) is not None:
            choices = [
                replace(refinement.choice(layer), rounded=(values, grid), input_mean=_mean(layer.record))
                for layer in calls
            ]
            refinement.try_choices("compensated rounding", calls, choices)


def _mean(record: InputRecord) -> torch.Tensor:
    return record.mean * (1 - 1 / record.count)


def _damped_covariance(record: InputRecord, gain: torch.Tensor | None, mean_share: float) -> torch.Tensor:
    """That of the input after `gain`, trusted the less the fewer patches there were for each column."""
    mean = record.in_blocks(record.mean[:, None])
    covariance = record.covariance().addcmul_(mean.mT, mean, value=mean_share)
    if gain is not None:
        columns = gain.to(mean).repeat_interleave(record.groups * record.columns // len(gain))
        factors = record.in_blocks(columns.view(record.groups, 1, -1))
        covariance.mul_(factors).mul_(factors.mT)
    diagonal = covariance.diagonal(0, 1, 2)
    typical = diagonal.mean(1, keepdim=True)
    covariance /= torch.where(typical > 0, typical, 1)[:, :, None]
    damping = _LEAST_DAMPING + record.width / record.count / 2
    diagonal += damping * diagonal + _LEAST_DAMPING * diagonal.median(1, keepdim=True).values + 1e-5
    return covariance


def _compensated(
    rows: torch.Tensor, grid: WeightQParams, record: InputRecord, covariance: torch.Tensor
) -> torch.Tensor | None:
    """The int8 rows, or None if the covariance cannot be factored."""
    # The columns that matter most go first, while many others are left to make up for them.
    rising = covariance.diagonal(0, 1, 2).argsort(1)
    block = torch.arange(len(rising), device=rows.device)[:, None]
    lower, failed = torch.linalg.cholesky_ex(
        covariance[block[:, :, None], rising[:, :, None], rising[:, None]]
    )
    if failed.any():
        return None
    carry = (lower / lower.diagonal(0, 1, 2)[:, None]).flip(1, 2).mT.contiguous()
    order = rising.flip(1)

    def arranged(matrix: torch.Tensor) -> torch.Tensor:
        by_group = matrix.expand_as(rows).reshape(record.groups, -1, record.columns)
        return record.in_blocks(by_group, fill=1).mT[block, order]

    scale, zero_point = (
        part[:, None]
        if grid.group_size is None
        else part.repeat_interleave(grid.group_size, 1)[:, : rows.shape[1]]
        for part in (grid.scale, grid.zero_point)
    )
    values = _round_in_turn(arranged(rows), arranged(scale), arranged(zero_point), carry, grid)
    return record.from_blocks(values[block, order.argsort(1)].mT).reshape(rows.shape).to(torch.int8)


def _round_in_turn(
    weight: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor,
    carry: torch.Tensor,
    grid: WeightQParams,
) -> torch.Tensor:
    """Tensors are (blocks, columns, rows). `carry[j, i]` is how much of column i's error column j takes on."""
    values, errors = torch.empty_like(weight), torch.empty_like(weight)
    for start in range(0, weight.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        targets = torch.baddbmm(weight[:, panel], carry[:, panel, :start], errors[:, :start])
        for index in range(start, start + targets.shape[1]):
            column = slice(index, index + 1)
            target = targets[:, index - start, None] + carry[:, column, start:index] @ errors[:, start:index]
            step, zero = scale[:, column], zero_point[:, column]
            values[:, column] = value = (
                torch.addcdiv(zero, target, step).round_().clamp_(grid.qmin, grid.qmax)
            )
            errors[:, column] = torch.addcmul(weight[:, column], zero - value, step)
    return values
