"""The three transforms of a Winograd conv, over the axes h and w.

Inputs and weights become int16 without loss. Products and results wrap around in int32, which is harmless
because the true result, times the power of two in the divisor, is known to fit.
"""

import itertools
from collections.abc import Iterator

from fxquant.backends.cpu.codegen import I8, I16, I32, I64, PTR, Builder, Value
from fxquant.backends.cpu.layers.epilogue import PLACE, grid_of, set_place
from fxquant.backends.cpu.layers.problem import BLOCK, output_plane, per_axis
from fxquant.backends.cpu.layers.staging import padding_bytes
from fxquant.backends.cpu.layers.toom_cook import Form, combination, evaluated, interpolated


def split_divisor(high: Form, wide: Form) -> tuple[int, int]:
    """The odd factor of the results' divisor, and its number of twos."""
    divisor = high.divisor * wide.divisor
    twos = (divisor & -divisor).bit_length() - 1
    return divisor >> twos, twos


def _walk(k: Builder, pointer: Value, stride: Value) -> Iterator[Value]:
    """Addresses `stride` apart, made one from the other so that they take one register."""
    while True:
        yield pointer
        pointer = k.pinned(pointer + stride)


def _list_tile(
    k: Builder, forms: tuple[Form, Form], sample: Value, d: Value, corner: list[Value], places: Value
) -> None:
    """The places of one tile's results. `d` and `corner` are its first window."""
    kinds = "windows", "output", "first", "step", "dilation"
    windows, output, first, step, gap = (per_axis(k, kind)[1:] for kind in kinds)
    grid, plane = grid_of(k, sample), output_plane(k, sample, d)
    height = k.where(d < k.integer("windows_d"), windows[0], 0)
    for row in range(forms[0].outputs):
        h = corner[0] + row * gap[0]
        line = (plane * output[0] + first[0] + h * step[0]) * output[1] + first[1]
        width = k.where(h < height, windows[1], 0)
        for column in range(forms[1].outputs):
            w = corner[1] + column * gap[1]
            pixel = k.where(w < width, line + w * step[1], -1)
            set_place(k, places, row * forms[1].outputs + column, pixel, grid)


def transform_inputs(k: Builder, high: Form, wide: Form, deep: bool) -> None:
    """Stages `count` tiles as (position, tile, channel), and lists the places of their results.

    For a `deep` kernel, consecutive tiles lie behind one another along d.
    """
    first, count, staging, patch, places = k.parameters(I64, I64, PTR, PTR, PTR)
    channels, pitch, x_pitch, patch_pitch = k.integers("channels pitch x_pitch patch_pitch")
    sizes, gaps, starts = (per_axis(k, kind)[1:] for kind in ("input", "dilation", "start"))
    forms, stored = (high, wide), I8.x(2 * k.lanes)
    with k.loop(0, count) as tile:
        if deep:
            sample, *indices, d = k.unravel(first + tile, *k.integers("tiles_h tiles_w tiles_d"))
        else:
            sample, d, *indices = k.unravel(first + tile, *k.integers("tiles_d tiles_h tiles_w"))
        # A dilated conv is several plain ones, on grids that interleave.
        corner = [
            i // gap * gap * f.outputs + i % gap for i, gap, f in zip(indices, gaps, forms, strict=True)
        ]
        _list_tile(k, forms, sample, d, corner, places + tile * (PLACE * high.outputs * wide.outputs))

        top, left = corner[0] + starts[0], corner[1] + starts[1]
        plane, depth = d + k.integer("start_d"), k.integer("input_d")
        line, height = (sample * depth + plane) * sizes[0] + top, k.where(plane.within(depth), sizes[0], 0)
        source = k.variable(k.pointer("x") + (line * sizes[1] + left) * x_pitch)
        down, across = k.variable(gaps[0] * sizes[1] * x_pitch), k.variable(gaps[1] * x_pitch)
        bottom, right = top + (high.size - 1) * gaps[0], left + (wide.size - 1) * gaps[1]
        with k.when(((top | left) < 0) | (bottom >= height) | (right >= sizes[1])):
            # A tile at the border is copied first, with its padding.
            whole = I8.x(4 * k.lanes)
            with k.loop(0, high.size) as row, k.loop(0, wide.size) as column:
                pixel = source.value + row * down.value + column * across.value
                inside = (top + row * gaps[0]).within(height) & (left + column * gaps[1]).within(sizes[1])
                for present in k.either(inside):
                    zero = None if present else padding_bytes(k, sample, whole.lanes)
                    with k.loop(0, channels, whole.lanes, at_least_once=True) as channel:
                        copied = k.load(whole, pixel + channel) if zero is None else zero
                        k.store(copied, patch + (row * wide.size + column) * patch_pitch + channel)
            source.value, down.value, across.value = patch, wide.size * patch_pitch, patch_pitch

        with k.loop(0, channels, stored.lanes, at_least_once=True) as channel:
            columns = []
            for start in itertools.islice(_walk(k, source.value + channel, across.value), wide.size):
                pixels = (k.load(stored, start + row * down.value) for row in range(high.size))
                columns.append(evaluated(high.inputs, [pixel.to(I16, signed=False) for pixel in pixels]))
            targets = _walk(k, staging + tile * pitch + channel * 2, k.integer("staged_stride"))
            for values in zip(*columns, strict=True):
                for value in evaluated(wide.inputs, values):
                    k.store(value, next(targets))


def transform_weights(k: Builder, high: Form, wide: Form) -> None:
    """From `count` vectors of int8 weights, each with all its taps, to the panels of one row of positions."""
    row, weights, count, panels, stride = k.parameters(I64, PTR, I64, PTR, I64)
    stored = I8.x(2 * k.lanes)
    for index, coefficients in enumerate(high.weights):
        with k.when(row.equals(index)), k.loop(0, count, at_least_once=True) as vector:
            taps, columns = weights + vector * (high.taps * wide.taps * stored.size), []
            for w in range(wide.taps):
                pointers = (taps + (h * wide.taps + w) * stored.size for h in range(high.taps))
                columns.append(combination(coefficients, [k.load(stored, p).to(I16) for p in pointers]))
            for position, value in enumerate(evaluated(wide.weights, columns)):
                k.store(value, panels + position * stride + vector * (2 * stored.size))


def transform_results(k: Builder, high: Form, wide: Form) -> None:
    """From the products of `count` tiles, `width` bytes of a block each, to rows of sums."""
    products, count, width, initial, sums = k.parameters(PTR, I64, I64, PTR, PTR)
    vector, (odd, twos) = I32.x(k.lanes), split_divisor(high, wide)
    block, inverse = BLOCK * vector.size, (pow(odd, -1, 2**32) + 2**31) % 2**32 - 2**31
    with k.loop(0, count) as tile, k.loop(0, width, vector.size, at_least_once=True) as offset:
        sources = _walk(k, products + tile * block + offset, k.integer("product_stride"))
        rows = [
            interpolated(wide.results, [k.load(vector, next(sources)) for _ in range(wide.size)])
            for _ in range(high.size)
        ]
        target = sums + tile * (high.outputs * wide.outputs * block) + offset
        for w, values in enumerate(zip(*rows, strict=True)):
            for h, scaled in enumerate(interpolated(high.results, values)):
                total = (scaled * inverse >> twos) + k.load(vector, initial + offset)
                k.store(total, target + (h * wide.outputs + w) * block)
