"""Which axes a step mixes. Passes decide from this alone what may move through a step."""

from typing import Literal, NamedTuple


class Mixing(NamedTuple):
    """An axis is mixed unless each place along it is computed in the same way, from that place of the inputs."""

    axes: tuple[int, ...] | None
    """Of the output, numbered as in torch. None is for a step whose output has other axes, or mixes them all."""
    slides: bool = False
    """The axes are the last ones, and the step moves a window along them, pads them or resizes them."""
    layout: Literal["input", "weight", "contiguous"] = "input"
    """What decides whether torch gives the result channels-last."""

    def leaves_alone(self, axis: int, rank: int) -> bool:
        return self.axes is not None and all((axis - mixed) % rank for mixed in self.axes)

    def keeps_channels(self, axis: int) -> bool:
        """Whether the channels on `axis`, counted from the end, pass through at any rank and with any window."""
        return self.axes == () or (self.slides and axis < -len(self.axes or ()))


ELEMENTWISE = Mixing(())
UNKNOWN = Mixing(None, layout="contiguous")


def sliding(rank: int) -> Mixing:
    return Mixing(tuple(range(-rank, 0)), slides=True)


def by_rows(axis: int) -> Mixing:
    """For a step that reads all of one axis at once, for which torch makes its input contiguous."""
    return Mixing((axis,), layout="contiguous")
