"""Which layer is to blame for a quantized model's error."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from fxquant.capture.batches import Arguments, ToInputs, calls_from
from fxquant.debug.effects import Effect
from fxquant.debug.histograms import Histogram
from fxquant.debug.layer_errors import LayerError
from fxquant.debug.output_errors import Output
from fxquant.debug.parts import checked_module
from fxquant.debug.study import Study
from fxquant.debug.tables import Column, Result

NOTABLE_CLIPPING = 0.001
_NOTABLE_GAP = 3.0
"""In dB. A figure that is so much below an output's own is printed beside it."""
_OUTPUTS_SHOWN = 6


@dataclass(frozen=True)
class Row:
    name: str
    op: str
    mode: str
    own_sqnr: float
    """In dB, when the layer alone is quantized: it is given the float model's input."""
    accumulated_sqnr: float
    """In dB, with the error of every layer before it."""
    clipped: float | None
    """The share of its input values beyond their fixed range. None if there is no such range."""
    effect_sqnr: float = math.nan
    """In dB, that of what varies in the model's outputs when this layer alone is quantized. NaN if it is not known."""
    is_estimate: bool = False
    """Whether `effect_sqnr` comes from gradients, and not from running the model."""


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    output_sqnr: float
    """In dB, over all float outputs and batches."""
    rows: tuple[Row, ...]
    """Worst first, by `effect_sqnr`, and by `own_sqnr` where that is not known."""
    outputs: tuple[Output, ...] = ()

    _columns = (
        *map(Column, ("layer", "op", "mode")),
        *(Column(title, numeric=True) for title in ("effect dB", "own dB", "accumulated dB", "clipped")),
    )
    _totals = ("suggestion",)
    _shown = 25

    @property
    def suggestion(self) -> str | None:
        """The line of Python that keeps the worst layer in float. None if no layer is quantized."""
        worst = self.worst
        return None if worst is None else config_line(worst.name)

    @property
    def worst(self) -> Row | None:
        return next((row for row in self.rows if row.mode != "float"), None)

    def _cells(self, row: Row) -> tuple[str, ...]:
        clipped = "" if row.clipped is None else f"{row.clipped:.3%}"
        effect = "" if math.isnan(row.effect_sqnr) else f"{'~' * row.is_estimate}{row.effect_sqnr:.1f}"
        figures = effect, f"{row.own_sqnr:.1f}", f"{row.accumulated_sqnr:.1f}"
        return row.name, row.op, row.mode, *figures, clipped

    def _conclusions(self) -> list[str]:
        lines = [f"Output SQNR: {self.output_sqnr:.1f} dB."]
        for output in sorted(self.outputs, key=lambda output: output.varying_sqnr)[:_OUTPUTS_SHOWN]:
            if (remarks := _remarks(output)) or len(self.outputs) > 1:
                lines.append(f"    {output.name}: {'; '.join((f'{output.sqnr:.1f} dB', *remarks))}.")
        if len(self.outputs) > _OUTPUTS_SHOWN:
            lines.append(f"    ... and {len(self.outputs) - _OUTPUTS_SHOWN} better outputs.")
        if (worst := self.worst) is not None:
            figure = f"which alone brings the output to {worst.effect_sqnr:.1f} dB"
            figure = f"at {worst.own_sqnr:.1f} dB" if math.isnan(worst.effect_sqnr) else figure
            lines.append(f"The worst layer is {worst.name}, {figure}. To keep it in float:")
            lines.append(f"    {self.suggestion}")
            if worst.clipped and worst.clipped > NOTABLE_CLIPPING:
                lines.append(
                    f"{worst.clipped:.1%} of its input is clipped, so calibrating on data like this, or "
                    "get_default_qconfig(mode='dynamic') in place of None, may be enough."
                )
        return lines


def _remarks(output: Output) -> list[str]:
    remarks, notable = [], output.sqnr - _NOTABLE_GAP
    if output.varying_sqnr < notable:
        remarks.append(f"{output.varying_sqnr:.1f} dB in what varies")
    if poor := [f"{each.index} ({each.sqnr:.1f})" for each in output.worst_channels if each.sqnr < notable]:
        median = f"the median channel on axis {output.channel_axis} has {output.median_channel_sqnr:.1f} dB"
        remarks.append(f"{median}, and the worst are {', '.join(poor)}")
    return remarks


def config_line(name: str) -> str:
    return f"qconfig_mapping.set_module_name({name!r}, None)"


def compare(
    float_model: nn.Module, quantized: nn.Module, batches: Iterable[Any], *, to_inputs: ToInputs | None = None
) -> Comparison:
    """The error of each output of a converted or reference model, and each layer's part in that, worst first."""
    return compare_in_full(float_model, quantized, calls_for(quantized, batches, to_inputs))[0]


def calls_for(
    quantized: nn.Module, batches: Iterable[Any], to_inputs: ToInputs | None
) -> Iterator[Arguments]:
    return calls_from(checked_module(quantized, "compare"), batches, to_inputs)


def compare_in_full(
    float_model: nn.Module, quantized: nn.Module, calls: Iterable[Arguments]
) -> tuple[Comparison, dict[str, list[Histogram]]]:
    """Also the histograms of each layer's rounded inputs."""
    study = Study(float_model, quantized, calls)
    histograms = {name: list(layer.inputs.values()) for name, layer in study.layers.items()}
    return comparison_of(study), histograms


def comparison_of(study: Study) -> Comparison:
    rows = (_row(name, layer, study.effects.get(name)) for name, layer in study.layers.items())
    outputs = tuple(error.result(name) for name, error in study.outputs.by_name.items())
    return Comparison(study.outputs.sqnr, tuple(sorted(rows, key=_rank)), outputs)


def _row(name: str, layer: LayerError, effect: Effect | None) -> Row:
    total = sum(histogram.total for histogram in layer.inputs.values())
    clipped = sum(histogram.clipped for histogram in layer.inputs.values()) / total if total else None
    figures = layer.own.sqnr, layer.accumulated.sqnr, clipped
    if effect is None:
        return Row(name, layer.op, layer.mode, *figures, math.inf if layer.mode == "float" else math.nan)
    return Row(name, layer.op, layer.mode, *figures, effect.sqnr, effect.is_estimate)


def _rank(row: Row) -> tuple[float, float]:
    return math.inf if math.isnan(row.effect_sqnr) else row.effect_sqnr, row.own_sqnr
