"""Layer norm and RMS norm over the last axis, from either format to either format in one pass over memory."""

from collections.abc import Callable
from typing import Any

import torch

from fxquant.backends.cpu.codegen import F32, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import WIDE, as_rows, launch_rows, wide_vectors, writable
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.steps import GroupNorm, LayerNorm

_TASK_ELEMENTS = 4096


def normalise_rows(k: Builder, source: Storage, destination: Storage, centred: bool) -> None:
    x, y = Stored(k, "x", source), Stored(k, "y", destination)
    width, rows, block = k.integers("width rows block")

    def mean_of(start: Value, term: Callable[[Value], Value]) -> Value:
        totals = [k.variable(0.0, F32.x(k.lanes)) for _ in range(WIDE)]
        for column, count, valid in wide_vectors(k, width):
            for total, vector in zip(totals, x.load_vectors(start, column, count, valid), strict=False):
                added = term(vector)
                total.value += added if valid is None else k.where(k.first_lanes(valid, k.lanes), added, 0.0)
        joined = sum((total.value for total in totals[1:]), totals[0].value)
        return k.reduce(joined, Value.__add__) / width.to(F32)

    with k.tasks() as task, k.loop(task * block, k.minimum((task + 1) * block, rows)) as row:
        start, out = x.pointer + row * k.integer("x_pitch"), y.pointer + row * k.integer("y_pitch")
        mean = mean_of(start, lambda vector: vector) if centred else 0.0
        variance = mean_of(start, lambda vector: (vector - mean) * (vector - mean))
        inverse = 1.0 / k.sqrt(variance + k.real("eps"))
        for column, count, valid in wide_vectors(k, width):
            weights, biases = (
                k.load(F32.x(count * k.lanes), k.pointer(name) + column * 4).split(k.lanes)
                for name in ("weight", "bias")
            )
            parts = zip(x.load_vectors(start, column, count, valid), weights, biases, strict=True)
            results = [
                k.multiply_add((vector - mean) * inverse, weight, bias) for vector, weight, bias in parts
            ]
            y.store(results, out + column * y.itemsize, column, valid)


def affine_arguments(step: LayerNorm | GroupNorm, width: int, resources: Resources) -> dict[str, Any]:
    """A norm's `weight` and `bias`, whether it has them or not."""
    ones = torch.ones(width, dtype=torch.float32, device="cpu")
    return {
        "weight": resources.constant(ones if step.weight is None else resources.constants[step.weight]),
        "bias": resources.constant(ones * 0 if step.bias is None else resources.constants[step.bias]),
    }


@implements(LayerNorm)
class LayerNormKernel(StepKernel[LayerNorm]):
    name = "layer norm"

    def __init__(self, step: LayerNorm, resources: Resources) -> None:
        super().__init__(step, resources)
        self._affine = affine_arguments(step, step.width, resources)

    def channel_axis(self) -> int:
        return -1

    def plan(self, plan: LaunchPlan) -> None:
        step = self.step
        source = as_rows(plan, step.inputs[0], -1)
        with writable(plan, step.output, -1) as output:
            code = plan.resources.routine(
                normalise_rows, source.storage(plan), output.storage(plan), step.centred
            )
            launch_rows(plan, code, source, output, -1, _TASK_ELEMENTS, eps=step.eps, **self._affine)
