"""Where a region meets the float graph around it, in the user's names for the ops.

A stored region can replace another only if both have the same borders: otherwise an op that one holds, and the
other leaves to the graph, would be dropped or run twice. Statistics add roundings and fold pads into convs, and the
graph's own node names vary with the version of torch, so neither has a say here.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from fxquant.program import dataflow
from fxquant.program.program import Program
from fxquant.steps import Convert

_SHAPE = -1
Readers = frozenset[tuple[str, int]]
"""Ops, each with the position of the operand that it reads, or `_SHAPE`."""


@dataclass(frozen=True)
class Borders:
    inputs: tuple[Readers, ...]
    outputs: tuple[str, ...]
    """The op that gives each."""

    @classmethod
    def of(cls, program: Program, fused: Mapping[str, Sequence[str]]) -> Self:
        """`fused` has the name of each op that got a step, with those of the ops that the step took in."""
        readers: dict[str, set[tuple[str, int]]] = defaultdict(set)
        makers = {}
        for step in reversed(program.steps):
            taken_in = fused.get(step.name, ())
            # Only a pad has had a step of its own before it was taken in, and it runs before the conv.
            first = next((name for name in taken_in if name in fused), step.name)
            makers[step.output] = next((name for name in reversed(taken_in) if name != first), step.name)
            if isinstance(step, Convert):
                readers[step.inputs[0]] |= readers[step.output]
                continue
            for position, value in enumerate(dataflow.reads(step)):
                is_operand = position < len(step.inputs)
                name = step.name if is_operand and position else first
                readers[value].add((name, position if is_operand else _SHAPE))
        return cls(
            tuple(frozenset(readers[value]) for value in program.inputs),
            tuple(makers.get(value, "an input") for value in program.outputs),
        )

    def difference(self, own: Self) -> str | None:
        """How these stored borders differ from a model's `own`, if they do."""
        if self.outputs != own.outputs:
            return f"it ends with {_listed(self.outputs)}, and this model's with {_listed(own.outputs)}"
        if self.inputs != own.inputs:
            theirs, ours = ([name for each in b.inputs for name, _ in sorted(each)] for b in (self, own))
            return f"its inputs go to {_listed(theirs)}, and this model's to {_listed(ours)}"
        return None


def _listed(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(repr(name[:80]) for name in names[:most]) + (" and more" if len(names) > most else "")
