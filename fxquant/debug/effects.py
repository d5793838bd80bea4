"""What each layer's error does to the model's output, when all other layers are in float.

Running the model once for each layer is exact, and too slow for a large one. So all layers are first ranked by
their effect to first order. Each layer's error e is added to its float result, times a factor t of zero. For random
signs v, the derivative of v . output by t is v . Je, with J the Jacobian from the layer to the output, and its mean
square is |Je|^2: the power of the output's error. One backward pass gives that for all layers at once. Each sample
has a t of its own, as the samples' terms are independent and so average out the chance in v.

A log or a saturated gate is far from linear, and a choice by value has no gradient. So the leaders by that
estimate, and by their own error, are then really run.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxquant.capture.batches import Arguments
from fxquant.capture.structure import leaves_of, map_leaves
from fxquant.core.errors import CALL_FAILURES
from fxquant.debug.layer_errors import Change, Error, decibels
from fxquant.debug.output_errors import paired

_MOST_RUNS = 12
"""So a model with no more layers than this has each one run."""
_LEADERS, _LEADERS_BY_OWN_ERROR = 3, 2
_MARGIN = 2.0
"""A layer is run while so many times its estimate would make it the worst."""
_PASSES = 4
"""With four samples that makes 16 draws, and an estimate's standard deviation is 1.5 dB. With one it is 3.5 dB."""


@dataclass(frozen=True)
class Effect:
    share: float
    """The error's power over that of what varies in an output, in the mean over the outputs."""
    estimate: float | None
    """The same to first order. None if the model has no gradient."""
    is_estimate: bool

    @property
    def sqnr(self) -> float:
        return decibels(1, self.share)


class Trial:
    """One call of the float model, with any layer's error added.

    `run(change)` makes the call from the same state each time, and passes each layer's result through `change`.
    `alone` has what each quantized layer gave on the float model's input, call by call.
    """

    def __init__(
        self, run: Callable[[Change], Any], alone: Mapping[str, Sequence[Sequence[torch.Tensor]]]
    ) -> None:
        self._run = run
        self.errors: dict[str, list[list[torch.Tensor | None]]] = defaultdict(list)
        waiting = {name: deque(results) for name, results in alone.items()}

        def note(name: str, result: Any) -> Any:
            if waiting.get(name):
                self.errors[name].append(_differences(_floats(result), waiting[name].popleft()))
            return result

        self.expected = run(note)

    def with_errors(self, scaled: Callable[[str, torch.Tensor], torch.Tensor], names: Sequence[str]) -> Any:
        waiting = {name: deque(self.errors.get(name, ())) for name in names}

        def add(name: str, result: Any) -> Any:
            if not waiting.get(name):
                return result
            errors = dict(zip(map(id, _floats(result)), waiting[name].popleft(), strict=False))

            def changed(x: Any) -> Any:
                error = errors.get(id(x))
                return x if error is None or error.shape != x.shape else x + scaled(name, error)

            return map_leaves(result, changed)

        return self._run(add)


def effects_in(
    trials: Sequence[Trial], own_sqnr: Mapping[str, float], varying_shares: Mapping[str, float]
) -> dict[str, Effect]:
    """For the quantized layers in `own_sqnr`. One that could be neither estimated nor run is left out."""
    weights = _weights(trials, varying_shares)
    names = [
        name for name in sorted(own_sqnr, key=own_sqnr.__getitem__) if any(name in t.errors for t in trials)
    ]
    if not weights:
        return {}
    estimates = _estimates(trials, names, weights)
    ranked = sorted(names, key=lambda name: -estimates.get(name, 0))
    queue = dict.fromkeys((*ranked[:_LEADERS], *names[:_LEADERS_BY_OWN_ERROR], *ranked))
    measured: dict[str, float] = {}
    for number, name in enumerate(list(queue)[:_MOST_RUNS]):
        is_leader = number < _LEADERS + _LEADERS_BY_OWN_ERROR or len(names) <= _MOST_RUNS
        if is_leader or _MARGIN * estimates.get(name, math.inf) >= max(measured.values()):
            measured[name] = sum(_measured(trial, name, weights, len(trials)) for trial in trials)
    # Where the leaders' estimates were too high, as before a log, the next ones' are too. None may pass the worst.
    worst = max(measured.values(), default=0)
    effects = {name: Effect(min(share, 0.99 * worst), share, True) for name, share in estimates.items()}
    return effects | {name: Effect(share, estimates.get(name), False) for name, share in measured.items()}


def _weights(trials: Sequence[Trial], varying_shares: Mapping[str, float]) -> dict[str, float]:
    """For each output, what turns its squared error into its part of an `Effect`'s share."""
    powers: dict[str, Error] = defaultdict(Error)
    for trial in trials:
        for name, x, _ in paired(trial.expected, trial.expected):
            powers[name].add(x, x)
    signals = {name: e.signal * varying_shares.get(name, 1) for name, e in powers.items() if e.signal > 0}
    return {name: 1 / (signal * len(signals)) for name, signal in signals.items()}


def _measured(trial: Trial, layer: str, weights: Mapping[str, float], trials: int) -> float:
    """An output that changes its shape, as a list of detections may, counts as lost."""
    share = 0.0
    for name, expected, actual in paired(trial.expected, trial.with_errors(lambda _, error: error, [layer])):
        if expected.shape != actual.shape:
            share += 1 / (len(weights) * trials)
        elif name in weights:
            (error := Error()).add(expected, actual)
            share += weights[name] * error.noise
    return share


def _estimates(
    trials: Sequence[Trial], names: Sequence[str], weights: Mapping[str, float]
) -> dict[str, float]:
    """Without the layers that no gradient reaches. Empty if the model cannot be differentiated at all."""
    generator, shares = torch.Generator().manual_seed(0), defaultdict[str, float](float)
    try:
        for trial in trials:
            for name, share in _first_order(trial, names, weights, generator):
                shares[name] += share / _PASSES
    except CALL_FAILURES:  # as when it calls numpy, or overwrites what a gradient needs
        return {}
    return {name: share for name, share in shares.items() if not math.isnan(share)}


def _first_order(
    trial: Trial, names: Sequence[str], weights: Mapping[str, float], generator: torch.Generator
) -> list[tuple[str, float]]:
    factors: list[tuple[str, torch.Tensor]] = []

    def scaled(name: str, error: torch.Tensor) -> torch.Tensor:
        shape = (len(error), *[1] * (error.dim() - 1)) if error.dim() > 1 else ()
        factors.append((name, factor := error.new_zeros(shape, requires_grad=True)))
        return factor * error

    with torch.enable_grad():
        result = trial.with_errors(scaled, names)
    outputs = [
        (weights[name], y) for name, y, _ in paired(result, result) if name in weights and y.requires_grad
    ]
    found = []
    for _ in range(_PASSES if outputs and factors else 0):
        probes = [
            torch.randn(y.shape, generator=generator).sign().to(y) * y.isfinite() * math.sqrt(weight)
            for weight, y in outputs
        ]
        slopes = torch.autograd.grad(
            [y for _, y in outputs], [t for _, t in factors], probes, retain_graph=True, allow_unused=True
        )
        pairs = zip(factors, slopes, strict=True)
        found += [
            (name, float(slope.double().square().sum())) for (name, _), slope in pairs if slope is not None
        ]
    return found


def _floats(value: Any) -> list[torch.Tensor]:
    return [x for x in leaves_of(value) if isinstance(x, torch.Tensor) and x.is_floating_point()]


def _differences(exact: Sequence[torch.Tensor], alone: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    """A recurrent layer has several results, which both give in the same order."""
    pairs = zip(exact, alone, strict=False)
    return [(y.to(x) - x).nan_to_num(0, 0, 0) if x.shape == y.shape else None for x, y in pairs]


def batch_size(arguments: Arguments) -> int:
    """The length that the first axis of most of the tensors has, or 1."""
    lengths = [len(x) for x in leaves_of(arguments) if isinstance(x, torch.Tensor) and x.dim()]
    return max(lengths, key=lengths.count, default=1)


def first_samples(value: Any, batch: int, count: int) -> Any:
    """`value` with its tensors of length `batch` cut to `count`. A model may well refuse the result."""
    return map_leaves(
        value, lambda x: x[:count] if isinstance(x, torch.Tensor) and x.dim() and len(x) == batch else x
    )
