"""The values of one call, and the registry of the functions that compute them."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fxquant.program import coefficients, formulas
from fxquant.program.program import Constants, Quant, Step
from fxquant.program.sizes import Shape


class TensorMath:
    """`formulas.Math` for tensors. Every operation passes a NaN on."""

    minimum = staticmethod(torch.clamp_max)
    maximum = staticmethod(torch.clamp_min)
    absolute = staticmethod(torch.abs)
    divide = staticmethod(torch.div)
    round = staticmethod(torch.round)

    def constant(self, number: float, like: torch.Tensor) -> torch.Tensor:
        return torch.full_like(like, number)

    def power_of_two(self, exponent: torch.Tensor) -> torch.Tensor:
        return ((exponent.to(torch.int32) + 127) << 23).view(torch.float32)


MATH: Any = TensorMath()


@dataclass
class Frame:
    """What a portable kernel reads: earlier values by name, every value's shape, and the constants."""

    formats: Mapping[str, Quant]
    constants: Constants
    shapes: Mapping[str, Shape]
    stored: dict[str, torch.Tensor]
    device: torch.device
    channels_last: Container[str] = ()
    """The values that the float model would hold channels-last."""

    def real(self, name: str) -> torch.Tensor:
        """A value as the float32 numbers that it stands for."""
        quant = self.formats.get(name)
        if quant is None:
            return self.stored[name]
        step = coefficients.step_of(quant, self.constants)
        return formulas.dequantize(self.stored[name], float(quant.zero_point), step)

    def in_format(self, name: str, real: torch.Tensor) -> torch.Tensor:
        """`real` as the value `name` is stored."""
        quant = self.formats.get(name)
        if quant is None:
            return real
        rounding = coefficients.rounding_of(quant, self.constants)
        return formulas.to_steps(MATH, real, rounding).round() + rounding.zero_point

    def run(self, step: Step) -> None:
        shape = self.shapes[step.output]
        if 0 in shape:
            self.stored[step.output] = torch.empty(shape, dtype=torch.float32, device=self.device)
        else:
            self.stored[step.output] = KERNELS[type(step)](step, self)


Kernel = Callable[[Any, Frame], torch.Tensor]
AnyKernel = TypeVar("AnyKernel", bound=Kernel)

KERNELS: dict[type[Step], Kernel] = {}


def portable_kernel(*step_types: type[Step], rounds: bool = False) -> Callable[[AnyKernel], AnyKernel]:
    """Register `kernel(step, frame)`, which returns a step's output and changes none of its inputs.

    The output is real numbers, unless `rounds` says that the kernel has put it in its format already.
    """

    def register(kernel: AnyKernel) -> AnyKernel:
        def rounded(step: Step, frame: Frame) -> torch.Tensor:
            return frame.in_format(step.output, kernel(step, frame))

        KERNELS.update(dict.fromkeys(step_types, kernel if rounds else rounded))
        return kernel

    return register
