"""Attention that streams a cache from where it lies. One plan serves all of the cache's lengths."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from fxquant.backends.cpu.codegen import F32, I8, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored, load_widened
from fxquant.backends.cpu.growing import bound_of, layout_words
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.operands import (
    FLOAT,
    Operand,
    as_float,
    readable,
    token_major,
    wide_vectors,
)
from fxquant.backends.cpu.kernels.softmax import softmax_row
from fxquant.backends.cpu.layers.algorithm import scratch_layout, scratch_parts
from fxquant.backends.cpu.memory import LINE, View
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.program.formats import Constants
from fxquant.program.program import Program
from fxquant.steps import CachedAttention

Mask = Literal["none", "bool", "float"]

_VALUE_VECTORS = 8
"""Sums that stay in registers during a pass over the values."""
_ROWS_AHEAD = 16


class _Rows(NamedTuple):
    """One head's keys or values."""

    start: Value
    pitch: Value
    length: Value
    itemsize: int

    def load(self, k: Builder, row: Value, feature: Value, valid: Value | None) -> Value:
        return load_widened(k, self.start + row * self.pitch + feature * self.itemsize, self.itemsize, valid)


def _parts(k: Builder, role: str, itemsize: int, appends: bool, batch: Value, head: Value) -> Iterator[_Rows]:
    count, *strides, _ = layout_words(k, role)
    at = (batch * strides[0] + head * strides[1]) * itemsize
    yield _Rows(k.pointer(role) + at, strides[2] * itemsize, count, itemsize)
    if appends:
        strides = k.integers(f"new_{role}_0 new_{role}_1 new_{role}_2")
        start = k.pointer(f"new_{role}") + batch * strides[0] + head * strides[1]
        yield _Rows(start, strides[2], k.integer("added"), 4)


def _lane_sums(vectors: list[Value]) -> Value:
    """One vector, whose lane `i` is the sum of vector `i`'s lanes."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            a.shuffle(range(0, 2 * lanes, 2), b) + a.shuffle(range(1, 2 * lanes, 2), b) for a, b in pairs
        ]
    return vectors[0]


def _score(k: Builder, query: Value, keys: _Rows, scores: Value) -> None:
    """A vector's worth of keys at a time. It writes whole vectors, for which the last key repeats."""
    vector, depth = F32.x(k.lanes), k.integer("depth")
    with k.loop(0, keys.length, k.lanes) as first:
        rows = [k.minimum(first + row, keys.length - 1) for row in range(k.lanes)]
        totals = [k.variable(0.0, vector) for _ in rows]
        for feature, valid in k.vectors(depth):
            part = k.load(vector, query + feature * 4)
            k.prefetch(keys.start + (first + _ROWS_AHEAD) * keys.pitch + feature * k.lanes * keys.itemsize)
            for row, total in zip(rows, totals, strict=True):
                total.value = k.multiply_add(part, keys.load(k, row, feature, valid), total.value)
        k.store(_lane_sums([total.value for total in totals]), scores + first * 4)


def _add_mask(k: Builder, kind: Mask, place: tuple[Value, Value, Value], scores: Value, count: Value) -> None:
    length, *strides = layout_words(k, "mask")
    with k.when(length.differs(count) & length.differs(1)):
        k.give_up()
    size = 1 if kind == "bool" else 4
    at = sum(place[axis] * strides[axis] * k.integer(f"mask_moves_{axis}") for axis in range(3))
    with k.loop(0, count) as key:
        address = k.pointer("mask") + (at + k.minimum(key, length - 1) * strides[3]) * size
        term = k.where(k.load(I8, address).differs(0), 0.0, -math.inf) if size == 1 else k.load(F32, address)
        k.store(k.load(F32, scores + key * 4) + term, scores + key * 4)


def attend_cached(
    k: Builder, storages: tuple[Storage, Storage], itemsizes: tuple[int, int], appends: bool, mask: Mask
) -> None:
    """A task is one query of one head."""
    query, y, vector = Stored(k, "query", storages[0]), Stored(k, "y", storages[1]), F32.x(k.lanes)
    staged, scores, inverse = scratch_parts(k, "query scores inverse")

    def row_of(role: Literal["query", "y"]) -> Value:
        strides = k.integers(f"{role}_0 {role}_1 {role}_2")
        return k.pointer(role) + batch * strides[0] + head * strides[1] + index * strides[2]

    with k.tasks() as task:
        batch, head, index = k.unravel(task, *k.integers("heads queries"))
        keys, values = (
            list(_parts(k, role, itemsize, appends, batch, head // k.integer("group")))
            for role, itemsize in zip(("keys", "values"), itemsizes, strict=True)
        )
        starts, count = [scores, scores + keys[0].length * 4], sum(part.length for part in keys)
        assert isinstance(count, Value)
        for fits in k.either(keys[0].length.equals(values[0].length)):
            if not fits:
                k.give_up()
                continue
            for feature, valid in k.vectors(k.integer("depth")):
                part = query.load(row_of("query") + feature * query.itemsize, feature, valid)
                k.store(part * k.real("scale"), staged + feature * 4)
            for rows, start in zip(keys, starts, strict=False):
                _score(k, staged, rows, start)
            if mask != "none":
                _add_mask(k, mask, (batch, head, index), scores, count)
            k.routine("softmax")(scores, count, inverse)
            for feature, width, valid in wide_vectors(k, k.integer("features"), _VALUE_VECTORS):
                totals = {feature + at * k.lanes: k.variable(0.0, vector) for at in range(width)}
                for rows, start in zip(values, starts, strict=False):
                    with k.loop(0, rows.length) as row:
                        weight = k.load(F32, start + row * 4)
                        for at, total in totals.items():
                            total.value = k.multiply_add(weight, rows.load(k, row, at, valid), total.value)
                for at, total in totals.items():
                    y.store(total.value * k.load(F32, inverse), row_of("y") + at * y.itemsize, at, valid)


@implements(CachedAttention)
class CachedAttentionKernel(StepKernel[CachedAttention]):
    name = "cached attention"

    @classmethod
    def gives_up_on_nan(cls, step: CachedAttention) -> bool:
        return True

    @classmethod
    def supports(cls, step: CachedAttention, program: Program, constants: Constants) -> bool:
        quant = program.formats.get(step.output)
        has_rounded_mask = any(name in program.formats for name in step.masks)
        return not has_rounded_mask and (quant is None or quant.gain is None or quant.axis == -1)

    def growing_axes(self) -> dict[int, int]:
        return {1: 2, 2: 2} | dict.fromkeys([len(self.step.inputs) - 1] if self.step.masks else [], 3)

    def channel_axis(self) -> int:
        return -1

    def _floats(self, plan: LaunchPlan, name: str) -> View:
        return (as_float if name in plan.formats else readable)(plan, name, -1).view

    def plan(self, plan: LaunchPlan) -> None:
        step, name = self.step, self.step.output
        batch, heads, queries, features = plan.shapes[name]
        cached = [self._floats(plan, name) for name in step.inputs[1:3]]
        y = token_major(plan, name)
        operands = {"query": readable(plan, step.inputs[0], -1), "y": y}
        for role, new in zip(("new_keys", "new_values"), step.inputs[3:5] * step.appends, strict=False):
            operands[role] = Operand(FLOAT, self._floats(plan, new))
        arguments: dict[str, Any] = {}
        for role, operand in operands.items():
            arguments |= operand.arguments(plan, role)
            arguments |= {f"{role}_{axis}": stride for axis, stride in enumerate(operand.view.strides)}
        for role, given, view in zip(("keys", "values"), step.inputs[1:3], cached, strict=True):
            arguments |= plan.layout_arguments(role, given, view, 2)
        mask: Mask = "none"
        for given in step.masks:
            mask = "bool" if plan.view(given).itemsize == 1 else "float"
            arguments |= plan.layout_arguments("mask", given, plan.view(given), 3)
            arguments |= {f"mask_moves_{axis}": n > 1 for axis, n in enumerate(plan.shapes[given])}
        _, shared_heads, length, depth = cached[0].shape
        added = plan.shapes[step.keys[-1]][2] * step.appends
        storages, itemsizes = (operands["query"].storage(plan), y.storage(plan)), [v.itemsize for v in cached]
        plan.launch(
            plan.resources.routine(attend_cached, storages, tuple(itemsizes), step.appends, mask),
            batch * heads * queries,
            softmax=plan.resources.routine(softmax_row).bind({}),
            scale=depth**-0.5 if step.scale is None else step.scale,
            heads=heads,
            queries=queries,
            group=heads // shared_heads,
            depth=depth,
            features=features,
            added=added,
            **scratch_layout(query=4 * depth + LINE, scores=4 * (bound_of(length) + added) + LINE, inverse=4),
            **arguments,
        )
