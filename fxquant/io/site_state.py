"""The state of one observer site: tensors by entry name, one of which describes the observer."""

import copy
import json
import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from fxquant.core.errors import StateError
from fxquant.core.json_text import parse_json
from fxquant.core.typed_json import Unfit, at, expect, typed
from fxquant.observers.kinds import stock_name
from fxquant.observers.settings import as_setting, merge_rules, plain_attributes
from fxquant.observers.site import ObserverSite

Entries = dict[str, torch.Tensor]

DESCRIPTION = "description"
"""JSON as uint8, so that a state is nothing but tensors."""
ATTRIBUTE = "attribute."
"""Starts the entries of statistics that a user's observer keeps outside its buffers."""

_FIELDS = {"observer": str, "settings": dict, "channel_axis": int | None, "fingerprint": str, "merge": dict}
_NUMBERS = {"bool": torch.bool, "int": torch.int64, "float": torch.float64}


def describe(site: ObserverSite) -> dict[str, Any]:
    kind = type(site.observer)
    return {
        "observer": ("torch.ao." if kind.__module__.startswith("torch.ao.") else "") + kind.__name__,
        "settings": site.settings,
        "channel_axis": site.channel_axis,
        "fingerprint": site.fingerprint,
        "merge": merge_rules(site.observer) | ({"use": "max"} if hasattr(site, "use") else {}),
    }


def description_in(entries: Entries) -> dict[str, Any]:
    encoded = entries.get(DESCRIPTION)
    if encoded is None or encoded.dtype != torch.uint8:
        raise StateError("its description is missing")
    try:
        with at("its description is damaged"):
            found = expect(dict, parse_json(encoded.cpu().numpy().tobytes()))
            for name, hint in _FIELDS.items():
                typed(hint, found[name], name)
    except Unfit as error:
        raise StateError(str(error)) from None
    return found


def check_same(found: dict[str, Any], expected: dict[str, Any]) -> None:
    """Refuse statistics that were gathered by another observer, or from another tensor."""
    if found["observer"] != expected["observer"]:
        raise StateError(f"the state is of a {found['observer']}, not a {expected['observer']}")
    for name in sorted(found["settings"].keys() | expected["settings"].keys()):
        if (value := found["settings"].get(name)) != expected["settings"].get(name):
            raise StateError(f"the state has {name}={value}, not {expected['settings'].get(name)}")
    if found["channel_axis"] != expected["channel_axis"]:
        raise StateError("the state's channels lie along another axis")
    if found["fingerprint"] != expected["fingerprint"]:
        raise StateError("the state was gathered with other weights")


def entries_of(site: ObserverSite) -> Entries:
    """A copy of the site's state, on the CPU."""
    entries = dict(site.state_dict()) | _attribute_entries(site)
    for name, value in entries.items():
        if not isinstance(value, torch.Tensor):
            raise StateError(
                f"The observer at {site.name!r} has state {name!r} that is no tensor. Use buffers."
            )
    encoded = torch.tensor(list(json.dumps(describe(site)).encode()), dtype=torch.uint8)
    return {DESCRIPTION: encoded} | {name: t.detach().to("cpu", copy=True) for name, t in entries.items()}


def _attribute_entries(site: ObserverSite) -> Entries:
    """Entries named `attribute.<name>.<form>`, where the form tells how to rebuild the value."""
    entries: Entries = {}
    if stock_name(type(site.observer)):
        return entries
    for name, value in plain_attributes(site.observer).items():
        key, form = ATTRIBUTE + name, type(value).__name__
        if isinstance(value, torch.Tensor):
            entries[f"{key}.tensor"] = value
        elif form in _NUMBERS:
            entries[f"{key}.{form}"] = torch.tensor(value, dtype=_NUMBERS[form])
        elif isinstance(value, list) and all(type(item) is float for item in value):
            entries[f"{key}.floats"] = torch.tensor(value, dtype=torch.float64)
        elif as_setting(value) != site.settings.get(name):
            raise StateError(
                f"The {type(site.observer).__name__} at {site.name!r} keeps statistics in {name!r}, "
                f"a {form}, which cannot be saved. Keep them in tensors, with register_buffer."
            )
    return entries


def check_fit(site: ObserverSite, entries: Entries) -> None:
    """Raise unless `load_into` would succeed and leave the site sound. The site is not changed."""
    check_same(description_in(entries), describe(site))
    trial = copy.deepcopy(site)
    if stock_name(type(site.observer)):  # a user's observer may grow its buffers as it likes
        for name, own in site.observer.state_dict(prefix="observer.").items():
            given = entries.get(name, own)
            if given.shape != own.shape or given.is_floating_point() != own.is_floating_point():
                raise StateError(
                    f"{name} is {given.dtype} {list(given.shape)}, not {own.dtype} {list(own.shape)}"
                )
    try:
        load_into(trial, entries)
    except (RuntimeError, ValueError) as error:
        raise StateError(" ".join(str(error).split()[:60])) from None
    if stock_name(type(site.observer)):
        _check_values(trial)


def _check_values(site: ObserverSite) -> None:
    buffers = dict(site.observer.named_buffers())
    if "scale" in buffers and not (buffers["scale"].isfinite() & (buffers["scale"] > 0)).all():
        raise StateError("its scale is not a positive number")
    if "min_val" in buffers and buffers["min_val"].numel() == 1:
        low, high = float(buffers.pop("min_val")), float(buffers.pop("max_val"))
        if not (-math.inf < low <= high < math.inf if site.has_data else low > high):
            raise StateError(f"its range {low}..{high} contradicts its other statistics")
        if not all((buffer.isfinite() & (buffer >= 0)).all() for buffer in buffers.values()):
            raise StateError("it holds a negative or non-finite count or setting")


def load_into(site: ObserverSite, entries: Entries) -> None:
    state: Any = OrderedDict()
    # Without their version numbers, torch.ao's observers would take the state for an old one and reset eps.
    vars(state).update(vars(site.state_dict()))
    device = next(site.observer.buffers(), torch.empty(0)).device
    for entry, tensor in entries.items():
        if entry.startswith(ATTRIBUTE):
            name, _, form = entry.removeprefix(ATTRIBUTE).rpartition(".")
            _check_attribute(site, name)
            value = tensor.to(device, copy=True) if form == "tensor" else tensor.tolist()
            setattr(site.observer, name, value)
        elif entry != DESCRIPTION:
            state[entry] = tensor
    site.load_state_dict(state)


def _check_attribute(site: ObserverSite, name: str) -> None:
    """A file may fill a user's observer's own data, but never replace its methods or torch's internals."""
    own = plain_attributes(site.observer)
    allowed = not callable(own[name]) if name in own else not hasattr(site.observer, name)
    if stock_name(type(site.observer)) or not allowed:
        raise StateError(f"it has an entry for {name!r}, which is not one of the observer's statistics")


def split_by_site(state: Any) -> dict[str, Entries]:
    """A flat state, whose keys are `<site>/<entry>`, as entries by site."""
    if not isinstance(state, Mapping):
        raise StateError(
            f"Observer state is a dict from get_observer_state_dict, not a {type(state).__name__}. "
            "For a file, use load_observer_state."
        )
    sites: dict[str, Entries] = {}
    for key, value in state.items():
        site, slash, entry = str(key).rpartition("/")
        if not slash and "activation_post_process" in entry:
            raise StateError(
                f"This is torch.ao's observer state: its keys, such as {key!r}, number the observers and do "
                "not say which tensor each one watched. Calibrate again with fxquant."
            )
        if not slash or not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
            raise StateError(
                f"{key!r} is not an entry of observer state, which maps '<site>/<entry>' to a tensor. "
                "Use get_observer_state_dict; a whole state_dict goes to the model's load_state_dict."
            )
        sites.setdefault(site, {})[entry] = value
    return sites


def join_sites(sites: Mapping[str, Entries]) -> Entries:
    return OrderedDict(
        (f"{site}/{name}", t) for site, entries in sites.items() for name, t in entries.items()
    )
