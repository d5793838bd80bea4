"""Rounding a layer's input over each sample's own range, or to a fixed 16-bit grid. A linear's rows are samples."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

from fxquant.backends.cpu.codegen import F32, I8, I16, I32, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.memory import ceil_div
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.core.rotation import butterflies
from fxquant.program import formulas
from fxquant.steps import Layer

_TASK_ELEMENTS = 16384
_WIDE = 4

Phase = Literal["measure", "round", "both", "fixed"]
Levels = Literal["bytes", "words", "planes"]
"""How levels are stored: as uint8; less 32768, as int16; or as one tensor of high bytes and one of low bytes."""


def _rotate(k: Builder, load: Callable[[Value, Value | None], Value], size: int) -> None:
    """From a row to the scratch. The ragged ends go first, as each spills over the start of the next part."""
    length = k.integer("columns") // size
    whole = length & -k.lanes

    def mix(column: Value, valid: Value | None) -> None:
        starts = [column + part * length for part in range(size)]
        for start, vector in zip(starts, butterflies([load(start, valid) for start in starts]), strict=True):
            k.store(vector, k.scratch + start * 4)

    with k.when(whole < length):
        mix(whole, length - whole)
    with k.loop(0, whole, k.lanes) as column:
        mix(column, None)


def round_samples(
    k: Builder, storage: Storage, gained: bool, qmax: int, phase: Phase, levels: Levels, rotation: int
) -> None:
    """A task is one part of a sample's rows. A sample of several parts takes two launches."""
    x, floats = Stored(k, "x", storage), F32.x(k.lanes)
    rows, columns, parts, part_rows = k.integers("rows columns parts part_rows")

    def gained_input(row: Value, column: Value, valid: Value | None) -> Value:
        vector = x.load(x.pointer + row * k.integer("x_pitch") + column * x.itemsize, column, valid)
        return vector * k.load(floats, k.pointer("gain") + column * 4) if gained else vector

    def pieces(row: Value) -> Iterator[tuple[Value, list[Value], Value | None]]:
        """The row's real values, several vectors at a time and then one at a time."""

        def load(column: Value, valid: Value | None) -> Value:
            vector = (
                k.load(floats, k.scratch + column * 4) if rotation > 1 else gained_input(row, column, valid)
            )
            return vector if valid is None else k.where(k.first_lanes(valid, k.lanes), vector, 0.0)

        wide = columns & -(_WIDE * k.lanes)
        with k.loop(0, wide, _WIDE * k.lanes) as column:
            yield column, [load(column + index * k.lanes, None) for index in range(_WIDE)], None
        for offset, valid in k.vectors(columns - wide):
            yield wide + offset, [load(wide + offset, valid)], valid

    def measure(first: Value, end: Value, finite_only: bool) -> None:
        lows.value = highs.value = 0.0
        with k.loop(first, end) as row:
            for _, vectors, _ in pieces(row):
                if finite_only:
                    vectors = [k.where(k.absolute(vector) < math.inf, vector, 0.0) for vector in vectors]
                lows.value = k.minimum(lows.value, functools.reduce(k.minimum, vectors))
                highs.value = k.maximum(highs.value, functools.reduce(k.maximum, vectors))

    with k.tasks() as task:
        sample, part = k.unravel(task, parts)
        first = sample * rows + part * part_rows
        end = k.minimum(first + part_rows, (sample + 1) * rows)
        lows, highs = k.variable(0.0, floats), k.variable(0.0, floats)
        if rotation > 1:  # Only a linear has one, and its sample is one row.
            _rotate(k, functools.partial(gained_input, first), rotation)
        if phase == "round":
            with k.loop(sample * parts, (sample + 1) * parts) as other:
                lows.value = k.minimum(lows.value, k.load(F32, k.pointer("ranges") + other * 8))
                highs.value = k.maximum(highs.value, k.load(F32, k.pointer("ranges") + other * 8 + 4))
        elif phase != "fixed":
            measure(first, end, finite_only=False)
            # Infinity is rare, so the usual pass does not pay for leaving it out.
            with k.when(k.any((highs.value - lows.value).equals(math.inf))):
                measure(first, end, finite_only=True)
        least, most = k.reduce(lows.value, k.minimum), k.reduce(highs.value, k.maximum)
        if phase == "measure":
            k.store(least, k.pointer("ranges") + task * 8)
            k.store(most, k.pointer("ranges") + task * 8 + 4)
            return

        if phase == "fixed":
            step, inverse, zero_point, low, high = map(k.real, ("step", "inverse", "zero", "low", "high"))
        else:
            step, inverse, zero_point = formulas.dynamic_grid(k, least, most, qmax)
            low, high = -zero_point, qmax - zero_point
        zero = k.where(zero_point >= 0.0, zero_point, 0.0).to(I32)
        with k.when(part.equals(0)):
            for suffix, stored in _as_stored(zero, levels).items():
                k.store(stored, k.pointer(f"grids{suffix}") + sample * 8)
                k.store(step, k.pointer(f"grids{suffix}") + sample * 8 + 4)
        with k.loop(first, end) as row:
            for column, vectors, valid in pieces(row):
                steps = [k.clamp(vector * inverse, low, high) for vector in vectors]
                k.flag_nan(sum(steps[1:], steps[0]))
                _store_rounded(k, steps, zero, row * columns + column, valid, levels)


def _as_stored(level: Value, levels: Levels) -> dict[str, Value]:
    """By the suffix of the argument that it goes to."""
    if levels == "planes":
        return {"": level & 255, "_high": level >> 8}
    return {"": level - 32768 if levels == "words" else level}


def _store_rounded(
    k: Builder, steps: list[Value], zero: Value, index: Value, valid: Value | None, levels: Levels
) -> None:
    if levels == "bytes":
        return k.store_first(k.target.round_to_bytes(k, steps, zero), k.pointer("y") + index, valid)
    # Near 1.5 * 2**23 floats are one apart, so the sum's low 16 bits are those of the rounded number.
    whole = k.join([(vector + 1.5 * 2**23).view(I32) + zero for vector in steps])
    element = I16 if levels == "words" else I8
    for suffix, stored in _as_stored(whole, levels).items():
        k.store_first(stored.to(element), k.pointer(f"y{suffix}") + index * element.size, valid)


class DynamicInput:
    def __init__(self, layer: Layer, axis: int, resources: Resources, levels: Levels) -> None:
        self._levels, self._grid = levels, layer.input_grid
        self._name, self._axis, self._qmax = layer.inputs[0], axis, layer.input_qmax
        gain = None if layer.input_gain is None else resources.constants[layer.input_gain].detach()
        self._gain = None if gain is None else resources.constant(gain)
        self._rotation = layer.input_rotation
        self._key = (
            axis,
            self._qmax,
            self._grid,
            levels,
            self._rotation,
            None if gain is None else gain.numpy().tobytes(),
        )

    def plan(self, plan: LaunchPlan) -> list[dict[str, Any]]:
        """An algorithm's input arguments; with "planes", those for the high bytes and then for the low ones.

        Layers that round one value alike, as Q, K and V do, share them.
        """
        key = self._name, self._key
        if key not in plan.shared:
            plan.shared[key] = self._round(plan)
        return plan.shared[key]

    def _round(self, plan: LaunchPlan) -> list[dict[str, Any]]:
        name, axis, shape = self._name, self._axis, plan.shapes[self._name]
        x, storage = plan.rows(name, axis), plan.storage(name, axis)
        samples, channels, rows = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis:]) // shape[axis]
        arguments, sources = plan.operand("x", name, x), []
        pixel_bytes = channels * (2 if self._levels == "words" else 1)
        for suffix in ("_high", "") if self._levels == "planes" else ("",):
            y, grids = plan.companion(name, (samples * rows, pixel_bytes)), plan.companion(name, (samples, 8))
            arguments |= {f"y{suffix}": y.address, f"grids{suffix}": grids.address}
            sources.append({"x": y.address, "x_pitch": pixel_bytes, "grids": grids.address, "grid_pitch": 8})
        columns, pitch = channels, x.pitch(axis)
        if axis < -1 and x.is_dense(axis) and self._gain is None and storage != "gained":
            rows, columns, pitch = rows // shape[-1], channels * shape[-1], channels * shape[-1] * x.itemsize
        part_rows = ceil_div(_TASK_ELEMENTS, columns)
        parts = ceil_div(rows, part_rows)
        arguments.update(
            x_pitch=pitch, rows=rows, columns=columns, parts=parts, part_rows=part_rows, gain=self._gain
        )
        phases: tuple[Phase, ...] = ("both",)
        if grid := self._grid:
            phases, zero = ("fixed",), float(grid.zero_point)
            arguments.update(step=grid.scale, inverse=1 / grid.scale, zero=zero)
            arguments.update(low=grid.qmin - zero, high=grid.qmax - zero)
        elif parts > 1:
            phases, arguments["ranges"] = ("measure", "round"), plan.temporary((samples, parts, 8)).address
        for phase in phases:
            options = storage, self._gain is not None, self._qmax, phase, self._levels, self._rotation
            code = plan.resources.routine(round_samples, *options)
            plan.launch(code, samples * parts, 4 * columns * (self._rotation > 1), **arguments)
            # In a linear, a NaN reaches all that shares its range.
            if axis < -1 and phase in ("measure", "both"):
                plan.note_measured(name, x)
        return sources
