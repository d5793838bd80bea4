"""Where the time of a call goes."""

import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fxquant import steps
from fxquant.capture.batches import Arguments, as_arguments
from fxquant.capture.structure import cloned
from fxquant.core.errors import CALL_FAILURES, ConfigError, InputError
from fxquant.debug.metering import Meter, RegionRunner
from fxquant.debug.outline import outline
from fxquant.debug.parts import checked_module, evaluating, graphs_in, inside, is_kept
from fxquant.debug.tables import Column, Result
from fxquant.eager.layers.watched import Watcher
from fxquant.graph.macs import MacCounter
from fxquant.nn.region import Region
from fxquant.program import shapes

_WARM_UPS = 4
"""A part of a model that changes state gets its graph only after a few calls."""
BUDGET = 1.0
"""Seconds after which no more rounds are begun, unless `repeats` is given."""
LEAST_ROUNDS, MOST_ROUNDS = 5, 200
WHOLE = "(model)"
KINDS = ("int8", "float", "conversion", "overhead")


@dataclass(frozen=True)
class Row:
    name: str
    op: str
    kind: str
    """One of `KINDS`; empty for a module that only groups other rows."""
    kernel: str
    calls: int
    self_ms: float
    total_ms: float
    """With the rows that lie inside this module."""
    macs: int
    """Of convs and linears on these inputs, with the rows inside."""
    gmacs_per_second: float | None = None


@dataclass(frozen=True, repr=False)
class Profile(Result):
    wall_ms: float
    """The median time of a call that is not being measured."""
    threads: int
    rows: tuple[Row, ...]
    """Slowest first, by `self_ms`."""

    _columns = (
        *map(Column, ("layer", "op", "kind", "kernel")),
        *(Column(title, numeric=True) for title in ("calls", "self ms", "share", "total ms", "GMAC/s")),
    )
    _totals = ("ms_by_kind",)
    _shown = 25

    @property
    def ms_by_kind(self) -> dict[str, float]:
        return {kind: sum(row.self_ms for row in self.rows if row.kind == kind) for kind in KINDS}

    def _cells(self, row: Row) -> tuple[str, ...]:
        rate = "" if row.gmacs_per_second is None else f"{row.gmacs_per_second:.1f}"
        times = f"{row.self_ms:.3f}", f"{row.self_ms / self.wall_ms:.1%}", f"{row.total_ms:.3f}"
        return row.name, row.op, row.kind, row.kernel, str(row.calls or ""), *times, rate

    def _conclusions(self) -> list[str]:
        spent = self.ms_by_kind
        total = sum(spent.values())
        parts = ", ".join(f"{kind} {ms:.2f} ms ({ms / total:.0%})" for kind, ms in spent.items())
        whole = f"A call takes {self.wall_ms:.2f} ms on {threads_in_words(self)}."
        return [f"{whole} Self times add up to {total:.2f} ms:", parts]


def threads_in_words(times: Profile) -> str:
    return f"{times.threads} thread{'s' * (times.threads > 1)}"


def profile(model: nn.Module, example_inputs: Any, *, repeats: int | None = None) -> Profile:
    """The self and total time of each layer of any model, converted or not, inside regions too.

    `example_inputs` is a tensor, a tuple of positional arguments or a mapping of keyword arguments.
    Each time is the median of `repeats` calls; by default, of as many as fit in about a second.
    """
    if repeats is not None and (not isinstance(repeats, int) or repeats < 1):
        raise ConfigError(f"repeats must be a whole number from 1 up, not {repeats!r}.")
    each_call = profile_calls(checked_module(model, "profile"), as_arguments(example_inputs), repeats)
    return rolled_up(each_call)


def profile_calls(model: nn.Module, arguments: Arguments, repeats: int | None = None) -> Profile:
    """A row for each call in a graph, in running order, without totals."""
    _refuse_prepared(model, "profile")
    with evaluating(model):
        session = _Session(model, arguments)
        for _ in rounds(repeats):
            session.run_round()
        wall = statistics.median(session.walls)
        return Profile(1000 * wall, torch.get_num_threads(), tuple(session.rows()))


def macs_by_name(model: nn.Module, arguments: Arguments) -> dict[str, int]:
    """The multiply-adds of one call: of each op in a graph, and of each module's own code outside the graphs."""
    _refuse_prepared(model, "summary")
    with evaluating(model):
        return {name: int(macs) for name, macs in _Session(model, arguments).macs.items() if macs}


def _refuse_prepared(model: nn.Module, caller: str) -> None:
    is_watched = any(isinstance(module, Watcher) for module in model.modules())
    if is_watched or any(graph.stage == "prepared" for graph in graphs_in(model).values()):
        raise ConfigError(
            f"{caller} would add its inputs to a prepared model's statistics. Convert it first."
        )


def rounds(repeats: int | None) -> Iterator[int]:
    deadline = time.perf_counter() + BUDGET
    for index in range(repeats or MOST_ROUNDS):
        if repeats is None and index >= LEAST_ROUNDS and time.perf_counter() > deadline:
            return
        yield index


def seconds_of(model: nn.Module, arguments: Arguments, before: Callable[[], None] = lambda: None) -> float:
    args, kwargs = cloned(arguments)
    before()
    start = time.perf_counter()
    try:
        model(*args, **kwargs)
    except CALL_FAILURES as error:
        raise InputError(
            f"The model fails on these inputs: {error} Pass inputs that it can run on."
        ) from error
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


class _Session:
    """Stopping a region after each step slows it. So its time is taken whole, and split as the steps' was."""

    def __init__(self, model: nn.Module, arguments: Arguments) -> None:
        for _ in range(_WARM_UPS if is_kept(model) else 1):  # compiles the kernels
            seconds_of(model, arguments)
        self._model, self._arguments, self._meter = model, arguments, Meter(model)
        self._clock = _now if torch.cuda.is_initialized() else time.perf_counter
        self.walls: list[float] = []
        self._totals: list[float] = []
        self._samples: dict[str, list[float]] = defaultdict(list)
        self.macs: Counter[str] = Counter()
        self._step_seconds: dict[str, Counter[str]] = defaultdict(Counter)
        with MacCounter() as self._counter:
            self.macs.update(self._metered(lambda: self._counter.total, self._count_region))
        self._calls = self._meter.calls

    def _metered(self, read: Callable[[], float], run_region: RegionRunner | None) -> dict[str, Any]:
        with self._meter.attached():
            seconds_of(self._model, self._arguments, lambda: self._meter.start(read, run_region))
            self._meter.switch("")
        return self._meter.spent

    def _count_region(self, name: str, region: Region, inputs: tuple[torch.Tensor, ...]) -> Any:
        known = shapes.infer(region.program, region.constants, [x.shape for x in inputs])
        for step in region.program.steps:
            if isinstance(step, steps.Layer | steps.Weighted):
                self.macs[inside(self._meter.regions[name][0], step.name)] += step.macs(known)
        with self._counter.paused():  # the portable backend's convs are those above
            return region.executable(inputs)

    def _time_region(self, name: str, region: Region, inputs: tuple[torch.Tensor, ...]) -> Any:
        outputs, seconds = region.executable.timed(inputs)
        self._step_seconds[name].update(seconds)
        return outputs

    def run_round(self) -> None:
        self.walls.append(seconds_of(self._model, self._arguments))
        spent = self._metered(self._clock, None)
        self._totals.append(sum(spent.values()))
        self._step_seconds.clear()
        stepwise = self._metered(self._clock, self._time_region) if self._meter.regions else {}
        for region, seconds in self._step_seconds.items():
            for step, part in seconds.items():
                spent[inside(self._meter.regions[region][0], step)] += spent[region] * part / stepwise[region]
            spent[region] *= 1 - sum(seconds.values()) / stepwise[region]
        for name, seconds_spent in spent.items():
            self._samples[name].append(seconds_spent)

    def rows(self) -> Iterator[Row]:
        entries = {entry.name: entry for entry in outline(self._model)}
        parents = {name.rpartition(".")[0] for name in self._samples if name}
        # Medians ignore the interruptions that hit now one layer and now another, so each takes its share.
        medians = {name: statistics.median(samples) for name, samples in self._samples.items()}
        scale = 1000 * statistics.median(self._totals) / sum(medians.values())
        for name, median in medians.items():
            entry, account = entries.get(name), self._meter.accounts.get(name)
            if entry is not None:
                is_int8 = entry.mode not in ("", "float")
                kind = "conversion" if entry.kind == "rounding" else "int8" if is_int8 else "float"
                op, kernel, calls = entry.op, entry.kernel, self._calls[entry.region or name]
            else:
                assert account is not None
                is_glue = account.kind == "region" or (name in parents and name in self._meter.graphs)
                kind, kernel = ("overhead", "") if is_glue else ("float", "torch")
                op, calls = account.op, self._calls[name]
            ms = scale * median
            yield Row(name or WHOLE, op, kind, kernel, calls, ms, ms, int(self.macs[name]))


def rolled_up(each_call: Profile) -> Profile:
    """With a module's calls in one row, a row for each enclosing module, and the totals."""
    rows = _merged({row.name: row for row in each_call.rows})
    totals: dict[str, float] = defaultdict(float)
    macs: Counter[str] = Counter()
    for row in rows.values():
        for name in _enclosing(row.name):
            totals[name] += row.self_ms
            macs[name] += row.macs
    result = [
        replace(
            rows.get(name) or Row(name, "", "", "", 0, 0.0, 0.0, 0),
            total_ms=ms,
            macs=macs[name],
            gmacs_per_second=macs[name] / ms / 1e6 if macs[name] and ms else None,
        )
        for name, ms in totals.items()
    ]
    return replace(each_call, rows=tuple(sorted(result, key=lambda row: (-row.self_ms, -row.total_ms))))


def _merged(rows: Mapping[str, Row]) -> dict[str, Row]:
    merged = dict(rows)
    for name, row in rows.items():
        first = merged.get(re.sub(r"#\d+$", "", name))
        if first is not None and first.name != name and first.kind == row.kind:
            calls, ms, macs = first.calls + row.calls, first.self_ms + row.self_ms, first.macs + row.macs
            merged[first.name] = replace(first, calls=calls, self_ms=ms, macs=macs)
            del merged[name]
    return merged


def _enclosing(name: str) -> set[str]:
    """`a.b:add#0` lies in `a.b`, in `a` and in the whole model."""
    return {name, WHOLE, *(name[: found.start()] for found in re.finditer(r"(?<=.)[.:]", name))}
