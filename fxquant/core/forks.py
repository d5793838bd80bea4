"""Keeps a fork out of the middle of another thread's work.

A child has only the thread that forked. Whatever lock another thread held at that moment stays held for ever,
be it ours, llvmlite's or that of a module being imported, and what the lock guarded stays half made. So each
thread has a lock of its own, which it takes before any of those, and a fork first takes every thread's. Threads
never wait here for one another, only for a fork.
"""

import os
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack

Lock = AbstractContextManager[object]

_gate = threading.RLock()
"""Held during a fork, so that no thread's lock is added behind its back."""
_thread_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()
_inner_locks: list[Lock] = []


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.lock, self.held_for_fork = threading.RLock(), ExitStack()
        with _gate:
            _thread_locks.add(self.lock)


_this_thread = _ThisThread()


def no_forks() -> Lock:
    """A context in which other threads' forks wait. Enter it before taking any other lock."""
    return _this_thread.lock


def hold_during_forks(lock: Lock) -> None:
    """For another library's lock, which is taken outside `no_forks` too. Its holders take no other."""
    _inner_locks.append(lock)


def _before_fork() -> None:
    held = _this_thread.held_for_fork
    held.enter_context(_gate)
    for lock in list(_thread_locks):
        held.enter_context(lock)
    for lock in _inner_locks:
        held.enter_context(lock)


def _after_fork() -> None:
    _this_thread.held_for_fork.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
