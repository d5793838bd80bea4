"""What was quantized, what was not, and why."""

import re
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from fxquant.capture.batches import Arguments, as_arguments
from fxquant.core.errors import ConfigError
from fxquant.debug.folding import folded, grouped, pattern, without_numbers
from fxquant.debug.outline import Entry, outline
from fxquant.debug.parts import graphs_in, is_kept
from fxquant.debug.profile import WHOLE, macs_by_name
from fxquant.debug.size_limits import SizeLimit, size_limits
from fxquant.debug.surroundings import estimated_macs
from fxquant.debug.tables import Column, Result, printable, text_table

_QUANTIZED = ("auto", "static", "dynamic", "int16", "weight_only")
_LIMITS_SHOWN, _CAUSES_SHOWN = 5, 4
_FUSED_WIDTH = 60
_OUTSIDE = "it lies outside the converted parts"


@dataclass(frozen=True)
class Row:
    name: str
    op: str
    mode: str
    """A layer's "static", "dynamic", "int16" or "weight_only"; another op's "int8"; "float"; or "auto" for now."""
    kernel: str
    macs: int
    fused: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Summary(Result):
    rows: tuple[Row, ...]
    size_limits: tuple[SizeLimit, ...] = ()
    """What the graphs ask of the inputs' sizes. A call that breaks one is refused."""
    is_estimate: bool = False
    """The work of float layers around the converted parts is a guess, as there was no example."""
    regions: int = 0
    """How many runs of kernels lie between the ops that torch runs. 0 before conversion."""

    _columns = (
        *map(Column, ("layer", "op", "mode", "kernel")),
        Column("MACs", numeric=True),
        *map(Column, ("fused", "notes")),
    )
    _totals = ("int8_share",)

    @property
    def int8_share(self) -> float:
        """The share, from 0 to 1, of all multiply-adds with weights, in which those are quantized."""
        total = sum(row.macs for row in self.rows)
        return sum(row.macs for row in self.rows if row.mode in _QUANTIZED) / total if total else 0.0

    def _cells(self, row: Row) -> tuple[str, ...]:
        macs = f"{row.macs:,}" if row.macs else ""
        return row.name, row.op, row.mode, row.kernel, macs, ", ".join(row.fused), "; ".join(row.notes)

    def _conclusions(self) -> list[str]:
        lines = [f"{self.int8_share:.1%} of the multiply-adds with weights are int8."]
        if self.is_estimate:
            lines.append(
                "That is an estimate for the layers around the converted parts. Pass example_inputs to count."
            )
        lines += self._counts() + self._float_work()
        if self.size_limits:
            lines.append("The graph holds only for these sizes:")
        for limit in self.size_limits[:_LIMITS_SHOWN]:
            lines.append(f"    {limit.condition}{f', at {limit.line}' if limit.line else ''}")
        if more := len(self.size_limits[_LIMITS_SHOWN:]):
            lines.append(f"    ... and {more} more in size_limits")
        return lines

    def _counts(self) -> list[str]:
        modes = Counter(row.mode for row in self.rows if row.macs)
        layers = ", ".join(f"{count} {mode}" for mode, count in modes.most_common())
        lines = [f"Calls of layers: {layers}."] if modes else []
        if self.regions:
            lines.append(f"Int8 regions: {self.regions}.")
        if others := Counter(row.op for row in self.rows if not row.macs and row.kernel == "torch"):
            ops = ", ".join(f"{count} {op}" for op, count in others.most_common(_CAUSES_SHOWN))
            lines.append(f"Other ops left to torch: {ops}{' and others' * (len(others) > _CAUSES_SHOWN)}.")
        return lines

    def _float_work(self) -> list[str]:
        """The layers that stay in float, by reason, with the most work first."""
        total = sum(row.macs for row in self.rows)
        floats = (row for row in self.rows if row.macs and row.mode == "float")
        causes = grouped(floats, lambda row: without_numbers("; ".join(row.notes)))
        causes.sort(key=lambda rows: -sum(row.macs for row in rows))
        lines = ["In float:"] if causes else []
        for rows in causes[:_CAUSES_SHOWN]:
            share, why = sum(row.macs for row in rows) / total, pattern("; ".join(row.notes) for row in rows)
            lines.append(f"    {share:.1%} in {pattern(row.name for row in rows)}{f': {why}' if why else ''}")
        if more := len(causes[_CAUSES_SHOWN:]):
            lines.append(f"    ... and layers with {more} more reasons")
        return lines

    def __repr__(self) -> str:
        return self.brief()

    def brief(self, unfolded: str = ".table()") -> str:
        """What matters first, and then the rows with their repeats folded. `unfolded` says how to see all."""
        groups, lead = folded(self.rows), [*map(printable, self._conclusions()), ""]
        if len(groups) == len(self.rows):
            return "\n".join([*lead, text_table(self._columns, [self._cells(row) for row in self.rows])])
        cells = [(str(len(rows)), *self._cells(_joined(rows))) for rows in groups]
        table = text_table((Column("count", numeric=True), *self._columns), cells)
        return "\n".join(
            [*lead, table, "", f"Repeats are folded. {unfolded} gives all {len(self.rows)} rows."]
        )


def _joined(rows: list[Row]) -> Row:
    kernels = list(dict.fromkeys(row.kernel for row in rows))
    ends = (re.sub(r".*[.:](?=\D)|#\d+$", "", name) for row in rows for name in row.fused)
    fused = ", ".join(dict.fromkeys(ends))
    return replace(
        rows[0],
        name=pattern(row.name for row in rows),
        kernel=kernels[0] + ", ..." * (len(kernels) > 1),
        macs=sum(row.macs for row in rows),
        fused=(textwrap.shorten(fused, _FUSED_WIDTH, placeholder=" ..."),),
        notes=(pattern("; ".join(row.notes) for row in rows),),
    )


def summary(model: nn.Module, example_inputs: Any = None) -> Summary:
    """A row for each op of a prepared, reference or converted model. Print it for a table.

    With `example_inputs`, multiply-adds are counted in a call on those, and not on the graphs' own examples.
    That is the only exact count for a float model that holds converted parts.
    """
    return summary_on(model, None if example_inputs is None else as_arguments(example_inputs))


def summary_on(model: nn.Module, arguments: Arguments | None) -> Summary:
    if not isinstance(model, nn.Module) or not (graphs_in(model) or is_kept(model)):
        raise ConfigError(
            f"summary got a {type(model).__name__}. Pass one that fxquant has prepared or converted."
        )
    counted = None if arguments is None else macs_by_name(model, arguments)  # the call may capture graphs
    entries = list(filter(_is_reported, outline(model)))
    rows = [Row(e.name, e.op, e.mode, e.kernel, e.macs, e.fused, e.notes) for e in entries]
    if counted is None:
        around = {} if is_kept(model) else estimated_macs(model, entries)
    else:
        if is_kept(model):
            _share_out(rows, counted)
        rows, around = _recounted(rows, counted), counted
    kinds = {path: type(module).__name__ for path, module in model.named_modules()}
    rows += [
        Row(path or WHOLE, kinds.get(path, ""), "float", "torch", macs, (), (_OUTSIDE,))
        for path, macs in around.items()
    ]
    is_guessed = bool(around) or (
        is_kept(model) and any(e.mode == "float" and e.macs and not e.shape for e in entries)
    )
    regions = len({entry.region for entry in entries if entry.region})
    return Summary(tuple(rows), size_limits(model), arguments is None and is_guessed, regions)


def _share_out(rows: list[Row], counted: dict[str, int]) -> None:
    """A module's own count goes to the layers that are its parameters, in proportion to their estimates."""
    owned, names = defaultdict[str, list[Row]](list), {row.name for row in rows}
    for row in rows:
        if row.macs and row.kernel and row.name not in counted:
            owned[row.name.rpartition(".")[0]].append(row)
    for path in owned.keys() & counted.keys() - names:
        factor = counted.pop(path) / sum(row.macs for row in owned[path])
        counted.update({row.name: round(row.macs * factor) for row in owned[path]})


def _recounted(rows: list[Row], counted: dict[str, int]) -> list[Row]:
    """Takes the rows' counts out of `counted`. Work that a kernel hides is taken to grow like the rest."""
    seen = [row for row in rows if row.macs and row.name in counted]
    growth = sum(counted[row.name] for row in seen) / max(sum(row.macs for row in seen), 1)
    return [
        replace(row, macs=counted.pop(row.name, round(row.macs * growth * (row.mode not in _QUANTIZED))))
        for row in rows
    ]


def _is_reported(entry: Entry) -> bool:
    if entry.region:
        return True
    does_work = entry.macs or entry.shape is not None or (entry.notes and entry.op != "getitem")
    return entry.kind == "op" and entry.fused_into is None and bool(does_work)
