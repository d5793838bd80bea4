"""Finds few and cheap layers to take out of static int8, with few evaluations."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

Changes = dict[str, Literal["dynamic", "int16", "float"]]


@dataclass(frozen=True)
class Suspect:
    """A layer, by the name that config rules use."""

    name: str
    error: float
    """The share of the output's power that quantizing this layer alone turns into noise."""
    macs: int
    is_static: bool
    can_widen: bool = False
    """Whether it is a conv or a linear that reads 8 bits, and so could read 16."""

    @property
    def milder_modes(self) -> list[Literal["dynamic", "int16"]]:
        """What to try before float, fastest first."""
        modes: list[Literal["dynamic", "int16"]] = ["dynamic"] if self.is_static else []
        return [*modes, "int16"] if self.can_widen else modes


def by_promise(suspects: Sequence[Suspect]) -> list[Suspect]:
    """Most error for the price first. Any change has a price, and more so in a layer that does much work."""
    usual = sum(suspect.macs for suspect in suspects) / max(len(suspects), 1) + 1
    return sorted(suspects, key=lambda suspect: -suspect.error / (usual + suspect.macs))


def fewest_changes(ranked: Sequence[Suspect], is_enough: Callable[[Changes], bool]) -> Changes | None:
    """Changes that are enough, none of which can be left out or made milder. None if not even all are."""

    def first(count: int) -> Changes:
        return {suspect.name: "float" for suspect in ranked[:count]}

    too_few, count = 0, min(1, len(ranked))
    while not is_enough(first(count)):
        if count == len(ranked):
            return None
        too_few, count = count, min(2 * count, len(ranked))
    count = bisect.bisect_left(range(count), True, too_few + 1, key=lambda n: is_enough(first(n)))
    changes = first(count)

    def undo(names: list[str]) -> None:
        """The ranking is only a guide: the user's metric may not mind these layers at all."""
        if is_enough({name: mode for name, mode in changes.items() if name not in names}):
            for name in names:
                del changes[name]
        elif len(names) > 1:
            undo(names[: len(names) // 2])
            undo(names[len(names) // 2 :])

    dearest_first = sorted(ranked[:count], key=lambda suspect: -suspect.macs)
    undo([suspect.name for suspect in dearest_first])
    for suspect in dearest_first:
        for mode in suspect.milder_modes if suspect.name in changes else ():
            if is_enough(changes | {suspect.name: mode}):
                changes[suspect.name] = mode
                break
    return changes
