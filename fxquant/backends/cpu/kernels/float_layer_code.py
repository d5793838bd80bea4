"""The generators behind `float_layer`: gather windows into rows, multiply them by a panel, apply the epilogue."""

from contextlib import ExitStack
from typing import Literal, NamedTuple

from fxquant.backends.cpu.codegen import F32, I8, I64, PTR, Builder, Value
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernels.float_product import TILE_ROWS, panel_vectors, panel_width
from fxquant.backends.cpu.kernels.weight_panels import Panel
from fxquant.backends.cpu.layers.algorithm import scratch_parts
from fxquant.backends.cpu.layers.problem import per_axis
from fxquant.backends.cpu.threads import scratch_tag
from fxquant.program import formulas
from fxquant.steps import Activation

Method = Literal["tiles", "rows", "depthwise"]
"""Dequantize a panel once for many rows; stream it once for each of a few; or work channel by channel."""

SPAN = 128
"""Columns of a panel that are dequantized at a time."""
_CHAINS = 2


class Ending(NamedTuple):
    activation: Activation | None
    residual_itemsize: int
    """Zero without a residual."""
    rounds: bool
    rescales: bool
    carries_nan: bool
    """Whether a NaN is written like any other float. Otherwise the kernel gives up."""


def gather_windows(k: Builder, storage: Storage) -> None:
    """Writes one group's inputs for each of `rows` windows as a row of floats, and each window's pixel."""
    first, rows, group, staged, pixels = k.parameters(I64, I64, I64, PTR, PTR)
    x, inputs, zeros = Stored(k, "x", storage), k.integer("group_inputs"), k.value(0.0, F32.x(k.lanes))
    lengths, kernel, strides, dilations, starts = (
        per_axis(k, kind) for kind in ("input", "kernel", "stride", "dilation", "start")
    )
    with k.loop(0, rows) as row:
        sample, *window = k.unravel(first + row, *per_axis(k, "windows"))
        pixel = sample
        placement = (per_axis(k, kind) for kind in ("output", "first", "step"))
        for place, length, offset, step in zip(window, *placement, strict=True):
            pixel = pixel * length + offset + place * step
        k.store(pixel, pixels + row * 8)
        cursor = k.variable(staged + row * k.integer("staged_pitch"))
        with ExitStack() as loops:
            source, inside = sample, sample >= 0
            for axis in range(3):
                tap = loops.enter_context(k.loop(0, kernel[axis]))
                place = starts[axis] + window[axis] * strides[axis] + tap * dilations[axis]
                source, inside = source * lengths[axis] + place, inside & place.within(lengths[axis])
            for is_inside in k.either(inside):
                for index, valid in k.vectors(inputs):
                    channel = group * inputs + index
                    address = x.pointer + source * k.integer("x_pitch") + channel * x.itemsize
                    k.store(x.load(address, channel, valid) if is_inside else zeros, cursor.value + index * 4)
            cursor.value += inputs * 4
        for vector in range(panel_vectors(k.target)):
            k.store(zeros, cursor.value + vector * zeros.type.size)


def epilogue_rows(k: Builder, ending: Ending) -> None:
    """The epilogue of `rows` rows of sums, for `count` channels from `first` on."""
    sums, rows, pixels, first, count = k.parameters(PTR, I64, PTR, I64, I64)
    floats = F32.x(k.lanes)
    with k.loop(0, rows) as row:
        pixel = k.load(I64, pixels + row * 8)
        for index, valid in k.vectors(count):
            channel = first + index
            wanted = {
                "multiplier": True,
                "offset": True,
                "residual_multiplier": ending.residual_itemsize,
                "inverse": ending.rescales,
            }
            multiplier, offset, residual_multiplier, inverse = (
                k.load(floats, k.pointer(name) + channel * 4) if used else None
                for name, used in wanted.items()
            )
            rounding = formulas.Rounding(inverse, k.real("low"), k.real("high"), 0) if ending.rounds else None
            epilogue = formulas.Epilogue(multiplier, offset, residual_multiplier, ending.activation, rounding)
            residual = None
            if size := ending.residual_itemsize:
                address = k.pointer("residual") + pixel * k.integer("residual_pitch") + channel * size
                stored = k.load_first((F32 if size == 4 else I8).x(k.lanes), address, valid)
                residual = stored.to(F32, signed=False)
            total = k.load_first(floats, sums + (row * panel_width(k.target) + index) * 4, valid)
            result = formulas.apply_epilogue(k, total, epilogue, residual)
            if not ending.carries_nan:
                k.flag_nan(result)
            if ending.rounds:
                result = k.target.round_to_bytes(k, [result], k.integer("zero_point"))
            address = k.pointer("y") + pixel * k.integer("y_pitch") + channel * (1 if ending.rounds else 4)
            k.store_first(result, address, valid)


def _multiply_tiles(k: Builder, panel: Panel, staged: Value, rows: Value, count: Value, sums: Value) -> None:
    (floats,), columns, row_bytes = scratch_parts(k, "floats"), k.integer("columns"), 4 * panel.width
    with k.loop(0, (rows + (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS) as row:
        k.store(k.value(0.0, F32.x(panel.width)), sums + row * row_bytes)
    with k.loop(0, columns, SPAN) as start:
        stop = k.minimum(start + SPAN, columns)
        for first, end, scales, zero_points in panel.runs(start, stop):
            with k.loop(first, end) as column:
                weights = list(map(Value.__mul__, panel.centred(column, zero_points), scales))
                k.store(k.join(weights), floats + (column - start) * row_bytes)
        pitch = k.integer("staged_pitch")
        k.routine("product")(staged + start * 4, pitch, 4, rows, floats, stop - start, count, sums, row_bytes)


def _multiply_row(k: Builder, panel: Panel, row: Value, sums: Value, depthwise: bool) -> None:
    vector, vectors = F32.x(k.lanes), range(panel_vectors(k.target))
    totals = [k.variable(0.0, vector) for _ in vectors]
    for first, end, scales, zero_points in panel.runs(k.value(0, I64), k.integer("columns")):
        chains = [[k.variable(0.0, vector) for _ in vectors] for _ in range(_CHAINS)]
        if panel.bits == 4 and not depthwise:
            most, first = panel.nibble_sums(row, first, end, zero_points)
            chains[0] = [k.variable(part) for part in most]
        middle = end - (end - first) % _CHAINS
        for start, stop, used in ((first, middle, chains), (middle, end, chains[:1])):
            with k.loop(start, stop, len(used)) as column:
                for extra, chain in enumerate(used):
                    if depthwise:
                        tap = row + (column + extra) * k.integer("group_inputs") * 4
                        inputs = k.load(F32.x(panel.width), tap).split(k.lanes)
                    else:
                        inputs = [k.load(F32, row + (column + extra) * 4)] * len(chain)
                    weights = panel.centred(column + extra, zero_points)
                    for total, x, weight in zip(chain, inputs, weights, strict=True):
                        total.value = k.multiply_add(weight, x, total.value)
        for index, total in enumerate(totals):
            joined = sum((chain[index].value for chain in chains[1:]), chains[0][index].value)
            total.value = k.multiply_add(joined, scales[index], total.value)
    k.store(k.join([total.value for total in totals]), sums)


def float_layer(k: Builder, method: Method, bits: int) -> None:
    """A task is one panel of one group, for a block of windows."""
    staged, pixels, sums = scratch_parts(k, "staged pixels sums")
    block, groups, panels, outputs = k.integers("block groups panels group_outputs")
    with k.tasks() as task:
        number, group, index = k.unravel(task, groups, panels)
        rows = k.minimum(block, k.integer("windows") - number * block)
        tag = number * groups + group + 1
        with k.when(k.load(I64, scratch_tag(k)).differs(tag)):
            k.routine("gather")(number * block, rows, group, staged, pixels)
            k.store(tag, scratch_tag(k))
        panel = Panel(k, group * panels + index, bits)
        first = index * panel.width
        count = k.minimum(outputs - first, panel.width)
        if method == "tiles":
            _multiply_tiles(k, panel, staged, rows, count, sums)
        else:
            with k.loop(0, rows) as row:
                start = staged + row * k.integer("staged_pitch") + (first * 4 if method == "depthwise" else 0)
                _multiply_row(k, panel, start, sums + row * (4 * panel.width), method == "depthwise")
        k.routine("epilogue")(sums, rows, pixels, group * outputs + first, count)
