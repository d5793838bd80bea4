"""Taking observers' statistics out of a prepared model, and putting them back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fxquant.core.errors import ConfigError, StateError, warn
from fxquant.graph.model import COVERAGE, Model
from fxquant.io import container, site_state, warm_start
from fxquant.io.files import PathLike
from fxquant.observers.site import ObserverSite
from fxquant.passes.planning.coverage import KEY, PreparedCoverage, site_names
from fxquant.passes.planning.plan import PLAN

KIND, VERSION = "observer_state", 2


@dataclass(frozen=True)
class LoadReport:
    """What became of each observer, by name."""

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """In the model, but not in the state."""
    unexpected: list[str] = field(default_factory=list)
    """In the state, but not in the model."""
    mismatched: dict[str, str] = field(default_factory=dict)
    """In both, with the reason why they do not fit."""
    batches: int | None = None
    """How many batches `calibrate` had finished, if it wrote the file."""

    def problems(self) -> list[str]:
        """One line for each kind of misfit."""
        groups = {"missing from the state": self.missing, "not in the model": self.unexpected}
        for name, reason in self.mismatched.items():
            groups.setdefault(reason, []).append(name)
        return [f"{reason}: {', '.join(map(repr, names))}" for reason, names in groups.items() if names]


def sites_of(prepared: nn.Module) -> dict[str, ObserverSite]:
    if not isinstance(prepared, nn.Module):
        raise ConfigError(f"Expected the result of prepare_fx, but got a {type(prepared).__name__}.")
    found = [(path, module) for path, module in prepared.named_modules() if isinstance(module, ObserverSite)]
    sites = {site.name: site for _, site in found}
    if len(sites) < len(found):
        raise ConfigError("This module holds several prepared models, whose names clash. Take one at a time.")
    # A model prepared for dynamic or weight-only quantization rightly has none.
    if not sites and not any(isinstance(m, Model) and m.stage == "prepared" for m in prepared.modules()):
        raise ConfigError(f"This {type(prepared).__name__} has no observers. Pass the result of prepare_fx.")
    return sites


def get_observer_state_dict(mod: nn.Module) -> dict[str, torch.Tensor]:
    """A copy of a prepared model's statistics, keyed by where each observer stands."""
    sites, (model, coverage) = sites_of(mod), _coverage_of(mod)
    in_use = site_names(PLAN.of(model)) if coverage else sites
    entries = {name: site_state.entries_of(site) for name, site in sites.items() if name in in_use}
    return site_state.join_sites(entries | ({KEY: {KEY: coverage.stored()}} if coverage else {}))


def _coverage_of(prepared: nn.Module) -> tuple[Any, PreparedCoverage | None]:
    found = ((model, COVERAGE.get(model)) for model in prepared.modules())
    return next(((model, each) for model, each in found if isinstance(each, PreparedCoverage)), (None, None))


def load_observer_state_dict(
    mod: nn.Module, obs_dict: Mapping[str, torch.Tensor], *, strict: bool = True
) -> LoadReport:
    """Replace a prepared model's statistics. Unless every observer fits, raise and change nothing.

    With `strict=False`, load the observers that fit, and warn about the rest, which stay as they were.
    """
    return load_state(mod, obs_dict, strict, "The observer state")


def save_observer_state(prepared: nn.Module | Mapping[str, torch.Tensor], path: PathLike) -> None:
    """Write the statistics of a prepared model, or a state dict, to one file, atomically."""
    state = prepared if isinstance(prepared, Mapping) else get_observer_state_dict(prepared)
    site_state.split_by_site(state)
    container.write(path, KIND, VERSION, state, {})


def load_observer_state(prepared: nn.Module, path: PathLike, *, strict: bool = True) -> LoadReport:
    """`load_observer_state_dict` from a file that `save_observer_state` or `calibrate` wrote."""
    contents = container.read(path, KIND, VERSION)
    batches = batches_in(contents, path)
    return replace(load_state(prepared, contents.tensors, strict, str(path)), batches=batches)


def batches_in(contents: container.Contents, path: PathLike) -> int | None:
    batches = contents.document.get("batches")
    if batches is not None and not (isinstance(batches, int) and batches >= 0):
        raise container.damaged(path, "its count of batches is not a count")
    return batches


def load_state(
    prepared: nn.Module,
    state: Mapping[str, torch.Tensor],
    strict: bool,
    source: str,
    check_only: bool = False,
) -> LoadReport:
    """`load_observer_state_dict`, whose errors call the state `source`."""
    sites, given = sites_of(prepared), site_state.split_by_site(state)
    model, coverage = _coverage_of(prepared)
    covered = given.pop(KEY, {}).get(KEY)
    if coverage:
        coverage, plan = coverage.plan_for(model, covered, given.__contains__)
        sites = {name: site for name, site in sites.items() if name in given or name in site_names(plan)}
    given = warm_start.as_training_state(sites, given)
    report = LoadReport(unexpected=[name for name in given if name not in sites])
    for name, site in sites.items():
        if name not in given:
            report.missing.append(name)
            continue
        try:
            site_state.check_fit(site, given[name])
            report.loaded.append(name)
        except StateError as error:
            report.mismatched[name] = str(error)
    if problems := "".join(f"\n- {line}" for line in report.problems()):
        if strict:
            raise StateError(
                f"{source} does not fit this model, so nothing was loaded:{problems}\nPrepare the same model "
                "with the same config, or pass strict=False to load the observers that fit."
            )
        warn(f"{source} fits only {len(report.loaded)} of {len(sites)} observers:{problems}")
    if not check_only:
        for name in report.loaded:
            site_state.load_into(sites[name], given[name])
        if coverage and report.loaded:
            coverage.adopt(model, plan)
    return report
