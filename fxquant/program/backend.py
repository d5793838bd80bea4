"""What it takes to run programs: a backend says which steps it supports, and compiles runs of them."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from fxquant.program.formats import Constants
from fxquant.program.program import Program, Step

Seconds = dict[str, float]
"""By step name."""
Repeater = Callable[[Sequence[torch.Tensor]], list[torch.Tensor] | None]
"""It takes any objects, and gives None for those that it does not know."""


class Segment(Protocol):
    """A run of steps, compiled. Any number of threads may call it at once."""

    gives_views: bool
    """Its outputs may share memory with anything."""

    def __call__(
        self, inputs: Sequence[torch.Tensor], channels_last: bool = False, seconds: Seconds | None = None
    ) -> list[torch.Tensor] | None:
        """The outputs, or None to leave this call to the next backend. Each step's time is added to `seconds`.

        A value with a format crosses between segments as uint8, or as whole numbers in float32, which can be NaN.
        An `OSError` says that the backend cannot run in this process.
        """

    def repeater(self, inputs: Sequence[torch.Tensor], channels_last: bool) -> Repeater | None:
        """After a call that it took: a quicker way to take others of the same sizes, if it has one."""

    def kernels(self) -> dict[str, str]:
        """For each step name, what reports call its kernel."""


class Backend(Protocol):
    """A module of `fxquant.backends`."""

    def unavailable_reason(self) -> str | None:
        """Why it cannot run in this process, or None if it can."""

    def supports(self, step: Step, program: Program, constants: Constants) -> bool: ...

    def compile_segment(self, program: Program, constants: Constants) -> Segment:
        """For steps that it supports. The inputs and outputs of `program` may have formats."""
