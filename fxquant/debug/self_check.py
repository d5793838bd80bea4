"""`quantize` holds its result against the float model on the first calibration data, and warns if it is poor.

When all is well that costs one run of a few samples in torch ops: the float outputs are calibration's own, and
nothing is compiled. The model that the user gets is never called, so it keeps its state, and its kernels have yet to
settle on a size. Only a result that looks poor is studied, on copies of both models.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxquant.backends.range_watch import unwatched
from fxquant.capture.batches import Arguments
from fxquant.capture.copies import copy_model
from fxquant.capture.structure import cloned, leaves_of
from fxquant.core.errors import listed, warn
from fxquant.debug.compare import comparison_of, config_line
from fxquant.debug.effects import batch_size, first_samples
from fxquant.debug.layer_errors import decibels
from fxquant.debug.output_errors import OutputErrors, paired
from fxquant.debug.study import Study
from fxquant.eager.graphs.gate import without_graphs
from fxquant.graph.example import ordinary_tensors, trial_run

POOR = 15.0
"""In dB: an error of a sixth of the signal. Sound int8 models have 25 to 45, and sound 4-bit ones about 20."""
POOR_VARIATION = 10.0
"""The same for what varies from sample to sample. That may be a small part of a sound model's output."""
_GOAL = 20.0
"""What a remedy is to reach."""
_MOST_BLAMED = 4

_ENOUGH_VALUES, _FEWEST_VALUES, _MOST_CALLS = 256, 8, 16
"""Calls are noted until their outputs have enough values. A very few may all lie near zero by chance."""
_LIGHT_WORK = 1 << 30
"""Input values times weights, which is about the most multiply-adds that a call can take. Above it, calls are cut."""
_MOST_STUDIED = 16
"""Samples of one call."""

_CHOOSERS = ("topk", "sort", "argmax", "argmin", "nonzero", "nms", "masked_select", "multinomial")


@dataclass(frozen=True)
class _Noted:
    arguments: Arguments
    short: Arguments
    expected: Any
    """For `short`, if the samples of a batch do not affect one another."""


@dataclass(frozen=True)
class _Fault:
    subject: str
    sqnr: float
    advice: str = ""


class SelfCheck:
    def __init__(self, float_model: nn.Module) -> None:
        self._float_model, self._noted, self._values = float_model, list[_Noted](), 0
        self._weights = sum(x.numel() for x in float_model.parameters())

    @contextlib.contextmanager
    def noting(self, prepared: nn.Module) -> Iterator[None]:
        """Keeps the first calls of `prepared`, whose results are the float model's."""
        calls = list[Arguments]()

        @_suppressing()
        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            is_wanted = self._values < _ENOUGH_VALUES and len(self._noted) < _MOST_CALLS
            calls.append(cloned((args, kwargs)) if is_wanted else ((), {}))

        @_suppressing()
        def after(_: nn.Module, __: Any, output: Any) -> None:
            arguments = calls.pop()
            if not calls and _size(arguments):  # a model may call itself
                batch, count = batch_size(arguments), self._affordable(arguments)
                short, expected = (first_samples(each, batch, count) for each in (arguments, output))
                self._noted.append(_Noted(arguments, short, cloned(expected)))
                self._values += _size(output) if self._is_light(arguments) else _ENOUGH_VALUES

        with (
            prepared.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
            prepared.register_forward_hook(after),
        ):
            yield

    def note(self, arguments: Arguments) -> None:
        """In place of `noting`, where there is no plain calibration. It runs a copy of the float model."""
        batch = batch_size(arguments)
        for count in dict.fromkeys((self._affordable(arguments), batch)):
            with _suppressing(), _aside():
                short = first_samples(arguments, batch, count)
                self._noted.append(
                    _Noted(arguments, short, _call(copy_model(self._float_model).eval(), short))
                )
                return

    def _is_light(self, arguments: Arguments) -> bool:
        return _size(arguments) * self._weights <= _LIGHT_WORK

    def _affordable(self, arguments: Arguments) -> int:
        batch = batch_size(arguments)
        return batch if self._is_light(arguments) else 1 if batch < 16 else 2

    def judge(self, stand_in: Callable[[], nn.Module], portable: Callable[[], nn.Module]) -> None:
        """Both give a model that computes what the result does and may be used up. The second must be converted."""
        message = None
        with _suppressing(), _aside():
            if self._noted and not self._looks_sound(stand_in):
                message = self._complaint(portable)
        if message:
            warn(message)

    def _looks_sound(self, stand_in: Callable[[], nn.Module]) -> bool:
        with _suppressing(), trial_run(model := stand_in()):  # it may refuse a shorter batch
            pairs = [(each.expected, _call(model, each.short)) for each in self._noted]
            is_aligned = all(x.shape == y.shape for pair in pairs for _, x, y in paired(*pair))
            return is_aligned and _fault(pairs, 1) is None
        return False

    def _complaint(self, portable: Callable[[], nn.Module]) -> str | None:
        whole = [each.arguments for each in self._noted]
        counts = [max(_MOST_STUDIED, batch_size(each.short)) for each in self._noted]
        cut = [first_samples(call, batch_size(call), n) for call, n in zip(whole, counts, strict=True)]
        for calls in (cut, whole):
            with _suppressing():
                return self._complaint_on(calls, portable)
        return None

    def _complaint_on(self, calls: list[Arguments], portable: Callable[[], nn.Module]) -> str | None:
        exact, quantized, choices = copy_model(self._float_model).eval(), portable(), _Choices()
        with torch.random.fork_rng(devices=[]), choices:  # so that both draw the same numbers
            expected = [_call(exact, call) for call in calls]
        fault = _fault(
            list(zip(expected, [_call(quantized, call) for call in calls], strict=True)), _FEWEST_VALUES
        )
        if fault is None:
            return None
        del exact, quantized
        remedy = None
        with _suppressing():
            study = Study(copy_model(self._float_model), portable(), calls, strict=False)
            # The least error reorders a list of detections. Gradients do not see that, but do see a real collapse.
            smooth = decibels(1, sum(effect.estimate or 0 for effect in study.effects.values()))
            if choices.seen and smooth >= POOR_VARIATION:
                return None
            remedy = _remedy(study, fault)
        if remedy is None and choices.seen:
            return None
        remedy = (
            remedy
            or "fxquant.compare shows each layer's error, and fxquant.tune finds those to keep in float."
        )
        return (
            f"The quantized model is far from the float one on calibration data: {fault.subject} has an SQNR of "
            f"{fault.sqnr:.1f} dB. {fault.advice}{remedy}"
        )


@contextlib.contextmanager
def _suppressing() -> Iterator[None]:
    """The check runs the user's code in ways that it need not allow, and must never cost them their result."""
    with contextlib.suppress(Exception):
        yield


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    """Runs that the user does not notice: they give no warnings, and leave the random generator alone."""
    with (
        ordinary_tensors(),
        unwatched(),
        without_graphs(),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
    ):
        yield


class _Choices(TorchFunctionMode):
    """Sees whether a model picks or orders things by their values."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_masked = name == "__getitem__" and any(
            getattr(x, "dtype", None) == torch.bool for x in leaves_of(args[1:])
        )
        self.seen |= is_masked or any(word in name for word in _CHOOSERS) or (name, len(args)) == ("where", 1)
        return func(*args, **(kwargs or {}))


def _call(model: nn.Module, arguments: Arguments) -> Any:
    return cloned(model(*cloned(arguments[0]), **cloned(arguments[1])))


def _size(value: Any) -> int:
    return sum(x.numel() for x in leaves_of(value) if isinstance(x, torch.Tensor))


def _fault(pairs: list[tuple[Any, Any]], fewest_values: int) -> _Fault | None:
    """What is poor about the quantized outputs, given in pairs after the float ones."""
    errors = OutputErrors(strict=False)
    for pair in pairs:
        errors.add(*pair)
    for name, error in errors.by_name.items():
        if error.count < fewest_values or error.whole.signal == 0:
            continue
        if error.whole.sqnr < POOR:
            return _Fault(name, error.whole.sqnr)
        if error.variation_sqnr < POOR_VARIATION:
            return _Fault(f"what varies in {name}", error.variation_sqnr)
        samples = sorted(_sample_sqnrs((x, y) for pair in pairs for n, x, y in paired(*pair) if n == name))
        if len(samples) >= 4 and (quartile := samples[math.ceil(len(samples) / 4) - 1]) < POOR:
            advice = 'If the samples differ much in size, mode="dynamic" gives each a range of its own. '
            return _Fault(f"for a quarter of the samples, {name} at best", quartile, advice)
    return None


def _sample_sqnrs(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[float]:
    """Loud samples hide the error of quiet ones. A sample with few values is left out, as it may be small by chance."""
    for expected, actual in pairs:
        if (
            expected.shape == actual.shape
            and expected.dim() > 1
            and math.prod(expected.shape[1:]) >= _ENOUGH_VALUES
        ):
            both = expected.float(), actual.float() - expected.float()
            signals, noises = (x.nan_to_num(0, 0, 0).flatten(1).square().sum(1).tolist() for x in both)
            yield from (decibels(*pair) for pair in zip(signals, noises, strict=True) if pair[0])


def _remedy(study: Study, fault: _Fault) -> str | None:
    """The layers' errors are about independent, so what is left after some go to float is the sum of the others'."""
    rows = [row for row in comparison_of(study).rows if row.mode != "float"]
    if not rows:
        return None
    shares = [study.effects[row.name].share if row.name in study.effects else 0.0 for row in rows]
    # The fault may lie in samples that these figures flatter, so the error also has to fall by what those lack.
    goal = min(10 ** (-_GOAL / 10), sum(shares) * 10 ** ((fault.sqnr - _GOAL) / 10))
    count = next(count for count in range(1, len(rows) + 1) if sum(shares[count:]) <= goal)
    names = [row.name for row in rows[:count]]
    if count > _MOST_BLAMED:
        return (
            f"The error is spread over {listed(names, _MOST_BLAMED)} layers. fxquant.tune finds the fewest to keep "
            "in float, and fxquant.compare shows each one's part."
        )
    return (
        f"Most of the error comes from {listed(names, _MOST_BLAMED)}. To keep {'them' if names[1:] else 'it'} in "
        "float, pass quantize a qconfig_mapping (get_default_qconfig_mapping() gives the default) after "
        f"{'; '.join(map(config_line, names))}"
    )
