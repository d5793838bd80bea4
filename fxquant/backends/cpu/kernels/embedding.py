"""Rows of a quantized table. The table is read where it lies, so nothing may be read past its end."""

import math
from typing import Any

from fxquant.backends.cpu.blocks import outer_arguments, outer_offsets
from fxquant.backends.cpu.codegen import F32, I8, I32, I64, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import writable
from fxquant.backends.cpu.memory import ceil_div
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.program.formats import Constants
from fxquant.program.program import Program
from fxquant.steps import Embedding, Weight

_TASK_ELEMENTS = 4096


def table_integers(k: Builder, row: Value, column: Value, bits: int, lanes: int) -> Value:
    """The table's integers from `column` on, which is even for more than one lane of 4 bits."""
    if bits == 8:
        return k.load(I8.x(lanes), row + column).to(I32)
    pairs = k.load(I8.x(ceil_div(lanes, 2)), row + (column >> 1)).to(I32, signed=False)
    if lanes == 1:
        return ((pairs >> ((column & 1) * 4).to(I32)) & 15) - 8
    interleaved = [lane // 2 + lane % 2 * (lanes // 2) for lane in range(lanes)]
    return (pairs & 15).shuffle(interleaved, pairs >> 4) - 8


def look_up(k: Builder, index_size: int, bits: int, has_zero_points: bool, destination: Storage) -> None:
    y = Stored(k, "y", destination)
    count, block, width, group, groups = k.integers("count block width group groups")
    with k.tasks() as task, k.loop(task * block, k.minimum((task + 1) * block, count)) as position:
        (offset,) = outer_offsets(k, position, 1)
        index = k.load(I64 if index_size == 8 else I32, k.pointer("indices") + offset).to(I64)
        is_inside = index.within(k.integer("rows"))
        with k.when(~is_inside):
            k.give_up()
        row = k.pointer("table") + index * k.integer("pitch")
        out = y.pointer + position * k.integer("y_pitch")
        with k.when(is_inside), k.loop(0, groups) as number:
            entry = (index * groups + number) * 4
            scale = k.load(F32, k.pointer("scales") + entry)
            zero_point = k.load(F32, k.pointer("zero_points") + entry) if has_zero_points else 0.0
            first, end = number * group, k.minimum((number + 1) * group, width)
            middle = k.where((first & 1).equals(0), end - (end - first) % k.lanes, first)
            for start, stop, lanes in ((first, middle, k.lanes), (middle, end, 1)):
                with k.loop(start, stop, lanes) as column:
                    real = (table_integers(k, row, column, bits, lanes).to(F32) - zero_point) * scale
                    y.store(real, out + column * y.itemsize, column, may_be_nan=False)


def table_arguments(weight: Weight, resources: Resources) -> dict[str, Any]:
    names = {"table": weight.values, "scales": weight.scale, "zero_points": weight.zero_point}
    (rows, width), group = weight.shape, weight.group_size or weight.shape[1]
    sizes = {"rows": rows, "width": width, "pitch": ceil_div(width * weight.bits, 8)}
    addresses = {role: resources.borrow(resources.constants[name]) for role, name in names.items() if name}
    return {**sizes, "group": group, "groups": ceil_div(width, group), **addresses}


@implements(Embedding)
class EmbeddingKernel(StepKernel[Embedding]):
    name = "embedding"

    @classmethod
    def supports(cls, step: Embedding, program: Program, constants: Constants) -> bool:
        return step.weight.scale is not None

    def __init__(self, step: Embedding, resources: Resources) -> None:
        super().__init__(step, resources)
        self._table = table_arguments(step.weight, resources)

    def plan(self, plan: LaunchPlan) -> None:
        weight, indices = self.step.weight, plan.view(self.step.inputs[0])
        count, block = math.prod(indices.shape), ceil_div(_TASK_ELEMENTS, weight.shape[1])
        with writable(plan, self.step.output, -1) as output:
            options = indices.itemsize, weight.bits, weight.zero_point is not None, output.storage(plan)
            plan.launch(
                plan.resources.routine(look_up, *options),
                ceil_div(count, block),
                indices=indices.address,
                count=count,
                block=block,
                y_pitch=output.view.pitch(-1),
                **outer_arguments(zip(indices.shape[::-1], indices.strides[::-1], strict=True)),
                **output.arguments(plan, "y"),
                **self._table,
            )
