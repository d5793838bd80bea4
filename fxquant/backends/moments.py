"""The reductions that calibration makes of every observed tensor."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from fxquant.core.forks import no_forks
from fxquant.core.torch_private.dispatch import is_intercepted
from fxquant.program.inputs import is_in_memory

_CACHED_VALUES = 2**20


def channel_moments(blocks: torch.Tensor) -> np.ndarray:
    """From float32 (outer, channels, inner) to the minimum, maximum, sum and norm, as (4, parts, channels).

    A value that is not finite makes its norm so, and may spoil the other three.
    """
    is_plain = type(blocks) is torch.Tensor and blocks.dtype == torch.float32 and not is_intercepted()
    if is_plain and is_in_memory(blocks) and blocks.is_contiguous() and (native := _native()):
        reduced = native(blocks)
        if reduced is not None:
            return reduced
    return portable_moments(blocks)


def portable_moments(blocks: torch.Tensor) -> np.ndarray:
    outer, channels, inner = blocks.shape
    # Four reductions of a piece that stays in the cache cost little more than one.
    piece = max(_CACHED_VALUES // (channels * inner), 1) if blocks.is_cpu else outer
    return np.concatenate([*map(_reduce, blocks.split(piece))], 1)


def _reduce(blocks: torch.Tensor) -> np.ndarray:
    """torch's `aminmax` is ten times slower than `amin` and `amax`."""
    if blocks.shape[2] == 1:
        matrix = blocks.squeeze(2)
        reduced = (matrix.amin(0), matrix.amax(0), matrix.sum(0), (matrix * matrix).sum(0).sqrt())
    else:
        reduced = (blocks.amin(2), blocks.amax(2), blocks.sum(2), torch.linalg.vector_norm(blocks, dim=2))
    return torch.stack(reduced).numpy(force=True).reshape(4, -1, blocks.shape[1])


@functools.cache
def _native() -> Callable[[torch.Tensor], np.ndarray | None] | None:
    with no_forks():
        from fxquant.backends import cpu

        try:
            return None if cpu.unavailable_reason() else cpu.Moments(cpu.current_target())
        except OSError:
            return None
