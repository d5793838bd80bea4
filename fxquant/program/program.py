"""A program: what one int8 region computes, as plain data.

Values have torch's logical shapes (channels on axis 1); memory layout is a backend's own business. Every step takes
and gives values in any format, and means `quantize(f(dequantize(inputs)))`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch

from fxquant.core.errors import InputError
from fxquant.program.checks import LARGEST, Checker
from fxquant.program.formats import Constants, Quant
from fxquant.program.frame import Frame
from fxquant.program.mixing import UNKNOWN, Mixing
from fxquant.program.nan_masks import Mask, Reach
from fxquant.program.sizes import Shape, Shapes

if TYPE_CHECKING:
    from fxquant.program.onnx.writer import StepWriter

STEP_TYPES: "list[type[Step]]" = []
"""Every class that a stored program may name."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One operation, and all that it means. `name` is the user's name for the layer, for errors and reports.

    A subclass's name and fields are the file format. It needs `output_shape` and `run_portable`.
    """

    name: str
    inputs: tuple[str, ...]
    output: str

    rounds_output: ClassVar[bool] = False
    """`run_portable` gives its result in the output's format, and not as real numbers."""
    depends_on_layout: ClassVar[bool] = False
    """torch computes other numbers for a channels-last input."""

    def __init_subclass__(cls, abstract: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not abstract:
            STEP_TYPES.append(cls)

    @property
    def output_names(self) -> tuple[str, ...]:
        """A step with several outputs has fields for the others. Its hooks then return one result for each."""
        return (self.output,)

    @property
    def index_outputs(self) -> tuple[str, ...]:
        """Those of the outputs that hold int64 indices, which have no format."""
        return ()

    @property
    def input_counts(self) -> range:
        return range(1, LARGEST)

    @property
    def mixing(self) -> Mixing:
        return UNKNOWN

    def accepted_dtypes(self, position: int) -> tuple[torch.dtype, ...]:
        """What an input without a uint8 format may be."""
        return (torch.float32,)

    def check_fields(self, check: Checker) -> None:
        """Refuse fields and constants that make no sense. Generated code trusts whatever passes."""

    def output_shape(self, shapes: Shapes) -> Any:
        """From the shapes of earlier values. Lengths may be symbolic, so they are only compared and computed with."""
        raise NotImplementedError

    def check_channels(self, shape: Shape, constants: Constants) -> None:
        """Refuse an output shape that a constant does not fit."""

    def run_portable(self, frame: Frame) -> Any:
        """The output, from torch ops that change none of the inputs. It defines what other backends must give."""
        raise NotImplementedError

    def nan_mask(self, mask: Mask, reach: Reach) -> Any:
        """Where the output is NaN, if the first input is at `mask`. Without it, NaN takes the portable kernel."""
        raise NotImplementedError

    def write_onnx(self, w: "StepWriter") -> Any:
        """Add standard ONNX nodes, and return the name of the float result."""
        raise NotImplementedError

    @classmethod
    def has_hook(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Step, hook)

    def one_per_output(self, result: Any) -> list[tuple[str, Any]]:
        """What a hook returned, with the names of the outputs."""
        names = self.output_names
        return list(zip(names, result, strict=True)) if len(names) > 1 else [(names[0], result)]

    def misfit(self, cause: str) -> InputError:
        return InputError(f"{self.name}: {cause}. Pass inputs of a shape that the float model takes.")


@dataclass(frozen=True, kw_only=True)
class Unary(Step, abstract=True):
    @property
    def input_counts(self) -> range:
        return range(1, 2)

    @property
    def source(self) -> str:
        return self.inputs[0]


@dataclass(frozen=True)
class Program:
    """Steps in running order. Inputs and outputs are never uint8-formatted.

    Inputs are float32, except indices, attention masks and those read only for their shape.
    Outputs are fresh tensors, float32 but for indices. They are contiguous, or channels-last where torch's would be:
    when the first image input is, or when `channels_last` says that the float weights were.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Step, ...]
    formats: Mapping[str, Quant]
    channels_last: bool = False


Hook = TypeVar("Hook", bound=Callable[[Any, Any], Any])


def _sets_hook(hook: str, step_types: tuple[type[Step], ...], **flags: bool) -> Callable[[Hook], Hook]:
    def register(function: Hook) -> Hook:
        for cls in step_types:
            # The lambda binds as a method, which a partial or another callable object would not.
            for name, value in {hook: lambda step, given: function(step, given), **flags}.items():
                setattr(cls, name, value)
        return function

    return register


def shape_rule(*step_types: type[Step]) -> Callable[[Hook], Hook]:
    """Make `rule(step, shapes)` these steps' `output_shape`."""
    return _sets_hook("output_shape", step_types)


def portable_kernel(*step_types: type[Step], rounds: bool = False) -> Callable[[Hook], Hook]:
    """Make `kernel(step, frame)` these steps' `run_portable`. `rounds` is their `rounds_output`."""
    return _sets_hook("run_portable", step_types, rounds_output=rounds)


def onnx_form(*step_types: type[Step]) -> Callable[[Hook], Hook]:
    """Make `form(step, writer)` these steps' `write_onnx`."""
    return _sets_hook("write_onnx", step_types)
