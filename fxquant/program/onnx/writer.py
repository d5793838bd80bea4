"""Writes a program as ONNX, with the Q and DQ nodes around each step's own form."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxquant.program import shapes, sizes
from fxquant.program.formats import Constants, Quant, along
from fxquant.program.onnx.dialects import DIALECTS, Dialect
from fxquant.program.onnx.nodes import FLOAT, ExportError, Nodes
from fxquant.program.onnx.padding import padded
from fxquant.program.onnx.sizes import write_term
from fxquant.program.program import Program, Step

NO_GAIN = torch.tensor(1.0, dtype=torch.float64)

Length = int | str
"""A number, or the name of an int64 tensor that holds one."""
Amounts = Sequence[tuple[sizes.Size, sizes.Size]]
"""The padding before and after each trailing axis."""
Range = tuple[torch.Tensor, torch.Tensor]


class StepWriter:
    """Writes one program. Forms work on floats; the Q and DQ nodes around them are added here.

    Every activation's Q and DQ has one scale, as integer runtimes require, so a format's gain is a Mul.
    A form that commutes with the gain calls `absorb_gain`, and then most of those Muls cancel.
    """

    def __init__(
        self,
        builder: Nodes,
        program: Program,
        constants: Constants,
        examples: Sequence[torch.Tensor],
        conv_ranges: Mapping[str, Range] | None = None,
        unsigned_weights: bool = False,
        dialect: Dialect = DIALECTS[None],
    ) -> None:
        self.op, self.op_with_results, self.constant = builder.op, builder.op_with_results, builder.constant
        self._builder, self.dialect = builder, dialect
        self.program, self.constants = program, {name: tensor.cpu() for name, tensor in constants.items()}
        self.unsigned_weights, self.conv_ranges = unsigned_weights, conv_ranges
        """`conv_ranges` is None unless convs are to get trailing Q nodes; then it holds any measured ranges."""
        self.gain = NO_GAIN
        """The factor by which the current form's operands and result exceed the real values."""
        self._shapes = shapes.infer(program, constants, [x.shape for x in examples])
        self._dtypes = {name: x.dtype for name, x in zip(program.inputs, examples, strict=True)}
        self._stored: dict[str, str] = {}

    def write(self, inputs: Sequence[str]) -> list[str]:
        """Add every step, and return the names of the outputs."""
        self._stored = dict(zip(self.program.inputs, inputs, strict=True))
        for step in self.program.steps:
            if not step.has_hook("write_onnx"):
                raise ExportError(
                    f"{step.name}: a {type(step).__name__} step has no ONNX form. Register one with onnx_form, "
                    "or leave the layer in float."
                )
            self._builder.scope, self.gain = step.name, NO_GAIN
            for name, result in step.one_per_output(step.write_onnx(self)):
                self._stored[name] = self._store(name, result)
        return [self._stored[name] for name in self.program.outputs]

    def real(self, name: str, gain: torch.Tensor | None = None, zeros: Amounts = ()) -> str:
        """A value of the program as floats, times `gain` (by default, the current form's).

        `zeros` pads it before it is dequantized. An integer kernel can then follow, and OpenVINO, which gets
        the padding of dequantized values wrong, has none to do. A gain along a padded axis must come first.
        """
        factor = (self.gain if gain is None else gain) / self.gain_of(name)
        quant = self.program.formats.get(name)
        if (
            quant is not None
            and quant.gain is not None
            and len(zeros) >= -quant.axis
            and any(map(any, zeros))
        ):
            return self.padded(self.fenced(self.real(name, gain)), self.rank(name), zeros)
        if quant is None:
            return self.scaled(self.padded(self._stored[name], self.rank(name), zeros), factor)
        x = self.padded_integers(self._stored[name], quant, self.rank(name), zeros)
        return self.scaled(self.dequantized(x, quant), factor)

    def integers(self, name: str) -> str:
        """A value that has a format, as its Q node gives it."""
        return self._stored[name]

    def padded_integers(self, x: str, quant: Quant, rank: int, zeros: Amounts) -> str:
        if self.dialect.symmetric and any(map(any, zeros)):
            return self.op(
                "QuantizeLinear", self.padded(self.dequantized(x, quant), rank, zeros), *self.grid(quant)
            )
        return self.padded(x, rank, zeros, fill=self.grid(quant)[1])

    def dequantized(self, x: str, quant: Quant) -> str:
        return self.op("DequantizeLinear", x, *self.grid(quant))

    def grid(self, quant: Quant) -> tuple[float, torch.Tensor]:
        """The operands of a Q or a DQ node."""
        if self.dialect.symmetric:
            return float(quant.scale), torch.tensor(quant.zero_point - 128, dtype=torch.int8)
        return float(quant.scale), torch.tensor(quant.zero_point, dtype=torch.uint8)

    def scaled(self, x: str, factor: torch.Tensor) -> str:
        return x if bool(((factor - 1).abs() < 1e-7).all()) else self.op("Mul", x, factor)

    def fenced(self, x: str) -> str:
        """`x`, through a node that changes nothing and that runtimes move no scale across."""
        return self.op("Max", x, -math.inf)

    def rounded(self, x: str, quant: Quant) -> str:
        """`x` after a Q and a DQ node with the scale and zero point of `quant`."""
        return self.dequantized(self.op("QuantizeLinear", x, *self.grid(quant)), quant)

    def dynamic_grid(self, x: str, axes: Sequence[int], qmax: float) -> tuple[str, str]:
        """The scale and the zero point that spread 0..`qmax` over zero and the range along `axes`."""
        least = self.op("Min", self.op("ReduceMin", x, axes), 0.0)
        most = self.op("Max", self.op("ReduceMax", x, axes), 0.0)
        scale = self.op(
            "Max", self.op("Div", self.op("Sub", most, least), qmax), torch.finfo(torch.float32).tiny
        )
        return scale, self.op("Round", self.op("Div", self.op("Neg", least), scale))

    def absorb_gain(self, step: Step, mixed_axes: Sequence[int] | None = None) -> None:
        """Work on values times the output's gain, unless that runs along an axis that the step mixes."""
        quant, rank = self.program.formats.get(step.output), self.rank(step.output)
        mixed_axes = step.mixing.axes or () if mixed_axes is None else mixed_axes
        if quant is not None and all(axis % rank - rank != quant.axis for axis in mixed_axes):
            self.gain = self.gain_of(step.output)

    def gain_of(self, name: str) -> torch.Tensor:
        quant = self.program.formats.get(name)
        if quant is None or quant.gain is None:
            return NO_GAIN
        return along(self.constants[quant.gain].double(), -quant.axis - 1)

    def limits(self, name: str) -> Range:
        """The least and greatest numbers that a value's format holds, times the current form's gain."""
        quant = self.program.formats.get(name)
        if quant is None:
            return -torch.inf * NO_GAIN, torch.inf * NO_GAIN
        step = quant.scale * self.gain / self.gain_of(name)
        return (quant.qmin - quant.zero_point) * step, (quant.qmax - quant.zero_point) * step

    def rank(self, name: str) -> int:
        return len(self._shapes[name])

    def example_shape(self, name: str) -> sizes.Shape:
        """Only its channels are sure to be the same in every call."""
        return self._shapes[name]

    def dtype(self, name: str) -> torch.dtype:
        return self._dtypes.get(name, torch.float32)

    def length(self, size: sizes.Size) -> Length:
        return size if isinstance(size, int) else write_term(self.op, size, self._axis_length)

    def lengths(self, items: Sequence[sizes.Size | Length]) -> str:
        """An int64 vector of sizes."""
        if all(isinstance(item, int) for item in items):
            return self.constant(torch.tensor(items, dtype=torch.int64))
        parts = [item if isinstance(item, str) else self.length(item) for item in items]
        if len(parts) == 1:
            return str(parts[0])
        return self.op("Concat", *([part] if isinstance(part, int) else part for part in parts), axis=0)

    def padded(self, x: str, rank: int, pairs: Amounts, mode: str = "constant", fill: Any = None) -> str:
        amounts = [(self.length(before), self.length(after)) for before, after in pairs]
        return padded(self.op, x, rank, amounts, mode, fill)

    def float_length(self, size: sizes.Size) -> str:
        """A size as a float scalar."""
        return self.op("Cast", self.op("Squeeze", self.lengths([size])), to=FLOAT)

    def with_batch(self, name: str, spatial_rank: int, x: str, apply: Callable[[str], str]) -> str:
        """`apply(x)`, for ONNX ops that need the batch axis which the value `name` may lack."""
        if self.rank(name) > spatial_rank + 1:
            return apply(x)
        return self.op("Squeeze", apply(self.op("Unsqueeze", x, [0])), [0])

    def _axis_length(self, name: str, axis: int) -> str:
        x, rank = self._stored[name], self.rank(name)
        axis %= rank
        if self.dialect.symmetric and name in self.program.formats:
            x = self.dequantized(x, self.program.formats[name])
        convs = (step for step in self.program.steps if step.mixing.layout == "weight")
        has_rounded_convs = any(
            self.conv_ranges is not None or c.output in self.program.formats for c in convs
        )
        if rank < 3 or not (self.dialect.guards_openvino and has_rounded_convs):
            return self.op("Shape", x, start=axis, end=axis + 1)
        # OpenVINO would trace a free length back to a conv and read it there, and it rounds the result of a conv
        # with a second reader wrongly. It does not see through the padding of an empty slice.
        empty = self.op("Slice", x, [0], [0], [int(axis != 1)])
        longer = self.padded(empty, rank, [(0, int(other == axis)) for other in range(rank)])
        return self.op("Sub", self.op("Shape", longer, start=axis, end=axis + 1), [1])

    def _store(self, name: str, x: str) -> str:
        quant = self.program.formats.get(name)
        if quant is None:
            return x
        x = self.scaled(x, self.gain_of(name) / self.gain)
        if (quant.qmin, quant.qmax) != (0, 255):
            # OpenVINO folds a product or sum through a Clip into the Q node, and loses its channels.
            x = self.fenced(x) if self._builder.last_op in ("Mul", "Add") else x
            x = self.op("Clip", x, *((q - quant.zero_point) * quant.scale for q in (quant.qmin, quant.qmax)))
        return self.op("QuantizeLinear", x, *self.grid(quant))
