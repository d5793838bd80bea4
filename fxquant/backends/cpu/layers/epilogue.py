"""From int32 sums to the output: scale, bias, residual, activation and rounding."""

import dataclasses
from typing import Any, NamedTuple

import torch

from fxquant.backends.cpu.codegen import F32, I8, I32, I64, PTR, Builder, Value
from fxquant.backends.cpu.codegen.jit import Binding
from fxquant.backends.cpu.layers.problem import BLOCK
from fxquant.backends.cpu.memory import LINE, ceil_div
from fxquant.backends.cpu.resources import Resources
from fxquant.program import formulas
from fxquant.steps import Activation, Layer

PLACE, GRID_AT = 16, 8
"""Each row of sums has a place: its output pixel (int64, negative for none), then its sample's grid.

A grid is the input's zero point (int32) and its step (float32). Only layers that round their own input need
them here.
"""


ROWS_AHEAD = 12
"""Output and residual are prefetched so many pixels ahead: the CPU does not foresee such short, strided runs."""


class Variant(NamedTuple):
    activation: Activation | None
    residual_itemsize: int
    """Zero without a residual."""
    dynamic: bool
    rounds: bool
    rescales: bool
    saturates: bool
    """The result is in steps from zero and fits int32, so packing does the clamping."""
    float_sums: bool
    """The sums come as float32, with the zero point taken off: those of 16-bit inputs need not fit int32."""

    @property
    def prefetches(self) -> bool:
        """Bytes alone are written fast enough."""
        return bool(self.residual_itemsize) or not self.rounds


def grid_of(k: Builder, sample: Value) -> Value:
    return k.load(I64, k.pointer("grids") + sample * k.integer("grid_pitch"))


def set_place(k: Builder, places: Value, row: Value | int, pixel: Value, grid: Value) -> None:
    k.store(pixel, places + row * PLACE)
    k.store(grid, places + row * PLACE + GRID_AT)


def epilogue(k: Builder, variant: Variant, vectors: int, ragged: bool) -> None:
    """The epilogue of `rows` rows of one block, which starts at `channel`. A ragged block ends inside a vector."""
    sums, rows, places, channel = k.parameters(PTR, I64, PTR, I64)
    floats, integers = F32.x(k.lanes), I32.x(k.lanes)
    valid = [*[None] * (vectors - 1), k.integer("last_lanes") if ragged else None]

    def coefficient(name: str, column: int, wanted: object = True) -> Any:
        return k.load(floats, k.pointer(name) + (channel + column * k.lanes) * 4) if wanted else None

    def epilogue(column: int) -> formulas.Epilogue:
        rounding = None
        if variant.rounds and not variant.saturates:
            inverse = coefficient("inverse", column, variant.rescales)
            rounding = formulas.Rounding(inverse, k.real("low"), k.real("high"), 0)
        residual = coefficient("residual_multiplier", column, variant.residual_itemsize)
        multiplier, offset = coefficient("multiplier", column), coefficient("offset", column)
        return formulas.Epilogue(multiplier, offset, residual, variant.activation, rounding)

    def linear_part(row: Value, pixel: Value, column: int) -> Value:
        total = k.load(integers, sums + row * (BLOCK * integers.size) + column * integers.size)
        residual = input_scale = None
        if variant.dynamic:
            grid = places + row * PLACE + GRID_AT
            input_scale = k.load(F32, grid + 4)
            if not variant.float_sums:
                total -= coefficient("weight_sums", column).view(I32) * k.load(I32, grid)
        if size := variant.residual_itemsize:
            start = k.pointer("residual") + channel * size + pixel * k.integer("residual_pitch")
            stored = (F32 if size == 4 else I8).x(k.lanes)
            residual = k.load_first(stored, start + column * stored.size, valid[column]).to(F32, signed=False)
        total = total.view(F32) if variant.float_sums else total.to(F32)
        return formulas.combine(total, epilogues[column], residual, input_scale)

    def results_of(row: Value, pixel: Value) -> list[Value]:
        """The activation takes one long vector, so that its parts' instructions alternate and none waits."""
        whole = k.join([linear_part(row, pixel, column) for column in range(vectors)])
        parts = zip(formulas.activate(k, whole, variant.activation).split(k.lanes), epilogues, strict=True)
        return [y if own.rounding is None else formulas.to_levels(k, y, own.rounding) for y, own in parts]

    def prefetch(name: str, itemsize: int, pixel: Value) -> None:
        start = k.pointer(name) + channel * itemsize + (pixel + ROWS_AHEAD) * k.integer(f"{name}_pitch")
        for offset in range(0, vectors * k.lanes * itemsize, LINE):
            k.prefetch(start + offset)

    epilogues = [epilogue(column) for column in range(vectors)]
    output = k.pointer("y") + channel * (1 if variant.rounds else 4)
    with k.loop(0, rows) as row:
        pixel = k.load(I64, places + row * PLACE)
        with k.when(pixel >= 0):
            if variant.prefetches:
                prefetch("y", 1 if variant.rounds else 4, pixel)
            if variant.residual_itemsize:
                prefetch("residual", variant.residual_itemsize, pixel)
            results = results_of(row, pixel)
            destination = output + pixel * k.integer("y_pitch")
            if variant.rounds:
                count = k.integer("last_lanes") + (vectors - 1) * k.lanes if ragged else None
                k.store_first(_bytes(k, variant, results), destination, count)
            else:
                for column, vector in enumerate(results):
                    k.store_first(vector, destination + column * floats.size, valid[column])


def _bytes(k: Builder, variant: Variant, results: list[Value]) -> Value:
    if variant.saturates:
        low, high = (k.real(limit).to(I32).to(I8) for limit in ("low", "high"))
        return k.target.saturate_to_bytes(k, results, low, high)
    if variant.residual_itemsize == 4 or variant.dynamic:
        for vector in results:
            k.flag_nan(vector)
    return k.target.round_to_bytes(k, results, k.integer("zero_point"))


def block_widths(group_channels: int, lanes: int) -> list[tuple[int, bool]]:
    """The vectors of a whole block and of a group's narrower last one, if any, and whether each is ragged."""
    whole, rest = divmod(group_channels, BLOCK * lanes)
    return [(BLOCK, False)] * (whole > 0) + [(ceil_div(rest, lanes), rest % lanes > 0)] * (rest > 0)


class EpilogueCode:
    """A layer's epilogue, as variants of `epilogue` and their constant arguments."""

    def __init__(
        self, layer: Layer, resources: Resources, reach: torch.Tensor, pixels: int, float_sums: bool
    ) -> None:
        """`reach` is the largest size that each channel's sum can have. Channels repeat for merged `pixels`."""
        self._resources, formats = resources, resources.program.formats
        epilogue = layer.epilogue(formats, resources.constants)
        rounding, residual = epilogue.rounding, epilogue.residual_multiplier
        vectors = {name: getattr(epilogue, name) for name in ("multiplier", "offset", "residual_multiplier")}
        self.arguments: dict[str, Any] = {}
        if rounding is not None:
            vectors["inverse"] = rounding.inverse
            self.arguments = dataclasses.asdict(dataclasses.replace(rounding, inverse=None))
        for name, vector in vectors.items():
            if vector is not None:
                self.arguments[name] = resources.constant(vector.flatten().expand(len(reach)).repeat(pixels))

        residual_itemsize = 0 if residual is None else 1 if layer.inputs[1] in formats else 4
        rescales = rounding is not None and rounding.inverse is not None
        largest = reach * epilogue.multiplier.flatten().abs() + epilogue.offset.flatten().abs()
        largest = largest + (0 if residual is None else 255 * residual.flatten().abs())
        bounded = layer.mode == "static" and residual_itemsize != 4 and bool((largest < 2**30).all())
        in_steps = rounding is not None and not (rescales or rounding.zero_point or epilogue.activation)
        output = rounding is not None, rescales, bounded and in_steps
        self.variant = Variant(
            epilogue.activation, residual_itemsize, layer.rounds_input, *output, float_sums
        )

    def routines(self, group_channels: int, weight_sums: torch.Tensor) -> list[Binding]:
        """For a whole block and, if that is another, for the last block of a group."""
        resources, lanes = self._resources, self._resources.target.lanes
        arguments = {**self.arguments, "last_lanes": group_channels % lanes}
        if self.variant.dynamic and not self.variant.float_sums:
            arguments["weight_sums"] = resources.constant(weight_sums.to(torch.int32))
        widths = block_widths(group_channels, lanes)
        return [resources.routine(epilogue, self.variant, *width).partial(arguments) for width in widths]
