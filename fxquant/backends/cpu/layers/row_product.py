"""A few rows of floats times a weight, from start to end in one worker, which suits a loop over time.

Weights stay bytes in memory on every target, and are widened in registers where the product needs that. With few
rows the time goes into reading them, and int16 would double it.

AVX2's byte product is exact only if its unsigned operand is at most 128. So a row is centred, and staged as *signs*
and magnitudes. Where it is negative the weight's bits are inverted, and |x| * ~w = x * w - |x| errs by the same
amount in every channel, which is added back. An xor runs on any port, while `vpsignb` competes with the multiplies.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F

from fxquant.backends.cpu.codegen import F32, I8, I16, I32, I64, PTR, Builder, Type, Value
from fxquant.backends.cpu.layers.algorithm import odd_lines
from fxquant.backends.cpu.memory import LINE, Address, ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.backends.cpu.targets import Target
from fxquant.program import formulas
from fxquant.steps import Matrix, Weighted

Operands = Literal["bytes", "signs", "words", "floats"]
"""With "signs", a staged row holds a byte of ones for each negative number, and then the magnitudes."""
_ELEMENTS: dict[Operands, Type] = {"bytes": I8, "signs": I8, "words": I16, "floats": F32}
_STORED = {torch.int8: I8, torch.int16: I16, torch.float32: F32}

BAND = 24
"""Rows that are staged together: whole register tiles on every target."""
LEAST_TASK = 1 << 16
"""Multiply-adds. Fewer take about a microsecond, and so does handing them to another core and back."""
_HEAD = 64
"""A staged row starts with its scale as float32, its zero point, and the sum of its negative numbers' magnitudes."""
_AHEAD = 1024
"""Bytes by which weights are prefetched. The CPU's own prefetcher starts afresh on each page."""
_UNROLL = 4


def _tile(target: Target, is_integer: bool) -> tuple[int, int]:
    """The rows and the vectors of output channels that registers hold."""
    return (is_integer and target.sign_tile) or (target.tile_rows[-1], len(target.tile_rows))


def sums_fit(step: Weighted) -> bool:
    """Whether no integer sum can pass int32."""
    return step.input_qmax is None or all(weight.shape[1] * 255 * 255 < 2**31 for weight in step.weights)


def stage(k: Builder, operands: Operands, qmax: int, has_gain: bool) -> None:
    """Makes one row ready for `multiply`: rounded over its own range, unless the operands are floats."""
    source, staged = k.parameters(PTR, PTR)
    columns, floats, element = k.integer("columns"), F32.x(k.lanes), _ELEMENTS[operands]
    shift = 128 * (operands == "signs" or k.target.signed_bytes)

    def inputs_at(column: Value, valid: Value | None) -> Value:
        x = k.load_first(floats, source + column * 4, valid)
        return x * k.load_first(floats, k.pointer("gain") + column * 4, valid) if has_gain else x

    if operands != "floats":
        lows, highs = k.variable(0.0, floats), k.variable(0.0, floats)
        for column, valid in k.vectors(columns):
            x = inputs_at(column, valid)
            x = k.where(k.absolute(x) < math.inf, x, 0.0)
            lows.value, highs.value = k.minimum(lows.value, x), k.maximum(highs.value, x)
        least, most = k.reduce(lows.value, k.minimum), k.reduce(highs.value, k.maximum)
        scale, inverse, zero_point = formulas.dynamic_grid(k, least, most, qmax)
    shortfall = k.variable(0, I32.x(k.lanes))
    for column, valid in k.vectors(columns):
        x = inputs_at(column, valid)
        if operands != "floats":
            k.flag_nan(x)
            x = k.round(k.clamp(x * inverse, -zero_point, qmax - zero_point))
            x = (x + (zero_point - float(shift)) if element == I8 else x).to(I32)
        if operands == "signs":
            x = x if valid is None else k.where(k.first_lanes(valid, k.lanes), x, 0)
            shortfall.value -= k.minimum(x, 0)
            k.store(k.maximum(x, -x).to(I8), staged + _HEAD + k.integer("sizes_at") + column)
            x >>= 31
        k.store(x.to(element), staged + _HEAD + column * element.size)
    if operands != "floats":
        k.store(scale, staged)
        k.store(zero_point.to(I32) - shift, staged + 4)
        k.store(k.reduce(shortfall.value, Value.__add__), staged + 8)


def multiply(k: Builder, operands: Operands, stored: Type) -> None:
    """Writes the real results of some staged rows, for one panel of output channels."""
    staged, rows, panel, out, out_pitch = k.parameters(PTR, I64, I64, PTR, I64)
    pitch, dwords = k.integers("pitch dwords")
    element, (tallest, vectors) = _ELEMENTS[operands], _tile(k.target, operands != "floats")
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
            for offset in range(0, count * dword_bytes, LINE):
                k.prefetch(first + (_AHEAD + offset))
            for index in range(count):
                columns = [weights_at(first, index, column) for column in range(vectors)]
                for start, row in zip(starts, totals[index % copies], strict=True):
                    place = start + dword * 4 + (_HEAD + 4 * index)
                    x = k.target.broadcast(k, place).view(element)
                    if operands == "signs":
                        sizes = k.target.broadcast(k, place + k.integer("sizes_at")).view(I8)
                    for column, (total, loaded) in enumerate(zip(row, columns, strict=True)):
                        if operands == "floats":
                            new = k.multiply_add(x, loaded, total.value)
                        elif operands == "signs":
                            offset = (index * vectors + column) * packed.size
                            new = k.target.sign_dot(k, total.value, x, sizes, first, offset)
                        else:
                            new = k.target.dot(k, total.value, x, loaded)
                        total.value = k.pinned(new)

        unrolled = dwords & -_UNROLL
        with k.loop(0, unrolled, _UNROLL) as dword:
            add(dword, _UNROLL)
        with k.loop(unrolled, dwords, together) as dword:
            add(dword, together)
        for row, start in enumerate(starts):
            for column in range(vectors):
                y, *others = (copy[row][column].value for copy in totals)
                y = sum(others, y)
                if operands == "signs":
                    y += k.load(I32, start + 8)
                if element == I8:
                    y -= per_channel("weight_sums", column).view(I32) * k.load(I32, start + 4)
                if operands != "floats":
                    y = y.to(F32) * k.load(F32, start)
                y = y * per_channel("multiplier", column) + per_channel("bias", column)
                k.store(y, out + (done.value + row) * out_pitch + column * sums.size)
        done.value += height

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
            out = y + panel * k.integer("width") * 4
            k.routine("multiply")(k.scratch, count, group * panels + panel, out, y_pitch)


class RowProduct:
    """The packed weights of matrices of one shape, each cut into `pieces` that are padded to whole panels.

    With `interleaved`, a matrix holds the first panel of each piece, then the second of each, and so on.
    """

    def __init__(
        self,
        matrices: Sequence[Matrix],
        pieces: int,
        input_qmax: int | None,
        resources: Resources,
        gain: str | None = None,
        interleaved: bool = False,
    ) -> None:
        target, (outputs, self.columns) = resources.target, matrices[0].weight.shape
        self.tile_rows, vectors = _tile(target, input_qmax is not None)
        self.width = vectors * target.lanes
        """The output channels of a panel."""
        self.panels = ceil_div(outputs // pieces, self.width)
        """In each piece."""
        self.pieces = pieces * len(matrices)
        unpacked = zip(*(_unpacked(matrix, resources) for matrix in matrices), strict=True)
        weights, multiplier, bias = (
            self._padded(torch.cat(parts), pieces, interleaved) for parts in unpacked
        )
        operands = "floats" if input_qmax is None else _integer_operands(weights, target)
        size, whole = _ELEMENTS[operands].size, round_up(self.columns, target.lanes)
        self.pitch = odd_lines(_HEAD + whole * (2 if operands == "signs" else size))
        """Of staged rows."""
        together = 2 if (operands, weights.dtype) == ("words", torch.int8) else 1
        dwords = round_up(ceil_div(self.columns * size, 4), together)
        arguments: dict[str, Any] = {"columns": self.columns, "pitch": self.pitch, "dwords": dwords}
        arguments["sizes_at"] = whole
        weights = F.pad(weights, (0, dwords * 4 // size - self.columns))
        by_panel = weights.view(-1, self.width, dwords // together, together, 4 // size)
        with resources.packing(matrices[0].weight):
            arguments["weights"] = resources.constant(by_panel.permute(0, 2, 1, 4, 3))
            arguments |= {"multiplier": resources.constant(multiplier), "bias": resources.constant(bias)}
            if size == 1:
                arguments["weight_sums"] = resources.constant(weights.sum(1, dtype=torch.int32))
        if gain is not None:
            arguments["gain"] = resources.constant(resources.constants[gain])
        self.stage = resources.routine(stage, operands, input_qmax, gain is not None).bind(arguments)
        self.multiply = resources.routine(multiply, operands, _STORED[weights.dtype]).bind(arguments)

    def _padded(self, per_channel: torch.Tensor, pieces: int, interleaved: bool) -> torch.Tensor:
        channels = len(per_channel) // self.pieces
        padded = per_channel.new_zeros(self.pieces, self.panels * self.width, *per_channel.shape[1:])
        padded[:, :channels] = per_channel.unflatten(0, (self.pieces, channels))
        by_panel = padded.view(-1, pieces, self.panels, self.width, *per_channel.shape[1:])
        return (by_panel.transpose(1, 2) if interleaved else by_panel).flatten(0, 3)

    def launch(self, plan: LaunchPlan, rows: int, groups: int, **places: Address | int | None) -> None:
        """Each of `groups` inputs meets its share of the pieces. `places` has `x` and `y`, and for each of those
        the distances between rows and between groups, as `x_pitch` and `x_group`."""
        bands, panels = ceil_div(rows, BAND), self.pieces * self.panels // groups
        worth = min(rows, BAND) * panels * self.width * self.columns // LEAST_TASK
        # Each part stages its band again, so there are only as many as even out the threads' shares.
        wanted = ceil_div(8 * plan.threads, groups * bands) if plan.threads > 1 else 1
        parts = max(min(wanted, worth, panels // 4), 1)
        sizes = {"rows": rows, "bands": bands, "parts": parts, "panels": panels, "pitch": self.pitch}
        own = {"stage": self.stage, "multiply": self.multiply, "width": self.width}
        tasks, scratch = groups * bands * parts, BAND * self.pitch
        plan.launch(plan.resources.routine(multiply_rows), tasks, scratch, **sizes, **own, **places)


def _integer_operands(weights: torch.Tensor, target: Target) -> Operands:
    if weights.dtype != torch.int8:
        return "words"
    if target.byte_products:
        return "bytes"
    return "signs" if target.sign_tile else "words"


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
