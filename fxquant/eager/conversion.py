"""From a float or watched model to an int8 one, in place."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fxquant.config.scheme import Scheme
from fxquant.core.errors import ConfigError, listed, warn
from fxquant.core.torch_private.modules import children_table, parameter_table
from fxquant.eager import state
from fxquant.eager.layers.bank import Bank
from fxquant.eager.layers.finding import candidates_in, ties_in
from fxquant.eager.layers.heads import head_gain, with_few_bits
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.marked import SUFFIX, Slot
from fxquant.eager.layers.rounding import int8_layer, nearest_levels, weighted_gain
from fxquant.eager.layers.uses import EMBEDDING, Form
from fxquant.eager.layers.watched import Trainer, Watcher, unwatched, watch
from fxquant.eager.settings import Settings, settings_of
from fxquant.observers.fake_quant import LastGrid
from fxquant.ops.weighted import weighted_mode
from fxquant.passes.numerics.decide import TOO_SMALL, is_tiny
from fxquant.passes.numerics.poor_calibration import check_calibration
from fxquant.passes.planning.insert_observers import weights_fingerprint
from fxquant.passes.training.prepare import for_training

_SET_TO_FLOAT = "its config is None"
_UNREACHED = "calibration never reached it"

Outcome = tuple[Slot, Int8Layer | str]
"""A weight's layer, or the reason why it stays in float."""


def watch_layers(model: nn.Module, mapping: Any, trains: bool) -> None:
    candidates, fingerprint = candidates_in(model, mapping), weights_fingerprint(model)
    candidates = candidates if trains else with_few_bits(model, candidates)
    schemes = {id(each.scheme): each.scheme for each in candidates}
    if trains:
        schemes = {key: scheme and for_training(scheme) for key, scheme in schemes.items()}
    for candidate in candidates:
        if (scheme := schemes[id(candidate.scheme)]) is not None:
            watch(candidate, scheme, trains, fingerprint)
    reasons = {each.slot.name: _SET_TO_FLOAT for each in candidates if each.scheme is None and each.form}
    Settings("prepared", trains, float_reasons=reasons).attach_to(model)


def quantize_weights(model: nn.Module, mapping: Any, settings: Settings) -> None:
    """For the modes that need no calibration. Each float weight is dropped as soon as its layer is there."""
    reasons = {}
    # The largest come last, when the others have made room.
    for slots, form, scheme in sorted(
        with_few_bits(model, candidates_in(model, mapping)), key=lambda each: each.slot.weight.numel()
    ):
        if form is not None:
            made: Int8Layer | str = _SET_TO_FLOAT
            if scheme is not None:
                gain = head_gain(model, slots[0], form, scheme)
                made = _uncalibrated(slots[0], form, scheme, settings.backend, gain)
            if isinstance(made, str):
                reasons[slots[0].name] = made
            else:
                state.install(slots, made)
    state.finish(model, replace(settings, float_reasons=reasons))


def watched_slots(model: nn.Module) -> list[list[Slot]]:
    return [slots for slots in ties_in(model) if isinstance(slots[0].quantizer, Watcher)]


def bank_of(model: nn.Module) -> Bank:
    slots = (slots[0] for slots in watched_slots(model))
    observed = (slot for slot in slots if (seen := slot.quantizer.seen()) and not seen[0].is_weighted)
    return Bank([slot for slot in observed if not slot.quantizer.is_rewritten])


def weighted_layers(model: nn.Module) -> list[Outcome]:
    """What conversion would make of the recurrent and stacked weights that have been used."""
    slots = (slots[0] for slots in watched_slots(model))
    return list(
        _others(
            [slot for slot in slots if (seen := slot.quantizer.seen()) and seen[0].is_weighted], True, "auto"
        )
    )


def convert_layers(model: nn.Module, settings: Settings) -> None:
    """All are worked out before the first is installed, so an error changes nothing."""
    ties, outcomes = {slots[0]: slots for slots in watched_slots(model)}, dict[Slot, Int8Layer | str]()
    if not settings.trains:
        bank, (names, decided) = bank_of(model), settings.decided or ((), None)
        if decided is not None and names != [slot.name for slot, _ in bank.slots.values()]:
            raise ConfigError("Calibration has reached other layers since measure_layers. Call that again.")
        watchers = [slot.quantizer for slot, _ in bank.slots.values()]
        sites = [each.site for each in watchers if each.scheme.activation is not None and each.site.has_data]
        check_calibration(sites, sites[:1])  # no flow of data is known, so the model's order stands for it
        outcomes.update(bank.layers(settings.backend, decided))
    outcomes.update(
        list(_others([slot for slot in ties if slot not in outcomes], bool(outcomes), settings.backend))
    )
    _warn_of_gaps(outcomes)
    for slot, slots in ties.items():
        unwatched(slot.weight)
        del children_table(slot.module)[slot.attribute + SUFFIX]
        if isinstance(layer := outcomes.get(slot), Int8Layer):
            state.install(slots, layer)
    for module in model.modules():  # a watched weight that the user has since moved or replaced
        for parameter in parameter_table(module).values():
            unwatched(parameter)
    reasons = {slot.name: reason for slot, reason in outcomes.items() if isinstance(reason, str)}
    state.finish(model, replace(settings, decided=None, float_reasons={**settings.float_reasons, **reasons}))


def _others(slots: Sequence[Slot], is_calibrated: bool, backend: str) -> Iterator[Outcome]:
    """The layers that statistics do not decide: those that need none, or were trained, rewritten or never reached."""
    is_calibrated = is_calibrated or any(slot.quantizer.seen() for slot in slots)
    for slot in slots:
        watcher: Watcher = slot.quantizer
        seen, scheme = watcher.seen(), watcher.scheme
        if (form := seen[0] if seen else watcher.expected) is None:
            continue
        if seen and watcher.is_rewritten:
            yield slot, "the model's calls change its weight"
        elif isinstance(watcher, Trainer) and (seen or scheme.mode != "static"):
            watcher.rounded(slot.weight.detach(), form)  # the last optimizer step moved the weight
            scheme = replace(scheme, weight=functools.partial(LastGrid, watcher.weight_fake_quant))
            grid = watcher.site.qparams() if scheme.mode == "static" and watcher.site.has_range else None
            yield slot, _uncalibrated(slot, form, scheme, backend, input=grid, positions=watcher.positions())
        elif scheme.mode in ("dynamic", "weight_only") or form == EMBEDDING or form.is_weighted:
            yield slot, _uncalibrated(slot, form, scheme, backend, positions=watcher.positions())
        elif watcher.site.has_range:
            yield slot, _uncalibrated(slot, form, scheme, backend, input=watcher.site.qparams())
        elif scheme.mode == "auto" and form.kind == "linear":
            yield (
                slot,
                _uncalibrated(slot, form, replace(scheme, mode="dynamic"), backend, notes=(_UNREACHED,)),
            )
        else:
            yield slot, _UNREACHED if is_calibrated else _uncalibrated(slot, form, scheme, backend)


def _uncalibrated(
    slot: Slot, form: Form, scheme: Scheme, backend: str, gain: torch.Tensor | None = None, **fields: Any
) -> Int8Layer | str:
    """A layer whose weight takes the nearest levels."""
    if form == EMBEDDING and (
        scheme.mode != "weight_only" or getattr(slot.module, "max_norm", None) is not None
    ):
        return 'tables are quantized only in mode "weight_only", and without max_norm'
    if scheme.tunable and not form.is_weighted and is_tiny(slot.weight.detach()):
        return TOO_SMALL
    mode = weighted_mode(scheme) if form.is_weighted else "static" if scheme.mode == "auto" else scheme.mode
    gain = scheme.known_gain if scheme.input_gain else gain
    gain = weighted_gain(slot, form, scheme) if form.is_weighted else gain
    rounded, fields = nearest_levels(slot, form, scheme, gain), {"notes": scheme.notes, **fields}
    return int8_layer(
        slot, form, rounded, backend, {"gain": gain}, mode=mode, input_qmax=scheme.input_qmax, **fields
    )


def _warn_of_gaps(outcomes: Mapping[Slot, Int8Layer | str]) -> None:
    layers = [layer.description for layer in outcomes.values() if isinstance(layer, Int8Layer)]
    if any(layer.mode == "static" and layer.input is None for layer in layers):
        warn(
            "The model was converted without calibration, so it will raise when called. Run it on sample data "
            "before converting, or give the result a calibrated model's state with load_state_dict."
        )
        return
    unreached = [
        slot.name
        for slot, made in outcomes.items()
        if _UNREACHED in (made.description.notes if isinstance(made, Int8Layer) else (made,))
    ]
    if unreached:
        warn(
            f"Calibration never reached {listed(unreached, 20)}, so no static range is known: such a linear is "
            "dynamic if its config allows, and any other layer stays in float. Calibrate with data that reaches them."
        )


def copy_statistics(source: nn.Module, target: nn.Module) -> None:
    """Between two preparations of one model."""
    theirs, ours = settings_of(source), settings_of(target)
    assert theirs is not None and ours is not None
    replace(ours, decided=theirs.decided).attach_to(target)
    known = {slots[0].name: slots[0].quantizer for slots in watched_slots(source)}
    for slot, *_ in watched_slots(target):
        if (watcher := known.get(slot.name)) is not None:
            own = slot.quantizer
            own.site, own.calls, own.rewrites = copy.deepcopy(watcher.site), watcher.calls, watcher.rewrites
