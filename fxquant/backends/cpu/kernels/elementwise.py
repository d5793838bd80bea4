"""Activations, arithmetic with broadcasting, and per-channel affine maps."""

import math
import operator
from collections.abc import Callable, Sequence

import torch

from fxquant.backends.cpu.blocks import block_arguments, outer_offsets
from fxquant.backends.cpu.codegen import Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import Operand, constant_operand, readable, wide_vectors, writable
from fxquant.backends.cpu.memory import View
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.program import formulas
from fxquant.steps import Activate, Activation, Affine, Binary, PRelu

_TASK_ELEMENTS = 8192

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": operator.truediv,
    "affine": lambda x, scale, shift: x * scale + shift,
    "prelu": lambda x, slope: formulas.prelu(x.code, x, slope),
    "normalise": lambda x, mean, scale, shift: (x - mean) * scale + shift,
}


def map_rows(
    k: Builder,
    operation: str,
    activation: Activation | None,
    storages: tuple[Storage, ...],
    repeated: tuple[bool, ...],
) -> None:
    """A task is a block of rows and columns. Operand 0 is the output; `repeated` ones vary only by row."""
    operands = [Stored(k, f"x{index}", storage) for index, storage in enumerate(storages)]
    rows, columns, block_rows, block_columns = k.integers("rows columns block_rows block_columns")
    with k.tasks() as task:
        index, row_block, column_block = k.unravel(task, *k.integers("row_blocks column_blocks"))
        offsets = outer_offsets(k, index, len(operands))
        first_row, first = row_block * block_rows, column_block * block_columns
        with k.loop(first_row, k.minimum(first_row + block_rows, rows)) as row:
            starts = [
                x.pointer + offset + row * k.integer(f"{x.name}_pitch")
                for x, offset in zip(operands, offsets, strict=True)
            ]
            inputs = list(zip(operands, starts, repeated, strict=True))[1:]
            one = k.value(1, row.type)
            numbers = {x: x.load(start, 0, one).lane(0).splat(k.lanes) for x, start, once in inputs if once}
            for at, count, valid in wide_vectors(k, k.minimum(block_columns, columns - first)):
                column = first + at
                arguments = [
                    [numbers[x]] * count if once else x.load_vectors(start, column, count, valid)
                    for x, start, once in inputs
                ]
                computed = map(_OPERATIONS[operation], *arguments)
                results = [formulas.activate(k, y, activation) for y in computed]
                if operation == "truediv" and valid is not None:
                    # Lanes past the end divide by anything, and their NaN must not count.
                    results = [k.where(k.first_lanes(valid, k.lanes), results[0], 0.0)]
                place = starts[0] + column * operands[0].itemsize
                may_be_nan = "float" in storages[1:] or operation == "truediv"
                operands[0].store(results, place, column, valid, may_be_nan)


def _merged_axes(views: Sequence[View], axis: int, keep_columns: bool) -> list[list[int]]:
    """A size and each view's stride for `axis`, then for the others, joined where all views allow it."""
    axes = [list(entry) for entry in zip(views[0].shape, *(v.strides for v in views), strict=True)]
    merged = [axes.pop(axis)]
    for size, *strides in sorted((entry for entry in axes if entry[0] > 1), key=lambda entry: entry[1]):
        last, joinable = merged[-1], len(merged) > 1 or not keep_columns
        if joinable and strides == [last[0] * stride for stride in last[1:]]:
            last[0] *= size
        else:
            merged.append([size, *strides])
    return merged if len(merged) > 1 else [*merged, [1] + [0] * len(views)]


def launch_map(
    plan: LaunchPlan,
    output: Operand,
    inputs: Sequence[Operand],
    axis: int,
    operation: str = "copy",
    activation: Activation | None = None,
) -> None:
    """`output = activation(operation(*inputs))`. All are contiguous along `axis`, or broadcast along it."""
    operands, shape = [output, *inputs], output.view.shape or (1,)
    views = [operand.view.expanded(shape) for operand in operands]
    if shape[axis] == 1:
        # A stride that is never used may be the one that lets the axis join the next.
        strides = [[*v.strides[:axis], v.itemsize, *v.strides[len(shape) + axis + 1 :]] for v in views]
        views = [view.restrided(shape, new) for view, new in zip(views, strides, strict=True)]
    storages = tuple(operand.storage(plan) for operand in operands)
    (columns, *column_strides), (rows, *pitches), *outer = _merged_axes(views, axis, "gained" in storages)
    block_columns = min(columns, _TASK_ELEMENTS)
    arguments = block_arguments(outer, rows, columns, _TASK_ELEMENTS // block_columns, block_columns)
    arguments |= {f"x{index}_pitch": pitch for index, pitch in enumerate(pitches)}
    for index, operand in enumerate(operands):
        arguments |= operand.arguments(plan, f"x{index}")
    repeated = tuple(stride == 0 for stride in column_strides)
    plan.launch(plan.resources.routine(map_rows, operation, activation, storages, repeated), **arguments)


Elementwise = Activate | Binary | Affine | PRelu


@implements(Activate, Binary, Affine, PRelu)
class ElementwiseKernel(StepKernel[Elementwise]):
    name = "elementwise"
    keeps_layout = True

    def __init__(self, step: Elementwise, resources: Resources) -> None:
        super().__init__(step, resources)
        self._operation, vectors = "copy", []
        if isinstance(step, Affine):
            self._operation = "affine"
            vectors = [resources.constants[step.scale], resources.constants[step.shift]]
        elif isinstance(step, PRelu):
            self._operation, vectors = "prelu", [resources.constants[step.slopes]]
        elif isinstance(step, Binary):
            self._operation = step.op
            if step.scalar is not None:
                vectors = [torch.tensor([step.scalar], dtype=torch.float64, device="cpu").float()]
        self._vectors = [(resources.constant(vector), len(vector)) for vector in vectors]

    def plan(self, plan: LaunchPlan) -> None:
        step, axis = self.step, self._lane_axis(plan)
        trailing = (1,) * (len(plan.shapes[step.output]) - 2) if isinstance(step, Affine | PRelu) else ()
        inputs = [readable(plan, name, axis) for name in step.inputs]
        inputs += [constant_operand(address, (length, *trailing)) for address, length in self._vectors]
        views = [operand.view for operand in inputs]
        read_once = [a for a in views if all(a.buffer is not b.buffer or a == b for b in views)]
        with writable(plan, step.output, axis, over=read_once) as output:
            launch_map(plan, output, inputs, axis, self._operation, getattr(step, "activation", None))

    def _lane_axis(self, plan: LaunchPlan) -> int:
        step = self.step
        largest = max(step.inputs, key=lambda name: math.prod(plan.shapes[name]))
        gained = plan.gain_axis(step.output) or plan.gain_axis(largest)
        return gained or plan.best_axis(step.output, plan.view(largest))
