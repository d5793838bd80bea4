"""Scaled dot-product attention in float32. A head's keys and values are packed once for all its queries."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fxquant.backends.cpu.blocks import outer_arguments, outer_offsets
from fxquant.backends.cpu.codegen import F32, I64, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernel import StepKernel, implements
from fxquant.backends.cpu.kernels.float_product import TILE_ROWS, float_product, panel_width
from fxquant.backends.cpu.kernels.operands import Operand, readable, token_major, writable
from fxquant.backends.cpu.kernels.softmax import Mask, softmax_row
from fxquant.backends.cpu.layers.algorithm import odd_lines, scratch_layout, scratch_parts
from fxquant.backends.cpu.memory import View, ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.threads import scratch_tag
from fxquant.program.formats import Constants
from fxquant.program.program import Program
from fxquant.steps import Attention

_MOST_TILES = 6
_SCORE_BYTES = 128 << 10


def _transposed(rows: Sequence[Value]) -> list[Value]:
    lanes, half = len(rows), len(rows) // 2
    low, high = ([lane // 2 + start + lane % 2 * lanes for lane in range(lanes)] for start in (0, half))
    for _ in range(lanes.bit_length() - 1):
        rows = [rows[i].shuffle(order, rows[i + half]) for i in range(half) for order in (low, high)]
    return list(rows)


def _pack_keys(k: Builder, key: Stored, start: Value, packed: Value) -> None:
    """Panels of keys, each with one row per feature."""
    keys, depth, pitch, panel = k.integers("keys depth key_pitch key_panel")
    width = panel_width(k.target)
    with k.loop(0, keys, k.lanes) as first, k.loop(0, depth, k.lanes) as feature:
        valid = k.minimum(depth - feature, k.lanes)
        rows = [start + k.minimum(first + row, keys - 1) * pitch for row in range(k.lanes)]
        block = _transposed([key.load(row + feature * key.itemsize, feature, valid) for row in rows])
        corner = packed + first // width * panel + (feature * width + first % width) * 4
        for index, vector in enumerate(block):
            k.store(vector, corner + index * width * 4)


def _pack_values(k: Builder, value: Stored, start: Value, packed: Value) -> None:
    """Panels of features, each with one row per key."""
    keys, features, pitch = k.integers("keys features value_pitch")
    width = panel_width(k.target)
    with k.loop(0, keys) as row:
        for feature, valid in k.vectors(features):
            vector = value.load(start + row * pitch + feature * value.itemsize, feature, valid)
            k.store(vector, packed + ((feature // width * keys + row) * width + feature % width) * 4)


def attend(k: Builder, storages: tuple[Storage, ...]) -> None:
    """A task is a block of one head's queries."""
    query, key, value, y = map(Stored, [k] * 4, ("query", "key", "value", "y"), storages)
    packed_keys, packed_values, staged, scores, sums, inverses = scratch_parts(
        k, "keys values queries scores sums inverses"
    )
    queries, keys, depth, features, block = k.integers("queries keys depth features block")
    staged_pitch, score_pitch, sum_pitch = k.integers("staged_pitch score_pitch sum_pitch")
    product, width, is_causal = k.routine("product"), panel_width(k.target), k.integer("causal") > 0
    with k.tasks() as task:
        head, index = k.unravel(task, k.integer("blocks"))
        query_at, key_at, value_at, y_at, mask_at = outer_offsets(k, head, 5)
        with k.when(k.load(I64, scratch_tag(k)).differs(head + 1)):
            _pack_keys(k, key, key.pointer + key_at, packed_keys)
            _pack_values(k, value, value.pointer + value_at, packed_values)
            k.store(head + 1, scratch_tag(k))
        first = index * block
        rows = k.minimum(block, queries - first)
        used = k.where(is_causal, k.minimum(first + rows, keys), keys)

        with k.loop(0, rows) as row:
            start = query.pointer + query_at + (first + row) * k.integer("query_pitch")
            for feature, valid in k.vectors(depth):
                scaled = query.load(start + feature * query.itemsize, feature, valid) * k.real("scale")
                k.store(scaled, staged + row * staged_pitch + feature * 4)
        with k.loop(0, used, width) as column:
            panel = packed_keys + column // width * k.integer("key_panel")
            product(staged, staged_pitch, rows, panel, depth, used - column, scores + column * 4, score_pitch)
        with k.loop(0, rows) as row:
            seen = k.where(is_causal, k.minimum(first + row + 1, keys), keys)
            mask_row = k.pointer("mask") + mask_at + (first + row) * k.integer("mask_pitch")
            k.routine("softmax")(scores + row * score_pitch, seen, used, mask_row, inverses + row * 4)
        with k.loop(0, features, width) as column:
            panel = packed_values + column * keys * 4
            product(scores, score_pitch, rows, panel, used, features - column, sums + column * 4, sum_pitch)
        with k.loop(0, rows) as row:
            start = y.pointer + y_at + (first + row) * k.integer("y_pitch")
            for feature, valid in k.vectors(features):
                total = k.load(F32.x(k.lanes), sums + row * sum_pitch + feature * 4)
                y.store(total * k.load(F32, inverses + row * 4), start + feature * y.itemsize, feature, valid)
        # A NaN value is in every row of this block, whereas torch has blocks of its own under a causal mask.
        with k.when(is_causal):
            for feature, valid in k.vectors(features):
                k.flag_nan(k.load_first(F32.x(k.lanes), sums + feature * 4, valid))


def _in_groups(view: View, groups: int) -> View:
    """`view` with its heads split into two axes: the group, and the place in it. One head serves them all."""
    if len(view.shape) < 3:
        return view
    heads, pitch = view.shape[-3], view.strides[-3]
    size = max(heads // groups, 1)
    return view.restrided(
        (*view.shape[:-3], heads // size, size, *view.shape[-2:]),
        (*view.strides[:-3], size * pitch, pitch, *view.strides[-2:]),
    )


@implements(Attention)
class AttentionKernel(StepKernel[Attention]):
    name = "attention"

    @classmethod
    def gives_up_on_nan(cls, step: Attention) -> bool:
        return True

    @classmethod
    def supports(cls, step: Attention, program: Program, constants: Constants) -> bool:
        has_rounded_mask = any(name in program.formats for name in step.inputs[3:])
        return not has_rounded_mask and abs(step.scale or 0.0) <= torch.finfo(torch.float32).max

    def channel_axis(self) -> int:
        return -1

    def plan(self, plan: LaunchPlan) -> None:
        name, shape = self.step.output, plan.shapes[self.step.output]
        inputs = [readable(plan, source, -1) for source in self.step.inputs[:3]]
        if len(shape) == 4 and plan.gain_axis(name) in (None, -1):
            self._launch(plan, [*inputs, token_major(plan, name)])
        else:
            with writable(plan, name, -1) as output:
                self._launch(plan, [*inputs, output])

    def _mask(self, plan: LaunchPlan, keys: int) -> View:
        mask = plan.view(self.step.inputs[3])
        mask = mask.expanded((*mask.shape[:-1], keys))
        if mask.strides[-1] == mask.itemsize or keys == 1:
            return mask
        copy = plan.temporary(mask.shape, -1, mask.itemsize)
        plan.copy(mask, copy)
        return copy

    def _launch(self, plan: LaunchPlan, operands: list[Operand]) -> None:
        step, width = self.step, panel_width(plan.target)
        *heads, queries, features = operands[3].view.shape
        keys, depth = operands[1].view.shape[-2:]
        views = [operand.view for operand in operands]
        mask: Mask = "none"
        if len(step.inputs) == 3:
            views.append(views[0])
        else:
            views.append(self._mask(plan, keys).expanded((*heads, queries, keys)))
            mask = "bool" if views[-1].itemsize == 1 else "float"
        if (group := step.value_group(plan.shapes)) > 1:
            heads[-1:] = heads[-1] // group, group
            views = [_in_groups(view, heads[-2]) for view in views]
        views = [view.expanded((*heads, *view.shape[-2:])) for view in views]
        roles = ("query", "key", "value", "y", "mask")
        arguments: dict[str, Any] = {f"{r}_pitch": v.strides[-2] for r, v in zip(roles, views, strict=True)}
        for role, operand in zip(roles, operands, strict=False):
            arguments |= operand.arguments(plan, role)

        staged_pitch, score_pitch, sum_pitch = (
            odd_lines(4 * round_up(n, width)) for n in (depth, keys, features)
        )
        tiles = ceil_div(queries, TILE_ROWS)
        blocks = ceil_div(tiles, max(1, min(_MOST_TILES, _SCORE_BYTES // (TILE_ROWS * score_pitch))))
        block = ceil_div(tiles, blocks) * TILE_ROWS
        key_panel = 4 * width * round_up(depth, plan.target.lanes)
        layout = scratch_layout(
            keys=key_panel * ceil_div(keys, width),
            values=4 * keys * round_up(features, width),
            queries=block * staged_pitch,
            scores=block * score_pitch,
            sums=block * sum_pitch,
            inverses=4 * block,
        )
        routine = plan.resources.routine
        plan.launch(
            routine(attend, tuple(operand.storage(plan) for operand in operands)),
            math.prod(heads) * ceil_div(queries, block),
            product=routine(float_product, False).bind({}),
            softmax=routine(softmax_row, mask).bind({}),
            mask=views[-1].address,
            scale=depth**-0.5 if step.scale is None else step.scale,
            causal=step.causal,
            queries=queries,
            keys=keys,
            depth=depth,
            features=features,
            block=block,
            blocks=ceil_div(queries, block),
            key_panel=key_panel,
            staged_pitch=staged_pitch,
            score_pitch=score_pitch,
            sum_pitch=sum_pitch,
            **outer_arguments(reversed(list(zip(heads, *(view.strides for view in views), strict=False)))),
            **layout,
            **arguments,
        )
