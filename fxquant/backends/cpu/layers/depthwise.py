"""Depthwise convs. Lanes are channels.

The kernel is cut into *runs*, each a few taps along w. A dot product takes one tap from each of two or four runs, so
its operand is interleaved once and then serves every window of a tile that has a tap there.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fxquant.backends.cpu.codegen import I8, I16, I32, I64, PTR, Builder, Value
from fxquant.backends.cpu.layers.algorithm import Algorithm, scratch_layout, scratch_parts
from fxquant.backends.cpu.layers.epilogue import PLACE, grid_of, set_place
from fxquant.backends.cpu.layers.problem import (
    BLOCK,
    Filter,
    Sizes,
    Triple,
    block_channels,
    input_depth,
    output_plane,
    per_axis,
)
from fxquant.backends.cpu.layers.staging import operand_shift, padding_bytes
from fxquant.backends.cpu.memory import ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.backends.cpu.targets import Target

_BOX_BYTES = 20 << 10
_MOST_COLUMNS = 56
_SHARED_PIXELS = 48
"""With this many pixels for each thread, the pointwise convs on either side share out rows, not channels. Doing
the same keeps a pixel in one core's cache from layer to layer."""


class Shape(NamedTuple):
    """What is unrolled: `tile` windows along w, and the `width` taps of a run."""

    runs: int
    width: int
    stride: int
    dilation: int
    tile: int
    itemsize: int
    """Of the product's operands."""
    input_size: int

    @property
    def columns(self) -> list[int]:
        """The pixels that a tile reads of one run."""
        windows, taps = range(self.tile), range(self.width)
        return sorted({window * self.stride + tap * self.dilation for window in windows for tap in taps})


def _best_shape(filter: Filter, windows: Triple, target: Target, input_size: int) -> Shape:
    """Long runs share more of their operands, but their weights must stay in registers beside the tile's sums."""
    (depth, height, width), itemsize = filter.kernel, input_size if target.byte_products else 2
    tile = min((7, 8), key=lambda tile: round_up(windows[2], tile))

    def instructions(shape: Shape) -> int:
        dots = ceil_div(shape.runs, 4 // itemsize)
        interleaving = (2 * shape.runs - dots) * len(shape.columns)
        return interleaving + dots * shape.width * tile * itemsize  # A product of int16 takes two.

    # The tiles of matrix products fill three quarters of the registers: 12 of 16, or 24 of 32.
    longest = target.tile_rows[-1] * len(target.tile_rows) - 7
    along_w = filter.stride[2], filter.dilation[2]
    shapes = (
        Shape(depth * height * ceil_div(width, taps), taps, *along_w, tile, itemsize, input_size)
        for taps in range(min(width, longest), 0, -1)
    )
    return min(shapes, key=instructions)


def _interleave(k: Builder, pointers: list[Value], shape: Shape) -> Value:
    if shape.input_size == 1:
        return k.target.interleave(k, pointers, shape.itemsize)
    low, *high = (k.load(I16.x(k.lanes), pointer).to(I32, signed=False) for pointer in pointers)
    return low | high[0] << 16 if high else low


def sum_line(k: Builder, shape: Shape) -> None:
    """Sums `count` windows of a staged line, rounded up to whole tiles, for `vectors` vectors of a block."""
    line, count, vectors, weights, initial, sums = k.parameters(PTR, I64, I64, PTR, PTR, PTR)
    depth, offsets = 4 // shape.itemsize, k.table("run_offsets")
    vector, operand = I32.x(k.lanes), (I8 if shape.itemsize == 1 else I16).x(depth * k.lanes)
    pixel_bytes, group_bytes = BLOCK * k.lanes * shape.input_size, shape.width * vector.size
    windows, taps = range(shape.tile), range(shape.width)

    with k.loop(0, vectors) as column, k.loop(0, count, shape.tile) as first:
        corner = line + first * (shape.stride * pixel_bytes) + column * (k.lanes * shape.input_size)
        own = weights + column * (ceil_div(shape.runs, depth) * group_bytes)
        totals = [k.variable(k.load(vector, initial + column * vector.size)) for _ in windows]

        def add_runs(group: Value | int, runs: int) -> None:
            starts = [k.pinned(corner + offsets(group * depth + run)) for run in range(runs)]
            factors = [k.load(operand, own + group * group_bytes + tap * vector.size) for tap in taps]
            for position in shape.columns:
                pointers = [start + position * pixel_bytes for start in starts]
                inputs = _interleave(k, pointers, shape).view(operand)
                for window, total in enumerate(totals):
                    tap, between = divmod(position - window * shape.stride, shape.dilation)
                    if tap in taps and not between:
                        total.value = k.pinned(k.target.dot(k, total.value, inputs, factors[tap]))

        with k.loop(0, shape.runs // depth) as group:
            add_runs(group, depth)
        if shape.runs % depth:
            add_runs(shape.runs // depth, shape.runs % depth)
        target = sums + (first * BLOCK + column) * vector.size
        for window, total in enumerate(totals):
            k.store(total.value, target + window * BLOCK * vector.size)


def _stage_box(
    k: Builder,
    sample: Value,
    channel: Value,
    d: Value,
    corner: list[Value],
    extent: list[Value],
    box: Value,
    input_size: int,
) -> None:
    """Copies one block of channels of a rectangle of the input at depth `d`, with its padding."""
    pixel, x_pitch = I8.x(BLOCK * k.lanes * input_size), k.integer("x_pitch")
    depth, height, width = per_axis(k, "input")
    flip = -operand_shift(k.target, input_size)
    zero = padding_bytes(k, sample, pixel.lanes, input_size == 2) ^ flip
    with k.loop(0, extent[0]) as row:
        h, line = corner[0] + row, box + row * k.integer("line_stride")
        first = ((sample * depth + d) * height + h) * width + corner[1]
        source = k.pointer("x") + channel * input_size + first * x_pitch
        begin = k.clamp(-corner[1], 0, extent[1])
        end = k.where(d.within(depth) & h.within(height), k.clamp(width - corner[1], begin, extent[1]), begin)
        for start, stop, present in ((0, begin, False), (begin, end, True), (end, extent[1], False)):
            with k.loop(start, stop) as column:
                stored = k.load(pixel, source + column * x_pitch) ^ flip if present else zero
                k.store(k.pinned(stored), line + column * pixel.size)


def depthwise(k: Builder, input_size: int) -> None:
    """A task is one block of channels for a rectangle of windows, at one depth."""
    box, places, sums = scratch_parts(k, "box places sums")
    channels, block, extents = k.integer("channels"), BLOCK * k.lanes, k.integers("rows columns")
    kinds = "windows", "output", "stride", "start", "first", "step", "kernel", "dilation"
    windows, output, stride, start, first, step, kernel, gap = (per_axis(k, kind)[1:] for kind in kinds)
    with k.tasks() as task:
        sample, d, *indices, index = k.unravel(task, *k.integers("windows_d row_bands column_bands blocks"))
        channel, origin = index * block, [indices[axis] * extents[axis] for axis in (0, 1)]
        counts = [k.minimum(extents[axis], windows[axis] - origin[axis]) for axis in (0, 1)]
        corner = [origin[axis] * stride[axis] + start[axis] for axis in (0, 1)]
        extent = [(counts[axis] - 1) * stride[axis] + (kernel[axis] - 1) * gap[axis] + 1 for axis in (0, 1)]
        with k.loop(0, k.integer("kernel_d"), at_least_once=True) as tap:
            plane = box + tap * k.integer("plane_stride")
            _stage_box(k, sample, channel, input_depth(k, d, tap), corner, extent, plane, input_size)

        vectors = k.minimum((channels - channel + k.lanes - 1) // k.lanes, BLOCK)
        weights = k.pointer("weights") + channel * k.integer("channel_bytes")
        initial = k.pointer("initial") + channel * 4
        grid, plane = grid_of(k, sample), output_plane(k, sample, d)
        epilogue, pending = k.routine_if(channel + block >= channels, "epilogue"), k.variable(0)
        with k.loop(0, counts[0]) as row:
            line = box + row * stride[0] * k.integer("line_stride")
            target = sums + pending.value * (4 * block)
            k.routine("sum_line")(line, counts[1], vectors, weights, initial, target)
            pixel = (plane * output[0] + first[0] + (origin[0] + row) * step[0]) * output[1] + first[1]
            with k.loop(0, counts[1]) as column:
                set_place(k, places, pending.value + column, pixel + (origin[1] + column) * step[1], grid)
            pending.value += counts[1]
            with k.when((pending.value + counts[1] > _MOST_COLUMNS) | row.equals(counts[0] - 1)):
                epilogue(sums, pending.value, places, channel)
                pending.value = 0


class Depthwise(Algorithm):
    name = "depthwise"

    @staticmethod
    def takes(filter: Filter) -> bool:
        outputs, inputs = filter.weights.shape[:2]
        return inputs == 1 and outputs == filter.groups > 1 and filter.weights.dtype == torch.int8

    def __init__(
        self, filter: Filter, resources: Resources, zero_point: int | None, windows: Triple, is_wide: bool
    ) -> None:
        super().__init__(filter, resources)
        shape = self.shape = _best_shape(filter, windows, self.target, 1 + is_wide)
        lanes, itemsize, depth = self.target.lanes, shape.itemsize, 4 // shape.itemsize
        self.kernel, self.stride, self.gap = filter.kernel, filter.stride[1], filter.dilation[1]
        self.blocks = ceil_div(self.group_channels, block_channels(self.target))
        runs = F.pad(filter.weights, (0, -self.kernel[2] % shape.width)).reshape(-1, shape.runs, shape.width)
        runs = F.pad(runs, (0, 0, 0, -shape.runs % depth, 0, -self.group_channels % lanes))
        packed = runs.reshape(len(runs) // lanes, lanes, -1, depth, shape.width).permute(0, 2, 4, 1, 3)
        self._runs = [
            (d, h * self.gap, w * shape.dilation * block_channels(self.target) * shape.input_size)
            for d in range(self.kernel[0])
            for h in range(self.kernel[1])
            for w in range(0, self.kernel[2], shape.width)
        ]
        initial = self.initial_sums(zero_point, operand_shift(self.target, itemsize))
        self.arguments |= {
            "weights": resources.constant(packed.to(torch.int8 if itemsize == 1 else torch.int16)),
            "initial": resources.constant(initial),
            "channel_bytes": 4 * ceil_div(shape.runs, depth) * shape.width,
            "channels": self.group_channels,
            "blocks": self.blocks,
        }
        self._routine = resources.routine(depthwise, shape.input_size).partial(self.arguments)
        self._sum_line = resources.routine(sum_line, self.shape)

    def plan(self, plan: LaunchPlan, sizes: Sizes, arguments: dict[str, Any]) -> None:
        shape, block, (depth, height, width) = self.shape, block_channels(self.target), sizes.windows
        column_bands = ceil_div(width, _MOST_COLUMNS // shape.stride or 1)
        columns = round_up(ceil_div(width, column_bands), shape.tile)
        reach = (round_up(self.kernel[2], shape.width) - 1) * shape.dilation + 1
        line_stride = ((columns - 1) * shape.stride + reach) * block * shape.input_size
        halo = (self.kernel[1] - 1) * self.gap + 1 - self.stride
        most = max(
            (_BOX_BYTES // (self.kernel[0] * line_stride) - halo) // self.stride, 2 * halo // self.stride, 1
        )
        column_bands = ceil_div(width, columns)
        others = sizes.batch * depth * column_bands * self.blocks
        wanted = max(ceil_div(height, most), ceil_div(4 * (plan.threads - 1), others))
        if sizes.batch * depth == 1 and height * width >= _SHARED_PIXELS * plan.threads:
            wanted = round_up(wanted, plan.threads)
        rows = ceil_div(height, wanted)
        row_bands = ceil_div(height, rows)
        plane_stride = (rows * self.stride + halo) * line_stride
        layout = scratch_layout(
            places=_MOST_COLUMNS * PLACE,
            sums=(_MOST_COLUMNS + shape.tile) * 4 * block,
            box=self.kernel[0] * plane_stride,
        )
        arguments.update(layout, rows=rows, columns=columns, row_bands=row_bands, column_bands=column_bands)
        offsets = [plane * plane_stride + line * line_stride + within for plane, line, within in self._runs]
        arguments["sum_line"] = self._sum_line.bind({"run_offsets": offsets})
        arguments.update(line_stride=line_stride, plane_stride=plane_stride)
        plan.add(self._routine.bind(arguments), others * row_bands, layout["scratch"])
