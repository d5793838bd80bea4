"""What was quantized, what was not, and why."""

from dataclasses import dataclass

from torch import nn

from fxquant.core.errors import ConfigError
from fxquant.debug.outline import Entry, outline
from fxquant.debug.parts import graphs_in
from fxquant.debug.tables import Column, Result

_QUANTIZED = ("auto", "static", "dynamic", "weight_only")


@dataclass(frozen=True)
class Row:
    name: str
    op: str
    mode: str
    """A layer's "static", "dynamic" or "weight_only"; another op's "int8"; "float"; "auto" until conversion."""
    kernel: str
    macs: int
    fused: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Summary(Result):
    rows: tuple[Row, ...]

    _columns = (
        *map(Column, ("layer", "op", "mode", "kernel")),
        Column("MACs", numeric=True),
        *map(Column, ("fused", "notes")),
    )
    _totals = ("int8_share",)

    @property
    def int8_share(self) -> float:
        """The share, from 0 to 1, of conv and linear multiply-adds that have quantized weights."""
        total = sum(row.macs for row in self.rows)
        return sum(row.macs for row in self.rows if row.mode in _QUANTIZED) / total if total else 0.0

    def _cells(self, row: Row) -> tuple[str, ...]:
        macs = f"{row.macs:,}" if row.macs else ""
        return row.name, row.op, row.mode, row.kernel, macs, ", ".join(row.fused), "; ".join(row.notes)

    def _conclusions(self) -> list[str]:
        return [f"{self.int8_share:.1%} of conv and linear multiply-adds are int8."]


def summary(model: nn.Module) -> Summary:
    """A row for each op of a prepared, reference or converted model. Print it for a table."""
    if not isinstance(model, nn.Module) or not graphs_in(model):
        raise ConfigError(
            f"summary got a {type(model).__name__}. Pass a model from prepare_fx, convert_fx or quantize."
        )
    entries = filter(_is_reported, outline(model))
    return Summary(tuple(Row(e.name, e.op, e.mode, e.kernel, e.macs, e.fused, e.notes) for e in entries))


def _is_reported(entry: Entry) -> bool:
    if entry.region:
        return True
    does_work = entry.macs or entry.shape is not None or (entry.notes and entry.op != "getitem")
    return entry.kind == "op" and entry.fused_into is None and bool(does_work)
