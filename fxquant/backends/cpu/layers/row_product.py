"""A few rows of floats times a weight, from start to end in one worker, which suits a loop over time.

Weights stay bytes in memory on every target, and are widened in registers where the product needs that. With few
rows the time goes into reading them, and int16 would double it.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F

from fxquant.backends.cpu.codegen import F32, I8, I16, I32, I64, PTR, Builder, Type, Value
from fxquant.backends.cpu.layers.algorithm import odd_lines
from fxquant.backends.cpu.memory import Address, ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.backends.cpu.targets import Target
from fxquant.program import formulas
from fxquant.steps import Matrix, Weighted

Operands = Literal["bytes", "signs", "words", "floats"]
"""With "signs", a staged row holds signed bytes and then their absolute values, for `Target.sign_dot`."""
_ELEMENTS: dict[Operands, Type] = {"bytes": I8, "signs": I8, "words": I16, "floats": F32}
_STORED = {torch.int8: I8, torch.int16: I16, torch.float32: F32}

BAND = 24
"""Rows that are staged together: whole register tiles on every target."""
LEAST_TASK = 1 << 16
"""Multiply-adds. Fewer take about a microsecond, and so does handing them to another core and back."""
_HEAD = 64
"""A staged row starts with its grid: the scale as float32, and the zero point as int32."""
_UNROLL = 4


def panel_width(target: Target) -> int:
    """The output channels of one register tile."""
    return len(target.tile_rows) * target.lanes


def sums_fit(step: Weighted) -> bool:
    """Whether no integer sum can pass int32."""
    return step.input_qmax is None or all(weight.shape[1] * 255 * 255 < 2**31 for weight in step.weights)


def stage(k: Builder, operands: Operands, qmax: int) -> None:
    """Makes one row ready for `multiply`: rounded over its own range, unless the operands are floats."""
    source, staged = k.parameters(PTR, PTR)
    columns, floats, element = k.integer("columns"), F32.x(k.lanes), _ELEMENTS[operands]
    shift = 128 * (operands == "signs" or k.target.signed_bytes)
    if operands != "floats":
        lows, highs = k.variable(0.0, floats), k.variable(0.0, floats)
        for column, valid in k.vectors(columns):
            x = k.load_first(floats, source + column * 4, valid)
            x = k.where(k.absolute(x) < math.inf, x, 0.0)
            lows.value, highs.value = k.minimum(lows.value, x), k.maximum(highs.value, x)
        least, most = k.reduce(lows.value, k.minimum), k.reduce(highs.value, k.maximum)
        scale, inverse, zero_point = formulas.dynamic_grid(k, least, most, qmax)
    for column, valid in k.vectors(columns):
        x = k.load_first(floats, source + column * 4, valid)
        if operands != "floats":
            k.flag_nan(x)
            x = k.round(k.clamp(x * inverse, -zero_point, qmax - zero_point))
            x = (x + (zero_point - float(shift)) if element == I8 else x).to(I32)
        k.store(x.to(element), staged + _HEAD + column * element.size)
        if operands == "signs":
            k.store(k.maximum(x, -x).to(I8), staged + k.integer("sizes_at") + column)
    if operands != "floats":
        k.store(scale, staged)
        k.store(zero_point.to(I32) - shift, staged + 4)


def multiply(k: Builder, operands: Operands, stored: Type) -> None:
    """Writes the real results of some staged rows, for one panel of output channels."""
    staged, rows, panel, out, out_pitch = k.parameters(PTR, I64, I64, PTR, I64)
    pitch, dwords = k.integers("pitch dwords")
    element, vectors = _ELEMENTS[operands], len(k.target.tile_rows)
    is_paired = (operands, stored) == ("words", I8)
    packed = I16.x(2 * k.lanes) if is_paired else stored.x(4 * k.lanes // element.size)
    together = 2 if is_paired else 1
    dword_bytes = vectors * packed.size // together
    weights = k.pointer("weights") + panel * dwords * dword_bytes
    sums = (F32 if operands == "floats" else I32).x(k.lanes)
    done = k.variable(0)

    def per_channel(name: str, column: int) -> Value:
        return k.load(F32.x(k.lanes), k.pointer(name) + (panel * vectors + column) * sums.size)

    def weights_at(first: Value, dword: int, column: int) -> Value:
        """Shifts widen bytes twice as fast as `vpmovsxbw` does on Zen 3, so each int16 holds those of two dwords."""
        loaded = k.load(packed, first + (dword // together * vectors + column) * packed.size)
        return (loaded >> 8 if dword % 2 else loaded << 8 >> 8) if is_paired else loaded.to(element)

    def take(height: int) -> None:
        starts = [k.pinned(staged + (done.value + row) * pitch) for row in range(height)]
        # A lone row would wait for each product before the next, so it sums alternate dwords apart.
        copies = 2 if height == 1 else 1
        totals = [[[k.variable(0, sums) for _ in range(vectors)] for _ in starts] for _ in range(copies)]

        def add(dword: Value, count: int) -> None:
            first = weights + dword * dword_bytes
            for index in range(count):
                columns = [weights_at(first, index, column) for column in range(vectors)]
                for start, row in zip(starts, totals[index % copies], strict=True):
                    x = k.target.broadcast(k, start + dword * 4 + (_HEAD + 4 * index)).view(element)
                    if operands == "signs":
                        sizes = k.target.broadcast(
                            k, start + k.integer("sizes_at") + dword * 4 + 4 * index
                        ).view(I8)
                    for total, column in zip(row, columns, strict=True):
                        if operands == "floats":
                            total.value = k.pinned(k.multiply_add(x, column, total.value))
                        elif operands == "signs":
                            total.value = k.pinned(k.target.sign_dot(k, total.value, x, sizes, column))
                        else:
                            total.value = k.pinned(k.target.dot(k, total.value, x, column))

        unrolled = dwords & -_UNROLL
        with k.loop(0, unrolled, _UNROLL) as dword:
            add(dword, _UNROLL)
        with k.loop(unrolled, dwords, together) as dword:
            add(dword, together)
        for row, start in enumerate(starts):
            for column in range(vectors):
                y, *others = (copy[row][column].value for copy in totals)
                y = sum(others, y)
                if element == I8:
                    y -= per_channel("weight_sums", column).view(I32) * k.load(I32, start + 4)
                if operands != "floats":
                    y = y.to(F32) * k.load(F32, start)
                y = y * per_channel("multiplier", column) + per_channel("bias", column)
                k.store(y, out + (done.value + row) * out_pitch + column * sums.size)
        done.value += height

    tallest = 4 if operands == "signs" else k.target.tile_rows[-1]  # `sign_dot` takes three more registers
    with k.repeat_while(lambda: rows - done.value >= tallest):
        take(tallest)
    for height in (4, 2, 1):
        if height < tallest:
            with k.when(rows - done.value >= height):
                take(height)


def multiply_rows(k: Builder) -> None:
    """A task is a part of one group's panels, for a band of rows."""
    rows, bands, parts, panels, y_pitch = k.integers("rows bands parts panels y_pitch")
    with k.tasks() as task:
        group, band, part = k.unravel(task, bands, parts)
        first = band * BAND
        count = k.minimum(rows - first, BAND)
        with k.loop(0, count) as row:
            source = k.pointer("x") + group * k.integer("x_group") + (first + row) * k.integer("x_pitch")
            k.routine("stage")(source, k.scratch + row * k.integer("pitch"))
        y = k.pointer("y") + group * k.integer("y_group") + first * y_pitch
        with k.loop(part * panels // parts, (part + 1) * panels // parts) as panel:
            out = y + panel * (4 * panel_width(k.target))
            k.routine("multiply")(k.scratch, count, group * panels + panel, out, y_pitch)


class RowProduct:
    """The packed weights of matrices of one shape, each cut into `pieces` that are padded to whole panels."""

    def __init__(
        self, matrices: Sequence[Matrix], pieces: int, input_qmax: int | None, resources: Resources
    ) -> None:
        target, (outputs, self.columns) = resources.target, matrices[0].weight.shape
        self.width = panel_width(target)
        self.panels = ceil_div(outputs // pieces, self.width)
        """In each piece."""
        self.pieces = pieces * len(matrices)
        unpacked = zip(*(_unpacked(matrix, resources) for matrix in matrices), strict=True)
        weights, multiplier, bias = (self._padded(torch.cat(parts), outputs // pieces) for parts in unpacked)
        operands = "floats" if input_qmax is None else _integer_operands(weights, target)
        size, whole = _ELEMENTS[operands].size, round_up(self.columns, target.lanes)
        self.pitch = odd_lines(_HEAD + whole * (2 if operands == "signs" else size))
        """Of staged rows."""
        together = 2 if (operands, weights.dtype) == ("words", torch.int8) else 1
        dwords = round_up(ceil_div(self.columns * size, 4), together)
        arguments: dict[str, Any] = {"columns": self.columns, "pitch": self.pitch, "dwords": dwords}
        arguments["sizes_at"] = _HEAD + whole
        weights = F.pad(weights, (0, dwords * 4 // size - self.columns))
        by_panel = weights.view(-1, self.width, dwords // together, together, 4 // size)
        with resources.packing(matrices[0].weight):
            arguments["weights"] = resources.constant(by_panel.permute(0, 2, 1, 4, 3))
            arguments |= {"multiplier": resources.constant(multiplier), "bias": resources.constant(bias)}
            if size == 1:
                arguments["weight_sums"] = resources.constant(weights.sum(1, dtype=torch.int32))
        self.stage = resources.routine(stage, operands, input_qmax).bind(arguments)
        self.multiply = resources.routine(multiply, operands, _STORED[weights.dtype]).bind(arguments)

    def _padded(self, per_channel: torch.Tensor, channels: int) -> torch.Tensor:
        padded = per_channel.new_zeros(self.pieces, self.panels * self.width, *per_channel.shape[1:])
        padded[:, :channels] = per_channel.unflatten(0, (self.pieces, channels))
        return padded.flatten(0, 1)

    def launch(self, plan: LaunchPlan, rows: int, groups: int, **places: Address | int | None) -> None:
        """Each of `groups` inputs meets its share of the pieces. `places` has `x` and `y`, and for each of those
        the distances between rows and between groups, as `x_pitch` and `x_group`."""
        bands, panels = ceil_div(rows, BAND), self.pieces * self.panels // groups
        worth = min(rows, BAND) * panels * self.width * self.columns // LEAST_TASK
        # Each part stages its band again, so there are only as many as even out the threads' shares.
        wanted = ceil_div(8 * plan.threads, groups * bands) if plan.threads > 1 else 1
        parts = max(min(wanted, worth, panels // 4), 1)
        sizes = {"rows": rows, "bands": bands, "parts": parts, "panels": panels, "pitch": self.pitch}
        routines = {"stage": self.stage, "multiply": self.multiply}
        tasks, scratch = groups * bands * parts, BAND * self.pitch
        plan.launch(plan.resources.routine(multiply_rows), tasks, scratch, **sizes, **routines, **places)


def _integer_operands(weights: torch.Tensor, target: Target) -> Operands:
    if weights.dtype != torch.int8:
        return "words"
    if target.byte_products:
        return "bytes"
    return "signs" if target.sign_products and weights.min() > -128 else "words"


def _unpacked(matrix: Matrix, resources: Resources) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The weights less their zero points, what multiplies each channel's sum, and what is added to that."""
    rows = matrix.weight.rows(resources.constants)
    assert rows.scale is not None
    ones = rows.scale.new_ones(len(rows.values))
    bias = 0 * ones if matrix.bias is None else resources.constants[matrix.bias]
    if rows.group_size is not None:
        return rows.floats(), ones, bias
    if not rows.zero_point.any():
        return rows.values, rows.scale, bias
    return rows.values.short() - rows.zero_point.short()[:, None], rows.scale, bias
