"""Group norm in three launches: sums per channel, a scale and shift per channel, and an affine map."""

import math

from fxquant.backends.cpu.codegen import F32, Builder
from fxquant.backends.cpu.codegen.values import F64
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.elementwise import launch_map
from fxquant.backends.cpu.kernels.layer_norm import affine_arguments
from fxquant.backends.cpu.kernels.operands import FLOAT, Operand, as_rows, writable
from fxquant.backends.cpu.memory import ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.steps import GroupNorm

_PART_PIXELS = 256


def sum_parts(k: Builder, storage: Storage) -> None:
    """A task sums one part of a sample's pixels, and their squares, in float64."""
    x, wide = Stored(k, "x", storage), F64.x(k.lanes)
    pixels, parts, padded = k.integers("pixels parts padded")
    with k.tasks() as task:
        sample, part = k.unravel(task, parts)
        for channel, valid in k.vectors(k.integer("channels")):
            total, squares = k.variable(0.0, wide), k.variable(0.0, wide)
            with k.loop(part * _PART_PIXELS, k.minimum((part + 1) * _PART_PIXELS, pixels)) as pixel:
                start = x.pointer + (sample * pixels + pixel) * k.integer("x_pitch")
                vector = x.load(start + channel * x.itemsize, channel, valid).to(F64)
                total.value += vector
                squares.value = k.multiply_add(vector, vector, squares.value)
            for index, variable in enumerate((total, squares)):
                k.store(variable.value, k.pointer("sums") + ((2 * task + index) * padded + channel) * 8)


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


@implements(GroupNorm)
class GroupNormKernel(StepKernel[GroupNorm]):
    name = "group norm"
    keeps_layout = True

    def __init__(self, step: GroupNorm, resources: Resources) -> None:
        super().__init__(step, resources)
        self._affine = affine_arguments(step, step.channels, resources)

    def plan(self, plan: LaunchPlan) -> None:
        step, routine = self.step, plan.resources.routine
        samples, channels, *lengths = plan.shapes[step.output]
        axis, pixels = -1 - len(lengths), math.prod(lengths)
        source = as_rows(plan, step.inputs[0], axis)
        parts, padded = ceil_div(pixels, _PART_PIXELS), round_up(channels, plan.target.lanes)
        shape = (samples, channels, *(1 for _ in lengths))
        numbers = {name: plan.temporary(shape, axis, 4) for name in ("means", "scales", "shifts")}
        arguments = {
            "channels": channels,
            "groups": step.groups,
            "pixels": pixels,
            "parts": parts,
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
        with writable(plan, step.output, axis) as output:
            inputs = [source, *(Operand(FLOAT, view) for view in numbers.values())]
            launch_map(plan, output, inputs, axis, "normalise", step.activation)
