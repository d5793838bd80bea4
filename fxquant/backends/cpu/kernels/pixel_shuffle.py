"""Pixel shuffle and unshuffle."""

import functools
import math
from dataclasses import replace

import torch

from fxquant.backends.cpu.codegen import F32, I8, Builder
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import Operand, as_float, writable
from fxquant.backends.cpu.memory import View
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.steps import PixelShuffle


def double_pixels(k: Builder, itemsize: int, lanes: int) -> None:
    """A shuffle by 2 of channels-last images, in one pass. A task is a row of the input."""
    element, channels = F32 if itemsize == 4 else I8, k.integer("channels")
    with k.tasks() as task, k.loop(0, k.integer("width")) as column:
        sample, row = k.unravel(task, k.integer("height"))
        x, y = (
            k.pointer(role)
            + sample * k.integer(f"{role}_sample")
            + scale * row * k.integer(f"{role}_row")
            + scale * column * k.integer(f"{role}_column")
            for role, scale in (("x", 1), ("y", 2))
        )
        with k.loop(0, channels, lanes, at_least_once=True) as start:
            offset = k.minimum(start, channels - lanes) * itemsize  # The last vector overlaps the one before.
            squares = k.load(element.x(4 * lanes), x + 4 * offset)
            for place in range(4):
                pixel = y + place // 2 * k.integer("y_row") + place % 2 * k.integer("y_column")
                k.store(squares.shuffle(range(place, 4 * lanes, 4)), pixel + offset)


def _launch_doubling(plan: LaunchPlan, x: View, y: View) -> None:
    *batch, channels, height, width = y.shape
    lanes = min(plan.target.lanes * 4 // y.itemsize, 1 << channels.bit_length() - 1)
    strides = {
        f"{role}_{field}": view.strides[axis]
        for role, view in (("x", x), ("y", y))
        for field, axis in (("sample", 0), ("row", -2), ("column", -1))
    }
    plan.launch(
        plan.resources.routine(double_pixels, y.itemsize, lanes),
        math.prod(batch) * height // 2,
        x=x.address,
        y=y.address,
        channels=channels,
        height=height // 2,
        width=width // 2,
        **strides,
    )


@implements(PixelShuffle)
class PixelShuffleKernel(StepKernel[PixelShuffle]):
    """A copy between two views of the shape (..., r, r, channels, height, width).

    The deep tensor has `r * r` times those channels, and the fine one `r` times that height and width.
    """

    name = "pixel shuffle"
    keeps_layout = True

    @functools.cached_property
    def _keeps_gains(self) -> bool:
        """Whether each channel of the output has the gain of those that it is made of, and the same grid."""
        step, formats, constants = self.step, self.resources.program.formats, self.resources.constants
        deep, fine = formats.get(step.source), formats.get(step.output)
        if step.inverse or not (deep and fine and deep.gain and fine.gain) or deep.axis != -3:
            return False
        spread = constants[fine.gain].repeat_interleave(step.factor**2)
        return replace(deep, gain=fine.gain) == fine and torch.equal(spread, constants[deep.gain])

    def plan(self, plan: LaunchPlan) -> None:
        step, r = self.step, self.step.factor
        source = Operand(step.source, plan.view(step.source))
        moves_bytes = plan.gain_axis(step.source) is not None and self._keeps_gains
        if plan.gain_axis(step.source) is not None and not moves_bytes:
            source = as_float(plan, step.source, -3)
        axis = -3 if plan.best_axis(step.output, source.view) == -3 else -1
        with writable(plan, step.output, axis, gain_allowed=axis == -3 and not step.inverse) as output:
            names = None if moves_bytes else (source.name, output.name)
            deep, fine = (output.view, source.view) if step.inverse else (source.view, output.view)
            *batch, channels, _, _ = fine.shape
            shape = (*batch, r, r, channels, *deep.shape[-2:])
            (*outer, c, h, w), (*fine_outer, fine_c, fine_h, fine_w) = deep.strides, fine.strides
            deep = deep.restrided(shape, (*outer, r * c, c, r * r * c, h, w))
            fine = fine.restrided(shape, (*fine_outer, fine_h, fine_w, fine_c, r * fine_h, r * fine_w))
            x, y = (fine, deep) if step.inverse else (deep, fine)
            if c == deep.itemsize and fine_c == fine.itemsize and channels > 1:
                is_copy = moves_bytes or plan.formats.get(source.name) == plan.formats.get(output.name)
                if r == 2 and is_copy and not step.inverse and len(batch) <= 1:
                    return _launch_doubling(plan, source.view, output.view)
                # Each pixel's channels are first sorted by their place in the square. That is a transposition,
                # and the rest is a copy of rows; in one go, every element would be gathered singly.
                between = plan.temporary((*batch, *shape[-2:], r, r, channels), -1, x.itemsize)
                between = between.permuted([*range(len(batch)), -3, -2, -1, -5, -4])
                plan.copy(x, between)
                x = between
            plan.copy(x, y, names)
