"""Joining the statistics that several workers gathered from different data."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from fxquant.core.errors import ConfigError, FxQuantError, StateError
from fxquant.io import container, site_state
from fxquant.io.files import PathLike
from fxquant.io.observer_state import KIND, VERSION, get_observer_state_dict, load_observer_state_dict
from fxquant.io.site_state import ATTRIBUTE, DESCRIPTION, Entries
from fxquant.observers.distribution import Distribution
from fxquant.observers.samples import SampleSizes
from fxquant.observers.statistics import ChannelStatistics, Statistic
from fxquant.passes.planning.coverage import KEY

_STATISTICS: dict[str, type[Statistic]] = {
    "channels.": ChannelStatistics,
    "samples.": SampleSizes,
    "observer.distribution.": Distribution,
}


def merge_observer_states(states: Iterable[Mapping[str, torch.Tensor] | PathLike]) -> dict[str, torch.Tensor]:
    """The state of one run over all the shards' data. Each shard is a state dict or a saved file."""
    if isinstance(states, Mapping | str | os.PathLike):
        raise ConfigError("merge_observer_states takes a list of states or files, not a single one.")
    shards = [
        site_state.split_by_site(
            container.read(state, KIND, VERSION).tensors if isinstance(state, str | os.PathLike) else state
        )
        for state in states
    ]
    if not shards:
        raise ConfigError("merge_observer_states got no states. Give it at least one.")
    merged, problems = {}, []
    for name in dict.fromkeys(name for shard in shards for name in shard):
        try:
            if absent := [index for index, shard in enumerate(shards) if name not in shard]:
                raise StateError(f"it is missing from shard {absent[0]}")
            merged[name] = (_same if name == KEY else _merge_site)([shard[name] for shard in shards])
        except FxQuantError as error:
            problems.append(f"\n- {name!r}: {error}")
    if problems:
        raise StateError(
            f"These observers cannot be merged:{''.join(problems)}\n"
            "Every shard must come from the same weights and config."
        )
    return site_state.join_sites(merged)


def _same(shards: Sequence[Entries]) -> Entries:
    if not all(_equal(shard, shards[0]) for shard in shards):
        raise StateError("the shards were gathered with kernels for different ops")
    return shards[0]


def _merge_site(shards: Sequence[Entries]) -> Entries:
    description = site_state.description_in(shards[0])
    for shard in shards[1:]:
        site_state.check_same(site_state.description_in(shard), description)
    sizes = [int(_statistic(shard, "channels.").arrays["count"].sum()) for shard in shards]
    if not any(sizes) and not all(_equal(shard, shards[0]) for shard in shards):
        raise StateError("ranges from training do not merge; DistributedDataParallel keeps them in step")
    shards = [shard for shard, size in zip(shards, sizes, strict=True) if size] or shards[:1]
    if any("samples.counts" in shard for shard in shards):
        shards = [
            {"samples.counts": torch.tensor(SampleSizes().arrays["counts"])} | shard for shard in shards
        ]
    if any(shard.keys() != shards[0].keys() for shard in shards):
        raise StateError("the shards hold different entries")
    merged = {name: tensor.detach().to("cpu", copy=True) for name, tensor in shards[0].items()}
    if len(shards) == 1:
        return merged
    weights = torch.tensor([size for size in sizes if size], dtype=torch.float64)
    for entry in merged:
        if entry != DESCRIPTION and not entry.startswith(tuple(_STATISTICS)):
            name = entry.split(".")[1] if entry.startswith(ATTRIBUTE) else entry.removeprefix("observer.")
            merged[entry] = _merge_entry(shards, entry, description["merge"].get(name), weights)
    for prefix in _STATISTICS:
        if any(entry.startswith(prefix) for entry in merged):
            total = _statistic(shards[0], prefix)
            for shard in shards[1:]:
                total.merge(_statistic(shard, prefix))
            merged.update(total.state_dict(prefix=prefix))
    return merged


def _equal(first: Entries, second: Entries) -> bool:
    return first.keys() == second.keys() and all(first[key].cpu().equal(second[key].cpu()) for key in first)


def _statistic(entries: Entries, prefix: str) -> Statistic:
    return _STATISTICS[prefix].from_tensors({name.removeprefix(prefix): t for name, t in entries.items()})


def _merge_entry(shards: Sequence[Entries], entry: str, rule: Any, weights: torch.Tensor) -> torch.Tensor:
    values = [shard[entry].detach().cpu() for shard in shards]
    alike = all(value.shape == values[0].shape and value.dtype == values[0].dtype for value in values)
    if rule is None:
        if alike and all(torch.equal(value, values[0]) for value in values):
            return values[0].clone()
        raise StateError(
            f"{entry} differs between the shards, and the observer does not say how to combine it. Give "
            "its class an attribute such as merge_rules = {'peak': 'max'}, with 'min', 'max', 'sum' or 'mean'"
        )
    if not alike:
        raise StateError(f"{entry} has different shapes or types in the shards")
    stacked = torch.stack(values, -1)
    match rule:
        case "min":
            return stacked.amin(-1)
        case "max":
            return stacked.amax(-1)
        case "sum":
            return stacked.sum(-1, dtype=stacked.dtype)
        case "mean":
            return (stacked * (weights / weights.sum())).sum(-1).to(stacked.dtype)
        case "histogram" if stacked.dim() == 2:
            return _merge_linear_histograms(shards, stacked)
    raise StateError(f"its merge rule {rule!r} is none of 'min', 'max', 'sum' and 'mean'")


def _merge_linear_histograms(shards: Sequence[Entries], counts: torch.Tensor) -> torch.Tensor:
    """torch.ao's bins divide min_val..max_val evenly. Rebinning moves a count by one new bin at most."""
    try:
        ranges = np.array([[float(s["observer.min_val"]), float(s["observer.max_val"])] for s in shards])
    except (KeyError, ValueError, RuntimeError):
        raise StateError("its histogram has no range") from None
    edges = np.linspace(ranges.min(), ranges.max(), len(counts) + 1)
    total = np.zeros(len(counts))
    for (low, high), own in zip(ranges, counts.T.double().numpy(), strict=True):
        below = np.concatenate(([0], own.cumsum()))
        inner = np.interp(edges[1:-1], np.linspace(low, high, len(below)), below)
        total += np.diff(inner, prepend=0, append=below[-1])
    return torch.from_numpy(total).to(counts.dtype)


def sync_observers(prepared: nn.Module, group: Any = None) -> None:
    """Give every rank of `group` the statistics of all ranks. Each calls this once, after its last batch."""
    if not (dist.is_available() and dist.is_initialized()):
        raise ConfigError("sync_observers needs a process group. Call torch.distributed.init_process_group.")
    if dist.get_rank(group) < 0:  # not a member
        return
    # A rank that fails still takes part in the exchange, so that all raise and none is left waiting.
    try:
        message = container.encode(KIND, VERSION, get_observer_state_dict(prepared), {})
    except FxQuantError as error:
        message = container.encode(KIND, VERSION, {}, {"error": str(error)})
    states = []
    for rank, received in enumerate(_all_gather_bytes(message, group)):
        contents = container.decode(received, KIND, VERSION, f"The state of rank {rank}")
        if "error" in contents.document:
            raise StateError(f"Rank {rank}: {contents.document['error']}")
        states.append(contents.tensors)
    load_observer_state_dict(prepared, merge_observer_states(states))


def _all_gather_bytes(message: bytes, group: Any) -> list[bytes]:
    """Unlike `all_gather_object`, this unpickles nothing."""
    on_cpu = any(name in dist.get_backend_config(group) for name in ("cpu", "gloo"))
    device = "cpu" if on_cpu else torch.accelerator.current_accelerator()

    def gather(own: torch.Tensor) -> list[torch.Tensor]:
        everyone = [torch.empty_like(own, device=device) for _ in range(dist.get_world_size(group))]
        dist.all_gather(everyone, own.to(device), group)
        return [tensor.cpu() for tensor in everyone]

    lengths = [int(length) for length in gather(torch.tensor([len(message)]))]
    padded = torch.frombuffer(bytearray(message.ljust(max(lengths), b"\0")), dtype=torch.uint8)
    return [data[:length].numpy().tobytes() for data, length in zip(gather(padded), lengths, strict=True)]
