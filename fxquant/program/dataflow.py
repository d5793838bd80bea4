"""Which values a step reads, and what follows from that for a whole program."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxquant.program.program import Program, Step
from fxquant.program.sizes import Arithmetic, Dim, Shape

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def sizes_in(step: Step) -> Iterator[Dim | Arithmetic]:
    """Every computed size in a step's fields, with those inside it."""
    pending: list[Any] = [getattr(step, field.name) for field in dataclasses.fields(step)]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            pending.extend(item)
        elif isinstance(item, Dim | Arithmetic):
            yield item
            pending.extend((item.left, item.right) if isinstance(item, Arithmetic) else ())


def reads(step: Step) -> tuple[str, ...]:
    """The values whose elements or shape a step needs."""
    return (*step.inputs, *(size.value for size in sizes_in(step) if isinstance(size, Dim)))


def image_values(program: Program) -> set[str]:
    """The values that torch would hold channels-last, given such inputs or weights."""
    images = set(program.inputs)
    for step in program.steps:
        layout = step.mixing.layout
        if layout == "weight" or (layout == "input" and step.inputs[0] in images):
            images.update(step.output_names)
    return images


def index_values(program: Program) -> set[str]:
    return {name for step in program.steps for name in step.index_outputs}


def output_dtypes(program: Program) -> list[torch.dtype]:
    indices = index_values(program)
    return [torch.int64 if name in indices else torch.float32 for name in program.outputs]


def wants_channels_last(program: Program, inputs: Sequence[torch.Tensor]) -> bool:
    if program.channels_last:
        return True
    for x in inputs:
        if x.dim() in _CHANNELS_LAST:
            return not x.is_contiguous() and bool(0 < x.stride(1) < x.stride(-1))
    return False


def memory_format(shape: Shape | torch.Size, channels_last: bool) -> torch.memory_format:
    return (
        _CHANNELS_LAST.get(len(shape), torch.contiguous_format) if channels_last else torch.contiguous_format
    )
