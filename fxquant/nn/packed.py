"""Called by converted graphs around a recurrent step: what torch's modules do for a packed sequence."""

import torch
from torch.nn.utils.rnn import PackedSequence


def sorted_state(
    sequence: PackedSequence, state: torch.Tensor | None, cells: int, width: int
) -> torch.Tensor:
    """An initial state with the longest sequence's first, as the rows are."""
    if state is None:
        return sequence.data.new_zeros(cells, int(sequence.batch_sizes[0]), width)
    return state if sequence.sorted_indices is None else state.index_select(1, sequence.sorted_indices)


def unsorted_state(sequence: PackedSequence, state: torch.Tensor) -> torch.Tensor:
    return state if sequence.unsorted_indices is None else state.index_select(1, sequence.unsorted_indices)


def with_data(sequence: PackedSequence, data: torch.Tensor) -> PackedSequence:
    return PackedSequence(data, sequence.batch_sizes, sequence.sorted_indices, sequence.unsorted_indices)
