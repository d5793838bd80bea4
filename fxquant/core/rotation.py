"""Walsh-Hadamard rotations of a linear's input, which its weight undoes.

Rounding errs in proportion to a row's largest number, be it of a token or of a weight. Mixing each channel with
`size - 1` others spreads an outlier over all of them, and so divides it by `sqrt(size)` while the rest keep their
power (Ashkboos et al., QuaRot, 2024). The channels that mix lie `channels / size` apart, so that a kernel only adds
and subtracts whole vectors. The matrix H is symmetric, and H H = `size`: the input takes H, and the weight H / `size`.
"""

from collections.abc import Sequence
from typing import Any

import torch

LARGEST = 16
"""On four pretrained encoders, 64 gave 0.4 dB more than the 4.5 dB of 16. Sixteen vectors fit a CPU's registers."""


def size_for(channels: int) -> int:
    return min(channels & -channels, LARGEST)


def fits(size: int, channels: int) -> bool:
    return 0 < size <= LARGEST and size_for(channels) % size == 0


def butterflies(parts: Sequence[Any]) -> list[Any]:
    """H times a list of tensors or generated vectors. All backends add in this order, and so get the same bits."""
    parts = list(parts)
    for bit in (1 << power for power in range(len(parts).bit_length() - 1)):
        for low in (index for index in range(len(parts)) if not index & bit):
            parts[low], parts[low + bit] = parts[low] + parts[low + bit], parts[low] - parts[low + bit]
    return parts


def matrix(size: int) -> torch.Tensor:
    return torch.stack(butterflies(torch.eye(size, dtype=torch.float32, device="cpu").unbind()))


def rotated(x: torch.Tensor, size: int) -> torch.Tensor:
    """`x` H along the last axis: an input as it is rounded, or a stored weight as the float layer has it."""
    return x if size == 1 else (matrix(size).to(x) @ x.unflatten(-1, (size, -1))).flatten(-2)


def unrotated(x: torch.Tensor, size: int) -> torch.Tensor:
    """The inverse."""
    return x if size == 1 else rotated(x, size) / size
