"""Measures a way to quantize a layer, on patches that no choice was fitted to."""

import math
from dataclasses import dataclass

import torch

from fxquant.accuracy.records import InputRecord
from fxquant.config.scheme import Scheme
from fxquant.core.qparams import ActivationQParams
from fxquant.core.rotation import rotated, unrotated
from fxquant.nn.rounding import DynamicRounding, StaticRounding
from fxquant.observers.statistics import ChannelStatistics
from fxquant.ops.layer import LayerCall
from fxquant.passes.numerics.balanced_rounding import balanced_values
from fxquant.passes.numerics.decisions import LayerChoice
from fxquant.passes.numerics.noise import TINY, RowSample, column_power
from fxquant.passes.numerics.quantize_weights import correctable_rows, weight_grid

_MEASURED_ROWS = 192


@dataclass(frozen=True)
class RecordedLayer:
    name: str
    call: LayerCall
    scheme: Scheme
    record: InputRecord


class Trial:
    """Errors are shares of each output channel's power, averaged over some of the channels."""

    def __init__(self, layer: RecordedLayer) -> None:
        self.layer, record = layer, layer.record
        self._rows = layer.call.op.rows(layer.call.module)
        sample = RowSample(layer.call, _MEASURED_ROWS)
        self._chosen = sample.indices
        self._weight, self._patches = self._rows[self._chosen], record.held_out.contiguous()
        self._output = self._patches @ self._weight.mT
        spread = (record.variance + record.mean.square() / 16)[:, None]
        power = self._output.var(1, correction=0) + (self._weight.square() * spread).sum(2) / 4
        self._importance = sample.importance(power)
        by_column = self._rows.reshape(record.groups, -1, record.columns, 1)
        self._column_power = column_power(by_column, spread.flatten().cpu().double())

    def column_power(self, channels: int) -> torch.Tensor:
        """For each input channel, the error that a unit of noise in it causes."""
        return self._column_power.view(channels, -1).sum(1)

    def error(self, choice: LayerChoice, grid: ActivationQParams | None, weight_share: float = 1.0) -> float:
        """`weight_share` scales the power of the weight's error, where a later step will take the rest away."""
        gain = torch.ones_like(self._patches[:, :1])
        if choice.input_gain is not None:
            per_channel = choice.input_gain.to(gain)[:, None]
            gain = (gain.view(len(per_channel), -1) * per_channel).view_as(gain)
        size = choice.input_rotation
        scaled = unrotated(self._weight / gain, size)
        weight_error = (self._rounded_weight(choice, scaled, gain) - scaled) * math.sqrt(weight_share)
        output = (
            self._rounded_input(choice, rotated(self._patches * gain, size), grid)
            @ (scaled + weight_error).mT
        )
        if choice.input_mean is not None:
            shift = rotated(choice.input_mean.to(gain)[:, None] * gain, size) @ weight_error.mT
            is_wide = choice.wide or self.layer.scheme.is_wide
            output -= (
                shift
                * (correctable_rows(self.layer.call, is_wide) | choice.off_centre)[self._chosen][:, None]
            )
        return float(((output - self._output).square().mean(1) * self._importance).sum(1).mean())

    def clipping_risk(
        self, seen: ChannelStatistics, gain: torch.Tensor | None, grid: ActivationQParams
    ) -> float:
        """The error from clipping the rare extremes, which a few hundred patches do not show.

        Each channel is taken to pass its extreme once more in as much data, by an exponential amount.
        """
        step, count = grid.scale / (1.0 if gain is None else gain.double()), seen.count.clamp(min=1)
        error = torch.zeros((), device="cpu")
        sides = ((seen.maximum, grid.qmax - grid.zero_point), (-seen.minimum, grid.zero_point - grid.qmin))
        for extremes, steps in sides:
            peak = extremes.double().clamp(min=TINY)
            spikes = count * seen.mean_square / peak.square()
            tail = peak / (2 + 2 * spikes.clamp(1, 1e12).log())
            # A limit that many channels reach is the activation's own, and nothing lies beyond it.
            at_limit = peak > 0.99 * peak.max()
            tail = torch.where(at_limit & (at_limit.sum() > 2), TINY, tail)
            over, spare = (peak - steps * step).clamp(min=0), (steps * step - peak).clamp(min=0)
            error = error + ((over + tail).square() + tail.square()) * (-spare / tail).exp() / count
        return float((error * self.column_power(len(error))).sum())

    def _rounded_weight(self, choice: LayerChoice, scaled: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        values, grid = choice.rounded or (None, None)
        if values is not None and grid is not None:
            return grid.dequantize(values)[self._chosen]
        if self.layer.scheme.tunable:
            rows = scaled.flatten(0, 1)
            grid = weight_grid(self.layer.call, self.layer.scheme, rows, None)
            balanced = (
                None if choice.input_mean is None else balanced_values(self.layer.call.module, rows, grid)
            )
            return grid.dequantize(grid.quantize(rows) if balanced is None else balanced).view_as(scaled)
        # Another observer may share one scale among all the rows.
        grid = weight_grid(self.layer.call, self.layer.scheme, self._rows, None)
        return grid.dequantize(grid.quantize(self._rows))[self._chosen]

    def _rounded_input(
        self, choice: LayerChoice, x: torch.Tensor, grid: ActivationQParams | None
    ) -> torch.Tensor:
        if choice.mode == "static":
            return StaticRounding("", grid).to(x.device)(x)
        if choice.mode == "dynamic":
            # A conv's range covers a whole sample, for which all the patches stand in.
            is_linear = self.layer.call.module.weight.dim() == 2
            return DynamicRounding(-1 if is_linear else -3, choice.input_qmax(self.layer.scheme))(x)
        return x
