"""Convs with few channels in a group, where copying out every window would take longer than its products.

A rectangle of one group's input is staged once, with its padding. Its lines are sorted by their remainder of
the stride, so that windows start at even distances throughout and make up the rows of one matrix. The
windows that straddle two lines are computed too, and dropped. A kernel with depth has one such rectangle for
each of its planes.
"""

from typing import Any

import torch
import torch.nn.functional as F

from fxquant.backends.cpu.codegen import I8, I64, PTR, Builder, Value
from fxquant.backends.cpu.layers.algorithm import Algorithm, joined_groups, scratch_layout, scratch_parts
from fxquant.backends.cpu.layers.epilogue import PLACE, grid_of, set_place
from fxquant.backends.cpu.layers.multiply import multiply_listed, pack_panels
from fxquant.backends.cpu.layers.problem import (
    BLOCK,
    Filter,
    Sizes,
    Triple,
    input_depth,
    output_plane,
    per_axis,
)
from fxquant.backends.cpu.layers.staging import as_operand, padding_bytes
from fxquant.backends.cpu.memory import ceil_div
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.backends.cpu.targets import Target
from fxquant.backends.cpu.threads import scratch_tag

_BOX_WINDOWS, _MOST_COLUMNS = 512, 256
_ROWS_AT_ONCE = 48
"""A multiple of every tile's height."""
_MOST_UNROLLED, _MOST_INPUTS = 12, 128


def stage_line(k: Builder, itemsize: int, width: int, adjacent: bool, wide: bool) -> None:
    """Writes `count` pixels, of which those from `begin` to `end` are read from `source` on.

    A `wide` input is int16 already, and is copied as bytes.
    """
    line, count, source, begin, end, sample = k.parameters(PTR, I64, PTR, I64, I64, I64)
    channels, x_pitch = k.integers("channels x_pitch")
    zero = padding_bytes(k, sample, width, wide)

    def copy(pixel: Value | int, length: Value, present: bool, at_least_once: bool = False) -> None:
        with k.loop(0, length, width, at_least_once) as offset:
            stored = k.load(I8.x(width), source + pixel * x_pitch + offset) if present else zero
            k.store(k.pinned(as_operand(k, stored, itemsize)), line + (pixel * channels + offset) * itemsize)

    copy(0, begin * channels, False)
    if adjacent:
        copy(begin, (end - begin) * channels, True)
    else:
        with k.loop(begin, end) as pixel:
            copy(pixel, channels, True, at_least_once=True)
    copy(end, (count - end) * channels, False)


def boxed(k: Builder) -> None:
    """A task is one group for a rectangle of windows, at one depth."""
    box, places, sums = scratch_parts(k, "box places sums")
    outputs, dwords, per_line, line_stride = k.integers("outputs dwords per_line line_stride")
    panel_channels, block = len(k.target.tile_rows) * k.lanes, BLOCK * k.lanes
    extents = k.integers("rows columns")
    kinds = "input", "windows", "output", "stride", "start", "first", "step"
    size, windows, output, stride, start, first, step = (per_axis(k, kind)[1:] for kind in kinds)
    listed = scratch_tag(k)
    with k.tasks() as task:
        rectangle, group = k.unravel(task, k.integer("groups"))
        sample, d, *indices = k.unravel(rectangle, *k.integers("windows_d row_bands column_bands"))
        origin = [indices[axis] * extents[axis] for axis in (0, 1)]
        counts = [k.minimum(extents[axis], windows[axis] - origin[axis]) for axis in (0, 1)]
        with k.when(k.load(I64, listed).differs(rectangle + 1)), k.loop(0, counts[0]) as row:
            k.store(rectangle + 1, listed)
            h = output_plane(k, sample, d) * output[0] + first[0] + (origin[0] + row) * step[0]
            pixel = h * output[1] + first[1]
            grid = grid_of(k, sample)
            with k.loop(0, per_line) as column:
                place = k.where(column < counts[1], pixel + (origin[1] + column) * step[1], -1)
                set_place(k, places, row * per_line + column, place, grid)

        top, left = (origin[axis] * stride[axis] + start[axis] for axis in (0, 1))
        width, lines = per_line * stride[1], (counts[0] - 1) * stride[0] + k.integer("reach")
        begin, inputs = k.clamp(-left, 0, width), k.pointer("x") + group * k.integer("channels")
        with k.loop(0, k.integer("kernel_d")) as tap, k.loop(0, stride[0]) as remainder:
            target = k.variable(box + (tap * stride[0] + remainder) * k.integer("plane_stride"))
            plane, depth = input_depth(k, d, tap), k.integer("input_d")
            first_line, height = (sample * depth + plane) * size[0], k.where(plane.within(depth), size[0], 0)
            with k.loop(remainder, lines, stride[0]) as line:
                source = inputs + ((first_line + top + line) * size[1] + left) * k.integer("x_pitch")
                end = k.where((top + line).within(height), k.clamp(size[1] - left, begin, width), begin)
                k.routine("stage_line")(target.value, width, source, begin, end, sample)
                target.value += line_stride

        rows = (counts[0] - 1) * per_line + counts[1]
        with k.loop(0, rows, _ROWS_AT_ONCE) as row, k.loop(0, outputs, block) as block_start:
            count, block_end = k.minimum(rows - row, _ROWS_AT_ONCE), k.minimum(block_start + block, outputs)
            with k.loop(block_start, block_end, panel_channels) as channel:
                multiply = k.routine_if(channel + panel_channels >= outputs, "multiply")
                source = box + row * k.integer("pitch")
                panel = k.pointer("weights") + group * k.integer("group_bytes") + channel * dwords * 4
                initial = k.pointer("initial") + (group * outputs + channel) * 4
                multiply(source, count, panel, initial, sums + (channel - block_start) * 4)
            epilogue = k.routine_if(block_end.equals(outputs), "epilogue")
            epilogue(sums, count, places + row * PLACE, group * outputs + block_start)


class Boxed(Algorithm):
    name = "boxed"

    @staticmethod
    def takes(filter: Filter, windows: Triple, target: Target, is_wide: bool = False) -> bool:
        outputs, inputs, _, height, width = filter.weights.shape
        if height * width == 1 or filter.weights.dtype != torch.int8:
            return False
        vectors = ceil_div(outputs // filter.groups, target.lanes)
        most = BLOCK if target.byte_products and not is_wide else 3 if filter.groups > 1 else 2
        if inputs > _MOST_INPUTS or (inputs > 4 and vectors > most):
            return False
        # The dropped windows must cost less than copying all of them would, which is dear for short runs.
        dropped = (width - 1) * filter.dilation[2] // filter.stride[2]
        kept_per_dropped = 3 if filter.groups > 1 or inputs <= 4 else 4 * vectors
        return kept_per_dropped * dropped <= min(windows[2], _MOST_COLUMNS)

    def __init__(self, filter: Filter, resources: Resources, zero_point: int | None, is_wide: bool) -> None:
        super().__init__(filter, resources)
        target = self.target
        self.is_wide, self.itemsize = is_wide, 1 if target.byte_products and not is_wide else 2
        weights, self.groups = joined_groups(filter, target.lanes)
        self.group_channels, self.channels = len(weights) // self.groups, weights.shape[1]
        self.stride, (planes, height, width), gaps = filter.stride[1:], filter.kernel, filter.dilation[1:]
        self.planes = planes * self.stride[0]
        self.reach = (height - 1) * gaps[0] + 1, (width - 1) * gaps[1] + 1
        # A run is taps that lie side by side. It is padded to whole dwords, with weights of zero.
        span, depth = width if gaps[1] == 1 else 1, 4 // self.itemsize
        runs = weights.permute(0, 2, 3, 4, 1).reshape(len(weights), -1, span * self.channels)
        runs = F.pad(runs, (0, -runs.shape[-1] % depth)).to(torch.int8 if self.itemsize == 1 else torch.int16)
        run_dwords = runs.shape[-1] // depth
        self.unrolled = max(n for n in range(1, _MOST_UNROLLED + 1) if run_dwords % n == 0)
        self.pieces = [
            (line, d * self.stride[0] + remainder, w * gaps[1] * self.channels * self.itemsize + 4 * dword)
            for d in range(planes)
            for line, remainder in (divmod(h * gaps[0], self.stride[0]) for h in range(height))
            for w in range(0, width, span)
            for dword in range(0, run_dwords, self.unrolled)
        ]
        packed = pack_panels(runs.reshape(self.groups, self.group_channels, 1, -1), resources, depth)
        self.pitch = self.stride[1] * self.channels * self.itemsize
        self.arguments |= self.panel_arguments(packed, self.groups, zero_point, self.itemsize)
        dwords = len(self.pieces) * self.unrolled
        self._pixel_bytes = self.channels * (1 + is_wide)
        self.arguments.update(
            channels=self._pixel_bytes, dwords=dwords, pitch=self.pitch, reach=self.reach[0]
        )
        self._routine = resources.routine(boxed).partial(self.arguments)

    def plan(self, plan: LaunchPlan, sizes: Sizes, arguments: dict[str, Any]) -> None:
        (depth, height, width), vector = sizes.windows, 4 * self.target.lanes
        column_bands = ceil_div(width, _MOST_COLUMNS)
        columns = ceil_div(width, column_bands)
        per_line = columns - 1 + ceil_div(self.reach[1], self.stride[1])
        others = sizes.batch * depth * column_bands * self.groups
        wanted = max(ceil_div(height * per_line, _BOX_WINDOWS), ceil_div(4 * (plan.threads - 1), others))
        rows = ceil_div(height, wanted)
        line_stride = per_line * self.pitch
        # Copies overshoot by less than two vectors, and the last tile by less than eight rows.
        plane_stride = (rows - 1 + ceil_div(self.reach[0], self.stride[0])) * line_stride + 2 * vector
        layout = scratch_layout(
            places=rows * per_line * PLACE,
            sums=_ROWS_AT_ONCE * BLOCK * vector,
            box=self.planes * plane_stride + 8 * self.pitch,
        )
        offsets = [line * line_stride + plane * plane_stride + within for line, plane, within in self.pieces]
        listed = {"pitch": self.pitch, "offsets": offsets, "pieces": len(offsets)}
        product = "bytes" if self.itemsize == 1 else "words"
        arguments |= self.for_panels("multiply", multiply_listed, self.unrolled, product, **listed)
        adjacent, growth = arguments["x_pitch"] == self._pixel_bytes, 1 if self.is_wide else self.itemsize
        at_once = max(vector // growth if adjacent or self._pixel_bytes > 16 else 16 // growth, 8)
        stage = self.resources.routine(stage_line, growth, at_once, adjacent, self.is_wide)
        row_bands = ceil_div(height, rows)
        arguments.update(layout, rows=rows, columns=columns, row_bands=row_bands, column_bands=column_bands)
        arguments.update(per_line=per_line, line_stride=line_stride, plane_stride=plane_stride)
        arguments["stage_line"] = stage.bind(arguments | {"channels": self._pixel_bytes})
        plan.add(self._routine.bind(arguments), others * row_bands, layout["scratch"])
