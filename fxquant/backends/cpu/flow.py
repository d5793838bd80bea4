"""What all the plans of a segment have in common."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from fxquant.backends.cpu.growing import Growing
from fxquant.backends.cpu.launches import Launch
from fxquant.backends.cpu.resources import Resources
from fxquant.program.dataflow import reads
from fxquant.program.program import Program
from fxquant.program.shapes import output_shapes
from fxquant.program.sizes import Shape
from fxquant.steps import Cat

_SHAPES_KEPT = 48
"""For each step, on average."""
_TAILED_PLANS = 256
"""A tail holds all of its plan's launches, so plans are counted, not tails."""


class Tail(NamedTuple):
    """The launches of an earlier plan from `start` on, and the size of the arena that they need."""

    launches: list[Launch]
    start: int
    arena: int


def _cuts(program: Program) -> set[str]:
    """The values that are all that later steps need of earlier ones."""
    cuts, needed = set(), set(program.outputs)
    for step in reversed(program.steps):
        if needed == {step.output} == set(step.output_names):
            cuts.add(step.output)
        needed = needed - set(step.output_names) | set(reads(step))
    return cuts


class Flow:
    """What follows from the order of the steps, whatever the sizes."""

    def __init__(self, resources: Resources, wanted_axis: Mapping[str, int], growing: Growing) -> None:
        """`wanted_axis` has the axis, counted from the end, that each value's readers want innermost."""
        program = resources.program
        self._resources, self.wanted_axis, self.growing = resources, wanted_axis, growing
        self._reads = [reads(step) for step in program.steps]
        self._shapes: dict[Hashable, list[tuple[str, Shape]]] = {}
        self.last_use = {
            name: index for index, step in enumerate(program.steps) for name in step.output_names
        }
        self.last_use |= {name: index for index, step in enumerate(program.steps) for name in step.inputs}
        self.last_use |= dict.fromkeys(program.outputs, len(program.steps))
        self.joined_by: dict[str, Cat] = {}
        for step in reversed(program.steps):
            joined = program.formats.get(step.output)
            if isinstance(step, Cat) and (joined is None or joined.gain is None):
                # A part lies in the longest of its concatenations, of which the others are often pieces.
                for name in step.inputs:
                    is_longest = len(step.inputs) >= len(self.joined_by.get(name, step).inputs)
                    if is_longest and program.formats.get(name) == joined:
                        self.joined_by[name] = step
        self.cuts = _cuts(program) - set(self.joined_by)
        self.tails: dict[Hashable, Tail] = {}
        """By how the value at a cut lies. After a few strides, most input sizes have met an earlier one."""
        self._tailed_plans = 0

    def shapes(self, input_shapes: Sequence[Sequence[int]]) -> dict[str, Shape]:
        """Like `shapes.infer`, but remembers each step's answers."""
        program, constants = self._resources.program, self._resources.constants
        if len(self._shapes) > _SHAPES_KEPT * len(program.steps):
            self._shapes.clear()
        known = dict(zip(program.inputs, map(tuple, input_shapes), strict=True))
        for step, read in zip(program.steps, self._reads, strict=True):
            key = step.output, *map(known.get, read)
            if (outputs := self._shapes.get(key)) is None:
                outputs = self._shapes[key] = output_shapes(step, program, constants, known)
            known.update(outputs)
        return known

    def add_tails(self, tails: dict[Hashable, Tail]) -> None:
        if self._tailed_plans >= _TAILED_PLANS:
            self.tails, self._tailed_plans = {}, 0
        self._tailed_plans += bool(tails)
        self.tails |= tails
