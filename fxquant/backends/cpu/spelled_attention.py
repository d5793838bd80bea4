"""Joins the steps of attention that is spelled out, so that its scores are never stored.

`passes/normalise/attention.py` names the plainest spellings in the graph. The rest are found here, where no stored
state can depend on it: several masks, reshapes between them, Einstein sums, and scales that come from sizes.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from fxquant import steps
from fxquant.program import dataflow
from fxquant.program.program import Program, Step
from fxquant.program.sizes import Dim, Shape, Shapes

_MOST_MASKS = 4
_RESHAPES = (steps.Convert, steps.Reshape, steps.Flatten)


@dataclass(frozen=True, kw_only=True)
class SpelledAttention(Step, abstract=True):
    """A product, what is done to its scores, a softmax and a product. It is never stored."""

    members: tuple[Step, ...]
    measured: tuple[Dim, ...]
    """The sizes of other values that members read."""

    @property
    def output_names(self) -> tuple[str, ...]:
        """All members' results, so that the kernel can run them one by one where their shapes are not attention's."""
        return tuple(member.output for member in reversed(self.members))

    def accepted_dtypes(self, position: int) -> tuple[torch.dtype, ...]:
        reader = next(member for member in self.members if self.inputs[position] in member.inputs)
        return reader.accepted_dtypes(reader.inputs.index(self.inputs[position]))

    def output_shape(self, shapes: Shapes) -> list[Shape]:
        known = {name: shapes[name] for name in dataflow.reads(self)}
        for member in self.members:
            known[member.output] = member.output_shape(known)
        return [known[name] for name in self.output_names]


def is_scale(step: Step) -> bool:
    if isinstance(step, steps.Binary):
        return step.op in ("mul", "truediv") and bool(step.scalar) and step.activation is None
    return isinstance(step, steps.WithSize) and step.op in ("mul", "truediv")


def is_added_mask(step: Step) -> bool:
    return (
        isinstance(step, steps.Binary)
        and step.op == "add"
        and step.scalar is None
        and step.activation is None
    )


def with_attention(program: Program) -> Program:
    if not any(isinstance(step, steps.MatMul) for step in program.steps):
        return program
    readers: dict[str, list[Step | None]] = defaultdict(list, {name: [None] for name in program.outputs})
    users: dict[str, set[str]] = defaultdict(set)
    for step in program.steps:
        for name in step.inputs:
            readers[name].append(step)
        for name in dataflow.reads(step):
            users[name].add(step.output)
    joined: dict[str, Step | None] = {}
    for step in program.steps:
        members = _from_product(step, readers, program) if isinstance(step, steps.MatMul) else None
        if members is None or any(member.output in joined for member in members):
            continue
        made = {member.output for member in members}
        if not all(users[member.output] <= made for member in members[:-1]):
            continue
        inputs = dict.fromkeys(name for member in members for name in member.inputs if name not in made)
        sizes = (size for member in members for size in dataflow.sizes_in(member))
        joined |= dict.fromkeys(made)
        joined[members[-1].output] = SpelledAttention(
            name=members[-1].name,
            inputs=tuple(inputs),
            output=members[-1].output,
            members=tuple(members),
            measured=tuple(size for size in sizes if isinstance(size, Dim) and size.value not in made),
        )
    return replace(
        program, steps=tuple(filter(None, (joined.get(step.output, step) for step in program.steps)))
    )


def _from_product(
    product: steps.MatMul, readers: dict[str, list[Step | None]], program: Program
) -> list[Step] | None:
    """Scales, then added masks, then fills with one value, then the softmax: that is the kernel's order."""
    members: list[Step] = [product]
    phase = masks = 0
    fills: set[float] = set()
    while len(found := readers[scores := members[-1].output]) == 1 and scores not in program.formats:
        (step,) = found
        if step is None or not (is_added_mask(step) or step.inputs[0] == scores):
            return None
        members.append(step)
        if isinstance(step, steps.MatMul):
            keeps_axes = all(list(order) == sorted(order) for order in (product.orders[2], step.orders[0]))
            return members if phase == 3 and keeps_axes and masks <= _MOST_MASKS and len(fills) < 2 else None
        if isinstance(step, _RESHAPES):
            continue
        if isinstance(step, steps.MaskedFill):
            fills.add(step.value)
        kinds = (
            is_scale(step),
            is_added_mask(step),
            isinstance(step, steps.MaskedFill),
            isinstance(step, steps.Softmax),
        )
        if phase == 3 or True not in kinds[phase:] or (kinds[1] and program.formats.keys() & step.inputs):
            return None
        phase, masks = kinds.index(True), masks + kinds[1] + kinds[2]
    return None
