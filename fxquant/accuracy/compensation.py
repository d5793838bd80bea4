"""Weight rounding in which later columns make up for the errors of earlier ones (GPTQ)."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fxquant.accuracy.records import Moments
from fxquant.accuracy.refinement import Refinement
from fxquant.accuracy.trials import RecordedLayer
from fxquant.core.qparams import WeightQParams
from fxquant.core.rotation import rotated, unrotated
from fxquant.passes.numerics.decisions import LayerChoice
from fxquant.passes.numerics.quantize_weights import correctable_rows, over_gain, weight_grid

_PANEL = 64
"""Columns are rounded one by one, and their errors are passed on to the rest so many at a time."""
_LEAST_DAMPING = 0.001
_DAMPING_ROUNDS = 4
_STEP = "compensated rounding"
COMPENSATED_SHARE = 0.4
"""About what compensated rounding leaves of the power of a weight's error."""

Rounded = tuple[torch.Tensor, WeightQParams]


@torch.no_grad()
def compensate_rounding(refinement: Refinement) -> None:
    """Round each weight so that the errors cancel in the layer's output, given how its inputs vary together."""
    compensate_for_outputs(refinement, {})


def compensate_for_outputs(refinement: Refinement, influences: Mapping[str, Moments]) -> None:
    """The same for the model's outputs, where a layer's influence on those is known. Only they can judge that."""
    for first in refinement.layers(_STEP):
        if (calls := refinement.calls_like(first))[0] is not first:
            continue
        if weighed := [influences[layer.name] for layer in calls if layer.name in influences]:
            if rounded := _rounded(refinement, first, weighed):
                refinement.adopt_choices(_STEP, calls, _choices(refinement, calls, rounded, influences))
        elif rounded := _rounded(refinement, first, [layer.record for layer in calls]):
            refinement.try_choices(_STEP, calls, _choices(refinement, calls, rounded, {}))


def _choices(
    refinement: Refinement,
    calls: Sequence[RecordedLayer],
    rounded: Rounded,
    influences: Mapping[str, Moments],
) -> list[LayerChoice]:
    choices = []
    for layer in calls:
        choice, record = refinement.choice(layer), influences.get(layer.name, layer.record)
        mean = choice.input_mean if _is_mean_settled(choice) else record.mean * (1 - 1 / record.count)
        choices.append(replace(choice, rounded=rounded, input_mean=mean))
    return choices


def _is_mean_settled(choice: LayerChoice) -> bool:
    """The defaults need the mean of all the data for a raw input, and give zeros where a bias would do harm."""
    return choice.off_centre or (choice.input_mean is not None and not choice.input_mean.any())


def _rounded(refinement: Refinement, first: RecordedLayer, records: Sequence[Moments]) -> Rounded | None:
    choice, input_grid, record = refinement.choice(first), refinement.grid(first), records[0]
    rows = unrotated(over_gain(first.call, choice.input_gain), choice.input_rotation)
    grid = weight_grid(first.call, first.scheme, rows, input_grid.scale if input_grid else None)
    # A corrected bias takes out the mean's part of the error, but only for data with the same mean.
    is_corrected = correctable_rows(first.call, choice.wide or first.scheme.is_wide).all()
    mean_share = 0.0 if choice.off_centre else 0.05 if is_corrected and not _is_mean_settled(choice) else 1.0
    covariances = (_damped_covariance(each, choice.input_gain, mean_share) for each in records)
    covariance = _rotated(functools.reduce(torch.Tensor.add_, covariances), record, choice.input_rotation)
    values = _compensated(rows, grid, record, covariance)
    return None if values is None else (values, grid)


def _rotated(covariance: torch.Tensor, record: Moments, size: int) -> torch.Tensor:
    """A rotation mixes the blocks of a linear's columns, so they are joined and cut apart again."""
    if size == 1:
        return covariance
    whole = torch.block_diag(*covariance)
    kept = slice(record.columns)
    whole[kept, kept] = rotated(rotated(whole[kept, kept], size).mT, size)
    return torch.stack([part.split(record.width, 1)[n] for n, part in enumerate(whole.split(record.width))])


def _damped_covariance(record: Moments, gain: torch.Tensor | None, mean_share: float) -> torch.Tensor:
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
    # Half of the damping goes by the mean, or errors would be heaped on the columns that were quiet by chance.
    _damp(covariance, (diagonal + 1) / 2, record.width / record.count)
    return covariance


def _damp(covariance: torch.Tensor, units: torch.Tensor, scarcity: float) -> None:
    """Add `scarcity` times the geometric mean of the result's eigenvalues to the diagonal, both in `units`.

    Too few patches make the small eigenvalues smaller, each by a factor. So the remedy has to be on their scale, which
    for a photograph's pixels is a thousandth of the diagonal's. The mean is the determinant's root, found by iterating.
    """
    diagonal, damping = covariance.diagonal(0, 1, 2), torch.full_like(units[:, :1], _LEAST_DAMPING + scarcity)
    diagonal += damping * units
    for _ in range(_DAMPING_ROUNDS):
        pivots = torch.linalg.cholesky_ex(covariance).L.diagonal(0, 1, 2).square()
        typical = (pivots / units).log().mean(1, keepdim=True).exp().nan_to_num(1).clamp(max=1)
        before, damping = damping, _LEAST_DAMPING + scarcity * typical
        diagonal += (damping - before) * units
        if (damping > before / 2).all():
            break


def _compensated(
    rows: torch.Tensor, grid: WeightQParams, record: Moments, covariance: torch.Tensor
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
