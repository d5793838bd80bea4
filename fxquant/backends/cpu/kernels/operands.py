"""Tensors made ready for kernels whose lanes run along one axis."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from fxquant.backends.cpu.codegen import Builder, Value
from fxquant.backends.cpu.codegen.jit import Binding
from fxquant.backends.cpu.formats import Storage
from fxquant.backends.cpu.memory import Address, Buffer, View, ceil_div, dense_view
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.program.sizes import Shape

FLOAT = ""
"""Stands for a value's name where the data is a float32 temporary or constant."""

WIDE = 4
"""Vectors that are rounded to bytes together."""


class Operand(NamedTuple):
    """A view, and the value whose format it is in."""

    name: str
    view: View
    first_channel: int = 0
    """Where the view starts along the format's gain."""

    def arguments(self, plan: LaunchPlan, role: str) -> dict[str, Any]:
        arguments = plan.operand(role, self.name, self.view)
        if self.first_channel and plan.gain_axis(self.name) is not None:
            for key in (f"{role}_scale", f"{role}_factor"):
                arguments[key] = arguments[key].moved(4 * self.first_channel)
        return arguments

    def storage(self, plan: LaunchPlan) -> Storage:
        return plan.storage(self.name)


def constant_operand(address: Address, shape: Shape) -> Operand:
    return Operand(FLOAT, dense_view(Buffer(address, 0), shape, -1, 4))


def as_float(plan: LaunchPlan, name: str, axis: int) -> Operand:
    """A dequantized copy of a value."""
    shape = plan.shapes[name]
    copy = plan.temporary(shape, axis if -axis <= len(shape) else -1, 4)
    plan.copy(plan.view(name), copy, (name, FLOAT))
    return Operand(FLOAT, copy)


def readable(plan: LaunchPlan, name: str, axis: int) -> Operand:
    """A value with `axis` (counted from the end) contiguous if it has one, and no gain on another."""
    if plan.gain_axis(name) not in (None, axis):
        return as_float(plan, name, axis)
    view = plan.view(name)
    if -axis <= len(view.shape) and view.shape[axis] > 1 and view.strides[axis] != view.itemsize:
        view = plan.rows(name, axis)
    return Operand(name, view)


def as_rows(plan: LaunchPlan, name: str, axis: int) -> Operand:
    """Like `readable`, and with the other axes listing evenly spaced rows, so that `pitch(axis)` holds."""
    if plan.gain_axis(name) not in (None, axis):
        return as_float(plan, name, axis)
    return Operand(name, plan.rows(name, axis))


def float_rows(
    plan: LaunchPlan, name: str, order: Sequence[int] = (), free_axis: int | None = None, dense: bool = False
) -> View:
    """A value as float32, with its axes in `order`. The last is contiguous, and the others list evenly spaced
    rows, but for `free_axis`, which may have any stride."""
    view = as_float(plan, name, -1).view if name in plan.formats else plan.view(name)
    view = view.permuted(order) if order else view
    rows = view if free_axis is None else view.narrowed(free_axis, 0, 1)
    if rows.is_dense(-1) if dense else rows.pitch(-1) is not None:
        return view
    copy = plan.temporary(view.shape, itemsize=4)
    plan.copy(view, copy)
    return copy


def float_matrices(plan: LaunchPlan, name: str, order: Sequence[int]) -> View:
    """A value as float32, with its axes in `order`, of which the last is contiguous."""
    axis = order[-1] - len(order)
    return (as_float if name in plan.formats else readable)(plan, name, axis).view.permuted(order)


def token_major(plan: LaunchPlan, name: str) -> Operand:
    """Where to write attention's result. With the heads of a token side by side, the usual transpose and reshape
    afterwards are free."""
    batch, heads, queries, features = plan.shapes[name]
    memory = plan.temporary((batch, queries, heads, features), -1, 1 if name in plan.formats else 4)
    return Operand(name, plan.alias(name, memory.permuted((0, 2, 1, 3))))


@contextmanager
def writable(
    plan: LaunchPlan, name: str, axis: int, gain_allowed: bool = True, over: Sequence[View] = ()
) -> Iterator[Operand]:
    """Where to write a value along `axis`. If a gain is in the way, it is a float temporary."""
    gained = plan.gain_axis(name)
    if gained is None or (gained == axis and gain_allowed):
        yield Operand(name, plan.output(name, axis, over=over))
    else:
        between = plan.temporary(plan.shapes[name], axis, 4)
        yield Operand(FLOAT, between)
        plan.copy(between, plan.output(name, gained), (FLOAT, name))


def wide_vectors(k: Builder, count: Value, width: int = WIDE) -> Iterator[tuple[Value, int, Value | None]]:
    """`for index, vectors, valid in ...` covers `count` elements `width` vectors at a time, then singly."""
    whole = count - count % (width * k.lanes)
    with k.loop(0, whole, width * k.lanes) as index:
        yield index, width, None
    with k.loop(whole, count, k.lanes) as index:
        yield index, 1, k.minimum(count - index, k.lanes)


def launch_rows(
    plan: LaunchPlan,
    routine: Binding,
    x: Operand,
    y: Operand,
    axis: int,
    task_elements: int,
    **arguments: Any,
) -> None:
    """Runs `routine` from `x` to `y`, with a `block` of the rows along `axis` for each task."""
    width = x.view.shape[axis]
    rows, block = math.prod(x.view.shape) // width, ceil_div(task_elements, width)
    for role, operand in (("x", x), ("y", y)):
        arguments |= operand.arguments(plan, role) | {f"{role}_pitch": operand.view.pitch(axis)}
    plan.launch(routine, ceil_div(rows, block), width=width, rows=rows, block=block, **arguments)
