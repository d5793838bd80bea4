"""Runs a quantized model beside its float one, and finds the errors of its outputs and layers."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fxquant.backends.range_watch import unwatched
from fxquant.capture.batches import Arguments
from fxquant.capture.copies import sibling
from fxquant.capture.structure import cloned
from fxquant.core.errors import CALL_FAILURES, ConfigError, InputError
from fxquant.debug.effects import Effect, Trial, batch_size, effects_in, first_samples
from fxquant.debug.layer_errors import Change, LayerError, LayerErrors, SideBySide
from fxquant.debug.layer_pairs import LayerPairs
from fxquant.debug.output_errors import OutputErrors
from fxquant.debug.parts import checked_module, evaluating, graphs_in, inside, is_kept
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.marked import quantizers_in
from fxquant.graph.model import Model

_TRIAL_VALUES, _MOST_TRIALS = 1 << 24, 8
"""Effects are found on the first calls, until their layers have computed so many values: six images for a ResNet-18.
That bounds both the time and the memory for gradients."""


class Study:
    """Runs both models on the calls. Without `strict`, outputs whose shapes differ are left out."""

    def __init__(
        self, float_model: nn.Module, quantized: nn.Module, calls: Iterable[Arguments], strict: bool = True
    ) -> None:
        self._float, self._quantized = checked_module(float_model, "compare"), quantized
        self._originals, self._graphs = _pairs(float_model, quantized)
        self._pairs = LayerPairs(float_model, quantized) if is_kept(quantized) else None
        self._walks: dict[str, SideBySide] = {}
        self.outputs = outputs = OutputErrors(strict)
        samples, used = list[tuple[Arguments, int]](), 0
        with evaluating(float_model), evaluating(quantized), unwatched():
            for index, arguments in enumerate(calls):
                outputs.add(*self._run_both(arguments, index))
                room, total = _TRIAL_VALUES - used, sum(each.values for each in self._layers().values())
                count, used = room * batch_size(arguments) // max(total - used, 1), total
                if not samples or (count > 0 and len(samples) < _MOST_TRIALS):
                    samples.append((cloned(arguments), max(count, 1)))
            if not samples:
                raise ConfigError(
                    "batches is empty. Pass at least one batch; a generator can be read only once."
                )
            self.layers = self._layers()
            if not self.layers and (self._pairs or any(walk.regions for walk in self._walks.values())):
                raise ConfigError(
                    "The two models have no layer in common. Pass the float model that was quantized."
                )
            self.effects = self._effects(samples, outputs)

    def _run_both(self, arguments: Arguments, index: int) -> tuple[Any, Any]:
        pairs, walks = self._pairs, self._walks
        with pairs.noting_float() if pairs else contextlib.nullcontext():
            expected, exact_calls = _run(self._float, self._originals, arguments, index)
        if pairs:
            with pairs.noting_int8():
                _run(self._quantized, {}, arguments, index)
        actual, actual_calls = _run(self._quantized, self._graphs, arguments, index)
        for path, converted in self._graphs.items():
            for exact_call, actual_call in zip(exact_calls[path], actual_calls[path], strict=False):
                if path not in walks:
                    walks[path] = SideBySide(self._originals[path], converted, exact_call)
                walks[path].run(exact_call, actual_call)
        return expected, actual

    def _layers(self) -> dict[str, LayerError]:
        walks = self._walks.items()
        found = {inside(path, name): layer for path, walk in walks for name, layer in walk.layers.items()}
        return found | (self._pairs.layers if self._pairs else {})

    def _effects(self, samples: list[tuple[Arguments, int]], outputs: OutputErrors) -> dict[str, Effect]:
        """`samples` are calls, each with the number of its samples that there is room for."""
        own = {name: layer.own.sqnr for name, layer in self.layers.items() if layer.mode != "float"}
        if not (own and outputs.by_name):
            return {}
        trials: list[Trial] = []
        for arguments, count in samples:
            batch = batch_size(arguments)
            shorter = [first_samples(arguments, batch, count)] if count < batch else []
            for call in shorter if trials and shorter else (*shorter, arguments):
                with contextlib.suppress(*CALL_FAILURES):  # it takes one batch size only, or cannot be copied
                    trials.append(self._trial(call))
                    break
        return effects_in(trials, own, {name: each.varying_share for name, each in outputs.by_name.items()})

    def _trial(self, arguments: Arguments) -> Trial:
        """A model may have state, so each run gets its own copy of the float model or graphs as they are now."""
        pairs, walks = self._pairs, self._walks
        before = {path: sibling(walk.exact) for path, walk in walks.items()}
        calls: Mapping[str, list[Arguments]] = defaultdict(list, {"": [arguments]})
        for walk in walks.values():
            walk.layers = LayerErrors(keeps_results=True)
        if pairs:
            pairs.layers = LayerErrors(keeps_results=True)
        if "" not in walks:
            before[""] = sibling(self._float)
            with (
                torch.random.fork_rng(devices=[]),
                pairs.noting_float() if pairs else contextlib.nullcontext(),
            ):
                _, calls = _run(self._float, self._originals, arguments, 0)
        for path, walk in walks.items():
            for call in calls[path]:
                with torch.random.fork_rng(devices=[]):
                    walk.run(call, call)
        alone = {name: layer.alone for name, layer in self._layers().items() if layer.alone}
        return Trial(functools.partial(self._run_changed, before, arguments), alone)

    def _run_changed(self, before: Mapping[str, nn.Module], arguments: Arguments, change: Change) -> Any:
        copies: dict[str, Any] = {path: sibling(model) for path, model in before.items()}

        def run_part(path: str, /, *args: Any, **kwargs: Any) -> Any:
            walk = self._walks[path]
            return walk.run_changed(
                copies[path], (args, kwargs), lambda name, y: change(inside(path, name), y)
            )

        with torch.random.fork_rng(devices=[]):
            if "" in self._walks:
                return run_part("", *arguments[0], **arguments[1])
            for path in self._walks:
                copies[""].get_submodule(path).forward = functools.partial(run_part, path)
            with self._pairs.changing(change) if self._pairs else contextlib.nullcontext():
                return copies[""](*cloned(arguments[0]), **cloned(arguments[1]))


def _pairs(float_model: nn.Module, quantized: nn.Module) -> tuple[dict[str, nn.Module], dict[str, Model]]:
    """By path, the float modules that converted graphs stand for, and those graphs."""
    if is_kept(float_model) or any(graph.stage != "float" for graph in graphs_in(float_model).values()):
        raise ConfigError("compare takes the float model first and the quantized one second.")
    graphs = graphs_in(quantized)
    stages = {graph.stage for graph in graphs.values()}
    stages |= {"lowered" if isinstance(each, Int8Layer) else "prepared" for each in quantizers_in(quantized)}
    if not stages or stages - {"reference", "lowered"}:
        raise ConfigError(
            "The second model is not converted. Pass one from convert, convert_fx, convert_to_reference_fx, "
            "quantize or load."
        )
    originals = dict(float_model.named_modules(remove_duplicate=False))
    if missing := [path for path in graphs if path not in originals]:
        raise ConfigError(f"The float model has no {missing[0]!r}. Pass the model that was quantized.")
    return {path: originals[path] for path in graphs}, graphs


def _run(
    model: nn.Module, parts: Mapping[str, nn.Module], arguments: Arguments, index: int
) -> tuple[Any, dict[str, list[Arguments]]]:
    """The model's output, and the arguments of each call of its `parts`."""
    calls: dict[str, list[Arguments]] = defaultdict(list, {"": [arguments]})
    with contextlib.ExitStack() as hooks:
        for path in parts.keys() - {""}:

            def note(_: nn.Module, args: Any, kwargs: Any, path: str = path) -> None:
                calls[path].append((cloned(args), cloned(kwargs)))

            hooks.enter_context(parts[path].register_forward_pre_hook(note, with_kwargs=True))
        try:
            return model(*cloned(arguments[0]), **cloned(arguments[1])), calls
        except CALL_FAILURES as error:
            which = "quantized" if graphs_in(model) or is_kept(model) else "float"
            raise InputError(
                f"The {which} model fails on batch {index}: {error} Batches must be like those it was "
                "calibrated on; pass to_inputs= to pick the model's arguments from each."
            ) from error
