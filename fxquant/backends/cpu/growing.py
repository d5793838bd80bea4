"""Inputs with an axis that grows from call to call, as a key-value cache does with each token.

A plan for each length would cost more than the token. So a kernel may read such an input's length and strides from
the call's `roots`, and then checks them itself. Plans are told apart only by the other axes and by `bound_of`.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from fxquant.backends.cpu.codegen import Builder, Value
from fxquant.program.dataflow import sizes_in
from fxquant.program.program import Program
from fxquant.program.sizes import Dim

RANK = 4
WORDS = 1 + RANK
"""For each such input: its length, and its strides in elements. It has that rank, or is a vector."""
_LEAST_BOUND = 4096


def bound_of(length: int) -> int:
    """No call that shares a plan with one of this length is longer."""
    return _LEAST_BOUND if length < _LEAST_BOUND else 1 << length.bit_length()


def layout_words(k: Builder, role: str, rank: int = RANK) -> list[Value]:
    """From the call, or from the plan for a value that it has fixed."""
    first = k.integer(f"{role}_words")
    return [
        k.where(
            first > 0, k.root_word(k.where(first > 0, first + field, 0)), k.integer(f"{role}_word_{field}")
        )
        for field in range(1 + rank)
    ]


def _is_read_in_place(strides: Sequence[int], axis: int) -> bool:
    """Rows are read in vectors. Those of another layout are copied, which takes a plan for their number."""
    if axis == 0:
        return len(strides) == 1
    return len(strides) == RANK and (axis == RANK - 1 or strides[-1] == 1)


class Growing:
    def __init__(self, program: Program, by_step: Sequence[Mapping[int, int]]) -> None:
        """`by_step` has, by the positions of each step's inputs, the axes whose lengths its kernel reads."""
        reads = [
            (name, axes.get(position))
            for step, axes in zip(program.steps, by_step, strict=True)
            for position, name in enumerate(step.inputs)
        ]
        measured = [size for step in program.steps for size in sizes_in(step) if isinstance(size, Dim)]
        sized = {(size.value, size.axis % rank) for size in measured for rank in (1, RANK)}
        self.unplanned = {
            name: axis
            for name, axis in reads
            if axis is not None and name in program.inputs and name not in program.formats
            if {other for value, other in reads if value == name} == {axis} and (name, axis) not in sized
        }
        """The growing inputs whose lengths nothing else depends on."""
        self._free = [(program.inputs.index(name), axis) for name, axis in self.unplanned.items()]
        # A graph may take the batch size from a mask that it does not read.
        self._only_measured = [
            (position, [size.axis for size in measured if size.value == name])
            for position, name in enumerate(program.inputs)
            if name not in dict(reads) and name not in program.outputs
        ]

    def unplanned_among(self, inputs: Sequence[torch.Tensor]) -> dict[str, int]:
        """Those whose lengths `key` leaves out for this call, and their places among `words`."""
        pairs = enumerate(zip(self.unplanned, self._free, strict=True))
        return {name: n for n, (name, (at, axis)) in pairs if _is_read_in_place(inputs[at].stride(), axis)}

    def key(self, inputs: Sequence[torch.Tensor], threads: int) -> Hashable:
        """Equal for the calls that share a plan."""
        key: list[Any] = []
        for x in inputs:
            key.append((x.shape, x.stride(), x.dtype))
        for position, axis in self._free:
            (*shape,), strides, dtype = key[position]
            if _is_read_in_place(strides, axis):
                shape[axis] = bound_of(shape[axis])
                key[position] = *shape, dtype
        for position, axes in self._only_measured:
            shape, _, dtype = key[position]
            key[position] = (
                len(shape),
                dtype,
                *[shape[axis:][:1] for axis in axes],
            )  # planning refuses a lacking axis
        return threads, *key

    def words(self, inputs: Sequence[torch.Tensor]) -> list[int]:
        words: list[int] = []
        for position, axis in self._free:
            words.append(inputs[position].shape[axis])
            words += (*inputs[position].stride(), *[0] * RANK)[:RANK]
        return words
