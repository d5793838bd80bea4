"""Joins elementwise steps into chains, which make one pass over memory.

A sum along one axis joins too where it is broadcast back over what it was taken from. So a norm is one pass
however it is spelled, with no pattern to match.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace

from fxquant import steps
from fxquant.program import dataflow
from fxquant.program.mixing import ELEMENTWISE, Mixing
from fxquant.program.nan_masks import Mask, Reach
from fxquant.program.program import Program, Step
from fxquant.program.sizes import Shape, Shapes, Size

KINDS = (
    steps.Activate,
    steps.Binary,
    steps.Affine,
    steps.PRelu,
    steps.Function,
    steps.Extreme,
    steps.Where,
    steps.WithSize,
    steps.Variance,
    steps.GroupNorm,
)
"""The steps that may end a chain, or run as one alone."""
_LONGEST = 32
"""Code grows with a chain, and memory is no longer the limit well before this."""


@dataclass(frozen=True, kw_only=True)
class Chain(Step, abstract=True):
    """Steps of which only the last has a result that others read. It is never stored."""

    members: tuple[Step, ...]
    sizes: tuple[Size, ...]
    """The members', where `dataflow` looks for them."""

    @property
    def mixing(self) -> Mixing:
        return ELEMENTWISE if all(member.mixing == ELEMENTWISE for member in self.members) else Mixing(None)

    def output_shape(self, shapes: Shapes) -> Shape:
        known = {name: shapes[name] for name in self.inputs}
        for member in self.members:
            known[member.output] = member.output_shape(known)
        return known[self.output]

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        raise NotImplementedError  # Masks follow the program as it is stored.


def summed_axis(step: Step) -> int | None:
    """For a step that adds along one axis and keeps it."""
    if isinstance(step, steps.Variance):
        return step.axis
    adds = isinstance(step, steps.Mean) or (isinstance(step, steps.Reduce) and step.op != "max")
    return step.axes[0] if adds and len(step.axes) == 1 and step.keepdim else None  # type: ignore[attr-defined]


def chained(program: Program) -> Program:
    """An equal program, but for the order in which floats are added up."""
    # Means of bytes are exact in their own kernel.
    sums = {
        s.output for s in program.steps if summed_axis(s) is not None and s.inputs[0] not in program.formats
    }
    groups = _groups(program, sums)
    if sums:
        groups = _groups(program, {name for members in groups.values() for name in _broadcast_back(members)})
    result: list[Step] = []
    for step in program.steps:
        if len(members := groups.get(step.output, ())) > 1:
            inner = {member.output for member in members}
            inputs = dict.fromkeys(name for member in members for name in member.inputs if name not in inner)
            sizes = tuple(size for member in members for size in dataflow.sizes_in(member))
            result.append(
                Chain(
                    name=step.name,
                    inputs=tuple(inputs),
                    output=step.output,
                    members=tuple(members),
                    sizes=sizes,
                )
            )
        elif members:
            result.append(step)
    return replace(program, steps=tuple(result))


def _groups(program: Program, sums: Container[str]) -> dict[str, list[Step]]:
    """Every step, under the result of its chain. A step joins the chain that holds all of its readers."""
    groups: dict[str, list[Step]] = {}
    readers: dict[str, set[str | None]] = defaultdict(set, {name: {None} for name in program.outputs})
    for step in reversed(program.steps):
        leads = isinstance(step, KINDS)
        last = next(iter(readers[step.output])) if len(readers[step.output]) == 1 else None
        if last is not None and (leads or step.output in sums) and len(groups[last]) < _LONGEST:
            groups[last].insert(0, step)
        else:
            groups[step.output], last = [step], step.output if leads else None
        for position, name in enumerate(dataflow.reads(step)):
            # A group norm takes its statistics from memory, before the chain's pass. Plans know only
            # the shapes of stored values.
            is_apart = isinstance(step, steps.GroupNorm) or position >= len(step.inputs)
            readers[name].add(None if is_apart else last)
    return groups


def _broadcast_back(members: list[Step]) -> list[str]:
    """The sums over some input that also reaches the chain's result by a way without a sum."""
    behind: dict[str, set[str]] = {}
    directly: dict[str, set[str]] = {}
    for step in members:
        behind[step.output], direct = (
            set().union(*(known.get(name, {name}) for name in step.inputs)) for known in (behind, directly)
        )
        directly[step.output] = direct if summed_axis(step) is None else set()
    sums = (step.output for step in members if summed_axis(step) is not None)
    return [name for name in sums if behind[name] & directly[members[-1].output]]
