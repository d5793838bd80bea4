"""Memory straight from the operating system, so that it goes back there, and in huge pages where it pays."""

import contextlib
import mmap

import torch

from fxquant.backends.cpu.memory import LINE, round_up

_HUGE_PAGE = 2 << 20
_SMALLEST_SLAB, _LARGEST_SLAB = 64 << 10, 32 << 20


def allocate(size: int) -> torch.Tensor:
    """At least `size` zero bytes. Pages cost nothing until they are touched."""
    huge = size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    options = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        mapping = mmap.mmap(-1, round_up(size, _HUGE_PAGE) + _HUGE_PAGE if huge else size, **options)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"Cannot allocate {size} bytes for native kernels.") from error
    with torch.inference_mode(False):  # Or it could be written to in that mode only.
        memory = torch.frombuffer(mapping, dtype=torch.uint8)
    if not huge:
        return memory
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memory[-memory.data_ptr() % _HUGE_PAGE :]


class Slabs:
    """Hands out pieces one after another, so that each layer's weights follow the last one's."""

    def __init__(self) -> None:
        self._rest: torch.Tensor | None = None
        self._total = 0

    def take(self, size: int) -> torch.Tensor:
        size = round_up(size, LINE)
        if self._rest is None or len(self._rest) < size:
            self._rest = allocate(max(size, min(max(2 * self._total, _SMALLEST_SLAB), _LARGEST_SLAB)))
        piece, self._rest = self._rest[:size], self._rest[size:]
        self._total += size
        return piece
