"""Interleaved timing, so that a change in the machine's speed falls on every engine alike."""

import statistics
import time
from collections.abc import Callable, Mapping

PAUSE = 0.06
"""Seconds before each turn, in which the last engine's threads stop spinning."""
TURN = 0.06
LONG_CALL = 0.15
"""A call this long is not preceded by one that warms the caches."""


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interleaved(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Seconds per call: the median over rounds of the median within each turn."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    names = list(calls)
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(PAUSE)
            warm_up = seconds(calls[name])
            times = [warm_up] if warm_up > LONG_CALL else []
            while sum(times) < TURN:
                times.append(seconds(calls[name]))
            turns[name].append(statistics.median(times))
    return {name: statistics.median(times) for name, times in turns.items()}
