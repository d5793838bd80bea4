"""Any conv as a matrix product, with one row for each window."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fxquant.backends.cpu.codegen import I64, Builder, Value
from fxquant.backends.cpu.codegen.jit import Binding, Routine
from fxquant.backends.cpu.layers import algorithm, overflows, wide_product
from fxquant.backends.cpu.layers.algorithm import Algorithm, scratch_layout, scratch_parts
from fxquant.backends.cpu.layers.epilogue import PLACE, ROWS_AHEAD, Variant
from fxquant.backends.cpu.layers.multiply import (
    Product,
    multiply,
    pack_panels,
    prefetch_count,
    prefetch_stride,
)
from fxquant.backends.cpu.layers.problem import BLOCK, LINE_SIZES, Filter, Sizes, block_channels
from fxquant.backends.cpu.layers.staging import gather_windows, list_places
from fxquant.backends.cpu.memory import ceil_div, round_up
from fxquant.backends.cpu.plan import LaunchPlan
from fxquant.backends.cpu.resources import Resources
from fxquant.backends.cpu.targets import Target
from fxquant.backends.cpu.threads import scratch_tag

_L1_BAND = 24 << 10
_MOST_ROWS = 128
_NEAR_ZERO = 24
"""Up to this zero point, bytes are small as they are."""


def direct(k: Builder, product: Product, gathers: bool, float_sums: bool) -> None:
    """A task is one block of a group's channels, for one band of windows."""
    rows, band, at_once = k.integers("rows band at_once")
    groups, blocks, outputs, dwords = k.integers("groups blocks outputs dwords")
    staging, places, sums = scratch_parts(k, "staging places sums")
    panel_channels, block = len(k.target.tile_rows) * k.lanes, BLOCK * k.lanes
    small, overflow_count = product.startswith("small"), scratch_tag(k) + 8

    def stage(first: Value, count: Value, inputs: Value) -> None:
        list_places(k, first, count, places)
        if gathers:
            k.routine("gather")(first, count, inputs, staging)
        if small:
            source = (staging, k.integer("pitch")) if gathers else (in_place, k.integer("x_pitch"))
            (records,) = scratch_parts(k, "records")
            k.routine("take_overflows")(*source, count, places, staging, records, overflow_count)
            with k.when(k.load(I64, overflow_count).equals(overflows.TOO_MANY)):
                k.routine("gather_words")(first, count, inputs, staging)

    def multiply_panel(group: Value, channel: Value, row: Value, count: Value, target: Value) -> None:
        panel = k.pointer("weights") + group * k.integer("group_bytes") + channel * dwords * 4
        initial = k.pointer("initial") + (group * outputs + channel) * 4
        last = channel + panel_channels >= outputs
        upcoming = panel + dwords * (4 * panel_channels) + prefetch_count(k, product, row, dwords) * fetch
        rest = initial, target, upcoming, fetch
        if not small:
            source = (staging if gathers else in_place) + row * k.integer("pitch")
            own_places = [places + row * PLACE] if float_sums else []
            return k.routine_if(last, "multiply")(source, count, panel, *rest, *own_places)
        found, (records, wide) = k.load(I64, overflow_count), scratch_parts(k, "records wide")
        for too_many in k.either(found.equals(overflows.TOO_MANY)):
            if too_many:
                vectors = (k.minimum(outputs - channel, panel_channels) + k.lanes - 1) // k.lanes
                k.routine("widen_panel")(panel, vectors, wide)
                k.routine_if(last, "multiply_words")(staging, count, wide, *rest)
            else:
                k.routine_if(last, "multiply")(staging, count, panel, *rest)
                k.routine_if(last, "add_overflows")(records, found, panel, target)

    begin, end, _ = k.task_range()
    with k.loop(begin // blocks, (end + blocks - 1) // blocks) as unit:
        band_index, group = k.unravel(unit, groups)
        first, inputs = band_index * band, group * k.integer("channels")
        count = k.minimum(band, rows - first)
        in_place = k.pointer("x") + first * k.integer("x_pitch") + inputs
        with k.when(k.load(I64, scratch_tag(k)).differs(unit + 1)):
            k.store(unit + 1, scratch_tag(k))
            stage(first, count, inputs)
        fetch = prefetch_stride(k, product, dwords * (4 * panel_channels), count, dwords)
        with k.loop(k.maximum(begin - unit * blocks, 0), k.minimum(end - unit * blocks, blocks)) as index:
            start = index * block
            epilogue = k.routine_if(index.equals(blocks - 1), "epilogue")
            with k.loop(0, count, at_once) as row:
                some = k.minimum(count - row, at_once)
                with k.loop(start, k.minimum(start + block, outputs), panel_channels) as channel:
                    multiply_panel(group, channel, row, some, sums + (channel - start) * 4)
                epilogue(sums, some, places + row * PLACE, group * outputs + start)


def product_for(filter: Filter, zero_point: int | None, target: Target) -> Product:
    if filter.weights.dtype != torch.int8:
        return "words"
    if target.byte_products:
        return "bytes"
    # Images, with their few channels, fill their range. Few outputs would not repay the search for overflows.
    outputs, inputs = len(filter.weights) // filter.groups, filter.weights.shape[1]
    if not target.small_tile_rows or inputs <= 4 or outputs <= 2 * target.lanes:
        return "words"
    return "small" if zero_point is not None and zero_point <= _NEAR_ZERO else "small signed"


class Tiling(NamedTuple):
    """All that the choice of bands depends on, but for the call."""

    dwords: int
    outputs: int
    groups: int
    blocks: int
    block_bytes: int
    staged_bytes: int
    """Of one row."""
    tile: int
    most_rows: int
    at_once: int | None
    small: bool


class Staging(NamedTuple):
    """What follows from the input's layout, whatever its size."""

    routine: Binding
    gathers: dict[str, Binding]
    """Variants of `gather_windows`, by argument name."""
    tiling: Tiling


class Direct(Algorithm):
    name = "direct"

    def __init__(
        self,
        filter: Filter,
        resources: Resources,
        zero_point: int | None,
        epilogue: Variant,
        is_wide: bool,
    ) -> None:
        """With `is_wide` the input is int16. An epilogue that takes float sums gets them from `wide_product`."""
        super().__init__(filter, resources)
        target = self.target
        weights, self.groups = algorithm.joined_groups(filter, target.lanes)
        self.group_channels, self.is_wide = len(weights) // self.groups, is_wide
        self.channels = weights.shape[1] * (1 + is_wide)
        """The bytes of one group in a pixel of the input."""
        self.kernel, self.dilation = filter.kernel, filter.dilation
        self.pointwise = filter.kernel == filter.stride == filter.step == (1, 1, 1)
        self.product: Product = "words" if is_wide else product_for(filter, zero_point, target)
        self.small, self.itemsize = self.product.startswith("small"), 2 if self.product == "words" else 1
        matrix = weights.permute(0, 2, 3, 4, 1).reshape(self.groups, self.group_channels, 1, -1)
        self.length = matrix.shape[-1]
        if self.small and self.length % 8:
            matrix = F.pad(matrix, (0, -self.length % 8))
        matrix = matrix.to(torch.int16) if self.itemsize == 2 else matrix
        packed = pack_panels(matrix, resources, 4 // self.itemsize)
        if self.product == "small signed":
            packed ^= -128
        self.dwords = ceil_div(matrix.shape[-1] * self.itemsize, 4)
        self.blocks = ceil_div(self.group_channels, block_channels(target))
        self.arguments |= self.panel_arguments(packed, self.groups, zero_point, self.itemsize)
        self.arguments.update(blocks=self.blocks, channels=self.channels, dwords=self.dwords)
        self._float_sums = is_wide and epilogue.float_sums
        if self._float_sums:
            self.arguments["initial"] = resources.constant(self.weight_sums.to(torch.int32))
            self._chunk = wide_product.longest_chunk(weights)
        self._block_bytes, self._tile = 4 * block_channels(target), self.tile_rows
        # Few weights stay in the cache anyway, and then it is better that the band does too.
        budget = _L1_BAND if packed.nbytes <= _L1_BAND else target.l2_bytes * 3 // 8
        self._most_rows = min(budget // (4 * self.dwords + self._block_bytes), _MOST_ROWS)
        # A few rows at a time, so that what `epilogue` prefetches arrives during the next product.
        self._at_once = round_up(ROWS_AHEAD, self._tile) if epilogue.prefetches and not self.small else None
        self._stagings: dict[tuple[int, bool, bool], Staging] = {}

    def _staging(self, x_pitch: int, unpadded: bool, is_line: bool) -> Staging:
        in_place = unpadded and (self.is_wide or (self.itemsize == 1 and not self.target.signed_bytes))
        routine, vector = self.resources.routine, 4 * self.target.lanes
        span = self.kernel[2] if x_pitch == self.channels and self.dilation[2] == 1 else 1
        taps = [range(0, size * gap, gap) for size, gap in zip(self.kernel, self.dilation, strict=True)]
        runs, run = list(itertools.product(taps[0], taps[1], taps[2][::span])), span * self.channels

        def gather(itemsize: int, dwords: int) -> tuple[Routine, int]:
            width = min(max(1 << (run - 1).bit_length(), 16), max(vector // itemsize, 16))
            pitch = algorithm.odd_lines(4 * dwords + max(width * itemsize, vector))
            return routine(gather_windows, itemsize, width, run <= width, self.is_wide), pitch

        gathers = {} if in_place else {"gather": gather(1 if self.is_wide else self.itemsize, self.dwords)}
        pitch = round_up(4 * self.dwords + 4, vector) if self.small else x_pitch
        if gathers:
            pitch = gathers["gather"][1]
        sizes = {"pitch": pitch, "dwords": self.dwords, "length": self.length}
        arguments: dict[str, Any] = {
            "span": span,
            "pitch": pitch,
            "x_pitch": x_pitch,
            **(LINE_SIZES if is_line else {}),
        }
        arguments.update(runs=list(itertools.chain(*runs)), run_count=len(runs))
        if self._float_sums:
            arguments |= wide_product.routines(self, pitch, self.dwords, self._chunk)
        else:
            arguments |= self.for_panels("multiply", multiply, self.product, **sizes)
        if self.small:
            signed, gathers["gather_words"] = self.product == "small signed", gather(2, 2 * self.dwords)
            words = {"pitch": gathers["gather_words"][1], "dwords": 2 * self.dwords}
            arguments |= self.for_panels("multiply_words", multiply, "words", **words)
            arguments |= self.for_panels("add_overflows", overflows.add_overflows, signed)
            arguments["take_overflows"] = routine(overflows.take_overflows, signed).bind(sizes)
            arguments["widen_panel"] = routine(overflows.widen_panel, signed).bind(sizes)
        arguments |= self.arguments
        return Staging(
            routine(direct, self.product, not in_place, self._float_sums).partial(arguments),
            {name: code.partial(arguments | {"row_pitch": pitch}) for name, (code, pitch) in gathers.items()},
            Tiling(
                *(self.dwords, self.group_channels, self.groups, self.blocks, self._block_bytes),
                max((pitch for _, pitch in gathers.values()), default=0),
                *(self._tile, self._most_rows, self._at_once, self.small),
            ),
        )

    def plan(self, plan: LaunchPlan, sizes: Sizes, arguments: dict[str, Any]) -> None:
        unpadded = self.pointwise and sizes.input == sizes.windows and not any(sizes.start)
        key = arguments["x_pitch"], unpadded, unpadded and sizes.input[:2] == sizes.output[:2] == (1, 1)
        if (staging := self._stagings.get(key)) is None:
            staging = self._stagings[key] = self._staging(*key)
        for name, gather in staging.gathers.items():
            arguments[name] = gather.bind(arguments)
        banding, tasks = _banding(staging.tiling, sizes.batch * math.prod(sizes.windows), plan.threads)
        arguments |= banding
        plan.add(staging.routine.bind(arguments), tasks, banding["scratch"])


@functools.lru_cache(maxsize=64)
def _banding(tiling: Tiling, rows: int, threads: int) -> tuple[dict[str, int], int]:
    """The arguments that follow from the number of rows, and the tasks. Like layers share the answer."""
    dwords, outputs, groups, blocks, block_bytes, staged_bytes, tile, most_rows, at_once, small = tiling
    # Threads that split the channels all read every row; those that split the rows, every weight.
    row_bytes = 4 * dwords
    splits_channels = row_bytes * outputs > 2 * rows * (row_bytes + outputs)
    shares = groups * (blocks if splits_channels else min(2, blocks))
    band = algorithm.band_rows(rows, most_rows, tile, threads, shares)
    layout = scratch_layout(
        places=band * PLACE,
        sums=band * block_bytes,
        staging=band * staged_bytes,
        records=small and overflows.record_bytes(band, dwords),
        wide=small * 2 * dwords * block_bytes,
    )
    tasks = ceil_div(rows, band) * groups * blocks
    return {**layout, "rows": rows, "band": band, "at_once": at_once or band}, tasks
