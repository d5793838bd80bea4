"""Each channel's minimum, maximum, sum and norm in one pass over a tensor, where torch takes four."""

import math
from array import array

import numpy as np
import torch

from fxquant.backends.cpu.codegen import F32, Builder, Value
from fxquant.backends.cpu.codegen.builder import NAN_FLAG
from fxquant.backends.cpu.codegen.jit import compile_routine
from fxquant.backends.cpu.memory import ARENA, Address, ceil_div
from fxquant.backends.cpu.targets import Target
from fxquant.backends.cpu.threads import Job, Runner, roots_of, state_layout, table_of

_NEUTRAL = (math.inf, -math.inf, 0.0, 0.0)
_TASK_ELEMENTS = 8192
# These two bound the length of a float32 sum.
_LONGEST_RUN, _MOST_ROWS = 8192, 1024
_ROWS_AT_ONCE = 16


class _Totals:
    """The minimum, maximum, sum and sum of squares of each lane. A NaN shows in the sums."""

    def __init__(self, k: Builder, initial: list[Value] | tuple[float, ...]) -> None:
        self.k, self.variables = k, [k.variable(start, F32.x(k.lanes)) for start in initial]

    def add(self, x: Value, valid: Value | None = None) -> None:
        k, (low, high, total, squares) = self.k, self.variables
        for_low, for_high, x, _ = (
            x if valid is None else k.where(k.first_lanes(valid, k.lanes), x, neutral) for neutral in _NEUTRAL
        )
        low.value, high.value = k.minimum(low.value, for_low), k.maximum(high.value, for_high)
        total.value += x
        squares.value = k.multiply_add(x, x, squares.value)


def _places(k: Builder, index: Value) -> list[Value]:
    return [k.pointer("y") + (kind * k.integer("results") + index) * 4 for kind in range(4)]


def reduce_runs(k: Builder) -> None:
    """For channels that lie in runs of `inner` values. A task is some results, each from a piece of a run."""
    channels, inner, pieces, results, block = k.integers("channels inner pieces results block")
    with k.tasks() as task, k.loop(task * block, k.minimum((task + 1) * block, results)) as index:
        sample, piece, channel = k.unravel(index, pieces, channels)
        start = k.pointer("x") + ((sample * channels + channel) * inner + piece * _LONGEST_RUN) * 4
        totals = _Totals(k, _NEUTRAL)
        for at, valid in k.vectors(k.minimum(inner - piece * _LONGEST_RUN, _LONGEST_RUN)):
            totals.add(k.load_first(F32.x(k.lanes), start + at * 4, valid), valid)
        joins = k.minimum, k.maximum, Value.__add__, Value.__add__
        for variable, join, place in zip(totals.variables, joins, _places(k, index), strict=True):
            k.store(k.reduce(variable.value, join), place)


def reduce_rows(k: Builder) -> None:
    """For channels that lie side by side. A task is `block` rows."""
    (channels, rows, block), vector = k.integers("channels rows block"), F32.x(k.lanes)
    with k.tasks() as task:
        end = k.minimum((task + 1) * block, rows)
        with k.loop(task * block, end, _ROWS_AT_ONCE) as first:
            for channel, valid in k.vectors(channels):
                places, is_fresh = _places(k, task * channels + channel), first.equals(task * block)
                held = (k.load_first(vector, place, valid) for place in places)
                totals = _Totals(k, [k.where(is_fresh, *pair) for pair in zip(_NEUTRAL, held, strict=True)])
                with k.loop(first, k.minimum(first + _ROWS_AT_ONCE, end)) as row:
                    totals.add(k.load_first(vector, k.pointer("x") + (row * channels + channel) * 4, valid))
                for variable, place in zip(totals.variables, places, strict=True):
                    k.store_first(variable.value, place, valid)


class Moments:
    def __init__(self, target: Target) -> None:
        self._runner = Runner(target)
        self._routines = [compile_routine(target, generator, ()) for generator in (reduce_runs, reduce_rows)]

    def __call__(self, blocks: torch.Tensor) -> np.ndarray | None:
        """From contiguous float32 (outer, channels, inner) to (4, parts, channels). None if it gave up."""
        blocks = blocks.data  # An alias keeps its storage, whatever other threads assign to the tensor.
        outer, channels, inner = blocks.shape
        if inner == 1:
            block = min(max(ceil_div(outer, 4), _ROWS_AT_ONCE), _MOST_ROWS)
            pieces = parts = tasks = ceil_div(outer, block)
        else:
            block, pieces = ceil_div(_TASK_ELEMENTS, inner), ceil_div(inner, _LONGEST_RUN)
            parts, tasks = outer * pieces, ceil_div(outer * pieces * channels, block)
        sizes = {"channels": channels, "inner": inner, "rows": outer, "pieces": pieces, "block": block}
        pointers = {"x": Address(ARENA + 1), "y": Address(ARENA + 2)}
        words = self._routines[inner == 1].bind({**sizes, **pointers, "results": parts * channels})
        reduced = self._result(parts, channels)
        workers, layout = min(torch.get_num_threads(), tasks), state_layout(1, 0)
        table, state = table_of([words], [tasks]), array("b", bytes((workers + 1) * layout[0]))
        job = array("q", Job(table.buffer_info()[0], 1, workers, 0, *layout, inputs=1, outputs=1))
        roots = roots_of(state.buffer_info()[0], [blocks], [reduced.__array_interface__["data"][0]])
        self._runner.run(roots.buffer_info()[0], job.buffer_info()[0])
        if roots[NAN_FLAG]:
            return None
        np.sqrt(reduced[3], out=reduced[3])
        return reduced

    def _result(self, parts: int, channels: int) -> np.ndarray:
        return np.empty((4, parts, channels), np.float32)
