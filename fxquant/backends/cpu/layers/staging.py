"""Copying input bytes to a worker's scratch, in the form that the dot product takes."""

from collections.abc import Iterator
from contextlib import contextmanager

from fxquant.backends.cpu.codegen import I8, I16, I64, PTR, Builder, Value
from fxquant.backends.cpu.layers.epilogue import grid_of, set_place
from fxquant.backends.cpu.layers.problem import per_axis
from fxquant.backends.cpu.targets import Target


def operand_shift(target: Target, itemsize: int) -> int:
    """What staging subtracts from every byte."""
    return 128 if itemsize == 1 and target.signed_bytes else 0


def as_operand(k: Builder, stored: Value, itemsize: int) -> Value:
    if itemsize == 2:
        return stored.to(I16, signed=False)
    return stored ^ -128 if k.target.signed_bytes else stored


def padding_bytes(k: Builder, sample: Value, count: int, wide: bool = False) -> Value:
    """So many bytes of input that stand for zero. A `wide` input is int16."""
    return grid_of(k, sample).to(I16 if wide else I8).splat(count // (1 + wide)).view(I8)


@contextmanager
def _lines(k: Builder, first: Value, count: Value) -> Iterator[tuple[Value, Value, list[Value]]]:
    """Splits a range of windows into runs along w. Gives a run's first row, its length and its (n, d, h, w)."""
    windows, row = per_axis(k, "windows"), k.variable(0)
    with k.repeat_while(lambda: row.value < count, at_least_once=True):
        position = k.unravel(first + row.value, *windows)
        length = k.minimum(windows[2] - position[3], count - row.value)
        yield row.value, length, position
        row.value += length


def list_places(k: Builder, first: Value, count: Value, places: Value) -> None:
    with _lines(k, first, count) as (row, length, (sample, *position)):
        pixel, grid = sample, grid_of(k, sample)
        axes = zip(position, per_axis(k, "output"), per_axis(k, "first"), per_axis(k, "step"), strict=True)
        for index, size, start, step in axes:
            pixel = pixel * size + start + index * step
        with k.loop(0, length, at_least_once=True) as offset:
            set_place(k, places, row + offset, pixel + offset * k.integer("step_w"), grid)


def gather_windows(k: Builder, itemsize: int, width: int, short: bool, wide: bool) -> None:
    """Writes each window's bytes as one row (im2col), `width` at a time. `short` runs take one such copy.

    A run is `span` pixels of `channels` bytes that are adjacent in the input. `runs` lists the (d, h, w) of
    each within a window. Copies overshoot, into what is written next or into the row's padding. A `wide`
    input is int16 already, and is copied as bytes.
    """
    first, count, channel, rows = k.parameters(I64, I64, I64, PTR)
    channels, span, pitch, x_pitch = k.integers("channels span row_pitch x_pitch")
    sizes, strides, starts = (per_axis(k, kind) for kind in ("input", "stride", "start"))
    runs, run_bytes = k.table("runs"), channels * span

    def copy(destination: Value, source: Value | None, length: Value) -> None:
        def piece(offset: Value | int) -> None:
            stored = zero if source is None else k.load(I8.x(width), source + offset)
            k.store(as_operand(k, stored, itemsize), destination + offset * itemsize)

        if short:
            return piece(0)
        with k.loop(0, length, width, at_least_once=True) as offset:
            piece(offset)

    with (
        _lines(k, first, count) as (row, length, (sample, *position)),
        k.loop(0, k.integer("run_count")) as run,
    ):
        zero = padding_bytes(k, sample, width, wide)
        d, h, w = (position[axis] * strides[axis] + starts[axis] + runs(3 * run + axis) for axis in range(3))
        line = k.pointer("x") + channel + ((sample * sizes[0] + d) * sizes[1] + h) * sizes[2] * x_pitch
        line_width = k.where(d.within(sizes[0]) & h.within(sizes[1]), sizes[2], 0)
        interior = k.maximum(line_width - span + 1, 0)
        with k.loop(0, length, at_least_once=True) as offset:
            left = w + offset * strides[2]
            destination = rows + row * pitch + run * run_bytes * itemsize + offset * pitch
            for inside in k.either(left.within(interior)):
                if inside:
                    copy(destination, line + w * x_pitch + offset * (strides[2] * x_pitch), run_bytes)
                    continue
                with k.loop(0, span, at_least_once=True) as tap:
                    for present in k.either((left + tap).within(line_width)):
                        source = line + (left + tap) * x_pitch if present else None
                        copy(destination + tap * channels * itemsize, source, channels)
