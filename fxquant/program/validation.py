"""Checks that a program and its constants make sense. Generated code trusts whatever passes them."""

import math

import torch

from fxquant.program import dataflow
from fxquant.program.checks import FLOAT32, Checker
from fxquant.program.formats import Constants, Quant
from fxquant.program.formulas import Activation
from fxquant.program.program import Program, Step
from fxquant.program.sizes import OPERATORS, Arithmetic


def validate(program: Program, constants: Constants, *, values: bool = True) -> None:
    """Raise `ProgramError` unless every reference, size, dtype and shape is right.

    With `values`, scales and zero points are checked too, which needs tensors with data.
    """

    def checker(where: str) -> Checker:
        return Checker(where, program.inputs, program.formats, constants, values)

    known, whole = set(program.inputs), checker("program")
    whole.require(len(known) == len(program.inputs), "two inputs have one name")
    indices = dataflow.index_values(program)
    for step in program.steps:
        check = checker(step.name)
        for position, name in enumerate(step.inputs):
            dtype = torch.int64 if name in indices else torch.float32
            fits = name in program.inputs or dtype in step.accepted_dtypes(position)
            check.require(fits, f"it cannot read {name!r}, which is {dtype}")
        for name in dataflow.reads(step):
            check.require(name in known, f"it reads {name!r}, which nothing before it computes")
        for name in step.output_names:
            check.require(name not in known, f"{name!r} is computed twice")
            known.add(name)
        _check_step(check, step)
    computed = known - set(program.inputs)
    whole.require(len(set(program.outputs)) == len(program.outputs), "an output is listed twice")
    whole.require(computed.issuperset(program.outputs), "an output is not the result of any step")
    for name, quant in program.formats.items():
        whole.require(name not in program.inputs and name not in program.outputs, f"{name!r} must be float")
        _check_format(checker(name), quant)


def _check_step(check: Checker, step: Step) -> None:
    check.require(step.has_hook("output_shape"), f"{type(step).__name__} has no registered shape rule")
    check.require(step.has_hook("run_portable"), f"{type(step).__name__} has no portable kernel")
    check.require(len(step.inputs) in step.input_counts, f"it has {len(step.inputs)} inputs")
    for size in dataflow.sizes_in(step):
        check.require(not isinstance(size, Arithmetic) or size.op in OPERATORS, "a size has no operator")
    if isinstance(activation := getattr(step, "activation", None), Activation):
        numbers = (activation.low or 0.0, activation.high or 0.0, activation.slope)
        fit = all(abs(number) <= FLOAT32.max or math.isinf(number) for number in numbers)
        check.require(fit, "its activation holds NaN, or a number beyond float32")
    step.check_fields(check)


def _check_format(check: Checker, quant: Quant) -> None:
    check.require(FLOAT32.tiny <= quant.scale <= FLOAT32.max, f"its scale is {quant.scale}")
    check.require(0 <= quant.qmin <= quant.qmax <= 255, f"its limits are {quant.qmin} and {quant.qmax}")
    check.require(0 <= quant.zero_point <= 255, f"its zero point is {quant.zero_point}")
    if quant.gain is not None:
        check.require(-64 <= quant.axis < 0, f"its channel axis is {quant.axis}")
        check.bounded(quant.gain, None, FLOAT32.tiny, FLOAT32.max)
