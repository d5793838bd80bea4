"""A program cut into stages: runs of steps that one backend computes together."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from fxquant.program import dataflow
from fxquant.program.program import Program, Step

T = TypeVar("T")


def split(program: Program, backends_for: Callable[[Step], T]) -> list[tuple[Program, T]]:
    """Each stage as a program, whose inputs and outputs may have formats, and the backends that can run it."""
    runs = [(tuple(run), backends) for backends, run in itertools.groupby(program.steps, backends_for)]
    if len(runs) == 1:
        return [(program, runs[0][1])]
    stages, needed = [], set(program.outputs)
    for steps, backends in reversed(runs):
        made = dict.fromkeys(name for step in steps for name in step.output_names)
        read = dict.fromkeys(name for step in steps for name in dataflow.reads(step))
        inputs = tuple(name for name in read if name not in made)
        outputs = tuple(name for name in made if name in needed)
        formats = {name: program.formats[name] for name in (*inputs, *made) if name in program.formats}
        stages.append(
            (replace(program, inputs=inputs, outputs=outputs, steps=steps, formats=formats), backends)
        )
        needed.update(inputs)
    return stages[::-1]


def last_uses(readers: Sequence[Sequence[str]], kept: Sequence[str]) -> list[list[str]]:
    """For each reader in turn, the values that can be dropped after it."""
    seen, dropped = set(kept), []
    for names in reversed(readers):
        dropped.append([name for name in dict.fromkeys(names) if name not in seen])
        seen.update(names)
    return dropped[::-1]
