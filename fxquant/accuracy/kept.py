"""The accurate recipe, and the ranking of layers for `tune`, for models that keep their class."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fxquant.accuracy.records import InputRecord
from fxquant.accuracy.refinement import Recorder, Refinement
from fxquant.accuracy.replays import KeptCalls, Running, Tap
from fxquant.accuracy.search import Suspect
from fxquant.accuracy.sensitivity import error_from
from fxquant.capture.batches import Arguments
from fxquant.core.layouts import to_rows
from fxquant.core.torch_private.modules import parameter_table
from fxquant.eager.conversion import bank_of, watched_slots, weighted_layers
from fxquant.eager.layers.bank import Bank, plain_layer
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.int8_weight import Int8Weight
from fxquant.eager.layers.uses import Use
from fxquant.eager.layers.watched import Watcher
from fxquant.eager.settings import Settings, settings_of
from fxquant.passes.numerics.decisions import DECIDED


@contextlib.contextmanager
def _listening(
    watchers: Iterable[Watcher], listener: Callable[[Watcher, Use, torch.Tensor], Any]
) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for watcher in watchers:
            watcher.listener = listener
            undo.callback(setattr, watcher, "listener", None)
        yield


class _KeptRoute:
    def __init__(self, prepared: nn.Module, bank: Bank) -> None:
        self._prepared, self._bank = prepared, bank
        self._names = {slot.quantizer: name for name, (slot, _) in bank.slots.items()}

    def in_float(self, tap: Tap) -> Running:
        return self._replaying(lambda watcher, use, result: tap(self._names[watcher], use.x, result))

    def quantized(self) -> Running:
        settings = settings_of(self._prepared)
        assert settings is not None and settings.decided is not None
        made = self._bank.layers("auto", settings.decided[1])
        layers = {slot.quantizer: layer for slot, layer in made if isinstance(layer, Int8Layer)}
        return self._replaying(
            lambda watcher, use, _: layers[watcher].run(use) if watcher in layers else None
        )

    @contextlib.contextmanager
    def _replaying(self, listener: Callable[[Watcher, Use, torch.Tensor], Any]) -> Iterator[nn.Module]:
        """The observers look away, as they have counted these batches."""
        with _listening(self._names, listener), contextlib.ExitStack() as undo:
            for watcher in self._names:
                vars(watcher.site)["forward"] = lambda x: x
                undo.callback(vars(watcher.site).pop, "forward")
            yield self._prepared


def measure_kept(prepared: nn.Module, calibrate: Callable[[], object], progress: bool) -> Refinement:
    """Its `model` is `prepared` itself, which holds the choices until it is converted."""
    slots = {slots[0].quantizer: slots[0] for slots in watched_slots(prepared)}
    records: dict[Watcher, InputRecord] = {}

    def note(watcher: Watcher, use: Use, result: torch.Tensor) -> None:
        layer = plain_layer(slots[watcher], use.form, use.geometry)
        if watcher not in records:
            rows = to_rows(layer.weight, use.form.groups if use.form.kind == "conv_transpose" else None)
            records[watcher] = InputRecord(use.form.groups, rows.shape[1])
        records[watcher].add(layer, use.x, result)

    with _listening(slots, note), prepared.register_forward_pre_hook(kept := KeptCalls(), with_kwargs=True):
        calibrate()
    bank = bank_of(prepared)
    recorder = Recorder(bank.model)
    recorder.kept = kept
    for name, (slot, _) in bank.slots.items():
        layer = recorder.layers[name]
        recorder.layers[name] = replace(layer, record=records.get(slot.quantizer, layer.record))
        if layer.scheme.mode == "dynamic":
            recorder.sites[name] = slot.quantizer.site
    refinement: Any = Refinement(recorder, progress, _KeptRoute(prepared, bank))
    choices = [slot.name for slot, _ in bank.slots.values()], DECIDED.of(refinement.model)
    replace(settings_of(prepared) or Settings("prepared"), decided=choices).attach_to(prepared)
    refinement.model = prepared
    return refinement


def kept_suspects(
    prepared: nn.Module, calls: Iterable[Arguments], shown: Callable[[Any], Any]
) -> list[Suspect]:
    """Like `suspects_in`. It adds to the statistics of `prepared`."""
    layers = [
        (slot, layer) for slot, layer in bank_of(prepared).layers("auto") if isinstance(layer, Int8Layer)
    ]
    error, suspects = error_from(prepared, calls), []
    for slot, layer in shown(layers):
        with _listening([slot.quantizer], lambda watcher, use, result: layer.run(use)):  # noqa: B023
            macs, mode = layer.description.macs, layer.description.label
            suspects.append(
                Suspect(slot.name, error(), macs, mode == "static", mode in ("static", "dynamic"))
            )
    for name, outcomes in itertools.groupby(weighted_layers(prepared), lambda each: each[0].row_name):
        parts = [(slot, layer) for slot, layer in outcomes if isinstance(layer, Int8Layer)]
        with contextlib.ExitStack() as undo:
            for slot, layer in parts:
                table = parameter_table(slot.module)
                undo.callback(table.update, {slot.attribute: slot.weight})
                table[slot.attribute] = Int8Weight(layer, slot.weight.dtype)
            macs = sum(layer.description.macs for _, layer in parts)
            suspects += [Suspect(name, error(), macs, False)] if parts else []
    return suspects
