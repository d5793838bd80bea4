"""Tensors made ready for kernels whose lanes run along one axis."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from fxquant.backends.cpu.codegen import F32, I8, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.memory import Address, Buffer, View, dense_view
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
        if self.first_channel and gain_axis(plan, self.name) is not None:
            for key in (f"{role}_scale", f"{role}_factor"):
                arguments[key] = arguments[key].moved(4 * self.first_channel)
        return arguments

    def storage(self, plan: LaunchPlan) -> Storage:
        return plan.storage(self.name)


def gain_axis(plan: LaunchPlan, name: str) -> int | None:
    quant = plan.formats.get(name)
    return None if quant is None or quant.gain is None else quant.axis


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
    if gain_axis(plan, name) not in (None, axis):
        return as_float(plan, name, axis)
    view = plan.view(name)
    if -axis <= len(view.shape) and view.shape[axis] > 1 and view.strides[axis] != view.itemsize:
        view = plan.rows(name, axis)
    return Operand(name, view)


def as_rows(plan: LaunchPlan, name: str, axis: int) -> Operand:
    """Like `readable`, and with the other axes listing evenly spaced rows, so that `pitch(axis)` holds."""
    if gain_axis(plan, name) not in (None, axis):
        return as_float(plan, name, axis)
    return Operand(name, plan.rows(name, axis))


@contextmanager
def writable(
    plan: LaunchPlan, name: str, axis: int, gain_allowed: bool = True, over: Sequence[View] = ()
) -> Iterator[Operand]:
    """Where to write a value along `axis`. If a gain is in the way, it is a float temporary."""
    gained = gain_axis(plan, name)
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


def load_vectors(x: Stored, row: Value, column: Value, count: int, valid: Value | None) -> list[Value]:
    """`count` vectors of real numbers from `column` of a row on."""
    columns = [column + index * x.k.lanes for index in range(count)]
    return [x.load(row + at * x.itemsize, at, valid) for at in columns]


def load_stored(x: Stored, pointer: Value, lanes: int, valid: Value | None) -> Value:
    """Elements as they are stored."""
    return x.k.load_first((F32 if x.storage == "float" else I8).x(lanes), pointer, valid)


def outer_offsets(k: Builder, index: Value, count: int) -> list[Value]:
    """The offsets of `count` tensors at a flat index over the axes that `outer_arguments` lists."""
    outer, rest, offsets = k.table("outer"), k.variable(index), [k.variable(0) for _ in range(count)]
    with k.loop(0, k.integer("outer_entries"), count + 1) as entry:
        rest.value, position = k.unravel(rest.value, outer(entry))
        for field, offset in enumerate(offsets, 1):
            offset.value += position * outer(entry + field)
    return [offset.value for offset in offsets]


def outer_arguments(axes: Iterable[Sequence[int]]) -> dict[str, Any]:
    """Each axis, fastest first, is its size and then every tensor's stride."""
    table = [number for axis in axes for number in axis]
    return {"outer": table, "outer_entries": len(table)}
