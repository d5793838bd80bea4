"""What all the plans of a segment have in common."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fxquant.backends.cpu.growing import Growing
from fxquant.backends.cpu.launches import Launch
from fxquant.backends.cpu.memory import Places
from fxquant.backends.cpu.resources import Resources
from fxquant.program.dataflow import reads
from fxquant.program.program import Program, Step
from fxquant.program.shapes import output_shapes
from fxquant.program.sizes import Shape, Shapes
from fxquant.steps import Cat, Layer, Weight

_SHAPES_KEPT = 48
"""For each step, on average."""
_TAILED_PLANS = 256
"""A tail holds all of its plan's launches, so plans are counted, not tails."""


class Tail(NamedTuple):
    """The launches of an earlier plan from `start` on, and the size of the arena that they need."""

    launches: list[Launch]
    start: int
    arena: int


class _Rule(NamedTuple):
    step: Step
    number: int
    """Steps with one number give the same shapes for the same."""
    read: Callable[[Shapes], Hashable]
    """Picks the shapes that it reads."""
    outputs: tuple[str, ...]


def _shape_rule_of(step: Step, resources: Resources) -> Hashable:
    """Blocks repeat, and layers that differ only in names and values share their answers."""
    if not isinstance(step, Layer) or reads(step) != step.inputs:
        return step.output
    quant = resources.program.formats.get(step.output)
    gain = quant and quant.gain and (quant.axis, len(resources.constants[quant.gain]))
    blank: Any = {
        "name": "",
        "inputs": (),
        "output": "",
        "bias": None,
        "activation": None,
        "input_gain": None,
    }
    return replace(step, **blank, weight=Weight("", None, step.weight.shape)), gain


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
        numbers: dict[Hashable, int] = {}
        self._rules = [
            _Rule(
                step,
                numbers.setdefault(_shape_rule_of(step, resources), len(numbers)),
                operator.itemgetter(*reads(step)),
                step.output_names,
            )
            for step in program.steps
        ]
        self._rule_of = {rule.step.output: rule for rule in self._rules}
        self._shapes: dict[Hashable, tuple[Shape, ...]] = {}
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
        self.next_cut = [""] * (len(program.steps) + 1)
        """For each step, the first cut from there on, or ""."""
        for index, step in reversed(list(enumerate(program.steps))):
            self.next_cut[index] = step.output if step.output in self.cuts else self.next_cut[index + 1]
        self.tails: dict[Hashable, Tail] = {}
        """By how the value at a cut lies. After a few strides, most input sizes have met an earlier one."""
        self.places: Places = {}
        self._tailed_plans = 0

    def shapes(self, input_shapes: Sequence[Sequence[int]]) -> dict[str, Shape]:
        """Like `shapes.infer`, but remembers each rule's answers."""
        program, constants, answers = self._resources.program, self._resources.constants, self._shapes
        if len(answers) > _SHAPES_KEPT * len(program.steps):
            answers.clear()
        known = dict(zip(program.inputs, map(tuple, input_shapes), strict=True))
        for step, rule, read, names in self._rules:
            if (outputs := answers.get(key := (rule, read(known)))) is None:
                found = output_shapes(step, program, constants, known)
                outputs = answers[key] = tuple(shape for _, shape in found)
            if len(names) == 1:
                known[names[0]] = outputs[0]
            else:
                known.update(zip(names, outputs, strict=True))
        return known

    def sums_shape(self, layer: Layer, known: Shapes) -> Shape:
        _, rule, read, _ = self._rule_of[layer.output]
        if (answer := self._shapes.get(key := ("sums", rule, read(known)))) is None:
            answer = self._shapes[key] = (layer.sums_shape(known),)
        return answer[0]

    def add_tails(self, tails: dict[Hashable, Tail]) -> None:
        if self._tailed_plans >= _TAILED_PLANS:
            self.tails, self.places, self._tailed_plans = {}, {}, 0
        self._tailed_plans += bool(tails)
        self.tails |= tails
