"""Softmax along one axis, and the routine for one row that attention shares."""

import math
from typing import Literal

from fxquant.backends.cpu.codegen import F32, I8, I32, I64, PTR, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import as_rows, launch_rows, writable
from fxquant.backends.cpu.memory import round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.program import formulas
from fxquant.steps import Softmax

Mask = Literal["none", "bool", "float"]

_TASK_ELEMENTS = 2048
_NEGLIGIBLE = -80.0
"""Powers of two below this count as zero, so a masked key has no weight at all."""


def _exp_of_negative(k: Builder, x: Value) -> Value:
    exponent = x * math.log2(math.e)
    # Near 1.5 * 2**23 floats are one apart, so the sum's low bits are the exponent's whole part.
    shifted = exponent + 1.5 * 2**23
    fraction, power = exponent - (shifted - 1.5 * 2**23), k.constant(formulas.EXP2[-1], x)
    for coefficient in (*formulas.EXP2[-2::-1], 1.0):
        power = k.multiply_add(power, fraction, coefficient)
    scaled = (power.view(I32) + (shifted.view(I32) << 23)).view(F32)
    return k.where(exponent > _NEGLIGIBLE, scaled, 0.0)


def softmax_row(k: Builder, mask: Mask) -> None:
    """Turns the first `seen` scores into unnormalised weights and those up to `keys` into zeros.

    One over their sum goes to `inverse`; it is zero if every key is masked, as in torch.
    """
    scores, seen, keys, mask_row, inverse = k.parameters(PTR, I64, I64, PTR, PTR)
    vector = F32.x(k.lanes)
    largest, total = k.variable(-math.inf, vector), k.variable(0.0, vector)
    for index, valid in k.vectors(seen):
        score = k.load(vector, scores + index * 4)
        if mask == "float":
            score += k.load_first(vector, mask_row + index * 4, valid)
        elif mask == "bool":
            allowed = k.load(I8.x(k.lanes), mask_row + index).to(I32, signed=False).differs(0)
            score += k.where(allowed, 0.0, -math.inf)
        if valid is not None:
            score = k.where(k.first_lanes(valid, k.lanes), score, -math.inf)
        if mask != "none" or valid is not None:
            k.store(score, scores + index * 4)
        k.flag_nan(score)
        largest.value = k.maximum(largest.value, score)
    top = k.reduce(largest.value, k.maximum)
    with k.when(top.equals(math.inf)):
        k.give_up()
    with k.loop(0, seen, k.lanes) as index:
        weight = _exp_of_negative(k, k.load(vector, scores + index * 4) - top)
        k.store(weight, scores + index * 4)
        total.value += weight
    with k.loop((seen + (k.lanes - 1)) & -k.lanes, keys, k.lanes) as index:
        k.store(k.value(0.0, vector), scores + index * 4)
    whole = k.reduce(total.value, Value.__add__)
    k.store(k.where(whole > 0.0, 1.0 / whole, 0.0), inverse)


def softmax_rows(k: Builder, source: Storage, destination: Storage) -> None:
    x, y, inverse = Stored(k, "x", source), Stored(k, "y", destination), k.stack(4)
    width, rows, block = k.integers("width rows block")
    with k.tasks() as task, k.loop(task * block, k.minimum((task + 1) * block, rows)) as row:
        start, out = x.pointer + row * k.integer("x_pitch"), y.pointer + row * k.integer("y_pitch")
        for column, valid in k.vectors(width):
            k.store(x.load(start + column * x.itemsize, column, valid), k.scratch + column * 4)
        k.routine("softmax")(k.scratch, width, width, k.scratch, inverse)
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
            softmax = routine(softmax_row, "none").bind({})
            launch_rows(plan, code, source, output, axis, _TASK_ELEMENTS, scratch=scratch, softmax=softmax)
