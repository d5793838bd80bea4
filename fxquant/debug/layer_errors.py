"""Runs a converted graph beside its float model, and adds up the error at each layer."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from fxquant import steps
from fxquant.capture import capture
from fxquant.capture.batches import Arguments
from fxquant.core.errors import CaptureError, FxQuantWarning
from fxquant.debug.histograms import Histogram
from fxquant.debug.outline import op_name, step_mode
from fxquant.debug.replay import LoneStep, Walker
from fxquant.graph.edits import module_of
from fxquant.graph.example import tensors_in
from fxquant.graph.facts import facts, name_of
from fxquant.graph.meta import FRONTEND
from fxquant.graph.model import Model
from fxquant.nn.region import Region
from fxquant.passes.lowering.lower import lower
from fxquant.passes.normalise.fold_batch_norm import fold_batch_norms
from fxquant.passes.prepare import normalise
from fxquant.program.formats import Quant, along
from fxquant.program.program import Program, Step
from fxquant.program.stages import last_uses

Values = dict[str, torch.Tensor]
Change = Callable[[str, Any], Any]
"""Takes a layer's name and its result, and gives what the model is to go on with."""


@dataclass
class Error:
    """Sums of squares over all batches."""

    signal: float = 0.0
    noise: float = 0.0
    measured: bool = False

    def add(self, expected: torch.Tensor, actual: torch.Tensor) -> None:
        signal, noise = _energy(expected), _energy(actual - expected)
        if not math.isfinite(signal):
            # A mask's infinities and the float model's own NaNs are no error of quantization.
            finite = expected.isfinite()
            signal, noise = _energy(expected[finite]), _energy((actual - expected)[finite])
        self.signal += signal
        self.noise += math.inf if math.isnan(noise) else noise
        self.measured = True

    @property
    def sqnr(self) -> float:
        return decibels(self.signal, self.noise) if self.measured else math.nan


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    ratio = signal / noise
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf


def _energy(x: torch.Tensor) -> float:
    energy = float(x.float().square().sum())
    return energy if 1e-20 < energy < math.inf else float(x.double().square().sum())


@dataclass
class LayerError:
    op: str
    mode: str
    own: Error = field(default_factory=Error)
    accumulated: Error = field(default_factory=Error)
    inputs: dict[str, Histogram] = field(default_factory=dict)
    """Those that are rounded to a fixed range, by the program's names."""
    values: int = 0
    """How many it has computed."""
    alone: list[list[torch.Tensor]] | None = None
    """If they are kept, the results of each call on the float model's input."""

    def add_own(self, expected: torch.Tensor, results: Sequence[torch.Tensor]) -> None:
        self.own.add(expected, results[0])
        self.values += expected.numel()
        if self.alone is not None:
            self.alone.append(list(results))


class LayerErrors(dict[str, LayerError]):
    def __init__(self, keeps_results: bool = False) -> None:
        self._keeps_results = keeps_results

    def of(self, name: str, op: str, mode: str) -> LayerError:
        return self.setdefault(name, LayerError(op, mode, alone=[] if self._keeps_results else None))


def _float_graph(float_model: nn.Module, converted: Model, example: Arguments) -> Model:
    """The float model, captured and folded as it was on its way to `converted`."""
    frontend, calls = FRONTEND.get(converted) or "auto", converted.graph.find_nodes(op="call_module")
    whole = {name_of(node) for node in calls if facts(node).effect and frontend == "symbolic"}
    attempt = functools.partial(capture, float_model, *example, is_opaque=lambda path, _: path in whole)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FxQuantWarning)  # the user has had them, from prepare_fx
        try:
            captured = attempt(frontend=frontend)
        except CaptureError:  # a cache that calls have filled since then can change what the code does
            captured = attempt()
    graph, _ = normalise(captured, None)
    fold_batch_norms(graph)
    return graph


class SideBySide:
    """A converted graph, and the float model after the same float passes. Values are matched by name."""

    def __init__(self, float_model: nn.Module, converted: Model, example: Arguments) -> None:
        self.converted = converted if converted.stage == "lowered" else lower(converted, "auto")
        self.exact = _float_graph(float_model, converted, example)
        self.order = {name_of(node): index for index, node in enumerate(self.exact.graph.nodes)}
        self.layers = LayerErrors()
        self.regions: dict[Node, _RegionProbe] = {}
        self.last_reader: dict[str, Node] = {}
        for node in self.converted.graph.nodes:
            read = [name_of(source) for source in node.all_input_nodes]
            if isinstance(region := module_of(node), Region):
                self.regions[node] = _RegionProbe(region, self)
                self.last_reader |= dict.fromkeys((*read, *self.regions[node].results.values()), node)
            elif facts(node).macs:
                self.last_reader |= dict.fromkeys((*read, name_of(node)), node)

    def run(self, exact_arguments: Arguments, actual_arguments: Arguments) -> None:
        exact = _ExactValues(Walker(self.exact, exact_arguments).walk(), self.last_reader)
        for node, _ in _Comparer(self, actual_arguments, exact).walk():
            exact.forget_after(node)

    def run_changed(self, exact: Model, arguments: Arguments, change: Change) -> Any:
        """The output of `exact`, a copy of the float graph, with each layer's result passed through `change`."""
        layers = {last: name for probe in self.regions.values() for name, last in probe.ends.items()}
        walker, value = Walker(exact, arguments), None
        for node, value in walker.walk():
            if (name := layers.pop(name_of(node), None)) is not None:
                walker.env[node] = change(name, value)
        return value


class _ExactValues:
    """The float graph's tensors by name. It runs only as far as needed, so few are alive at once."""

    def __init__(self, walk: Iterator[tuple[Node, Any]], last_reader: dict[str, Node]) -> None:
        self._walk, self._last_reader = walk, last_reader
        self._known: Values = {}

    def like(self, name: str, actual: Any) -> torch.Tensor | None:
        """The float counterpart of `actual`, if there is one."""
        while name not in self._known and (item := next(self._walk, None)):
            node, value = item
            if facts(node).other_macs:  # A recurrent layer is judged by its first result.
                value = next(iter(tensors_in(value)), None)
            if name_of(node) in self._last_reader and isinstance(value, torch.Tensor):
                self._known[name_of(node)] = value.clone() if facts(node).effect else value
        found = self._known.get(name)
        fits = found is not None and isinstance(actual, torch.Tensor) and found.shape == actual.shape
        return found if fits else None

    def forget(self, name: str) -> None:
        self._known.pop(name, None)

    def forget_after(self, reader: Node) -> None:
        self._known = {name: x for name, x in self._known.items() if self._last_reader[name] is not reader}


class _Comparer(Walker):
    def __init__(self, pair: SideBySide, arguments: Arguments, exact: _ExactValues) -> None:
        super().__init__(pair.converted, arguments)
        self._pair, self._exact = pair, exact

    def run_node(self, n: Node) -> Any:
        if n in self._pair.regions:
            sources: Any = n.args
            actual = [self.env[source] for source in sources]
            return self._pair.regions[n].run(actual, [self._exact_input(s) for s in sources], self._exact)
        result = super().run_node(n)
        if facts(n).macs and (expected := self._exact_of(n, result)) is not None:
            layer = self._pair.layers.of(name_of(n), op_name(n), "float")
            layer.accumulated.add(expected, result)
            layer.own.add(expected, expected if facts(n).effect else self._on_exact_inputs(n))
        return result

    def _exact_of(self, node: Node, actual: Any) -> torch.Tensor | None:
        name = name_of(node)
        is_known = isinstance(actual, torch.Tensor) and name in self._pair.order
        return self._exact.like(name, actual) if is_known else None

    def _exact_input(self, source: Node) -> Any:
        found = self._exact_of(source, self.env[source])
        return self.env[source] if found is None else found

    def _on_exact_inputs(self, node: Node) -> Any:
        actual, self.env = self.env, {source: self._exact_input(source) for source in node.all_input_nodes}
        result = super().run_node(node)
        self.env = actual
        return result


class _RegionProbe:
    """Runs each of a region's steps twice: on the values that reach it, and on the float model's."""

    def __init__(self, region: Region, pair: SideBySide) -> None:
        self._program, self._constants, self._pair = region.program, region.constants, pair
        program, self._notes = self._program, region.notes
        self._steps = [LoneStep(s, program.formats, self._constants, region.backend) for s in program.steps]
        self._own: dict[str, tuple[dict[str, Quant], LoneStep]] = {}
        for step, lone, grids in zip(program.steps, self._steps, _answered_for(program), strict=True):
            if (
                grids
                or isinstance(step, steps.Weighted)
                or isinstance(getattr(step, "weight", None), steps.Weight)
            ):
                is_same = grids.keys() == program.formats.keys() & set(step.inputs)
                alone = lone if is_same else LoneStep(step, grids, self._constants, region.backend)
                self._own[step.output] = grids, alone
        self._dropped = last_uses([lone.reads for lone in self._steps], program.outputs)
        self.results: dict[str, str] = {}
        """For a step's value, the name of the last of the float ops that the step stands for."""
        for step in program.steps:
            note = region.notes.get(step.name)
            if note and (names := [name for name in (step.name, *note.fused) if name in pair.order]):
                self.results[step.output] = max(names, key=pair.order.__getitem__)
        measured = (
            step for step in program.steps if step.output in self._own and step.output in self.results
        )
        self.ends = {step.name: self.results[step.output] for step in measured}
        """The same by the names of the layers that have a row."""

    def run(self, inputs: Sequence[Any], exact_inputs: Sequence[Any], exact: _ExactValues) -> tuple[Any, ...]:
        program = self._program
        actual: Values = dict(zip(program.inputs, inputs, strict=True))
        ideal: Values = dict(zip(program.inputs, exact_inputs, strict=True))
        for step, lone, dropped in zip(program.steps, self._steps, self._dropped, strict=True):
            actual |= lone(actual)
            result, name = actual[step.output], self.results.get(step.output)
            expected = None if name is None else exact.like(name, result)
            if expected is None or len(step.output_names) > 1:
                ideal |= (
                    {step.output: ideal[step.inputs[0]]} if isinstance(step, steps.Convert) else lone(ideal)
                )
            if expected is not None:
                ideal[step.output] = expected
                if step.output in self._own:
                    self._measure(step, ideal, result)
            for value in dropped:
                del actual[value], ideal[value]
                if value in self.results:
                    exact.forget(self.results[value])
        return tuple(actual[value] for value in program.outputs)

    def _measure(self, step: Step, ideal: Values, result: torch.Tensor) -> None:
        grids, lone = self._own[step.output]
        layer = self._pair.layers.of(step.name, self._notes[step.name].op, step_mode(step, self._program))
        layer.accumulated.add(ideal[step.output], result)
        layer.add_own(ideal[step.output], list(lone(ideal).values()))
        if isinstance(step, steps.Layer) and step.input_grid:
            own = Quant(**vars(step.input_grid), gain=step.input_gain, axis=-step.rank - 1)
            grids = {step.inputs[0]: own} | grids
        for value, quant in grids.items():
            x = ideal[value]
            if quant.gain is not None:
                x = x * along(self._constants[quant.gain], -quant.axis - 1)
            name = f"{step.name}:in{step.inputs.index(value) or ''}"
            layer.inputs.setdefault(value, Histogram.around(name, quant)).add(x)


def _answered_for(program: Program) -> list[dict[str, Quant]]:
    """For each step, the rounded inputs whose error is its own, since its config can change that.

    A layer answers for its input's grid, even if earlier steps pass the grid on and other steps read it too.
    """
    formats, for_layers, answered = program.formats, set[str](), []
    for step in reversed(program.steps):
        if isinstance(step, steps.Layer):
            for_layers.add(step.inputs[0])
        elif step.output in for_layers and not isinstance(step, steps.Binary):
            for_layers.update(v for v in step.inputs if formats.get(v) == formats.get(step.output))
    for step in program.steps:
        passed_on = None if isinstance(step, steps.Layer | steps.Binary) else formats.get(step.output)
        main = step.inputs[0] if isinstance(step, steps.Layer) else None
        own = (v for v in step.inputs if v == main or v not in for_layers)
        answered.append({v: formats[v] for v in own if formats.get(v) not in (None, passed_on)})
    return answered
