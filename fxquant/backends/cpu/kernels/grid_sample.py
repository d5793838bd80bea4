"""`grid_sample`. Places and weights are worked out for a vector of points at a time.

The points form rows and columns. Columns run along a sample's points, or along the batch if the grid lies that way.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from fxquant.backends.cpu.codegen import F32, I32, I64, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import FLOAT, Operand, as_float, readable, writable
from fxquant.backends.cpu.kernels.views import reshaped
from fxquant.backends.cpu.memory import View, ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import UnsupportedCall
from fxquant.program import formulas
from fxquant.program.checks import LARGEST
from fxquant.steps.sampling import FARTHEST, GridSample, Sampling, blended

_TASK_ELEMENTS = 4096
_TASK_SAMPLES = 32
"""Columns of a task if they run along the batch. Their images then stay in the cache from row to row."""


class Points(NamedTuple):
    """A vector of points."""

    image: Value
    output: Value
    valid: Value
    corners: dict[tuple[int, ...], Value]
    """By the number of its tap on each axis, a corner's distance from `image` in bytes, or -1 outside."""
    weights: list[list[Any]]


def _points(k: Builder, sampling: Sampling, rank: int) -> Iterator[Points]:
    rows, columns, block_rows, block_columns = k.integers("rows columns block_rows block_columns")
    with k.tasks() as task:
        row_block, column_block = k.unravel(task, k.integer("column_blocks"))
        first_row, first = row_block * block_rows, column_block * block_columns
        width = k.minimum(block_columns, columns - first)
        # Whole vectors are not written apart: the body is long, and its one load and store cost little.
        with (
            k.loop(first_row, k.minimum(first_row + block_rows, rows)) as row,
            k.loop(0, width, k.lanes) as at,
        ):
            valid = k.minimum(width - at, k.lanes)
            grid, image, output = (
                k.pointer(role) + row * k.integer(f"{role}_row") + (first + at) * k.integer(f"{role}_column")
                for role in ("grid", "x", "y")
            )
            lanes = k.minimum(k.constants(I32, range(k.lanes)), valid.to(I32) - 1)
            axes = [
                _taps(k, sampling, grid + (rank - 1 - a) * k.integer("grid_plane"), valid, a)
                for a in range(rank)
            ]
            corners = {}
            for corner in itertools.product(*(range(len(taps)) for taps in axes)):
                offset, outside = lanes * k.integer("x_column").to(I32), k.value(0, I32)
                for taps, tap in zip(axes, corner, strict=True):
                    offset, outside = offset + taps[tap][0], outside | taps[tap][1]
                corners[corner] = offset | outside
            yield Points(image, output, valid, corners, [[weight for *_, weight in taps] for taps in axes])


def _taps(
    k: Builder, sampling: Sampling, grid: Value, valid: Value, axis: int
) -> list[tuple[Value, Value, Any]]:
    """Each tap's offset, all ones where it lies outside, and its weight. No coordinate leads out of the image."""
    coordinate, length = k.load_first(F32.x(k.lanes), grid, valid), k.integer(f"length{axis}").to(I32)
    is_tame = k.absolute(coordinate) <= FARTHEST
    k.flag_nan(k.where(is_tame, 0.0, math.nan))
    taps = []
    for place, weight in sampling.taps(k, k.where(is_tame, coordinate, 0.0), length.to(F32).splat(k.lanes)):
        whole = formulas.clamp(k, place, -1.0, length.to(F32)).to(I32)
        taps.append((whole * k.integer(f"x_pitch{axis}").to(I32), (~whole.within(length)).to(I32), weight))
    return taps


def gather_planes(k: Builder, sampling: Sampling, rank: int, destination: Storage) -> None:
    """For few channels of floats. Each lane loads its own point's corners."""
    y = Stored(k, "y", destination)

    def gathered(plane: Value, offsets: Value) -> Value:
        vector, inside = k.value(0.0, F32.x(k.lanes)), k.maximum(offsets, 0)
        for lane in range(k.lanes):
            vector = vector.with_lane(lane, k.load(F32, plane + inside.lane(lane).to(I64, signed=False)))
        return k.where(offsets < 0, 0.0, vector)

    for points in _points(k, sampling, rank):
        with k.loop(0, k.integer("channels"), at_least_once=True) as channel:
            plane = points.image + channel * k.integer("x_channel")
            corners = {corner: gathered(plane, offsets) for corner, offsets in points.corners.items()}
            result = blended(points.weights, corners.__getitem__)
            y.store(result, points.output + channel * k.integer("y_channel"), 0, points.valid)


def blend_pixels(k: Builder, sampling: Sampling, rank: int, source: Storage, destination: Storage) -> None:
    """For many channels. The points are taken in turn, with lanes along the channels."""
    x, y = Stored(k, "x", source), Stored(k, "y", destination)
    for points in _points(k, sampling, rank):
        with k.loop(0, points.valid) as point:
            offsets = {corner: vector.lane(point).to(I64) for corner, vector in points.corners.items()}
            weights = [[None if w is None else w.lane(point) for w in axis] for axis in points.weights]
            for channel, valid in k.vectors(k.integer("channels")):
                start = points.image + channel * x.itemsize
                corners = {
                    corner: k.where(offset < 0, 0.0, x.load(start + k.maximum(offset, 0), channel, valid))
                    for corner, offset in offsets.items()
                }
                target = points.output + point * k.integer("y_column") + channel * y.itemsize
                y.store(blended(weights, corners.__getitem__), target, channel, valid)


@implements(GridSample)
class GridSampleKernel(StepKernel[GridSample]):
    name = "grid sample"

    @classmethod
    def gives_up_on_nan(cls, step: GridSample) -> bool:
        return True

    def plan(self, plan: LaunchPlan) -> None:
        step, routine = self.step, plan.resources.routine
        image, (batch, channels, *sides) = step.inputs[0], plan.shapes[step.output]
        rank, points = len(sides), math.prod(sides)
        by_pixel = 2 * channels > plan.target.lanes
        if by_pixel:
            x = readable(plan, image, -1 - rank)
        else:
            x = as_float(plan, image, -1) if image in plan.formats else Operand(FLOAT, plan.view(image))
        grid, along_batch = self._grid(plan, batch, points, may_follow_batch=not by_pixel)
        axis = -1 - rank if by_pixel else -2 - rank if along_batch else -1
        lengths, pitches = x.view.shape[2:], x.view.strides[2:]
        span = sum(n * abs(pitch) for n, pitch in zip(lengths, pitches, strict=True))
        if span + along_batch * plan.target.lanes * x.view.strides[0] > LARGEST or max(lengths) > 2**24:
            raise UnsupportedCall  # Offsets are int32, and places float32.
        with writable(plan, step.output, axis, gain_allowed=by_pixel) as y:
            arguments = x.arguments(plan, "x") | y.arguments(plan, "y")
            y_points = reshaped(y.view, (batch, channels, points))
            if y_points is None:
                raise UnsupportedCall
            strides = {"grid": grid.strides[:2], "x": (x.view.strides[0], 0), "y": y_points.strides[::2]}
            for role, pair in strides.items():
                arguments[f"{role}_row"], arguments[f"{role}_column"] = pair[::-1] if along_batch else pair
            for at, (length, pitch) in enumerate(zip(lengths, pitches, strict=True)):
                arguments |= {f"length{at}": length, f"x_pitch{at}": pitch}
            rows, columns = (points, batch) if along_batch else (batch, points)
            size = round_up(ceil_div(_TASK_ELEMENTS, channels), plan.target.lanes)
            block_columns = min(columns, _TASK_SAMPLES if along_batch else size)
            block_rows, column_blocks = ceil_div(size, block_columns), ceil_div(columns, block_columns)
            options = (x.storage(plan), y.storage(plan)) if by_pixel else (y.storage(plan),)
            plan.launch(
                routine(blend_pixels if by_pixel else gather_planes, step.sampling, rank, *options),
                ceil_div(rows, block_rows) * column_blocks,
                rows=rows,
                columns=columns,
                block_rows=block_rows,
                block_columns=block_columns,
                column_blocks=column_blocks,
                channels=channels,
                grid=grid.address,
                grid_plane=grid.strides[2],
                x_channel=x.view.strides[1],
                y_channel=y.view.strides[1],
                **arguments,
            )

    def _grid(self, plan: LaunchPlan, batch: int, points: int, may_follow_batch: bool) -> tuple[View, bool]:
        """As floats of the shape (batch, points, coordinates), and whether the batch or the points are contiguous."""
        name = self.step.inputs[1]
        view = as_float(plan, name, -1).view if name in plan.formats else plan.view(name)
        shape = (batch, points, view.shape[-1])
        if flat := reshaped(view, shape):
            if may_follow_batch and flat.strides[0] == 4 and batch >= plan.target.lanes:
                return flat, True
            if flat.strides[1] == 4:
                return flat, False
        planes = plan.temporary(shape, -2, 4)
        as_given = reshaped(planes, view.shape)
        assert as_given is not None
        plan.copy(view, as_given)
        return planes, False
