"""Rounds a conv's weight so that the errors of neighbouring taps cancel.

Neighbouring pixels are alike, so what reaches the output is mostly the local sums of a kernel's errors. A
weight that lies nearly halfway between two levels can take either one at almost no cost, and so mend a sum.
"""

from typing import Any

import torch

from fxquant.core.qparams import WeightQParams

_LIKENESS = 0.85
"""The correlation that is assumed between pixels, as a factor for each pixel of distance."""
_OWN_SHARE = 0.1
"""The share of a pixel's power that is assumed to be its alone. It bounds the loss if the input is noise."""
_LONGEST_ROW = 1024
"""Wider layers lie deep in a network, where neighbours differ more, and they would slow conversion."""


def balanced_values(layer: Any, rows: torch.Tensor, grid: WeightQParams) -> torch.Tensor | None:
    """The int8 rows, each less than a step from its weight. None if the layer takes the nearest levels."""
    taps = layer.weight.shape[2:].numel()
    if taps == 1 or rows.shape[1] > _LONGEST_ROW or grid.group_size is not None or rows.numel() == 0:
        return None
    likeness = _tap_likeness(layer).to(rows)
    values = grid.quantize(rows).to(rows).reshape(-1, taps)
    errors = values - (rows / grid.scale[:, None] + grid.zero_point[:, None]).reshape(-1, taps)
    moves = -errors.sign()
    moves *= (values + moves >= grid.qmin) & (values + moves <= grid.qmax) & (errors.abs() > 0.01)
    # Moving tap i changes the expected squared error by 1 + 2 * moves[i] * pull[i]. The best move goes first.
    pull, kernels = errors @ likeness, torch.arange(len(values), device=rows.device)
    while len(kernels):
        change, tap = (moves * pull).min(1)
        pays = (change < -0.5).nonzero()[:, 0]
        kernels, tap, moves, pull = kernels[pays], tap[pays, None], moves[pays], pull[pays]
        move = moves.gather(1, tap)
        values[kernels[:, None], tap] += move
        pull.addcmul_(move, likeness[tap[:, 0]])
        moves.scatter_(1, tap, 0)
    return values.view(rows.shape).to(torch.int8)


def _tap_likeness(layer: Any) -> torch.Tensor:
    """The assumed correlation between the inputs of any two taps."""
    geometry = zip(layer.kernel_size, layer.dilation, strict=True)
    axes = [torch.arange(size, device="cpu") * gap for size, gap in geometry]
    places = torch.cartesian_prod(*axes).view(-1, len(axes))
    apart = (places[:, None] - places).float()
    if layer.transposed:
        apart /= torch.tensor(layer.stride, device="cpu")
    # Taps of a transposed conv that are no whole number of strides apart never meet in one output.
    meet = (apart == apart.round()).all(2)
    return ((1 - _OWN_SHARE) * _LIKENESS ** apart.norm(dim=2) * meet).fill_diagonal_(1)
