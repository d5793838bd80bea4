"""The working memory of calls. All segments and threads draw on one pool, which goes with the last segment.

Fresh pages are slow, so a call leaves its block for the next one. Three rules keep that from adding up. While
any call is running, a block of up to `_KEPT` bytes is kept whatever else is, since the threads of a busy server
are about to need theirs again. When the last call ends, `_KEPT` bytes stay in all. And a block that no call has
needed for `_STALE_SECONDS` goes at the next call; mapping it again takes a few percent of that time.

Nothing here belongs to a thread: one that C code started gets a new Python state for every callback.
Nor is there a lock for a fork or an interrupt to leave held. Each step is one atomic operation on a deque.
"""

import collections
import contextlib
import time
import weakref

from fxquant.backends.cpu.pages import allocate

_KEPT = 256 << 20
_STALE_SECONDS = 2.0
_SMALL = 1 << 20
"""Not worth giving back."""


class Block:
    def __init__(self, size: int) -> None:
        # With room to grow, which costs nothing until it is touched.
        self.capacity = size if size > _KEPT else min(2 * size, _KEPT)
        self._memory = allocate(self.capacity)
        self.address = self._memory.data_ptr()
        self.touched = size
        self.last_needed = time.monotonic()
        """When a call that used a good part of it last ended."""


class ScratchPool:
    _shared: "weakref.ref[ScratchPool] | None" = None

    def __init__(self) -> None:
        self._idle: collections.deque[Block] = collections.deque()
        """The one that was used last, and may still be in the cache, is on the right."""
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        """Idle or in use."""

    @staticmethod
    def shared() -> "ScratchPool":
        pool = (ScratchPool._shared and ScratchPool._shared()) or ScratchPool()
        ScratchPool._shared = weakref.ref(pool)
        return pool

    def take(self, size: int) -> Block:
        """A block that is never given back, as after an exception, is simply freed."""
        try:
            block = self._idle.pop()
        except IndexError:
            block = None
        if block is None or block.capacity < size:
            del block  # So that the two are never held at once.
            block = Block(size)
            self._blocks.add(block)
        return block

    def give_back(self, block: Block, size: int) -> None:
        now, idle = time.monotonic(), self._idle
        if size > block.touched:
            block.touched = size
        if 4 * size + _SMALL >= block.touched:
            block.last_needed = now
        if block.touched <= _KEPT and now - block.last_needed <= _STALE_SECONDS:
            idle.append(block)
        else:
            self._blocks.discard(block)
        if len(idle) > 1:
            self._trim(now)

    def _trim(self, now: float) -> None:
        idle = self._idle
        with contextlib.suppress(IndexError):  # Other threads have taken the rest.
            while now - idle[0].last_needed > _STALE_SECONDS or (
                len(idle) >= len(self._blocks) and sum(block.touched for block in idle.copy()) > _KEPT
            ):
                self._blocks.discard(idle.popleft())
