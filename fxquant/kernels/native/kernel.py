"""The base of step kernels, and what the kernels of one segment share."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import torch

from fxquant.kernels.coefficients import rounding_of, step_of
from fxquant.kernels.native.codegen.jit import Generator, Routine, compile_routine
from fxquant.kernels.native.memory import ABSOLUTE, SLACK, Address
from fxquant.kernels.native.pages import Slabs
from fxquant.kernels.native.targets import Target
from fxquant.kernels.program import Constants, Program, Step

if TYPE_CHECKING:
    from fxquant.kernels.native.plan import Plan

S = TypeVar("S", bound=Step)
K = TypeVar("K", bound="type[StepKernel[Any]]")


class UnsupportedCall(Exception):
    """Raised while planning: these shapes are left to the portable backend."""


def address_of(kept: torch.Tensor) -> Address:
    return Address(ABSOLUTE, kept.data_ptr())


class Resources:
    """The code and the packed constants of a segment, which live as long as it does."""

    def __init__(self, program: Program, constants: Constants, target: Target) -> None:
        self.program, self.constants, self.target = program, constants, target
        self._routines: dict[Hashable, Routine] = {}
        self._formats: dict[Hashable, dict[str, Any]] = {}
        self._slabs = Slabs()
        self._kept: list[torch.Tensor] = []

    def routine(self, generator: Generator, *options: Hashable) -> Routine:
        routine = self._routines.get((generator, options))
        if routine is None:
            routine = self._routines[generator, options] = compile_routine(self.target, generator, options)
        return routine

    def constant(self, tensor: torch.Tensor) -> Address:
        """The address of a contiguous copy of `tensor`, aligned and followed by `SLACK` zeros."""
        return address_of(self.reserve(tensor.shape, tensor.dtype).copy_(tensor.detach()))

    def reserve(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Zeros with `SLACK`, for the caller to fill. That saves large weights a temporary copy."""
        size = math.prod(shape) * dtype.itemsize
        self._kept.append(self._slabs.take(size + SLACK))
        return self._kept[-1][:size].view(dtype).view(tuple(shape))

    def borrow(self, tensor: torch.Tensor) -> Address:
        """The address of `tensor` itself, made contiguous: no copy, but no slack either."""
        self._kept.append(tensor.detach().contiguous())
        return address_of(self._kept[-1])

    def format_arguments(self, role: str, name: str) -> dict[str, Any]:
        """What `formats.Stored` reads when the value `name` is the argument `role`."""
        quant = self.program.formats.get(name)
        if quant is None:
            return {}
        if (role, quant) not in self._formats:
            rounding = rounding_of(quant, self.constants)
            factors: dict[str, Any] = {"factor": rounding.inverse, "step": step_of(quant, self.constants)}
            self._formats[role, quant] = {
                f"{role}_zero": quant.zero_point,
                f"{role}_low": rounding.low,
                f"{role}_high": rounding.high,
                **{
                    f"{role}_{kind}": factor.item() if quant.gain is None else self.constant(factor)
                    for kind, factor in factors.items()
                },
            }
        return self._formats[role, quant]


class StepKernel(Generic[S]):
    """Plans one step. It is made at the first call, and `plan` runs once for each new input size."""

    name = ""
    """For reports."""
    keeps_layout: ClassVar[bool] = False
    """Whether the inputs are best laid out as the output's readers want it."""

    def __init__(self, step: S, resources: Resources) -> None:
        self.step, self.resources = step, resources

    @classmethod
    def supports(cls, step: S, program: Program, constants: Constants) -> bool:
        return True

    def channel_axis(self) -> int | None:
        """The axis, counted from the end, that the inputs should have innermost; None for any."""
        return None

    def input_dtypes(self, position: int) -> tuple[torch.dtype, ...]:
        """What an input without a uint8 format may be."""
        return (torch.float32,)

    def plan(self, plan: "Plan") -> None:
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
