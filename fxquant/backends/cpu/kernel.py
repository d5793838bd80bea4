"""The base of step kernels, and their registry."""

import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.program.formats import Constants
from fxquant.program.program import Program, Step
from fxquant.program.sizes import Shapes

FLOAT_WORK = 16
"""Loading a number, a few float operations and a store take about as long as this many multiply-adds of bytes."""

S = TypeVar("S", bound=Step)
K = TypeVar("K", bound="type[StepKernel[Any]]")


class StepKernel(Generic[S]):
    """Plans one step. It is made at the first call, and `plan` runs once for each new input size."""

    name = ""
    """For reports."""
    keeps_layout: ClassVar[bool] = False
    """Whether the inputs are best laid out as the output's readers want it."""

    def __init__(self, step: S, resources: Resources) -> None:
        self.step, self.resources = step, resources

    @property
    def step_names(self) -> list[str]:
        """Of the stored program's steps that it computes."""
        return [self.step.name]

    @classmethod
    def supports(cls, step: S, program: Program, constants: Constants) -> bool:
        return True

    @classmethod
    def gives_up_on_nan(cls, step: S) -> bool:
        """Whether it leaves the call to the portable backend on meeting a NaN, even between float values."""
        return False

    def channel_axis(self) -> int | None:
        """The axis, counted from the end, that the inputs should have innermost; None for any."""
        return None

    def growing_axes(self) -> dict[int, int]:
        """By the positions of inputs, an axis whose length the kernel reads in each call; see `growing.py`."""
        return {}

    def work(self, shapes: Shapes) -> int:
        """Its time, in multiply-adds of bytes. Too high a guess costs little: it wakes threads for a tiny call."""
        operands = [shapes[name] for name in (*self.step.inputs, self.step.output)]
        terms = 1 if self.step.mixing.axes == () else max(itertools.chain([1], *operands))
        return FLOAT_WORK * terms * max(map(math.prod, operands))

    def plan(self, plan: LaunchPlan) -> None:
        raise NotImplementedError


_KERNELS: dict[type[Step], list[type[StepKernel[Any]]]] = {}


def implements(*kinds: type[Step]) -> Callable[[K], K]:
    """Registers a kernel. Of those that support a step, the last registered is used."""

    def register(kernel: K) -> K:
        for kind in kinds:
            _KERNELS.setdefault(kind, []).insert(0, kernel)
        return kernel

    return register


def kernel_for(step: Step, program: Program, constants: Constants) -> type[StepKernel[Any]] | None:
    candidates = _KERNELS.get(type(step), ())
    return next((kernel for kernel in candidates if kernel.supports(step, program, constants)), None)
