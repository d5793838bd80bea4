"""One recurrent layer as ONNX's LSTM, GRU or RNN op. Sequences are (time, batch, channels)."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxquant.program.onnx.nodes import END
from fxquant.program.onnx.writer import StepWriter


class Direction(NamedTuple):
    """Float matrices, with the gates in ONNX's order."""

    input: str
    hidden: str
    biases: torch.Tensor
    projection: str | None


def unshared(
    w: StepWriter, name: str, directions: Sequence[Direction], x: str
) -> tuple[list[Direction], str]:
    """`x` times a number of this layer's own, which its input weights divide out.

    OpenVINO merges equal values and then changes the layout of a recurrent op's input for all its readers, so
    two layers on one sequence would give wrong results.
    """
    factor = 1 + zlib.crc32(name.encode()) / 2**32
    return [each._replace(input=w.op("Div", each.input, factor)) for each in directions], w.op(
        "Mul", x, factor
    )


def recurrent_layer(
    w: StepWriter, kind: str, units: int, directions: Sequence[Direction], x: str, initial: Sequence[str]
) -> list[str]:
    """The output sequence and the final states. `initial` may be empty."""

    def in_order(sequence: str, backwards: int) -> str:
        # With fixed sizes, OpenVINO gets the ops' own reverse direction wrong.
        return w.op("Slice", sequence, [-1], [-END], [0], [-1]) if backwards else sequence

    results = []
    for number, direction in enumerate(directions):
        states = [w.op("Slice", state, [number], [number + 1], [0]) for state in initial]
        write = _plain if direction.projection is None else _projected
        y, *finals = write(w, kind, units, direction, in_order(x, number), states)
        results.append((in_order(y, number), *finals))
    sequences, *ends = zip(*results, strict=True)
    return [w.op("Concat", *sequences, axis=2), *(w.op("Concat", *states, axis=0) for states in ends)]


def _plain(
    w: StepWriter, kind: str, units: int, direction: Direction, x: str, states: Sequence[str]
) -> list[str]:
    options: dict[str, Any] = {"hidden_size": units}
    if kind == "gru":
        options["linear_before_reset"] = 1
    elif kind != "lstm":
        options["activations"] = ["Tanh" if kind == "rnn_tanh" else "Relu"]
    weights = (w.op("Unsqueeze", matrix, [0]) for matrix in (direction.input, direction.hidden))
    operands = x, *weights, direction.biases[None], *([None, *states] if states else [])
    y, *finals = w.op_with_results(kind.partition("_")[0].upper(), 2 + (kind == "lstm"), *operands, **options)
    return [w.op("Squeeze", y, [1]), *finals]


def _projected(
    w: StepWriter, kind: str, units: int, direction: Direction, x: str, states: Sequence[str]
) -> list[str]:
    """ONNX's LSTM has no projection P. So it runs on the unprojected output m, of which the state is P m.

    Its hidden matrix R is then R P. A given first state need not be P times anything, so it comes in as further
    channels of the first step's input, whose weights are R, while m starts at zero.
    """
    input, hidden, biases, projection = direction
    if states:
        later = w.op("Sub", w.op("Shape", x, end=1), 1)
        extra = w.op("Pad", states[0], w.op("Concat", [0, 0, 0], later, [0, 0], axis=0))
        x, input = w.op("Concat", x, extra, axis=2), w.op("Concat", input, hidden, axis=1)
        states = [w.op("Mul", states[1], 0.0), states[1]]
    *outputs, cell = _plain(
        w, kind, units, Direction(input, w.op("MatMul", hidden, projection), biases, None), x, states
    )
    return [*(w.op("MatMul", each, w.op("Transpose", projection)) for each in outputs), cell]
