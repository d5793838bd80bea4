"""Concatenation, padding and rolling: outputs that are put together from copied pieces."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import torch

from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import Operand, as_float, constant_operand, readable, writable
from fxquant.backends.cpu.kernels.row_map import launch_map
from fxquant.backends.cpu.memory import Address, View
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources, UnsupportedCall
from fxquant.steps import Cat, Pad, Roll


@implements(Cat)
class CatKernel(StepKernel[Cat]):
    name = "cat"
    keeps_layout = True

    def __init__(self, step: Cat, resources: Resources) -> None:
        super().__init__(step, resources)
        self._alike: dict[tuple[str, int], bool] = {}

    def plan(self, plan: LaunchPlan) -> None:
        step, rank = self.step, len(plan.shapes[self.step.output])
        axis, start = step.axis % rank - rank, 0
        gained = plan.gain_axis(step.output)
        if gained is None and (joined := self._already_joined(plan, axis)) is not None:
            plan.alias(step.output, joined)
            return
        whole = plan.output(step.output, plan.best_axis(step.output, plan.view(step.inputs[0])))
        contiguous = [axis for axis in range(-rank, 0) if whole.strides[axis] == whole.itemsize]
        lanes = gained or max(contiguous, key=lambda axis: whole.shape[axis])
        for name in step.inputs:
            piece = whole.narrowed(axis, start, plan.shapes[name][axis])
            first_channel = start if gained == axis else 0
            if self._stored_alike(name, first_channel):
                plan.copy(plan.view(name), piece)
            else:
                part = Operand(step.output, piece, first_channel)
                launch_map(plan, part, [readable(plan, name, lanes)], lanes)
            start += piece.shape[axis]

    def _already_joined(self, plan: LaunchPlan, axis: int) -> View | None:
        """The whole, if the parts lie side by side in one buffer and in the output's format."""
        first, length = plan.view(self.step.inputs[0]), 0
        for name in self.step.inputs:
            part = plan.view(name)
            in_place = part.buffer is first.buffer and part == first.narrowed(axis, length, part.shape[axis])
            if not (in_place and self._stored_alike(name, 0)):
                return None
            length += part.shape[axis]
        return first.narrowed(axis, 0, length)

    def _stored_alike(self, name: str, start: int) -> bool:
        """Whether a part's format is the output's, from channel `start` of the output's gain on."""
        if (name, start) not in self._alike:
            formats, constants = self.resources.program.formats, self.resources.constants
            part, whole = formats.get(name), formats.get(self.step.output)
            alike = part == whole
            if part and whole and part.gain and whole.gain and replace(part, gain=whole.gain) == whole:
                gain = constants[part.gain]
                alike = torch.equal(gain, constants[whole.gain][start : start + len(gain)])
            self._alike[name, start] = alike
        return self._alike[name, start]


class Piece(NamedTuple):
    """`length` elements of an axis from `start` on, taken from `source` on in steps of `step`."""

    start: int
    length: int
    source: int
    step: int


def _pieces(mode: str, length: int, before: int, after: int) -> list[Piece]:
    """The middle of a padded axis, then its margins."""
    first, stop = max(-before, 0), length - max(-after, 0)
    if stop <= first:
        raise UnsupportedCall
    left, right = {
        "constant": ((0, 0), (0, 0)),
        "replicate": ((0, 0), (length - 1, 0)),
        "reflect": ((before, -1), (length - 2, -1)),
        "circular": ((stop - before, 1), (first, 1)),
    }[mode]
    if mode == "circular" and max(before, after) > stop - first:
        raise UnsupportedCall
    middle = Piece(max(before, 0), stop - first, first, 1)
    margins = Piece(0, before, *left), Piece(middle.start + middle.length, after, *right)
    return [middle, *(margin for margin in margins if margin.length > 0)]


def _copy_pieces(
    plan: LaunchPlan,
    step: Pad | Roll,
    pieces: list[list[Piece]],
    moved: list[bool],
    fill: Address | None = None,
) -> None:
    """One copy for each choice of a piece along every axis. With a `fill`, that takes the place of repeats."""
    name = step.inputs[0]
    axis = plan.best_axis(step.output, plan.view(name))
    source, gained = Operand(name, plan.view(name)), plan.gain_axis(name)
    if gained is not None and (gained != axis or moved[gained]):
        source = as_float(plan, name, axis)
    with writable(plan, step.output, axis, gain_allowed=not moved or not moved[axis]) as output:
        for block in itertools.product(*pieces):
            taken, place = source.view, output.view
            for index, piece in enumerate(block):
                taken = taken.narrowed(index, piece.source, piece.length, piece.step)
                place = place.narrowed(index, piece.start, piece.length)
            if fill is not None and any(piece.step == 0 for piece in block):
                launch_map(plan, output._replace(view=place), [constant_operand(fill, (1,))], axis)
            else:
                plan.copy(taken, place, (source.name, output.name))


@implements(Pad)
class PadKernel(StepKernel[Pad]):
    name = "pad"
    keeps_layout = True

    def __init__(self, step: Pad, resources: Resources) -> None:
        super().__init__(step, resources)
        value = torch.tensor([step.value], dtype=torch.float64, device="cpu")
        self._fill = resources.constant(value.float()) if step.mode == "constant" else None

    def plan(self, plan: LaunchPlan) -> None:
        step, amounts = self.step, self.step.margins(plan.shapes)
        moved = [any(pair) for pair in amounts]
        if not any(moved) and plan.formats.get(step.source) == plan.formats.get(step.output):
            plan.alias(step.output, plan.view(step.source))
            return
        pieces = [
            _pieces(step.mode, n, *pair) for n, pair in zip(plan.shapes[step.source], amounts, strict=True)
        ]
        _copy_pieces(plan, step, pieces, moved, self._fill)


@implements(Roll)
class RollKernel(StepKernel[Roll]):
    name = "roll"
    keeps_layout = True

    def plan(self, plan: LaunchPlan) -> None:
        amounts = self.step.amounts(plan.shapes)
        pieces = [
            [
                piece
                for piece in (Piece(0, shift, n - shift, 1), Piece(shift, n - shift, 0, 1))
                if piece.length
            ]
            for n, shift in zip(plan.shapes[self.step.source], amounts, strict=True)
        ]
        _copy_pieces(plan, self.step, pieces, list(map(bool, amounts)))
