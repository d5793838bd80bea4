"""Weights as matrices with one row per output channel."""

from collections.abc import Sequence

import torch


def to_rows(weight: torch.Tensor, transposed_groups: int | None = None) -> torch.Tensor:
    """`weight` as (output channels, inputs per group * taps).

    A transposed conv's weight is (in, out / groups, ...), so no axis lists its output channels.
    Give its `groups` as `transposed_groups`.
    """
    if transposed_groups is not None:
        weight = weight.unflatten(0, (transposed_groups, -1)).transpose(1, 2).flatten(0, 1)
    return weight.flatten(1)


def from_rows(rows: torch.Tensor, shape: Sequence[int], transposed_groups: int | None = None) -> torch.Tensor:
    """The inverse of `to_rows`, for a weight of the given shape."""
    if transposed_groups is None:
        return rows.reshape(*shape)
    grouped = rows.reshape(transposed_groups, shape[1], shape[0] // transposed_groups, *shape[2:])
    return grouped.transpose(1, 2).reshape(*shape)


def per_column(per_input: torch.Tensor, rows: torch.Tensor, groups: int = 1) -> torch.Tensor:
    """Spread one number per input channel over the elements of `rows` that multiply that channel."""
    by_group = per_input.reshape(groups, -1)
    taps = rows.shape[1] // by_group.shape[1]
    return by_group.repeat_interleave(taps, 1).repeat_interleave(rows.shape[0] // groups, 0)


def pack_int4(values: torch.Tensor) -> torch.Tensor:
    """Rows of -8..7 as bytes of two values plus 8, the even column in the low half."""
    shifted = torch.nn.functional.pad(values + 8, (0, values.shape[1] % 2), value=8).to(torch.uint8)
    return shifted[:, 0::2] | (shifted[:, 1::2] << 4)


def unpack_int4(packed: torch.Tensor, columns: int) -> torch.Tensor:
    """The inverse of `pack_int4`."""
    return torch.stack((packed & 15, packed >> 4), -1).flatten(1)[:, :columns].to(torch.int8) - 8
