"""One HTML file that needs no network: a model's graph, with or without measurements."""

import base64
import hashlib
import html
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

from torch import nn

from fxquant.capture.batches import Arguments, ToInputs
from fxquant.core.errors import FxQuantError
from fxquant.debug.compare import Comparison, calls_for, config_line
from fxquant.debug.histograms import Histogram
from fxquant.debug.measurement import Measurement, measure
from fxquant.debug.outline import Entry, outline
from fxquant.debug.parts import graphs_in, inside
from fxquant.debug.profile import Profile, profile_calls, rolled_up, threads_in_words
from fxquant.debug.shapes import shapes_on
from fxquant.debug.tables import plain, printable, to_json
from fxquant.eager.settings import settings_of
from fxquant.io.files import PathLike, check_writable, replacing
from fxquant.observers.site import ObserverSite

_STAGES = {"float": "Float", "prepared": "Prepared", "reference": "Reference", "lowered": "Converted"}


def report(
    float_model: nn.Module,
    quantized: nn.Module,
    batches: Iterable[Any],
    path: PathLike,
    *,
    to_inputs: ToInputs | None = None,
    title: str | None = None,
) -> None:
    """Write the size, speed and error of a converted model, and of each of its layers, as one HTML file.

    Errors and histograms come from all the batches, and times from the first.
    """
    check_writable(path)
    result = measure(float_model, quantized, calls_for(quantized, batches, to_inputs))
    write_text(path, measured_page(type(float_model).__name__ if title is None else title, quantized, result))


def measured_page(title: str, quantized: nn.Module, result: Measurement) -> str:
    times, worst = profile_calls(quantized, result.timed_on), result.comparison.worst
    # The outline's shapes and counts are the example's, which need not be the input that was timed.
    shapes = shapes_on(quantized, result.timed_on)
    entries = [replace(entry, shape=shapes.get(entry.id), macs=0) for entry in outline(quantized)]
    data = {
        "about": f"{_stage(quantized)}. Shapes and times for {_described(result.timed_on)}, {threads_in_words(times)}",
        "figures": result.figures,
        "worst": worst and worst.name,
        "outputs": result.comparison.outputs,
        "msByKind": times.ms_by_kind,
        "nodes": _measured_nodes(entries, result.comparison, times, result.histograms),
        "modules": [row for row in rolled_up(times).rows if row.total_ms > row.self_ms],
    }
    return _page(title, data)


def _described(arguments: Arguments) -> str:
    values = (*arguments[0], *arguments[1].values())
    shapes = [" × ".join(map(str, value.shape)) for value in values if hasattr(value, "shape")]  # noqa: RUF001
    return " and ".join(dict.fromkeys(shapes)) or "the first batch"


def _measured_nodes(
    entries: Sequence[Entry],
    comparison: Comparison,
    times: Profile,
    histograms: Mapping[str, list[Histogram]],
) -> list[dict[str, Any]]:
    errors = {row.name: row for row in comparison.rows}
    timed = {row.name: row for row in times.rows}
    nodes = [plain(entry) for entry in entries]
    for node in nodes:
        if error := errors.pop(node["name"], None):
            node.update(own=error.own_sqnr, accumulated=error.accumulated_sqnr, clipped=error.clipped)
            node.update(effect=error.effect_sqnr, is_estimate=error.is_estimate)
            fix = error.mode != "float" and config_line(error.name)
            node.update(histograms=histograms[error.name], fix=fix)
        if row := timed.pop(node["name"], None):
            rate = row.macs / row.self_ms / 1e6 if row.macs and row.self_ms else None
            node.update(ms=row.self_ms, macs=row.macs, rate=rate)
    return nodes


def graph_page(model: nn.Module, entries: Sequence[Entry]) -> str:
    histograms = _observers_histograms(model)
    nodes = [
        plain(entry) | {"histograms": histograms.get(entry.name, []) if entry.kind == "observer" else []}
        for entry in entries
    ]
    return _page("Model graph", {"about": _stage(model), "nodes": nodes})


def _observers_histograms(model: nn.Module) -> dict[str, list[Histogram]]:
    found = {}
    for path, graph in graphs_in(model).items():
        for site in graph.modules():
            if isinstance(site, ObserverSite) and site.has_data:
                name = inside(path, site.name)
                try:
                    histogram = Histogram.of_observer(name, site.qparams(), site.observer)
                except FxQuantError:  # it has no grid
                    continue
                found[name] = [] if histogram is None else [histogram]
    return found


def _stage(model: nn.Module) -> str:
    settings = settings_of(model)
    stage = next(
        (graph.stage for graph in graphs_in(model).values()), settings.stage if settings else "float"
    )
    return f"{_STAGES.get(stage, stage.capitalize())} model"


def _page(title: str, data: Mapping[str, Any]) -> str:
    def asset(name: str) -> str:
        return (resources.files("fxquant.debug") / "page" / name).read_text("utf-8")

    script = "\n".join(map(asset, ("common.js", "graph.js", "charts.js", "table.js", "search.js", "main.js")))
    return string.Template(asset("page.html")).substitute(
        title=html.escape(printable(title)),
        style=asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=to_json(dict(data)).replace("<", "\\u003c"),
    )


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(text.encode())
