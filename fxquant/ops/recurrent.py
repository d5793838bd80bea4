"""LSTMs, GRUs, plain RNNs and their cells."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node

from fxquant import steps
from fxquant.graph.edits import is_constant
from fxquant.graph.facts import facts, is_float32, tensor_of
from fxquant.graph.registry import Call, Spelling, register_op
from fxquant.nn import packed
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.ops.samples import Sample, random_weight
from fxquant.ops.weighted import Run, WeightedOp, tensor_at
from fxquant.steps.recurrent import GATES, Kind

FUNCTIONS: dict[Any, tuple[Kind, bool]] = {
    getattr(namespace, kind + "_cell" * is_cell): (kind, is_cell)
    for namespace in (torch, torch.ops.aten)
    for kind in GATES
    for is_cell in (False, True)
}
"""Each one's kind, and whether it is a cell."""
MODULES = (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)
_ZEROS = (torch.zeros, "new_zeros", torch.ops.aten.zeros.default, torch.ops.aten.new_zeros.default)


class Recurrence(NamedTuple):
    """The arguments of a call, whether those are tensors, nodes or the names of a module's attributes."""

    kind: Kind
    form: Any
    """As in the step."""
    inputs: list[Any]
    """As in the step."""
    parameters: Sequence[Any]
    """For each cell in turn: two matrices, maybe their biases, and maybe a projection."""
    has_biases: bool
    layers: int = 1
    directions: int = 1
    drops: bool = False

    @classmethod
    def of_function(cls, function: Any, args: Sequence[Any]) -> "Recurrence":
        """For one of `FUNCTIONS`. Raises `ValueError` or `IndexError` if the arguments are not all there."""
        (kind, is_cell), inputs = FUNCTIONS[function], list(args[:1])
        if is_packed := not is_cell and isinstance(args[3], list | tuple):
            inputs, args = list(args[:2]), (*args[1:], False)
        inputs += args[1] if isinstance(args[1], list | tuple) else [args[1]]
        if is_cell:
            return cls(kind, "cell", inputs, (*args[2:], None, None)[:4], True)
        parameters, has_biases, layers, dropout, trains, both_ways, batch_first = args[2:]
        form = "packed" if is_packed else "batch_first" if batch_first else "time_first"
        drops = bool(trains and dropout and layers > 1)
        return cls(kind, form, inputs, parameters, has_biases, layers, 1 + bool(both_ways), drops)

    @classmethod
    def of_module(cls, module: Any, inputs: list[Any]) -> "Recurrence":
        base = next(each for each in MODULES if isinstance(module, each))
        kind: Any = base.__name__.lower().removesuffix("cell")
        kind = f"rnn_{module.nonlinearity}" if kind == "rnn" else kind
        names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * bool(module.bias)]
        if isinstance(module, nn.RNNCellBase):
            return cls(kind, "cell", inputs, names, module.bias)
        names += ["weight_hr"] * (module.proj_size > 0)
        layers, ways = module.num_layers, ("", "_reverse")[: 1 + module.bidirectional]
        names = [f"{name}_l{layer}{way}" for layer in range(layers) for way in ways for name in names]
        form = "batch_first" if module.batch_first else "time_first"
        drops = bool(module.training and module.dropout and layers > 1)
        return cls(kind, form, inputs, names, module.bias, layers, len(ways), drops)

    @property
    def states(self) -> int:
        return 1 + (self.kind == "lstm")

    @property
    def outputs(self) -> int:
        return self.states + (self.form != "cell")

    @property
    def products(self) -> list[tuple[Any, Any]]:
        """Each matrix, with its bias or None."""
        size, found = len(self.parameters) // (self.layers * self.directions), []
        for start in range(0, len(self.parameters), size):
            first, second, *rest = self.parameters[start : start + size]
            biases, rest = (rest[:2], rest[2:]) if self.has_biases else ((None, None), rest)
            found += [*zip((first, second), biases, strict=True), *((matrix, None) for matrix in rest)]
        return found

    @property
    def meeting_input(self) -> list[int]:
        """The numbers of the first layer's input matrices among the `products`."""
        return [way * len(self.products) // (self.layers * self.directions) for way in range(self.directions)]

    def fields(self, weights: Sequence[steps.Weight], store: Callable[[int, Any], str]) -> dict[str, Any]:
        """The step's own. `store(number, bias)` names the constant for the bias of one of the `products`."""
        parts = [
            steps.Matrix(weight, None if bias is None else store(number, bias))
            for number, (weight, (_, bias)) in enumerate(zip(weights, self.products, strict=True))
        ]
        size = len(parts) // (self.layers * self.directions)
        cells = tuple(steps.Cell(*parts[start : start + size]) for start in range(0, len(parts), size))
        return {"kind": self.kind, "form": self.form, "cells": cells, "directions": self.directions}


@register_op
class Recurrent(WeightedOp):
    name = "recurrent"
    spellings = (
        Spelling(MODULES, optional={"hx": None}),
        *(
            Spelling((function,), ("input", "*rest"), implied={"function": function})
            for function in FUNCTIONS
        ),
    )

    def _read(self, call: Call) -> Recurrence:
        if call.module is None:
            try:
                return Recurrence.of_function(call["function"], (call["input"], *call["rest"]))
            except (IndexError, TypeError, ValueError):
                raise Unsupported("its arguments are not all given by position") from None
        state = call["hx"]
        given = [] if state is None else list(state) if isinstance(state, list | tuple) else [state]
        return Recurrence.of_module(call.module, [call["input"], *given])

    def _takes_packed(self, call: Call) -> bool:
        return call.module is not None and tensor_of(getattr(call["input"], "node", call["input"])) is None

    def weights(self, call: Call) -> list[str | Node]:
        return [matrix for matrix, _ in self._read(call).products]

    def meeting_input(self, call: Call) -> list[int]:
        return self._read(call).meeting_input

    def check(self, call: Call) -> None:
        read = self._read(call)
        if read.drops:
            raise Unsupported("it drops values at random")
        if isinstance(read.parameters, Node) or not is_constant(tuple(read.parameters)):
            raise Unsupported("its weights are computed at run time")
        super().check(call)
        if call.module is None and not (is_float32(call["input"]) and all(map(tensor_of, read.inputs))):
            raise Unsupported("an operand is not a float32 tensor")

    def results(self, call: Call) -> list[Node]:
        """Those of a module's packed call are put in order by torch first."""
        return [] if self._takes_packed(call) else super().results(call)

    def replacement(self, call: Call, weights: Sequence[steps.Weight], build: StepBuilder, run: Run) -> Any:
        read = self._read(call)
        fields = read.fields(
            weights, lambda number, bias: build.constant(f"bias{number}", tensor_at(call, bias))
        )
        x, *states = read.inputs
        if (
            call.module is not None and len(states) == 1 < read.states
        ):  # a pair that the graph does not take apart
            states = [states[0][0], states[0][1]]
        if read.form != "packed" and all(_is_zeros(state.node) for state in states):
            states = []  # Making them would take a torch op, which may cut a region in two.
        if self._takes_packed(call):
            last = fields["cells"][0].hidden.weight.shape
            shapes = [(len(fields["cells"]), width) for width in (last[1], last[0] // 4)[: read.states]]
            given = zip(states or [None] * read.states, shapes, strict=True)
            states = [_recorded(packed.sorted_state, x, state, *shape) for state, shape in given]
            data, *finals = run(
                steps.Recurrent, [x[0], x[1], *states], read.outputs, **fields | {"form": "packed"}
            )
            results = [
                _recorded(packed.with_data, x, data),
                *(_recorded(packed.unsorted_state, x, s) for s in finals),
            ]
        else:
            results = list(run(steps.Recurrent, [x, *states], read.outputs, **fields))
        if call.module is not None and len(results) == 3:
            return results[0], tuple(results[1:])
        return results[0] if len(results) == 1 else tuple(results)

    def samples(self) -> Iterator[Sample]:
        yield Sample(
            nn.LSTM, 6, 8, 2, batch_first=True, bidirectional=True, proj_size=5, shape=(4, 6), result=0
        )
        yield Sample(nn.GRU, 6, 5, 2, batch_first=True, shape=(4, 6), result=0)
        yield Sample(nn.RNN, 6, 5, nonlinearity="relu", bias=False, batch_first=True, shape=(4, 6), result=0)
        yield Sample(nn.LSTMCell, 6, 5, shape=(6,), result=1)
        yield from (Sample(cell, 6, 5, shape=(6,)) for cell in (nn.GRUCell, nn.RNNCell))
        for kind, gates in GATES.items():
            matrices = [nn.Parameter(random_weight(6 * gates, 6) / 4) for _ in range(2)]
            yield Sample(_calling(kind, is_cell=True), *matrices, shape=(6,))
            yield Sample(_calling(kind, is_cell=False), *matrices, shape=(4, 6))


def _is_zeros(node: Node) -> bool:
    return node.op in ("call_function", "call_method") and node.target in _ZEROS and not facts(node).effect


def _recorded(function: Callable[..., Any], sequence: Any, *args: Any) -> Any:
    return sequence.tracer.create_proxy("call_function", function, (sequence, *args), {})


def _calling(kind: Kind, is_cell: bool) -> Callable[..., Any]:
    """For samples: torch's function of that kind, with a part of the input as its state."""

    def call(x: Any, first: Any, second: Any) -> Any:
        state = x.tanh() if is_cell else x.transpose(0, 1)[:1].tanh()
        state = [state, state] if kind == "lstm" else state
        if not is_cell:
            return getattr(torch, kind)(x, state, [first, second], False, 1, 0.0, False, False, True)[0]
        result = getattr(torch, f"{kind}_cell")(x, state, first, second)
        return result[0] if kind == "lstm" else result

    return call
