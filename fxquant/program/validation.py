"""Checks that a program and its constants make sense. Generated code trusts whatever passes them."""

import math
from collections.abc import Iterable, Sequence

import torch

from fxquant import steps
from fxquant.backends import portable
from fxquant.core.errors import FxQuantError
from fxquant.program import dataflow, shapes
from fxquant.program.program import Constants, Program, Quant, Step
from fxquant.program.sizes import OPERATORS, Arithmetic

LARGEST = 2**31 - 1
_FLOAT32 = torch.finfo(torch.float32)


class ProgramError(FxQuantError, ValueError):
    """A program, or a constant of one, that cannot be run."""

    def __init__(self, where: str, cause: str = "", remedy: str = "") -> None:
        remedy = remedy or "Convert the float model again, or load an undamaged copy."
        super().__init__(f"{where}: {cause}. {remedy}" if cause else where)


def validate(program: Program, constants: Constants, *, values: bool = True) -> None:
    """Raise `ProgramError` unless every reference, size, dtype and shape is right.

    With `values`, scales, gains and zero points are checked too, which needs tensors with data.
    """
    known = set(program.inputs)
    whole = _Checker("program", constants, values)
    whole.require(len(known) == len(program.inputs), "two inputs have one name")
    for step in program.steps:
        check = _Checker(step.name, constants, values)
        check.require(type(step) in shapes.RULES, f"{type(step).__name__} has no registered shape rule")
        check.require(type(step) in portable.KERNELS, f"{type(step).__name__} has no portable kernel")
        for name in dataflow.reads(step):
            check.require(name in known, f"it reads {name!r}, which nothing before it computes")
        for size in dataflow.sizes_in(step):
            check.require(not isinstance(size, Arithmetic) or size.op in OPERATORS, "a size has no operator")
        check.require(step.output not in known, f"{step.output!r} is computed twice")
        known.add(step.output)
        _check_step(check, step, program)
    computed = known - set(program.inputs)
    whole.require(len(set(program.outputs)) == len(program.outputs), "an output is listed twice")
    whole.require(computed.issuperset(program.outputs), "an output is not the result of any step")
    for name, quant in program.formats.items():
        whole.require(name not in program.inputs and name not in program.outputs, f"{name!r} must be float")
        _check_format(_Checker(name, constants, values), quant)


class _Checker:
    def __init__(self, where: str, constants: Constants, values: bool) -> None:
        self.where, self.constants, self.values = where, constants, values

    def require(self, holds: object, cause: str) -> None:
        if not holds:
            raise ProgramError(self.where, cause)

    def lengths(self, what: str, lengths: Sequence[object], count: int, least: int) -> None:
        """There are `count` lengths, and those that are plain numbers are `least` or more."""
        fixed: Iterable[int] = (n for n in lengths if isinstance(n, int))
        self.require(len(lengths) == count, f"its {what} {lengths} should have {count} entries")
        self.require(all(least <= n <= LARGEST for n in fixed), f"its {what} {lengths} is out of range")

    def constant(
        self, name: str, shape: Sequence[int] | None, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        """The named constant, which must have that shape (by default, any vector) and no NaN."""
        tensor = self.constants.get(name)
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise ProgramError(self.where, f"the tensor {name!r} is missing")
        self.require(tensor.dtype == dtype, f"{name!r} is {tensor.dtype}, not {dtype}")
        wanted = (max(tensor.numel(), 1),) if shape is None else tuple(shape)
        self.require(tensor.shape == wanted, f"{name!r} has the shape {tuple(tensor.shape)}, not {wanted}")
        if self.values and dtype == torch.float32:
            self.require(not tensor.isnan().any(), f"{name!r} holds NaN")
        return tensor

    def bounded(self, name: str, shape: Sequence[int] | None, low: float, high: float) -> torch.Tensor:
        tensor = self.constant(name, shape)
        if self.values:
            least, most = (float(end) for end in tensor.aminmax())
            self.require(low <= least and most <= high, f"{name!r} is not between {low:g} and {high:g}")
        return tensor


def _check_format(check: _Checker, quant: Quant) -> None:
    check.require(_FLOAT32.tiny <= quant.scale <= _FLOAT32.max, f"its scale is {quant.scale}")
    check.require(0 <= quant.qmin <= quant.qmax <= 255, f"its limits are {quant.qmin} and {quant.qmax}")
    check.require(0 <= quant.zero_point <= 255, f"its zero point is {quant.zero_point}")
    if quant.gain is not None:
        check.require(-64 <= quant.axis < 0, f"its channel axis is {quant.axis}")
        check.bounded(quant.gain, None, _FLOAT32.tiny, _FLOAT32.max)


def _input_counts(step: Step) -> range:
    if isinstance(step, steps.Layer):
        return range(1, 3)
    if isinstance(step, steps.Attention):
        return range(3, 5)
    if isinstance(step, steps.Binary) and step.scalar is None:
        return range(2, 3)
    takes_any = isinstance(step, steps.Cat) or type(step).__module__ != steps.__name__
    return range(1, LARGEST if takes_any else 2)


def _check_step(check: _Checker, step: Step, program: Program) -> None:
    check.require(len(step.inputs) in _input_counts(step), f"it has {len(step.inputs)} inputs")
    if isinstance(activation := getattr(step, "activation", None), steps.Activation):
        numbers = (activation.low or 0.0, activation.high or 0.0, activation.slope)
        fit = all(abs(number) <= _FLOAT32.max or math.isinf(number) for number in numbers)
        check.require(fit, "its activation holds NaN, or a number beyond float32")
    match step:
        case steps.Layer():
            _check_layer(check, step, program)
        case steps.Embedding():
            check.require(step.inputs[0] in program.inputs, "its indices are not an input")
            check.lengths("table", step.weight.shape, 2, 1)
            _check_weight(check, step.weight, step.weight.shape[0], whole_zero_points=False)
        case steps.PRelu():
            check.constant(step.slopes, None)
        case steps.Affine():
            check.constant(step.shift, check.constant(step.scale, None).shape)
        case steps.LayerNorm():
            _check_norm(check, step, step.width)
        case steps.GroupNorm():
            check.require(
                step.groups >= 1 and step.channels % step.groups == 0, f"it has {step.groups} groups"
            )
            _check_norm(check, step, step.channels)
        case steps.Pad():
            check.lengths("padding", step.amounts, len(step.amounts) // 2 * 2, -LARGEST)
            check.require(step.mode == "constant" or len(step.amounts) in (2, 4, 6), "it pads too many axes")
        case steps.Upsample() | steps.Interpolate():
            check.require((step.size is None) != (step.scale_factor is None), "it needs a size or a factor")
            check.require(1 <= len(step.size or step.scale_factor or ()) <= 3, "it needs 1 to 3 axes")
            check.require(
                all(0 < f <= LARGEST for f in step.scale_factor or ()), "its factor is out of range"
            )
        case steps.Pool():
            _check_pool(check, step)
        case steps.AdaptiveAvgPool():
            check.require(1 <= len(step.size) <= 3, "it needs 1 to 3 axes")
        case steps.Mean() | steps.Reduce():
            check.require(step.axes, "it has no axes")
        case steps.Slice():
            check.lengths("step", (step.step,), 1, 1)


def _check_norm(check: _Checker, step: steps.LayerNorm | steps.GroupNorm, width: int) -> None:
    check.lengths("width", (width,), 1, 1)
    check.require(0 <= step.eps <= _FLOAT32.max, f"its eps is {step.eps}")
    for name in (step.weight, step.bias):
        if name is not None:
            check.constant(name, (width,))


def _check_pool(check: _Checker, step: steps.Pool) -> None:
    rank = len(step.kernel)
    check.require(1 <= rank <= 3, "it needs 1 to 3 axes")
    check.lengths("kernel", step.kernel, rank, 1)
    check.lengths("stride", step.stride, rank, 1)
    check.lengths("padding", step.padding, rank, 0)
    halves = zip(step.padding, step.kernel, strict=True)
    check.require(all(2 * p <= k for p, k in halves), "its padding is more than half its kernel")
    if isinstance(step, steps.MaxPool):
        check.lengths("dilation", step.dilation, rank, 1)
    if isinstance(step, steps.AvgPool) and step.divisor is not None:
        check.require(0 < abs(step.divisor) <= LARGEST, f"its divisor is {step.divisor}")


def _check_layer(check: _Checker, step: steps.Layer, program: Program) -> None:
    weight, rank = step.weight, len(step.weight.shape) - 2
    check.require(
        rank in ((0,) if isinstance(step, steps.Linear) else (1, 2, 3)), "its weight's rank is wrong"
    )
    check.lengths("weight shape", weight.shape, rank + 2, 1)
    outputs, inputs = weight.shape[:2]
    if isinstance(step, steps.Conv | steps.ConvTranspose):
        check.require(step.groups >= 1 and outputs % step.groups == 0, f"it has {step.groups} groups")
        check.lengths("stride", step.stride, rank, 1)
        check.lengths("dilation", step.dilation, rank, 1)
        check.lengths("padding", step.padding, rank, 0)
        inputs *= step.groups
    if isinstance(step, steps.Conv):
        check.lengths("padding", [n for pair in step.padding for n in pair], 2 * rank, -LARGEST)
    if isinstance(step, steps.ConvTranspose):
        outputs, inputs = inputs, outputs
        check.lengths("output padding", step.output_padding, rank, 0)
        check.lengths("output size", (1,) * rank if step.output_size is None else step.output_size, rank, 1)

    _check_weight(check, weight, outputs, whole_zero_points=step.mode != "float" or rank > 0)
    if step.mode != "float":
        plain = weight.scale is not None and weight.bits == 8 and weight.group_size is None
        check.require(plain, f"a {step.mode} layer needs int8 weights with one scale per channel")
    check.require(step.mode != "static" or step.inputs[0] in program.formats, "its input has no format")
    check.lengths("input limit", (step.input_qmax, 256 - step.input_qmax), 2, 1)
    if step.bias is not None:
        check.constant(step.bias, (outputs,))
    if step.input_gain is not None:
        check.require(step.mode == "dynamic", "only a dynamic layer has an input gain")
        check.bounded(step.input_gain, (inputs,), _FLOAT32.tiny, _FLOAT32.max)


def _check_weight(check: _Checker, weight: steps.Weight, rows: int, whole_zero_points: bool) -> None:
    check.require(weight.bits in (4, 8), f"its weight has {weight.bits} bits")
    if weight.scale is None:
        check.require(
            (weight.zero_point, weight.group_size, weight.bits) == (None, None, 8), "it has no scale"
        )
        check.constant(weight.values, weight.shape)
        return
    columns, per_row = math.prod(weight.shape) // rows, [rows]
    if weight.bits == 4:
        check.constant(weight.values, (rows, (columns + 1) // 2), torch.uint8)
    else:
        check.constant(weight.values, weight.shape, torch.int8)
    if weight.group_size is not None:
        check.lengths("group size", (weight.group_size,), 1, 1)
        per_row.append(-(-columns // weight.group_size))
    check.bounded(weight.scale, per_row, 0.0, _FLOAT32.max)
    if weight.zero_point is None:
        return
    low, high = (-128.0, 127.0) if whole_zero_points else (_FLOAT32.min, _FLOAT32.max)
    zero_point = check.bounded(weight.zero_point, per_row, low, high)
    if whole_zero_points and check.values:
        check.require(torch.equal(zero_point, zero_point.round()), "its zero points are not whole")
