"""Softmax along one axis, and the routine for one row that cached attention shares."""

import math

import torch

from fxquant.backends.cpu.codegen import F32, I32, I64, PTR, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import as_rows, launch_rows, writable
from fxquant.backends.cpu.memory import round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.program import formulas
from fxquant.steps import Softmax

LOWEST = torch.finfo(torch.float32).min
"""Where the search for the largest score starts, so that minus infinity less the largest is never NaN."""

_TASK_ELEMENTS = 2048
_NEGLIGIBLE = -55.0
"""Exponents below this give zero, so a masked key has no weight at all, and no weight is near the subnormals."""


def exp_of_negative(k: Builder, x: Value) -> Value:
    """`exp(x)` for `x` up to zero. NaN stays NaN."""
    # Near 1.5 * 2**23 floats are one apart, so the sum's low bits are the exponent's whole part, plus its bias.
    shift, log2_e = 1.5 * 2**23 + 127, math.log2(math.e)
    # Not only the result is held up, as a subnormal on the way would be slow even though it is dropped.
    is_zero, x = x < _NEGLIGIBLE, k.maximum(x, _NEGLIGIBLE)
    shifted = k.multiply_add(x, log2_e, shift)
    fraction, power = k.multiply_add(x, log2_e, shift - shifted), k.constant(formulas.EXP2[-1], x)
    for coefficient in (*formulas.EXP2[-2::-1], 1.0):
        power = k.multiply_add(power, fraction, coefficient)
    return k.where(is_zero, 0.0, power * (shifted.view(I32) << 23).view(F32))


def softmax_row(k: Builder) -> None:
    """Turns `count` scores into unnormalised weights.

    One over their sum goes to `inverse`; it is zero if every score is minus infinity, as in torch's attention.
    """
    scores, count, inverse = k.parameters(PTR, I64, PTR)
    vector = F32.x(k.lanes)
    largest, total = k.variable(LOWEST, vector), k.variable(0.0, vector)
    for index, valid in k.vectors(count):
        score = k.load(vector, scores + index * 4)
        if valid is not None:
            score = k.where(k.first_lanes(valid, k.lanes), score, -math.inf)
            k.store(score, scores + index * 4)
        largest.value = k.maximum(largest.value, score)
    top = k.reduce(largest.value, k.maximum)
    with k.loop(0, count, k.lanes) as index:
        weight = exp_of_negative(k, k.load(vector, scores + index * 4) - top)
        k.store(weight, scores + index * 4)
        total.value += weight
    k.flag_nan(total.value)
    whole = k.reduce(total.value, Value.__add__)
    k.store(k.where(whole > 0.0, 1.0 / whole, 0.0), inverse)


def softmax_rows(k: Builder, source: Storage, destination: Storage) -> None:
    x, y, inverse = Stored(k, "x", source), Stored(k, "y", destination), k.stack(4)
    width, rows, block = k.integers("width rows block")
    with k.tasks() as task, k.loop(task * block, k.minimum((task + 1) * block, rows)) as row:
        start, out = x.pointer + row * k.integer("x_pitch"), y.pointer + row * k.integer("y_pitch")
        for column, valid in k.vectors(width):
            k.store(x.load(start + column * x.itemsize, column, valid), k.scratch + column * 4)
        k.routine("softmax")(k.scratch, width, inverse)
        with k.when(k.load(F32, inverse).equals(0.0)):
            k.give_up()  # Unlike attention, softmax gives NaN for a row of minus infinity.
        for column, valid in k.vectors(width):
            weights = k.load(F32.x(k.lanes), k.scratch + column * 4) * k.load(F32, inverse)
            y.store(weights, out + column * y.itemsize, column, valid, may_be_nan=False)


@implements(Softmax)
class SoftmaxKernel(StepKernel[Softmax]):
    name = "softmax"

    @classmethod
    def gives_up_on_nan(cls, step: Softmax) -> bool:
        return True

    def plan(self, plan: LaunchPlan) -> None:
        step, shape = self.step, plan.shapes[self.step.output]
        axis = step.axis % len(shape) - len(shape)
        source, routine = as_rows(plan, step.inputs[0], axis), plan.resources.routine
        scratch = 4 * round_up(shape[axis], plan.target.lanes)
        with writable(plan, step.output, axis) as output:
            code = routine(softmax_rows, source.storage(plan), output.storage(plan))
            softmax = routine(softmax_row).bind({})
            launch_rows(plan, code, source, output, axis, _TASK_ELEMENTS, scratch=scratch, softmax=softmax)
