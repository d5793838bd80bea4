"""Resizing, by nearest neighbour or linearly. Lanes run along the channels of one output pixel."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from fxquant.backends.cpu.codegen import F32, I64, Builder, Value
from fxquant.backends.cpu.codegen.values import F64
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import Operand, readable, wide_vectors, writable
from fxquant.backends.cpu.kernels.resize_passes import (
    Neighbours,
    is_wanted_planar,
    linear_neighbours,
    plan_passes,
)
from fxquant.backends.cpu.kernels.row_map import launch_map
from fxquant.backends.cpu.memory import ceil_div
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.program import dataflow, formulas
from fxquant.steps import Interpolate, Upsample

_TASK_BYTES = 16384


def _nearest(k: Builder, axis: int, place: Value) -> Value:
    """`NearestRule`. A product of two float32 is exact in float64."""
    product = (place.to(F32) + k.real("shift")).to(F64) * k.real(f"ratio{axis}").to(F64)
    nearest = ((product - k.real("lag").to(F64)).to(F32) + k.real("lag")).to(I64)
    return k.minimum(nearest, k.integer(f"length{axis}") - 1) * k.integer(f"x_pitch{axis}")


def _pixels(k: Builder, rank: int, locate: Any) -> Iterator[tuple[Value, list[Any], Value]]:
    """Loops over a task, which is a run of pixels along the last axis.

    Gives the input sample, what `locate` says for each spatial axis, and the output pixel.
    """
    block = k.integer("block")
    with k.tasks() as task:
        counts = [k.integer(f"count{axis}") for axis in range(1, rank)]
        sample, *places, run = k.unravel(task, *counts, k.integer("blocks"))
        source, row = (k.pointer(name) + sample * k.integer(f"{name}_pitch0") for name in "xy")
        located = [locate(k, axis, place) for axis, place in enumerate(places, 1)]
        for axis, place in enumerate(places, 1):
            row = row + place * k.integer(f"y_pitch{axis}")
        with k.loop(run * block, k.minimum((run + 1) * block, k.integer(f"count{rank}"))) as place:
            yield source, [*located, locate(k, rank, place)], row + place * k.integer(f"y_pitch{rank}")


def copy_nearest(k: Builder, rank: int, storage: Storage) -> None:
    x = Stored(k, "x", storage)
    lanes = 4 * k.lanes // x.itemsize
    for sample, offsets, destination in _pixels(k, rank, _nearest):
        source = sum(offsets, sample)
        for channel, valid in k.vectors(k.integer("channels"), lanes):
            at = channel * x.itemsize
            k.store_first(x.load_stored(source + at, lanes, valid), destination + at, valid)


def blend_neighbours(k: Builder, rank: int, source: Storage, destination: Storage) -> None:
    x, y = Stored(k, "x", source), Stored(k, "y", destination)

    def blended(corner: Value, axes: list[Neighbours], *piece: Any) -> list[Value]:
        if not axes:
            return x.load_vectors(corner, *piece)
        (*offsets, weight), *rest = axes
        pairs = zip(*(blended(corner + offset, rest, *piece) for offset in offsets), strict=True)
        return [formulas.blend(first, second, 1.0 - weight, weight) for first, second in pairs]

    for sample, axes, pixel in _pixels(k, rank, linear_neighbours):
        for channel, count, valid in wide_vectors(k, k.integer("channels"), 2):
            results = blended(sample, axes, channel, count, valid)
            y.store(results, pixel + channel * y.itemsize, channel, valid, may_be_nan=source == "float")


def in_format_of(plan: LaunchPlan, output: Operand, source: Operand, axis: int) -> Operand:
    """`source` as `output` stores numbers. A step that only spreads values out converts them while they are few."""
    if plan.formats.get(source.name) == plan.formats.get(output.name):
        return source
    converted = output._replace(view=plan.temporary(source.view.shape, axis, output.view.itemsize))
    launch_map(plan, converted, [source], axis)
    return converted


@implements(Upsample, Interpolate)
class ResizeKernel(StepKernel[Upsample | Interpolate]):
    name = "resize"

    @functools.cached_property
    def _images(self) -> set[str]:
        return dataflow.image_values(self.resources.program)

    def channel_axis(self) -> int:
        return -1 - self.step.rank

    def plan(self, plan: LaunchPlan) -> None:
        step, axis, routine = self.step, self.channel_axis(), plan.resources.routine
        if isinstance(step, Interpolate) and step.rank == 2:
            is_narrow = 2 * plan.shapes[step.source][1] <= plan.target.lanes
            if is_narrow or is_wanted_planar(plan, step):
                return plan_passes(plan, step)
        source = readable(plan, step.inputs[0], axis)
        with writable(plan, step.output, axis) as output:
            if isinstance(step, Interpolate):
                ratios = step.ratios(plan.shapes)
                shift, lag = 0.0 if step.align_corners else 0.5, 0.0
                code = routine(blend_neighbours, len(ratios), source.storage(plan), output.storage(plan))
            else:
                source = in_format_of(plan, output, source, axis)
                channels_last = plan.channels_last and step.inputs[0] in self._images
                ratios, shift, lag = step.rule(plan.shapes, channels_last)
                code = routine(copy_nearest, len(ratios), "float" if output.view.itemsize == 4 else "uint8")
            x, y = source.view, output.view
            arguments = source.arguments(plan, "x") | output.arguments(plan, "y")
            axes = zip((0, *range(2, len(y.shape))), (1.0, *ratios), strict=True)
            for index, (at, ratio) in enumerate(axes):
                fields = {"length": x.shape[at], "count": y.shape[at], "ratio": ratio}
                fields["reach"] = int(x.shape[at] != y.shape[at])
                fields |= {"x_pitch": x.strides[at], "y_pitch": y.strides[at]}
                arguments |= {f"{field}{index}": number for field, number in fields.items()}
            block = ceil_div(_TASK_BYTES, y.shape[1] * y.itemsize)
            blocks = ceil_div(y.shape[-1], block)
            tasks = y.shape[0] * math.prod(y.shape[2:-1]) * blocks
            arguments |= {"channels": y.shape[1], "shift": shift, "lag": lag}
            plan.launch(code, tasks, block=block, blocks=blocks, **arguments)
