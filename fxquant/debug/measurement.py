"""Everything that a report or the command line says about a converted model, measured in one go."""

import itertools
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from fxquant.capture.batches import Arguments
from fxquant.debug.compare import Comparison, compare_in_full
from fxquant.debug.histograms import Histogram
from fxquant.debug.parts import evaluating, float_layers_around, stored_bytes
from fxquant.debug.profile import rounds, seconds_of
from fxquant.debug.summary import summary_on


@dataclass(frozen=True)
class Figures:
    float_bytes: int
    int8_bytes: int
    float_ms: float
    int8_ms: float
    output_sqnr: float
    int8_share: float


@dataclass(frozen=True)
class Measurement:
    figures: Figures
    comparison: Comparison
    histograms: Mapping[str, list[Histogram]]
    timed_on: Arguments


def measure(
    float_model: nn.Module,
    quantized: nn.Module,
    calls: Iterable[Arguments],
    timed_on: Arguments | None = None,
) -> Measurement:
    """Times are those of the first call, unless `timed_on` gives another."""
    calls = iter(calls)
    first = list(itertools.islice(calls, 1))
    comparison, histograms = compare_in_full(float_model, quantized, itertools.chain(first, calls))
    timed_on = timed_on or first[0]
    figures = Figures(
        stored_bytes(float_model),
        stored_bytes(quantized),
        *side_by_side_ms(float_model, quantized, timed_on),
        comparison.output_sqnr,
        summary_on(quantized, timed_on if float_layers_around(quantized) else None).int8_share,
    )
    return Measurement(figures, comparison, histograms, timed_on)


def side_by_side_ms(
    first: nn.Module, second: nn.Module, arguments: Arguments, repeats: int | None = None
) -> tuple[float, float]:
    """The median call of each model. They take turns, so that a change in the machine's speed falls on both."""

    def warm_call(model: nn.Module) -> float:
        seconds_of(model, arguments)  # the other model has just had the caches
        return seconds_of(model, arguments)

    with evaluating(first), evaluating(second):
        turns = [(warm_call(first), warm_call(second)) for _ in rounds(repeats)]
    first_ms, second_ms = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    return first_ms, second_ms
