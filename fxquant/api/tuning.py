"""Quantizing to an accuracy budget."""

import math
import numbers
import warnings
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from fxquant.accuracy.kept import kept_suspects
from fxquant.accuracy.search import Changes, by_promise, fewest_changes
from fxquant.accuracy.sensitivity import suspects_in
from fxquant.api.calibration import calibrate
from fxquant.api.checks import check_module
from fxquant.api.conversion import convert_fx
from fxquant.api.eager import prepare
from fxquant.api.one_call import convert_afresh, prepare_on
from fxquant.backends.executor import check_backend
from fxquant.capture.batches import ToInputs, calls_from, iterate
from fxquant.capture.copies import copy_model
from fxquant.config import QConfigMapping, get_default_qconfig
from fxquant.config.mapping import as_mapping
from fxquant.core.errors import CaptureError, ConfigError, InputError, warn
from fxquant.graph.example import ordinary_tensors
from fxquant.io import site_state
from fxquant.io.observer_state import sites_of
from fxquant.passes.initial_state import has_state


class Tuned(namedtuple("Tuned", ["model", "mapping"])):
    """Unpacks as `model, mapping`. `quantize` with the same batches and this mapping gives the same model."""

    met: bool
    """Whether `score` is within the budget."""
    score: float
    float_score: float
    changes: Changes
    """The layers that were moved, each with "dynamic", "int16" or "float"."""

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"Tuned(model, mapping, {fields})"


def tune(
    model: nn.Module,
    batches: Iterable[Any],
    evaluate: Callable[[nn.Module], float],
    max_drop: float,
    *,
    qconfig_mapping: Any = None,
    to_inputs: ToInputs | None = None,
    backend: str = "auto",
    progress: bool = True,
) -> Tuned:
    """Quantize, then move a few cheap layers to dynamic, int16 or float until `evaluate` is within `max_drop` of float.

    Higher is better for `evaluate`, and `max_drop` is in its units. The search starts from `qconfig_mapping`.
    If nothing meets the budget, it warns, and gives the model with the best score.
    """
    from tqdm.auto import tqdm

    check_backend(backend)
    if not callable(evaluate):
        raise ConfigError(
            f"evaluate is a {type(evaluate).__name__}. Pass a function from a model to a number."
        )
    if not isinstance(max_drop, numbers.Real) or math.isnan(max_drop):
        raise ConfigError(f"max_drop must be a number in the units of evaluate, not {max_drop!r}.")
    batches = list(batches) if isinstance(batches, Iterator) else batches
    settings = check_module(model), batches, qconfig_mapping, to_inputs, backend, progress
    try:
        builder = _Builder(*settings)
    except (CaptureError, InputError):  # as in `quantize`
        builder = _KeptBuilder(*settings)
    float_score = _score(evaluate, copy_model(model) if builder.has_state() else model)
    if not math.isfinite(float_score):
        raise ConfigError(
            "evaluate gave NaN or infinity for the float model, so no drop can be measured from it."
        )
    scores: dict[frozenset[Any], float] = {}

    with tqdm(desc="Tuning", disable=not progress, unit="model") as bar:

        def is_enough(changes: Changes) -> bool:
            if (key := frozenset(changes.items())) not in scores:
                scores[key] = _score(evaluate, builder.model_with(changes))
                bar.set_postfix(changed=len(changes), drop=float_score - scores[key], refresh=False)
                bar.update()
            # A drop of just max_drop counts, whichever way the subtraction rounds.
            return float_score - scores[key] <= max_drop + 4 * math.ulp(float_score)

        changes: Changes | None = {}
        if not is_enough({}):
            with ordinary_tensors():
                suspects = builder.rank(
                    builder.calibrated,
                    calls_from(builder.calibrated, builder.batches, to_inputs),
                    lambda layers: tqdm(layers, "Ranking", disable=not progress, unit="layer", leave=False),
                )
            changes = fewest_changes(by_promise(suspects), is_enough)

    met = changes is not None
    if changes is None:
        changes = dict(sorted(max(scores, key=lambda key: (scores[key], -len(key)))))
    result = Tuned(builder.model_with(changes), builder.mapping_with(changes))
    score = scores[frozenset(changes.items())]
    vars(result).update(met=met, score=score, float_score=float_score, changes=changes)
    if not met:
        warn(
            f"The budget of max_drop={max_drop:g} cannot be met. The result is the best model found: it scores "
            f"{result.score:g} against float's {float_score:g}, with {len(changes)} layers changed."
        )
    elif changes and list(changes.values()).count("float") == len(suspects):
        warn(f"The budget of max_drop={max_drop:g} cannot be met in int8: every layer had to stay in float.")
    return result


def _score(evaluate: Callable[[nn.Module], float], model: nn.Module) -> float:
    result = evaluate(model)
    try:
        score = float(result.item() if hasattr(result, "item") else result)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"evaluate must return one number, but returned a {type(result).__name__}."
        ) from error
    return -math.inf if math.isnan(score) else score


class _Builder:
    """Makes each model just as `quantize` would, but calibrates again only for a value that is newly observed."""

    rank: Any = staticmethod(suspects_in)

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        mapping: Any,
        to_inputs: ToInputs | None,
        backend: str,
        progress: bool,
    ) -> None:
        self.batches = batches
        self._model, self._mapping = model, as_mapping(mapping)
        self._to_inputs, self._backend = to_inputs, backend
        self._example = next(iterate(self.batches), None)
        self._states: dict[tuple[object, ...], Any] = {}
        self._last: tuple[Changes, Any] | None = None
        self.calibrated: Any = self._prepared_with({}, progress)

    def has_state(self) -> bool:
        return has_state(self.calibrated)

    def mapping_with(self, changes: Changes) -> QConfigMapping:
        mapping = as_mapping(self._mapping)
        for name, mode in changes.items():
            mapping.set_module_name(name, None if mode == "float" else get_default_qconfig(mode=mode))
        return mapping

    def model_with(self, changes: Changes) -> Any:
        # A model with state is not handed out twice: evaluating it has changed it.
        if self._last is None or self._last[0] != changes or self.has_state():
            prepared = self._prepared_with(changes, False) if changes else self.calibrated
            self._last = dict(changes), convert_fx(prepared, backend=self._backend)
        return self._last[1]

    def _prepared_with(self, changes: Changes, progress: bool) -> Any:
        prepared = self._prepare(self.mapping_with(changes))
        sites = {(name, repr(site_state.describe(site))): site for name, site in sites_of(prepared).items()}
        if sites.keys() <= self._states.keys():
            for key, site in sites.items():
                site_state.load_into(site, self._states[key])
        else:
            calibrate(prepared, self.batches, to_inputs=self._to_inputs, progress=progress)
            self._states = {key: site_state.entries_of(site) for key, site in sites.items()} | self._states
        return prepared

    def _prepare(self, mapping: QConfigMapping) -> Any:
        return prepare_on(self._model, self._example, mapping, self._to_inputs)


class _KeptBuilder(_Builder):
    """For a model that keeps its class."""

    rank = staticmethod(kept_suspects)

    def has_state(self) -> bool:
        return True  # nothing shows that it has none

    def model_with(self, changes: Changes) -> Any:
        calibrated = self._prepared_with(changes, False)
        return convert_afresh(self._model, calibrated, self.mapping_with(changes), self._backend)

    def _prepare(self, mapping: QConfigMapping) -> Any:
        with warnings.catch_warnings(action="ignore" if self._states else None):  # once is enough
            return prepare(self._model, qconfig_mapping=mapping)
