"""Passes that change how a layer's input is rounded."""

from dataclasses import replace

import torch
from torch.fx import Node

from fxquant.accuracy.refinement import Refinement, SharedInput
from fxquant.accuracy.trials import Trial
from fxquant.graph.registry import recognise
from fxquant.ops.layer import LayerCall, LayerOp, layer_call
from fxquant.passes.numerics.operands import is_only_moved
from fxquant.passes.numerics.smoothing import bounded, smoothing_gains

_STRENGTHS = (0.35, 0.5, 0.65, 0.8)
_RANGE_SHARES = (0.5, 0.7, 0.85, 1.25)
_FEWEST_PATCHES = 64
"""On fewer, as of a pooled value, a narrower range looks better than it is."""
_LEAST_IMPROVEMENT = 0.15
"""Other ops may read the value too, and their errors are not measured."""


@torch.no_grad()
def equalise_channels(refinement: Refinement) -> None:
    """Cross-layer equalisation: give each channel the same weight range in the layers on both sides of it.

    The factors are applied where the value is rounded, so any activation may lie between the layers.
    Giving each channel the same observed range is tried too, which suits depthwise layers.
    """
    for inputs in refinement.inputs_by_gain("equalisation"):
        shared, width = inputs[-1], _width(inputs)
        gains = [1 / width, width**-0.5]
        if (produced := _row_ranges(shared.call["input"])) is not None and produced.shape == width.shape:
            read = torch.stack([_column_ranges(layer.call, len(width)) for layer in shared.layers]).amax(0)
            gains.append(
                torch.where(read * produced > 0, read / produced, (read / produced).nanmedian()).sqrt()
            )
        _try_gains(refinement, "equalisation", inputs, _trials(inputs), bounded(torch.stack(gains)))


@torch.no_grad()
def smooth_activations(refinement: Refinement) -> None:
    """SmoothQuant: move part of the imbalance between an input's channels into the weights."""
    for inputs in refinement.inputs_by_gain("smoothing"):
        width, trials = _width(inputs), _trials(inputs)
        power = torch.stack([trial.column_power(len(width)) for each in trials for trial in each]).sum(0)
        _try_gains(refinement, "smoothing", inputs, trials, smoothing_gains(width, power, _STRENGTHS))


@torch.no_grad()
def search_ranges(refinement: Refinement) -> None:
    """Narrow or widen each static range, by the error in the outputs of the layers that read it."""
    for shared in refinement.inputs("range search"):
        gain, grid = refinement.setting(shared)
        if grid is not None and shared.layers[0].record.held_out.shape[1] >= _FEWEST_PATCHES:
            scales = (grid.scale * torch.tensor(_RANGE_SHARES, device="cpu")).tolist()
            settings = [[(gain, replace(grid, scale=scale))] for scale in scales]
            refinement.try_settings("range search", [shared], _trials([shared]), settings, _LEAST_IMPROVEMENT)


def _trials(inputs: list[SharedInput]) -> list[list[Trial]]:
    return [[Trial(layer) for layer in shared.layers] for shared in inputs]


def _width(inputs: list[SharedInput]) -> torch.Tensor:
    widths = [each.channels.typical_width if each.point is None else each.channels.width for each in inputs]
    return torch.stack(widths).amax(0)


def _try_gains(
    refinement: Refinement,
    step: str,
    inputs: list[SharedInput],
    trials: list[list[Trial]],
    gains: torch.Tensor,
) -> None:
    finite = [gain.float() for gain in gains if gain.isfinite().all()]
    settings = [
        [(gain, None if each.point is None else each.channels.grid(gain)) for each in inputs]
        for gain in finite
    ]
    # After a view or a join, a gain keeps the value in float for longer, so it has to be worth more.
    is_costly = any(each.point is not None and is_only_moved(each.call["input"]) for each in inputs)
    if settings:
        refinement.try_settings(step, inputs, trials, settings, 0.4 if is_costly else _LEAST_IMPROVEMENT)


def _row_ranges(value: Node) -> torch.Tensor | None:
    """The largest weight of each output channel of the layer that gives `value`, activation aside."""
    call = recognise(value)
    if call and call.op.name == "activation":
        call = recognise(call["input"])
    if call is None or not isinstance(call.op, LayerOp) or call.module is None:
        return None
    return call.op.rows(layer_call(call.node).module).abs().amax(1).cpu().double()


def _column_ranges(call: LayerCall, channels: int) -> torch.Tensor:
    rows, groups = call.op.rows(call.module), call.op.groups(call.module)
    return (
        rows.reshape(groups, len(rows) // groups, channels // groups, -1).abs().amax((1, 3)).flatten().cpu()
    )
