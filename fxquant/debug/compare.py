"""Which layer is to blame for a quantized model's error."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxquant.capture.batches import Arguments, ToInputs, calls_from
from fxquant.capture.structure import cloned, leaves_of, parts_of
from fxquant.core.errors import CALL_FAILURES, ConfigError, InputError
from fxquant.debug.histograms import Histogram
from fxquant.debug.layer_errors import Error, LayerError, SideBySide
from fxquant.debug.layer_pairs import LayerPairs
from fxquant.debug.parts import checked_module, evaluating, graphs_in, inside, is_kept
from fxquant.debug.tables import Column, Result
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.marked import quantizers_in
from fxquant.graph.model import Model

NOTABLE_CLIPPING = 0.001


@dataclass(frozen=True)
class Row:
    name: str
    op: str
    mode: str
    own_sqnr: float
    """In dB, when the layer alone is quantized: it is given the float model's input."""
    accumulated_sqnr: float
    """In dB, with the error of every layer before it."""
    clipped: float | None
    """The share of its input values beyond their fixed range. None if there is no such range."""


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    output_sqnr: float
    """In dB, over all float outputs and batches."""
    rows: tuple[Row, ...]
    """Worst first, by `own_sqnr`."""

    _columns = (
        *map(Column, ("layer", "op", "mode")),
        *(Column(title, numeric=True) for title in ("own dB", "accumulated dB", "clipped")),
    )
    _totals = ("suggestion",)
    _shown = 25

    @property
    def suggestion(self) -> str | None:
        """The line of Python that keeps the worst layer in float. None if no layer is quantized."""
        worst = self.worst
        return None if worst is None else config_line(worst.name)

    @property
    def worst(self) -> Row | None:
        return next((row for row in self.rows if row.mode != "float"), None)

    def _cells(self, row: Row) -> tuple[str, ...]:
        clipped = "" if row.clipped is None else f"{row.clipped:.3%}"
        return row.name, row.op, row.mode, f"{row.own_sqnr:.1f}", f"{row.accumulated_sqnr:.1f}", clipped

    def _conclusions(self) -> list[str]:
        lines = [f"Output SQNR: {self.output_sqnr:.1f} dB."]
        if (worst := self.worst) is not None:
            lines.append(f"The worst layer is {worst.name}, at {worst.own_sqnr:.1f} dB. To keep it in float:")
            lines.append(f"    {self.suggestion}")
            if worst.clipped and worst.clipped > NOTABLE_CLIPPING:
                lines.append(
                    f"{worst.clipped:.1%} of its input is clipped, so calibrating on data like this, or "
                    "get_default_qconfig(mode='dynamic') in place of None, may be enough."
                )
        return lines


def config_line(name: str) -> str:
    return f"qconfig_mapping.set_module_name({name!r}, None)"


def compare(
    float_model: nn.Module, quantized: nn.Module, batches: Iterable[Any], *, to_inputs: ToInputs | None = None
) -> Comparison:
    """The error of each layer of a converted or reference model, worst first, and of its output."""
    return compare_in_full(float_model, quantized, calls_for(quantized, batches, to_inputs))[0]


def calls_for(
    quantized: nn.Module, batches: Iterable[Any], to_inputs: ToInputs | None
) -> Iterator[Arguments]:
    return calls_from(checked_module(quantized, "compare"), batches, to_inputs)


def compare_in_full(
    float_model: nn.Module, quantized: nn.Module, calls: Iterable[Arguments]
) -> tuple[Comparison, dict[str, list[Histogram]]]:
    """Also the histograms of each layer's rounded inputs."""
    originals, graphs = _pairs(checked_module(float_model, "compare"), quantized)
    pairs = LayerPairs(float_model, quantized) if is_kept(quantized) else None
    output, walks, index = Error(), dict[str, SideBySide](), None
    with evaluating(float_model), evaluating(quantized):
        for index, arguments in enumerate(calls):
            with pairs.noting_float() if pairs else contextlib.nullcontext():
                expected, exact_calls = _run(float_model, originals, arguments, index)
            if pairs:
                with pairs.noting_int8():
                    _run(quantized, {}, arguments, index)
            actual, actual_calls = _run(quantized, graphs, arguments, index)
            _add_outputs(output, expected, actual)
            for path, converted in graphs.items():
                for exact_call, actual_call in zip(exact_calls[path], actual_calls[path], strict=False):
                    if path not in walks:
                        walks[path] = SideBySide(originals[path], converted, exact_call)
                    walks[path].run(exact_call, actual_call)
    if index is None:
        raise ConfigError("batches is empty. Pass at least one batch; a generator can be read only once.")
    layers = {
        inside(path, name): layer for path, walk in walks.items() for name, layer in walk.layers.items()
    }
    layers |= pairs.layers if pairs else {}
    if not layers and (pairs or any(walk.regions for walk in walks.values())):
        raise ConfigError("The two models have no layer in common. Pass the float model that was quantized.")
    rows = sorted((_row(*item) for item in layers.items()), key=lambda row: row.own_sqnr)
    histograms = {name: list(layer.inputs.values()) for name, layer in layers.items()}
    return Comparison(output.sqnr, tuple(rows)), histograms


def _pairs(float_model: nn.Module, quantized: nn.Module) -> tuple[dict[str, nn.Module], dict[str, Model]]:
    """By path, the float modules that converted graphs stand for, and those graphs."""
    if is_kept(float_model) or any(graph.stage != "float" for graph in graphs_in(float_model).values()):
        raise ConfigError("compare takes the float model first and the quantized one second.")
    graphs = graphs_in(quantized)
    stages = {graph.stage for graph in graphs.values()}
    stages |= {"lowered" if isinstance(each, Int8Layer) else "prepared" for each in quantizers_in(quantized)}
    if not stages or stages - {"reference", "lowered"}:
        raise ConfigError(
            "The second model is not converted. Pass one from convert, convert_fx, convert_to_reference_fx, "
            "quantize or load."
        )
    originals = dict(float_model.named_modules(remove_duplicate=False))
    if missing := [path for path in graphs if path not in originals]:
        raise ConfigError(f"The float model has no {missing[0]!r}. Pass the model that was quantized.")
    return {path: originals[path] for path in graphs}, graphs


def _run(
    model: nn.Module, parts: Mapping[str, nn.Module], arguments: Arguments, index: int
) -> tuple[Any, dict[str, list[Arguments]]]:
    """The model's output, and the arguments of each call of its `parts`."""
    calls: dict[str, list[Arguments]] = defaultdict(list, {"": [arguments]})
    with contextlib.ExitStack() as hooks:
        for path in parts.keys() - {""}:

            def note(_: nn.Module, args: Any, kwargs: Any, path: str = path) -> None:
                calls[path].append((cloned(args), cloned(kwargs)))

            hooks.enter_context(parts[path].register_forward_pre_hook(note, with_kwargs=True))
        try:
            return model(*cloned(arguments[0]), **cloned(arguments[1])), calls
        except CALL_FAILURES as error:
            which = "quantized" if graphs_in(model) or is_kept(model) else "float"
            raise InputError(
                f"The {which} model fails on batch {index}: {error} Batches must be like those it was "
                "calibrated on; pass to_inputs= to pick the model's arguments from each."
            ) from error


def _add_outputs(error: Error, expected: Any, actual: Any) -> None:
    wanted, given = parts_of(expected), parts_of(actual)
    if wanted is not None and given is not None and wanted[1].keys() & given[1].keys():
        for key in wanted[1].keys() & given[1].keys():
            _add_outputs(error, wanted[1][key], given[1][key])
    elif any(isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for leaf in leaves_of(expected)):
        if wanted is not None or not isinstance(actual, torch.Tensor):
            raise ConfigError(
                "The two models' outputs are not alike. Pass the float model that was quantized."
            )
        if expected.shape != actual.shape:
            raise ConfigError(
                f"An output has the shape {tuple(expected.shape)} in float and {tuple(actual.shape)} when "
                "quantized, so they cannot be compared. Pass the float model that was quantized."
            )
        error.add(expected, actual)


def _row(name: str, layer: LayerError) -> Row:
    total = sum(histogram.total for histogram in layer.inputs.values())
    clipped = sum(histogram.clipped for histogram in layer.inputs.values()) / total if total else None
    return Row(name, layer.op, layer.mode, layer.own.sqnr, layer.accumulated.sqnr, clipped)
