"""Runs the float model, and the quantized one, again on some of the calibration batches.

The batches are held in memory only, and no longer than the `Refinement` is.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from fxquant.accuracy.trials import RecordedLayer
from fxquant.capture.batches import Arguments
from fxquant.capture.structure import cloned, leaves_of, map_leaves
from fxquant.core.errors import CALL_FAILURES
from fxquant.graph.example import trial_run
from fxquant.graph.model import Model
from fxquant.nn.reference import ReferenceLayer
from fxquant.passes.numerics.to_reference import to_reference

_MOST_BYTES = 2**27
_MOST_CALLS = 256
_PIECES = 32
"""Batches are cut up until there are about so many pieces, so that even one batch has a part to hold out."""
_PIECE_VALUES = 2**24
"""In the layers' inputs and outputs. A backward pass holds some eight floats for each."""
_MOST_VALUES = 2**27
"""A piece that cannot be cut down to this is only run forwards."""
_MOST_MACS = 6e11
"""Of all pieces together, which bounds the time: 146 photographs in ResNet-50, or 7,000 tokens in BERT-base."""
_FEWEST_PIECES = 5
_HELD_OUT = 5
"""One piece in so many."""

Tap = Callable[[str, torch.Tensor, torch.Tensor], torch.Tensor | None]
"""Is shown a layer's name in the graph, its input and its output, and may return another output."""
Running = contextlib.AbstractContextManager[nn.Module]


class Route(Protocol):
    def in_float(self, tap: Tap) -> Running: ...

    def quantized(self) -> Running:
        """With the choices as they stand."""


class GraphRoute:
    def __init__(self, plain: Model, layers: Mapping[str, RecordedLayer], decided: Model) -> None:
        self._plain, self._layers, self._decided = plain, layers, decided
        plain.recompile()

    @contextlib.contextmanager
    def in_float(self, tap: Tap) -> Iterator[nn.Module]:
        def hook(name: str, _: nn.Module, args: Any, kwargs: Any, y: torch.Tensor) -> torch.Tensor | None:
            return tap(name, args[0] if args else kwargs["input"], y)

        with contextlib.ExitStack() as hooks:
            for name, layer in self._layers.items():
                named = functools.partial(hook, name)
                hooks.enter_context(layer.call.module.register_forward_hook(named, with_kwargs=True))
            yield self._plain

    @contextlib.contextmanager
    def quantized(self) -> Iterator[nn.Module]:
        with warnings.catch_warnings(action="ignore"):  # conversion gives them
            reference: Any = to_reference(self._decided)
        for layer in reference.modules():
            if isinstance(layer, ReferenceLayer):  # it would round its weight again in every call
                vars(layer)["dequantized_weight"] = functools.cache(layer.dequantized_weight)
        yield reference


class KeptCalls:
    """A forward pre-hook that keeps copies of the calls, evenly thinned out to a bounded size."""

    def __init__(self) -> None:
        self.calls: list[Arguments] = []
        self._seen, self._stride, self._bytes = 0, 1, 0

    def __call__(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if self._seen % self._stride == 0:
            self.calls.append(cloned((args, kwargs)))
            self._bytes += sum(x.numel() * x.element_size() for x in _tensors((args, kwargs)))
        self._seen += 1
        if len(self.calls) > (_MOST_CALLS if self._bytes <= _MOST_BYTES else 2):
            self.calls, self._stride = self.calls[::2], 2 * self._stride
            self._bytes = sum(x.numel() * x.element_size() for x in _tensors(self.calls))


class Replays:
    """`fitted` are the pieces to fit to. `error` is measured on others, unless there is only one."""

    def __init__(self, route: Route, calls: list[Arguments], layers: Mapping[str, RecordedLayer]) -> None:
        self.route, self._layers = route, layers
        pieces, values = self._pieces(
            [call for call in calls if all(x.numel() for x in _tensors(call))] or calls
        )
        held_out = pieces[min(_HELD_OUT // 2, len(pieces) - 1) :: _HELD_OUT]
        self.fitted = [piece for piece in pieces if not any(piece is other for other in held_out)] or pieces
        self.fitted = self.fitted if values <= _MOST_VALUES else []
        with route.in_float(lambda *_: None) as model:
            outputs = ((piece, outputs_of(model, piece)) for piece in held_out)
            self._expected = [(piece, each) for piece, each in outputs if each]
        self.powers: dict[int, float] = {}
        """The sum of squares of each output, by its place among the outputs."""
        for _, expected in self._expected:
            for place, y in enumerate(expected):
                self.powers[place] = self.powers.get(place, 0) + float(_finite(y).square().sum())

    def error(self) -> float:
        """The outputs' mean share of noise, with the choices as they stand. Infinite if it cannot be measured."""
        shares: list[float] = []
        with self.route.quantized() as model:
            for piece, expected in self._expected:
                if len(actual := outputs_of(model, piece)) != len(expected):
                    return math.inf
                shares += map(_noise_share, expected, actual, self.powers.values())
        return sum(shares) / len(self.powers) if shares else math.inf

    def _pieces(self, calls: list[Arguments]) -> tuple[list[Arguments], int]:
        """And about how many values the layers read and write for one."""
        if not calls:
            return [], 0
        rows, pieces = 1, calls
        if (cost := self._cost(_cut(calls[0], 0, 1))) is not None:
            rows = max(min(_PIECE_VALUES // cost[0], sum(map(_rows, calls)) // _PIECES), 1)
            rows = min(rows, max(map(_rows, calls)))
            pieces = [_cut(call, start, rows) for call in calls for start in range(0, _rows(call), rows)]
        values, macs = cost or self._cost(calls[0]) or (1, 1)
        count = min(len(pieces), max(int(_MOST_MACS / (rows * macs)), _FEWEST_PIECES))
        return [pieces[n * len(pieces) // count] for n in range(count)], rows * values

    def _cost(self, call: Arguments) -> tuple[int, int] | None:
        """The values that the layers read and write, and their multiply-adds. None if the model refuses the call."""
        values = macs = 1

        def count(name: str, x: torch.Tensor, y: torch.Tensor) -> None:
            nonlocal values, macs
            values, macs = (
                values + x.numel() + y.numel(),
                macs + y.numel() * self._layers[name].record.columns,
            )

        with self.route.in_float(count) as model:
            return (values, macs) if outputs_of(model, call) else None


def outputs_of(model: nn.Module, call: Arguments) -> list[torch.Tensor]:
    """The float tensors that it returns, or else the others. None at all if it refuses a piece of a batch."""
    args, kwargs = cloned(call)
    wants_gradients = torch.is_grad_enabled()
    try:
        with trial_run(model), torch.set_grad_enabled(wants_gradients):
            tensors = [y for y in _tensors(model(*args, **kwargs)) if y.layout == torch.strided]
    except CALL_FAILURES:
        return []
    return [y for y in tensors if y.is_floating_point()] or tensors


def _noise_share(expected: torch.Tensor, actual: torch.Tensor, power: float) -> float:
    """An output whose shape differs, as a list of detections may, is all noise."""
    if expected.shape != actual.shape:
        noise = _finite(expected).square().sum()
    else:
        noise = torch.where(expected.isfinite(), actual.double() - expected.double(), 0).square().sum()
    return float(noise.nan_to_num(math.inf)) / power if power > 0 else 0.0


def _finite(y: torch.Tensor) -> torch.Tensor:
    return y.double().nan_to_num(0, 0, 0)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def _rows(call: Arguments) -> int:
    """The batch size, if all tensors agree on one."""
    lengths = {
        len(x) if x.layout == torch.strided and not x.is_nested else 1 for x in _tensors(call) if x.dim()
    }
    return max(lengths.pop(), 1) if len(lengths) == 1 else 1


def _cut(call: Arguments, start: int, rows: int) -> Arguments:
    if _rows(call) <= rows:
        return call
    return map_leaves(
        call, lambda x: x[start : start + rows] if isinstance(x, torch.Tensor) and x.dim() else x
    )
