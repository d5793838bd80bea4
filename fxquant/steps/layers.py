"""What convs, transposed convs and linears have in common, and linears themselves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

from fxquant.core import rotation
from fxquant.core.layouts import from_rows
from fxquant.core.qparams import BYTE_MAX, WORD_MAX, ActivationQParams
from fxquant.program import formulas
from fxquant.program.checks import FLOAT32, Checker
from fxquant.program.formats import Constants, Quant, along, exact_scale, rounding_of
from fxquant.program.formulas import Activation, Epilogue, Rounding
from fxquant.program.frame import MATH, Frame
from fxquant.program.mixing import by_rows
from fxquant.program.nan_masks import Mask, Reach, any_along
from fxquant.program.onnx.activations import activated, commutes_with_gain
from fxquant.program.onnx.dynamic_grids import FEWEST_LEVELS, rounded_by_rows, share_below_zero
from fxquant.program.onnx.nodes import FLOAT
from fxquant.program.onnx.writer import NO_GAIN, Amounts, StepWriter
from fxquant.program.program import Step
from fxquant.program.shapes import broadcast, expect_channels
from fxquant.program.sizes import Shape, Shapes
from fxquant.steps.weights import Rows, Weight

__all__ = ["Layer", "Linear"]


@dataclass(frozen=True, kw_only=True)
class Layer(Step, abstract=True):
    """`activation(layer(inputs[0]) + bias + inputs[1])`; the residual `inputs[1]` is optional.

    "static": `inputs[0]` is uint8. Its gain, if any, is already divided out of the weight.
    "dynamic": `inputs[0]` times `input_gain` is rounded to 0..`input_qmax` over the range of its finite values
    and zero: a range per row for a linear, per sample for a conv. The gain is divided out likewise.
    "static16": like "dynamic", but the layer rounds to `input_grid`. No value of a program is stored in 16 bits.
    "float": the input is not rounded; the weight is dequantized, or is float.
    """

    mode: Literal["static", "dynamic", "static16", "float"]
    weight: Weight
    bias: str | None = None
    activation: Activation | None = None
    input_gain: str | None = None
    input_qmax: int = 255
    input_grid: ActivationQParams | None = None
    input_rotation: int = 1
    """The size of a dynamic linear's rotation, which comes between its gain and its rounding; see `core.rotation`."""

    input_counts = range(1, 3)
    rounds_output = True

    @property
    def rank(self) -> int:
        """How many axes follow the channel axis of the input and the output."""
        return len(self.weight.shape) - 2

    @property
    def channels(self) -> tuple[int, int]:
        """Of the input and of the output."""
        return self.weight.shape[1], self.weight.shape[0]

    @property
    def rounds_input(self) -> bool:
        return self.mode in ("dynamic", "static16")

    @property
    def is_wide(self) -> bool:
        """Whether it rounds its input to more than 8 bits."""
        return self.mode == "static16" or (self.mode == "dynamic" and self.input_qmax > BYTE_MAX)

    @property
    def has_byte_products(self) -> bool:
        """Whether it multiplies 8-bit inputs by symmetric weights, which is what other runtimes are fast at."""
        return self.mode != "float" and not self.is_wide and self.weight.zero_point is None

    @property
    def transposed_groups(self) -> int | None:
        return None

    def margins(self, shapes: Shapes) -> list[tuple[int, int]]:
        """The zeros that the input gets before and after each spatial axis; a negative amount crops."""
        return []

    def macs(self, shapes: Shapes) -> int:
        return math.prod(shapes[self.output]) * math.prod(self.weight.shape[1:])

    def rows(self, constants: Constants) -> Rows:
        return self.weight.rows(constants, self.transposed_groups)

    def check_fields(self, check: Checker) -> None:
        """A subclass first checks the weight's rank and its own fields, which `channels` relies on."""
        weight, (inputs, outputs) = self.weight, self.channels
        weight.check(check, outputs, whole_zero_points=self.mode != "float" or self.rank > 0)
        if self.mode != "float":
            plain = weight.scale is not None and weight.bits == 8 and weight.group_size is None
            check.require(plain, f"a {self.mode} layer needs int8 weights with one scale per channel")
        check.require(self.mode != "static" or self.inputs[0] in check.formats, "its input has no format")
        check.lengths("input limit", (self.input_qmax, WORD_MAX + 1 - self.input_qmax), 2, 1)
        check.require((self.mode == "static16") == bool(self.input_grid), "its mode and its grid disagree")
        if grid := self.input_grid:
            check.require(FLOAT32.tiny <= grid.scale <= FLOAT32.max, f"its input's scale is {grid.scale}")
            check.require(0 <= grid.qmin <= grid.zero_point <= grid.qmax <= WORD_MAX, f"its grid is {grid}")
        if self.input_rotation != 1:
            is_apt = self.mode == "dynamic" and not self.rank and rotation.fits(self.input_rotation, inputs)
            check.require(is_apt, f"it cannot have a rotation of size {self.input_rotation}")
        if self.bias is not None:
            check.constant(self.bias, (outputs,))
        if self.input_gain is not None:
            check.require(self.rounds_input, "it has an input gain, and does not round its input")
            check.bounded(self.input_gain, (inputs,), FLOAT32.tiny, FLOAT32.max)

    def sums_shape(self, shapes: Shapes) -> Shape:
        """The output's shape before a residual broadcasts it."""
        raise NotImplementedError

    def output_shape(self, shapes: Shapes) -> Shape:
        shape = self.sums_shape(shapes)
        return broadcast(self, shape, shapes[self.inputs[1]]) if len(self.inputs) > 1 else shape

    def epilogue(self, formats: Mapping[str, Quant], constants: Constants) -> Epilogue:
        """With as much as possible folded into the multiplier and the offset.

        In "float" mode the sums are taken to be of the dequantized weight.
        """
        one = torch.ones((), dtype=torch.float64, device="cpu")
        multiplier, offset = one, 0 * one
        if self.mode != "float" and self.weight.scale is not None:
            multiplier = along(constants[self.weight.scale].double(), self.rank)
        if self.mode == "static":
            multiplier = multiplier * formats[self.inputs[0]].scale
        if self.bias is not None:
            offset = along(constants[self.bias].double(), self.rank)

        residual = None if len(self.inputs) == 1 else one
        if residual is not None and (stored := formats.get(self.inputs[1])) is not None:
            residual = exact_scale(stored, constants)
            offset = offset - residual * stored.zero_point

        activation, output = self.activation, formats.get(self.output)
        rounding = None if output is None else rounding_of(output, constants)
        if output is not None and _commutes_with_scaling(activation, output):
            scale = exact_scale(output, constants)
            multiplier, offset = multiplier / scale, offset / scale
            residual = None if residual is None else residual / scale
            if activation is None or activation.kind == "clamp":
                offset = offset + output.zero_point
                activation, rounding = None, Rounding(None, *_limits(activation, output), 0)
            elif rounding is not None:
                rounding = Rounding(None, rounding.low, rounding.high, rounding.zero_point)
        residual = None if residual is None else residual.float()
        return Epilogue(multiplier.float(), offset.float(), residual, activation, rounding)

    def run_portable(self, frame: Frame) -> torch.Tensor:
        """Integer sums are taken in float64, which holds them exactly."""
        source, rows, input_scale = self.inputs[0], self.rows(frame.constants), None
        if self.mode == "float":
            x, weight = frame.real(source), rows.floats()
        else:
            if self.mode == "static":
                x = frame.stored[source] - frame.formats[source].zero_point
            else:
                x, input_scale = self._round_input(frame)
            x, weight = x.double(), rows.values.double() - rows.zero_point[:, None]
        sums = self._sums(x, from_rows(weight, self.weight.shape, self.transposed_groups), frame.shapes)
        # Rounding undoes the error of any transform-based algorithm that a device may pick.
        sums = sums if self.mode == "float" else sums.round().float()
        epilogue = self.epilogue(frame.formats, frame.constants)
        residual = frame.stored[self.inputs[1]] if len(self.inputs) > 1 else None
        y = formulas.apply_epilogue(MATH, sums, epilogue, residual, input_scale)
        return y if epilogue.rounding is None else y.round() + epilogue.rounding.zero_point

    def _sums(self, x: torch.Tensor, weight: torch.Tensor, shapes: Shapes) -> torch.Tensor:
        raise NotImplementedError

    def _round_input(self, frame: Frame) -> tuple[torch.Tensor, torch.Tensor]:
        """The input's integers less their zero point, and the scale of each row or sample."""
        x = frame.real(self.inputs[0])
        if self.input_gain is not None:
            x = x * along(frame.constants[self.input_gain], self.rank)
        if grid := self.input_grid:
            scale = x.new_tensor(grid.scale)
            low, high = grid.qmin - grid.zero_point, grid.qmax - grid.zero_point
            return (x * (1 / grid.scale)).round().clamp(low, high), scale
        if self.input_rotation > 1:
            x = torch.cat(rotation.butterflies(x.chunk(self.input_rotation, -1)), -1)
        axes, finite = tuple(range(-self.rank - 1, 0)), x.nan_to_num(0, 0, 0)
        least, most = finite.amin(axes, keepdim=True), finite.amax(axes, keepdim=True)
        scale, inverse, zero_point = formulas.dynamic_grid(MATH, least, most, self.input_qmax)
        return formulas.dynamic_quantize(MATH, x, inverse, zero_point, self.input_qmax) - zero_point, scale

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        """A subclass passes the mask of its sums."""
        return mask | reach.of(self.inputs[1]) if len(self.inputs) > 1 else mask

    def write_onnx(self, w: StepWriter) -> str:
        """A gain on the output goes into the weight's scales and the bias."""
        channels = self.channels[1]
        is_per_channel = w.gain_of(self.output).shape == (channels, *[1] * self.rank)
        if is_per_channel and commutes_with_gain(self.activation):
            w.absorb_gain(self, mixed_axes=())
        gain = w.gain.flatten().expand(channels)
        bias = None if self.bias is None else w.constants[self.bias] * gain
        rows, source = self.rows(w.constants).filled_up().times(gain), self.inputs[0]
        if self.is_wide:
            y = self._write_sums(w, self._write_wide_input(w, rows), rows)
        elif self.mode == "dynamic":
            y = self._write_dynamic(w, rows)
        elif self.mode == "static" and self._is_product(w):
            y = self._write_product(w, w.integers(source), w.program.formats[source], rows)
        else:
            # A static input's gain is divided out of the weight.
            input_gain = w.gain_of(source) if self.mode == "static" else NO_GAIN
            x = w.real(source, input_gain, self._onnx_zeros(rows))
            whole_bias = None
            if self.mode == "static" and bias is not None and self._takes_bias(w):
                rows, whole_bias, bias = *self._write_whole_bias(w, rows, bias), None
            y = self._write_sums(w, x, rows, whole_bias)
        y = self._write_rounded(w, y if bias is None else w.op("Add", y, along(bias, self.rank)))
        if len(self.inputs) > 1:
            residual = w.real(self.inputs[1])
            if self.rank and w.example_shape(self.inputs[1]) != w.example_shape(self.output):
                # OpenVINO fails on, or misreads, a residual that it fuses into a conv and must broadcast.
                y, residual = w.fenced(y), w.fenced(residual)
            y = w.op("Add", y, residual)
        return self._write_activated(w, y)

    def _write_whole_bias(self, w: StepWriter, rows: Rows, bias: torch.Tensor) -> tuple[Rows, str]:
        if w.dialect.symmetric:
            return rows, w.constant(bias)
        input_scale = w.program.formats[self.inputs[0]].scale
        rows = rows.with_room_for(bias / input_scale)
        assert rows.scale is not None
        scale = (rows.scale * input_scale).clamp(min=FLOAT32.tiny)
        whole = (bias / scale).round().clamp(-(2.0**30) * 1.5, 2.0**30 * 1.5).to(torch.int32)
        return rows, w.op("DequantizeLinear", whole, scale, axis=0)

    def _write_gained_input(self, w: StepWriter) -> str:
        gain = NO_GAIN if self.input_gain is None else along(w.constants[self.input_gain], self.rank)
        x, size = w.real(self.inputs[0], gain), self.input_rotation
        if size == 1:
            return x
        blocks = w.op("Reshape", x, [-1, size, self.channels[0] // size])
        return w.op("Reshape", w.op("MatMul", rotation.matrix(size), blocks), w.op("Shape", x), allowzero=1)

    def _write_own_grid(self, w: StepWriter, x: str) -> tuple[str, str]:
        rank = w.rank(self.inputs[0])
        return w.dynamic_grid(x, list(range(rank - self.rank - 1, rank)), float(self.input_qmax))

    def _write_wide_input(self, w: StepWriter, rows: Rows) -> str:
        """The rounded input as floats, with its `_onnx_zeros`. A fixed grid is a Q and a DQ node of uint16."""
        x, rank, zeros = self._write_gained_input(w), w.rank(self.inputs[0]), self._onnx_zeros(rows)
        if grid := self.input_grid:
            if (grid.qmin, grid.qmax) != (0, WORD_MAX):
                limits = ((q - grid.zero_point) * grid.scale for q in (grid.qmin, grid.qmax))
                x = w.op("Clip", w.fenced(x), *limits)
            operands = float(grid.scale), torch.tensor(grid.zero_point, dtype=torch.uint16)
            levels = w.op("QuantizeLinear", w.padded(x, rank, zeros), *operands)
            x = w.op("DequantizeLinear", levels, *operands)
            # ONNX Runtime would round a linear's float weight anew, with one scale, between a DQ and a Q node.
            return x if self.rank else w.fenced(x)
        scale, zero_point = self._write_own_grid(w, x)
        most = w.op("Sub", float(self.input_qmax), zero_point)
        x = w.op("Mul", w.op("Min", w.op("Round", w.op("Div", x, scale)), most), scale)
        # OpenVINO would take the Mul for a dequantization, which its transposed conv then gets wrong.
        return w.padded(w.fenced(x), rank, zeros)

    def _write_dynamic(self, w: StepWriter, rows: Rows) -> str:
        """Each row is divided by its own scale, so that the Q node's is 1 and an integer kernel can follow."""
        source, qmax = self.inputs[0], float(self.input_qmax)
        x, rank = self._write_gained_input(w), w.rank(source)
        # A head has so few rows that their own zero points cost no time.
        if w.dialect.symmetric or (w.dialect.tuned and rank > 2 and qmax >= FEWEST_LEVELS):
            axes = list(range(rank - self.rank - 1, rank))
            share = share_below_zero(w, source) if self.input_rotation == 1 else 0.5
            integers, grid, scale = rounded_by_rows(w, x, axes, self.input_qmax, share)
            return w.op("Mul", self._write_product(w, integers, grid, rows), scale)
        scale, zero_point = self._write_own_grid(w, x)
        shifted = w.op("Add", w.op("Div", x, scale), zero_point)
        whole = w.rounded(shifted if qmax == 255 else w.op("Min", shifted, qmax), Quant(1.0, 0))
        return w.op("Mul", self._write_centred_sums(w, whole, zero_point, rows), scale)

    def _is_product(self, w: StepWriter) -> bool:
        """Whether a static layer is to be written by `_write_product`."""
        return False

    def _write_product(self, w: StepWriter, integers: str, grid: Quant, rows: Rows) -> str:
        """The sums of a Q node's result, without the bias, and with no Q node after them."""
        padded = w.padded_integers(integers, grid, w.rank(self.inputs[0]), self._onnx_zeros(rows))
        return self._write_sums(w, w.dequantized(padded, grid), rows)

    def _is_unsigned(self, w: StepWriter) -> bool:
        """Whether the weight is written as uint8, which no runtime's products saturate on."""
        return w.unsigned_weights or (w.dialect.tuned and not self.has_byte_products)

    def _onnx_zeros(self, rows: Rows) -> Amounts:
        """What the input needs before the ONNX op: zeros for the weight's filler, or padding that is no attribute."""
        return ()

    def _takes_bias(self, w: StepWriter) -> bool:
        """Whether the ONNX op has an operand for it."""
        return True

    def _write_sums(self, w: StepWriter, x: str, rows: Rows, bias: str | None = None) -> str:
        """`x` has had its `_onnx_zeros`."""
        raise NotImplementedError

    def _write_centred_sums(self, w: StepWriter, whole: str, zero_point: str, rows: Rows) -> str:
        """The sums of `whole - zero_point`."""
        raise NotImplementedError

    def _write_activated(self, w: StepWriter, y: str) -> str:
        return activated(w, self, y, self.activation)

    def _write_rounded(self, w: StepWriter, sums: str) -> str:
        """The sums as the residual and the activation get them."""
        return sums


@dataclass(frozen=True, kw_only=True)
class Linear(Layer):
    mixing = by_rows(-1)

    def check_fields(self, check: Checker) -> None:
        check.require(self.rank == 0, "its weight's rank is wrong")
        check.lengths("weight shape", self.weight.shape, 2, 1)
        super().check_fields(check)

    def sums_shape(self, shapes: Shapes) -> Shape:
        expect_channels(self, shapes[self.inputs[0]], -1, self.weight.shape[1])
        return (*shapes[self.inputs[0]][:-1], self.weight.shape[0])

    def _sums(self, x: torch.Tensor, weight: torch.Tensor, shapes: Shapes) -> torch.Tensor:
        return F.linear(x, weight)

    def nan_mask(self, mask: Mask, reach: Reach) -> Mask:
        return super().nan_mask(any_along(mask, -1), reach)

    def write_onnx(self, w: StepWriter) -> str:
        # OpenVINO fuses a conv's per-channel input shift into a linear just before it, whose channels come last.
        y = super().write_onnx(w)
        readers = (step for step in w.program.steps if step.inputs[0] == self.output)
        return w.fenced(y) if any(isinstance(step, Layer) and step.rank for step in readers) else y

    def _onnx_zeros(self, rows: Rows) -> Amounts:
        return [(0, rows.filler)]

    def _takes_bias(self, w: StepWriter) -> bool:
        return w.rank(self.inputs[0]) == 2

    def _write_sums(self, w: StepWriter, x: str, rows: Rows, bias: str | None = None) -> str:
        if self.is_wide and not w.dialect.symmetric:
            # Runtimes round the input of a product with a weight that they see is int8, and to 8 bits. This one
            # they fold into floats as they load it.
            assert rows.scale is not None
            whole = w.op("Cast", w.constant(rows.values.T, shared=False), to=FLOAT)
            weight = w.fenced(w.op("Mul", w.op("Sub", whole, rows.zero_point), rows.scale))
        else:
            weight = rows.write_onnx(w, rows.values.T, 1, self._is_unsigned(w))
        if w.rank(self.inputs[0]) == 1:  # ONNX Runtime's integer kernels fail on vectors
            return w.op("Reshape", w.op("MatMul", w.op("Unsqueeze", x, [0]), weight), [-1])
        return w.op("MatMul", x, weight) if bias is None else w.op("Gemm", x, weight, bias)

    def _write_centred_sums(self, w: StepWriter, whole: str, zero_point: str, rows: Rows) -> str:
        sums = self._write_sums(w, whole, rows)
        return w.op("Sub", sums, w.op("Mul", zero_point, rows.floats().double().sum(1)))


def _commutes_with_scaling(activation: Activation | None, output: Quant) -> bool:
    if activation is None or activation.kind == "leaky_relu":
        return True
    return activation.kind == "clamp" and (output.gain is None or not (activation.low or activation.high))


def _limits(clamp: Activation | None, output: Quant) -> tuple[float, float]:
    """The least and greatest bytes that a clamp leaves."""

    def byte(limit: float | None, default: int) -> float:
        levels = default - output.zero_point if limit is None else limit / output.scale
        return float(round(min(max(levels + output.zero_point, output.qmin), output.qmax)))

    low, high = (None, None) if clamp is None else (clamp.low, clamp.high)
    return byte(low, output.qmin), byte(high, output.qmax)
