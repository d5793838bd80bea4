"""LSTMs, GRUs and plain RNNs: whole layers, and their cells."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from fxquant.core.errors import InputError
from fxquant.program import formulas
from fxquant.program.checks import Checker
from fxquant.program.formulas import Activation, Math, Value
from fxquant.program.frame import MATH, Frame
from fxquant.program.nan_masks import Mask, Reach, any_along
from fxquant.program.onnx.recurrence import Direction, recurrent_layer, unshared
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.shapes import expect_channels
from fxquant.program.sizes import Shape, Shapes
from fxquant.steps.weighted import Matrix, Weighted
from fxquant.steps.weights import Weight

__all__ = ["Cell", "Recurrent"]

Kind = Literal["lstm", "gru", "rnn_tanh", "rnn_relu"]
GATES: dict[Kind, int] = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_ONNX_GATES = {4: (0, 3, 1, 2), 3: (1, 0, 2), 1: (0,)}
"""torch's gates, in the order in which ONNX lists them."""


def advance(m: Math, kind: Kind, given: Sequence[Value], own: Sequence[Value], carried: Value) -> list[Value]:
    """One time step, from each gate's product with the input and with the state.

    `carried` is an LSTM's last cell state, or a GRU's last output. The result is the output, and an LSTM's cell state.
    """
    sigmoid, tanh = (
        functools.partial(formulas.activate, m, activation=Activation(name)) for name in ("sigmoid", "tanh")
    )
    if kind == "gru":
        reset, update = sigmoid(given[0] + own[0]), sigmoid(given[1] + own[1])
        new = tanh(given[2] + reset * own[2])
        return [new + update * (carried - new)]
    gates = [first + second for first, second in zip(given, own, strict=True)]
    if kind == "lstm":
        cell = sigmoid(gates[1]) * carried + sigmoid(gates[0]) * tanh(gates[2])
        return [sigmoid(gates[3]) * tanh(cell), cell]
    return [tanh(gates[0]) if kind == "rnn_tanh" else m.maximum(gates[0], 0.0)]


@dataclass(frozen=True)
class Cell:
    """One direction of one layer."""

    input: Matrix
    hidden: Matrix
    projection: Matrix | None = None


@dataclass(frozen=True, kw_only=True)
class Recurrent(Weighted):
    """Its inputs are the sequence, a packed one's `batch_sizes`, and the initial states, which are zeros if left out.

    Its outputs are the sequence and the final states. A cell has only those states, without an axis for layers.
    """

    kind: Kind
    form: Literal["time_first", "batch_first", "packed", "cell"]
    cells: tuple[Cell, ...]
    """Layer by layer, the forward direction first."""
    directions: int = 1
    other_outputs: tuple[str, ...] = ()

    @property
    def output_names(self) -> tuple[str, ...]:
        return (self.output, *self.other_outputs)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(part.weight for cell in self.cells for part in vars(cell).values() if part)

    @property
    def state_widths(self) -> tuple[int, ...]:
        """Of the output, and of an LSTM's cell state."""
        outputs, width = self.cells[0].hidden.weight.shape
        return (width, outputs // 4) if self.kind == "lstm" else (width,)

    @property
    def initial_states(self) -> tuple[str, ...]:
        return self.inputs[1 + (self.form == "packed") :]

    @property
    def final_states(self) -> tuple[str, ...]:
        return self.output_names[self.form != "cell" :]

    @property
    def layers(self) -> list[tuple[Cell, ...]]:
        starts = range(0, len(self.cells), self.directions)
        return [self.cells[start : start + self.directions] for start in starts]

    def accepted_dtypes(self, position: int) -> tuple[torch.dtype, ...]:
        return (torch.int64,) if self.form == "packed" and position == 1 else (torch.float32,)

    def macs(self, shapes: Shapes) -> int:
        return math.prod(shapes[self.inputs[0]][:-1]) * sum(math.prod(each.shape) for each in self.weights)

    def check_fields(self, check: Checker) -> None:
        is_whole = self.directions in (1, 2) and self.cells and len(self.cells) % self.directions == 0
        check.require(is_whole and (self.form != "cell" or len(self.cells) == 1), "its layers are incomplete")
        for weight in self.weights:
            check.lengths("weight shape", weight.shape, 2, 1)
        widths, projects = self.state_widths, self.cells[0].projection is not None
        counts = (len(widths),) if self.form == "packed" else (0, len(widths))
        is_stateful = len(self.initial_states) in counts and len(self.final_states) == len(widths)
        check.require(is_stateful, "it has the wrong number of states")
        check.require(self.form != "packed" or self.inputs[1] in check.inputs, "its batch sizes are no input")
        check.require(self.kind == "lstm" if projects else widths[0] == widths[-1], "its widths do not fit")
        inputs, outputs = self.cells[0].input.weight.shape[1], GATES[self.kind] * widths[-1]
        for layer in self.layers:
            for cell in layer:
                cell.input.check(check, (outputs, inputs), self.input_qmax)
                cell.hidden.check(check, (outputs, widths[0]), self.input_qmax)
                check.require((cell.projection is not None) == projects, "only some of its layers project")
                if cell.projection is not None:
                    cell.projection.check(check, widths, self.input_qmax)
            inputs = self.directions * widths[0]
        self.check_gain(check)

    def output_shape(self, shapes: Shapes) -> Any:
        shape, widths = shapes[self.inputs[0]], self.state_widths
        ranks = {"cell": (1, 2), "packed": (2,)}.get(self.form, (2, 3))
        if len(shape) not in ranks:
            raise self.misfit(f"expected {' or '.join(map(str, ranks))} dimensions, but the shape is {shape}")
        expect_channels(self, shape, -1, self.cells[0].input.weight.shape[1])
        if self.form == "packed":
            sizes, state = shapes[self.inputs[1]], shapes[self.inputs[2]]
            if len(sizes) != 1 or len(state) != 3:
                raise self.misfit(f"batch sizes of shape {sizes} and a state of shape {state} do not fit")
            leading: Shape = (len(self.cells), state[1])
        elif self.form == "cell":
            leading = shape[:-1]
        else:
            time = self.time_axis(shape)
            if shape[time] == 0:
                raise self.misfit(f"a sequence of shape {shape} has no steps")
            leading = (len(self.cells), *shape[:time], *shape[time + 1 : -1])
        results = [(*leading, width) for width in widths]
        for name, wanted in zip(self.initial_states, results, strict=False):
            if shapes[name] != wanted:
                raise self.misfit(f"expected a state of shape {wanted}, but its shape is {shapes[name]}")
        if self.form != "cell":
            results.insert(0, (*shape[:-1], self.directions * widths[0]))
        return self._returned(results)

    def time_axis(self, shape: Sequence[int]) -> int:
        return int(self.form == "batch_first" and len(shape) == 3)

    def batch(self, shapes: Shapes) -> int:
        return math.prod(shapes[self.final_states[0]][self.form != "cell" : -1])

    def _returned(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self.other_outputs else results[0]

    def run_portable(self, frame: Frame) -> Any:
        """Every form is run as a packed sequence: the rows of each time step follow those of the last."""
        x, batch = self.gained(frame.constants, frame.real(self.inputs[0])), self.batch(frame.shapes)
        time = self.time_axis(x.shape)
        x = x.movedim(time, 0)
        rows, count = x.reshape(-1, x.shape[-1]), len(self.cells)
        sizes = self._batch_sizes(frame, len(rows), batch)
        initial = [frame.real(name).reshape(count, batch, -1) for name in self.initial_states]
        initial = initial or [rows.new_zeros(count, batch, width) for width in self.state_widths]
        states = [state.clone() for state in initial]
        for first in range(0, count, self.directions):
            cells = range(first, first + self.directions)
            parts = [self._unroll(frame, cell, rows, sizes, [s[cell] for s in states]) for cell in cells]
            rows = torch.cat(parts, 1)
        results = [s.reshape(frame.shapes[name]) for s, name in zip(states, self.final_states, strict=True)]
        if self.form != "cell":
            results.insert(0, rows.reshape(*x.shape[:-1], -1).movedim(0, time))
        return self._returned(results)

    def _batch_sizes(self, frame: Frame, rows: int, batch: int) -> list[int]:
        if self.form != "packed":
            return [batch] * (rows // batch)
        sizes = frame.stored[self.inputs[1]].tolist()
        is_sorted = all(size >= following for size, following in itertools.pairwise((*sizes, 1)))
        if not (is_sorted and sizes[:1] == [batch] and sum(sizes) == rows):
            raise InputError(
                f"{self.name}: its batch sizes do not describe {rows} rows of {batch} sequences, longest first. "
                "Make the input with pack_padded_sequence or pack_sequence."
            )
        return sizes

    def _unroll(
        self, frame: Frame, number: int, rows: torch.Tensor, sizes: list[int], states: list[torch.Tensor]
    ) -> torch.Tensor:
        """One cell's outputs. It updates `states` in place."""
        given, own, project = (
            part.portable(frame.constants, self.input_qmax) if part else torch.clone
            for part in vars(self.cells[number]).values()
        )
        order, gates, outputs = -1 if number % self.directions else 1, GATES[self.kind], []
        for products in given(rows).split(sizes)[::order]:
            active = [state[: len(products)] for state in states]
            new = advance(
                MATH, self.kind, products.chunk(gates, 1), own(active[0]).chunk(gates, 1), active[-1]
            )
            outputs.append(project(new[0]))
            for state, value in zip(active, (outputs[-1], *new[1:]), strict=True):
                state.copy_(value)
        return torch.cat(outputs[::order])

    def nan_mask(self, mask: Mask, reach: Reach) -> Any:
        """A NaN spoils all of a cell's later outputs for that sample, and through them the next layer's."""
        if self.form == "packed" or any(name in reach.masks for name in self.initial_states):
            raise NotImplementedError  # It depends on the batch sizes, or on which unit's state is NaN.
        mask = any_along(mask, -1)
        if self.form == "cell":
            return self._returned([mask] * len(self.output_names))
        time = self.time_axis(mask.shape)
        final = np.expand_dims(mask.any(time), 0)
        ways: list[Callable[[Mask], Mask]] = [np.asarray, lambda each: np.flip(each, time)]
        for _ in self.layers:
            parts = [way(np.logical_or.accumulate(way(mask), time)) for way in ways[: self.directions]]
            mask = parts[0] | parts[-1]
        sequence = np.concatenate(parts, -1).repeat(self.state_widths[0], -1)
        return (sequence, *[final] * len(self.final_states))

    def write_onnx(self, w: StepWriter) -> Any:
        """ONNX's own recurrent ops, on the dequantized weights. They cannot round the state between steps."""
        assert self.form != "packed"  # `export_onnx` has refused it
        source = self.inputs[0]
        is_cell, time = self.form == "cell", self.time_axis(w.example_shape(source))
        added = [0] * is_cell + [1] * (w.rank(source) + is_cell == 2)

        def reshaped(op: str, value: str) -> str:
            return w.op(op, value, added) if added else value

        def turned(value: str) -> str:
            return w.op("Transpose", value, perm=[1, 0, 2]) if time else value

        x, finals = turned(reshaped("Unsqueeze", self.write_gained(w, w.real(source)))), []
        initial = [reshaped("Unsqueeze", w.real(name)) for name in self.initial_states]
        for number, layer in enumerate(self.layers):
            span = [number * self.directions], [(number + 1) * self.directions]
            given = [w.op("Slice", state, *span, [0]) for state in initial]
            directions = [self._written(w, cell) for cell in layer]
            x = self.write_rounded_rows(w, x)
            if number == 0 and not is_cell:
                directions, x = unshared(w, self.name, directions, x)
            x, *states = recurrent_layer(w, self.kind, self.state_widths[-1], directions, x, given)
            finals.append(states)
        results = [w.op("Concat", *states, axis=0) for states in zip(*finals, strict=True)]
        results = results if is_cell else [turned(x), *results]
        return self._returned([reshaped("Squeeze", result) for result in results])

    def _written(self, w: StepWriter, cell: Cell) -> Direction:
        outputs, gates = cell.input.weight.shape[0], GATES[self.kind]
        order = torch.arange(outputs).view(gates, -1)[list(_ONNX_GATES[gates])].flatten()
        parts = cell.input, cell.hidden
        biases = [
            torch.zeros(outputs) if part.bias is None else w.constants[part.bias][order] for part in parts
        ]
        input, hidden = (part.write_onnx(w, order) for part in parts)
        projection = None if cell.projection is None else cell.projection.write_onnx(w)
        return Direction(input, hidden, torch.cat(biases), projection)
