"""Weights whose products cannot saturate, on any CPU and for any input.

Without VNNI, x86 kernels multiply uint8 by int8 with an instruction that adds each two neighbouring products in
int16. That is exact if the two weights add up to at most 32767 / 255 = 128 in size. The usual remedy, 7-bit
weights, is more than it takes: few large weights lie side by side and have the same sign. So each row gets the
scale at which rounding it again and trimming the pairs that are still too large err least. Most rows keep theirs.
"""

from dataclasses import replace

import torch

from fxquant.core.layouts import from_rows
from fxquant.program.formats import Constants
from fxquant.program.program import Program, Step
from fxquant.steps import Layer

_CANDIDATES = 5
"""Scales to try, from a row's own to the one at which all its pairs fit."""
_WEIGHTS_AT_ONCE = 2**20


def without_saturation(program: Program, constants: Constants) -> tuple[Program, dict[str, torch.Tensor]]:
    fitted = dict(constants)

    def refitted(step: Step) -> Step:
        if not isinstance(step, Layer) or not step.has_byte_products:
            return step
        weight, rows = step.weight, step.rows(constants)
        taps = torch.Size(weight.shape[2:]).numel()
        if rows.values.shape[1] == taps and step.channels[0] == step.channels[1] > 1:
            return step  # depthwise kernels widen their bytes first
        qmax = step.input_qmax if step.mode == "dynamic" else program.formats[step.inputs[0]].qmax
        values, scale = f"{weight.values} for {qmax}", f"{weight.values} for {qmax}, {weight.scale}"
        if scale not in fitted:
            assert rows.scale is not None
            # In the order of the kernels' sums, with the channels last.
            given = rows.values.cpu().unflatten(1, (-1, taps)).mT
            parts = given.split(max(_WEIGHTS_AT_ONCE // given[0].numel(), 1))
            new, factors = map(
                torch.cat, zip(*(_fitted(part, (2**15 - 1) // qmax) for part in parts), strict=True)
            )
            fitted[values] = from_rows(new.mT.flatten(1), weight.shape, step.transposed_groups)
            fitted[scale] = rows.scale.cpu() * factors
        return replace(step, weight=replace(weight, values=values, scale=scale))

    return replace(program, steps=tuple(map(refitted, program.steps))), fitted


def _fitted(values: torch.Tensor, limit: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For int8 `values` of shape (rows, taps, channels): new ones, and the factor for each row's scale."""
    best, factors = values.clone(), torch.ones(len(values), device="cpu")
    sums = [(first + second).abs() for first, second in _pairs(values.float())]
    largest = torch.cat([*sums, factors[:, None]], 1).amax(1)
    over = largest > limit
    if not over.any():
        return best, factors
    given, least = values[over].float(), torch.full_like(largest[over], torch.inf)
    for index in range(_CANDIDATES):
        factor = (largest[over] / limit) ** (index / (_CANDIDATES - 1))
        wanted = given / factor[:, None, None]
        tried = _trimmed(_rounded(wanted), limit)
        errors = tried - wanted
        error = factor.square() * (errors.square().sum((1, 2)) + errors.sum(1).square().sum(1))
        better, least = error < least, error.minimum(least)
        rows = over.nonzero()[better, 0]
        best[rows], factors[rows] = tried[better].to(torch.int8), factor[better]
    return best, factors


def _rounded(wanted: torch.Tensor) -> torch.Tensor:
    """Neighbouring pixels are alike, so the errors of a channel's taps are made to cancel, at the least cost."""
    rounded = wanted.round()
    errors = rounded - wanted
    excess = errors.sum(1, keepdim=True).round()
    places = (errors * excess.sign()).argsort(1, descending=True).argsort(1)
    return (rounded - excess.sign() * (places < excess.abs())).clamp(-128, 127)


def _trimmed(values: torch.Tensor, limit: int) -> torch.Tensor:
    """No weight grows or changes its sign, so the pairs that were trimmed earlier still fit."""
    values = values.contiguous()
    for first, second in _pairs(values):
        total = first + second
        excess = total - total.clamp(-limit, limit)
        first -= (excess / 2).trunc()
        second -= excess - (excess / 2).trunc()
    return values


def _pairs(values: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """With an odd number of channels, some kernels fill up each tap and others do not, so any neighbours may meet."""
    flat = values.flatten(1)
    starts = (0, 1) if values.shape[2] % 2 and values.shape[1] > 1 else (0,)
    return [(flat[:, start:-1:2], flat[:, start + 1 :: 2]) for start in starts]
