"""Lets quantization-aware training start from the ranges that calibration found."""

import copy
from collections.abc import Mapping

import torch

from fxquant.core.errors import StateError
from fxquant.io import site_state
from fxquant.io.site_state import Entries
from fxquant.observers.fake_quant import FakeQuantSite
from fxquant.observers.site import ObserverSite

_RANGE = ("observer.min_val", "observer.max_val")


def as_training_state(sites: Mapping[str, ObserverSite], given: Mapping[str, Entries]) -> dict[str, Entries]:
    """`given`, turned into fake quantizers' state if it comes from calibration and `sites` are for training.

    Calibration watches more tensors than training rounds; the others are dropped.
    """
    training = {name: site for name, site in sites.items() if isinstance(site, FakeQuantSite)}
    if not training or not all(key in entries for entries in given.values() for key in _RANGE):
        return dict(given)
    return {name: _started(site, given[name]) for name, site in training.items() if name in given}


def _started(site: FakeQuantSite, calibrated: Entries) -> Entries:
    if site_state.description_in(calibrated)["fingerprint"] != site.fingerprint:
        raise StateError(
            f"The range for {site.name!r} was gathered with other weights. Calibrate the model that you train."
        )
    started = copy.deepcopy(site).cpu()
    limits = torch.cat([calibrated[key].flatten() for key in _RANGE]).float()
    started.observer.activation_post_process.reset_min_max_vals()
    was_observing = bool(started.observer.observer_enabled[0])
    started.observer.enable_observer()
    started(limits)
    started.observer.enable_observer(was_observing)
    return site_state.entries_of(started) | {key: calibrated[key] for key in calibrated.keys() & {"use"}}
