"""A group norm's statistics in two launches: sums per channel, then a mean, scale and shift per channel."""

import math

from fxquant.backends.cpu.codegen import F32, Builder, Value
from fxquant.backends.cpu.codegen.values import F64
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernels.layer_norm import affine_arguments
from fxquant.backends.cpu.kernels.operands import FLOAT, Operand, as_rows
from fxquant.backends.cpu.memory import ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.steps import GroupNorm

_PART_ELEMENTS, _LEAST_PART_PIXELS = 16384, 64
_PIXELS_AT_ONCE = 8
"""So many lines stay in the cache even if they share a set, as those of wide pixels do."""


def sum_parts(k: Builder, storage: Storage) -> None:
    """A task sums one part of a sample's pixels, and their squares, in float64."""
    x, wide = Stored(k, "x", storage), F64.x(k.lanes)
    pixels, parts, part_pixels, padded = k.integers("pixels parts part_pixels padded")
    with k.tasks() as task:
        sample, part = k.unravel(task, parts)
        sums = [k.pointer("sums") + (2 * task + index) * padded * 8 for index in range(2)]
        with k.loop(0, 2 * padded, k.lanes) as channel:
            k.store(k.value(0.0, wide), sums[0] + channel * 8)

        def add(first: Value, count: int) -> None:
            start = x.pointer + (sample * pixels + first) * k.integer("x_pitch")
            for channel, valid in k.vectors(k.integer("channels")):
                places = (
                    start + pixel * k.integer("x_pitch") + channel * x.itemsize for pixel in range(count)
                )
                head, *rest = (x.load(place, channel, valid).to(F64) for place in places)
                total, squares = head, head * head
                for vector in rest:
                    total, squares = total + vector, k.multiply_add(vector, vector, squares)
                for row, some in zip(sums, (total, squares), strict=True):
                    k.store(k.load(wide, row + channel * 8) + some, row + channel * 8)

        end = k.minimum((part + 1) * part_pixels, pixels)
        with k.loop(part * part_pixels, end & -_PIXELS_AT_ONCE, _PIXELS_AT_ONCE) as pixel:
            add(pixel, _PIXELS_AT_ONCE)
        with k.loop(end & -_PIXELS_AT_ONCE, end) as pixel:
            add(pixel, 1)


def scale_and_shift(k: Builder) -> None:
    """A task is one group of one sample."""
    channels, groups, parts, padded = k.integers("channels groups parts padded")
    size = channels // groups
    with k.tasks() as task:
        sample, group = k.unravel(task, groups)
        first, moments = group * size, [k.variable(0.0, F64) for _ in range(2)]
        with k.loop(sample * parts, (sample + 1) * parts) as part, k.loop(first, first + size) as channel:
            for index, moment in enumerate(moments):
                moment.value += k.load(F64, k.pointer("sums") + ((2 * part + index) * padded + channel) * 8)
        mean, mean_square = (moment.value / (size * k.integer("pixels")).to(F64) for moment in moments)
        inverse = 1.0 / k.sqrt(k.maximum(mean_square - mean * mean, 0.0) + k.real("eps").to(F64))
        with k.loop(first, first + size) as channel:
            weight, bias = (k.load(F32, k.pointer(name) + channel * 4) for name in ("weight", "bias"))
            numbers = {"means": mean.to(F32), "scales": inverse.to(F32) * weight, "shifts": bias}
            for name, number in numbers.items():
                k.store(number, k.pointer(name) + (sample * channels + channel) * 4)


class GroupStatistics:
    def __init__(self, step: GroupNorm, resources: Resources) -> None:
        self._step, self._affine = step, affine_arguments(step, step.channels, resources)

    def plan(self, plan: LaunchPlan) -> list[Operand]:
        """The means, scales and shifts, shaped to broadcast over the input. They last until this step ends."""
        if self not in plan.shared:
            plan.shared[self] = self._launch(plan)
        return plan.shared[self]

    def _launch(self, plan: LaunchPlan) -> list[Operand]:
        step, routine = self._step, plan.resources.routine
        samples, channels, *lengths = plan.shapes[step.inputs[0]]
        axis, pixels = -1 - len(lengths), math.prod(lengths)
        source = as_rows(plan, step.inputs[0], axis)
        part_pixels = max(round_up(_PART_ELEMENTS // channels, _PIXELS_AT_ONCE), _LEAST_PART_PIXELS)
        parts, padded = ceil_div(pixels, part_pixels), round_up(channels, plan.target.lanes)
        shape = (samples, channels, *(1 for _ in lengths))
        numbers = {name: plan.temporary(shape, axis, 4) for name in ("means", "scales", "shifts")}
        arguments = {
            "channels": channels,
            "groups": step.groups,
            "pixels": pixels,
            "parts": parts,
            "part_pixels": part_pixels,
            "padded": padded,
            "eps": step.eps,
            "sums": plan.temporary((samples, parts, 2, padded), -1, 8).address,
            "x_pitch": source.view.pitch(axis),
            **{name: view.address for name, view in numbers.items()},
            **source.arguments(plan, "x"),
            **self._affine,
        }
        plan.launch(routine(sum_parts, source.storage(plan)), samples * parts, **arguments)
        plan.launch(routine(scale_and_shift), samples * step.groups, **arguments)
        return [Operand(FLOAT, view) for view in numbers.values()]
