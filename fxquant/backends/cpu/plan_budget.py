"""One limit on the plans of all segments: a language model plans each of its blocks for every length of prompt."""

import collections
import threading
import weakref
from collections.abc import Callable, Hashable

_BYTES_KEPT = 24 << 20
_BOOKKEEPING = 2048
"""Bytes of Python objects around a plan's table."""

_lock = threading.Lock()
_plans: "collections.deque[tuple[weakref.WeakMethod[Callable[[Hashable], None]], Hashable, int]]" = (
    collections.deque()
)
_total = 0


def charge(forget: Callable[[Hashable], None], key: Hashable, size: int) -> None:
    """Counts a new plan, and calls the method `forget` of the oldest ones over the limit. Call it in `no_forks`."""
    global _total
    with _lock:
        _plans.append((weakref.WeakMethod(forget), key, size + _BOOKKEEPING))
        _total += size + _BOOKKEEPING
        while _total > _BYTES_KEPT and len(_plans) > 1:
            owner, oldest, freed = _plans.popleft()
            _total -= freed
            if method := owner():
                method(oldest)
