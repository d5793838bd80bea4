"""Attention's generated code, in which lanes run along the queries.

A task takes a few panels of one head's queries through the keys, a chunk at a time. Each query keeps its largest
score so far, its weights' total and its weighted values, and scales the last two down when the largest grows (the
online softmax of Milakov and Gimelshein). So the scores stay in the first-level cache however long the sequence is,
and nothing is ever reduced across lanes.

With `words`, both products are in int16, at twice the multiplies per instruction. Every query, key and value has a
scale of its own, so a token that is masked does not change the others' results.

- Queries and keys are scaled to a length of `_LEVELS`, so by Cauchy-Schwarz their product fits int32. Rounding adds
  noise of 1/12 to each element, which leaves a score with an error of `|q| |k| / (sqrt(6) * _LEVELS)`. Where
  `|q| |k|` may pass `_LONGEST_PRODUCT`, the scores are computed in float instead.
- A value is scaled to a peak of `_LEVELS`, and that peak moves into its key's weight. A query's weights within one
  chunk are then scaled to a sum of `_LEVELS`, so their product fits too. Equal weights get 341 levels each (61 dB),
  and a long tail of small weights is not lost beside a large one in another chunk.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from fxquant.backends.cpu.blocks import outer_offsets
from fxquant.backends.cpu.codegen import F32, I8, I32, I64, Builder, Value
from fxquant.backends.cpu.copy import transposed
from fxquant.backends.cpu.formats import Storage, Stored
from fxquant.backends.cpu.kernels.float_product import panel_width
from fxquant.backends.cpu.kernels.softmax import LOWEST, exp_of_negative
from fxquant.backends.cpu.layers.algorithm import scratch_parts
from fxquant.backends.cpu.threads import scratch_tag

Mask = Literal["bool", "float", "fill"]
"""What hides the scores where it is false, what is added to them, and what replaces them where it is true."""

CHUNK = 96
"""Keys: whole tiles and whole vectors on every target. Their scores for 64 queries take 24 KiB."""
PANEL_ROWS = 5
"""Rows of a panel's state besides its queries and sums: one for each of `_Panel`'s numbers per query."""

_FILLED = math.inf
"""Stands in `bias` for a score that is replaced. A mask that really adds it makes the kernel give up."""
_LEVELS = 32767.0
_LONGEST_PRODUCT = 512.0
"""At this, a weight errs by 0.6 % (44 dB), which is about what rounding a tensor to bytes costs."""
_TINY = 1e-12
"""Sizes below this count as this, which keeps their inverses, and products of two, finite and normal."""
_LARGEST = 1e30
"""A chunk's weights times values of this size still add up within float32."""


class Variant(NamedTuple):
    storages: tuple[Storage, ...]
    """Of the query, key, value and result."""
    masks: tuple[Mask, ...]
    """Fills come last."""
    words: bool


def _paired(k: Builder, first: Value, second: Value, factor: Value) -> Value:
    """Two vectors of floats times `factor`, rounded to the two int16 of each lane."""
    # Near 1.5 * 2**23 floats are one apart, so the sum's low bits are the rounded number.
    low, high = (k.multiply_add(x, factor, 1.5 * 2**23).view(I32) for x in (first, second))
    return (low & 0xFFFF) | (high << 16)


def _factor_for(k: Builder, squares: Value) -> Value:
    """What scales a vector with this squared length to at most `_LEVELS`.

    It keeps four bits, so that the order in which a target adds the squares all but never changes it.
    """
    return ((_LEVELS / k.maximum(k.sqrt(squares), _TINY)).view(I32) & -(1 << 19)).view(F32)


def _load_finite(k: Builder, tensor: Stored, row: Value, feature: Value, valid: Value | None) -> Value:
    """Gives up on NaN and infinity, which in torch also spread through the masked chunks that are skipped here."""
    vector = tensor.load(row + feature * tensor.itemsize, feature, valid)
    k.flag_nan(vector * 0.0)
    return vector


def _stage_floats(k: Builder, tensor: Stored, start: Value, width: Value, target: Value) -> None:
    pitch, staged_pitch = k.integers(f"{tensor.name}_pitch staged_{tensor.name}_pitch")
    with k.loop(0, k.integer("keys")) as row:
        for feature, valid in k.vectors(width):
            vector = _load_finite(k, tensor, start + row * pitch, feature, valid)
            k.store(vector, target + row * staged_pitch + feature * 4)


def _stage_key_words(k: Builder, key: Stored, start: Value) -> None:
    """A dword of a key holds a feature from each half of it, which takes no shuffle."""
    staged, scales, largest = scratch_parts(k, "keys key_scales largest_key_scale")
    depth, half, pitch, staged_pitch = k.integers("depth half_depth key_pitch staged_key_pitch")
    most = k.variable(0.0, F32)
    with k.loop(0, k.integer("keys")) as index:
        row, squares = start + index * pitch, k.variable(0.0, F32.x(k.lanes))
        for feature, valid in k.vectors(depth):
            vector = _load_finite(k, key, row, feature, valid)
            squares.value = k.multiply_add(vector, vector, squares.value)
        factor = _factor_for(k, k.reduce(squares.value, Value.__add__))
        with k.loop(0, half, k.lanes) as feature:
            first, second = (key.load(row + at * 4, valid=depth - at) for at in (feature, feature + half))
            k.store(_paired(k, first, second, factor), staged + index * staged_pitch + feature * 4)
        k.store(1.0 / factor, scales + index * 4)
        most.value = k.maximum(most.value, 1.0 / factor)
    k.store(most.value, largest)


def _stage_value_words(k: Builder, value: Stored, start: Value) -> None:
    """A dword holds one feature of two neighbouring values. A last one without a neighbour is doubled."""
    staged, peaks = scratch_parts(k, "values value_peaks")
    keys, features, pitch, staged_pitch = k.integers("keys features value_pitch staged_value_pitch")
    with k.loop(0, keys, 2) as index:
        rows, factors = [start + at * pitch for at in (index, k.minimum(index + 1, keys - 1))], []
        for place, row in enumerate(rows):
            sizes = k.variable(_TINY, F32.x(k.lanes))
            for feature, valid in k.vectors(features):
                sizes.value = k.maximum(sizes.value, k.absolute(_load_finite(k, value, row, feature, valid)))
            peak = k.reduce(sizes.value, k.maximum)
            with k.when(peak > _LARGEST):
                k.give_up()
            k.store(peak, peaks + (index + place) * 4)
            factors.append(_LEVELS / peak)
        for feature, valid in k.vectors(features):
            first, second = (
                value.load(row + feature * 4, valid=valid) * f for row, f in zip(rows, factors, strict=True)
            )
            words = _paired(k, first, second, k.value(1.0, F32))
            k.store(words, staged + index // 2 * staged_pitch + feature * 4)


class _Panel:
    """The queries from `first` on that one register tile is wide. Each of its rows has a float for each query."""

    def __init__(self, k: Builder, variant: Variant, index: Value, first: Value) -> None:
        self.k, self.variant, self.first = k, variant, first
        self.pitch, self.vector = 4 * panel_width(k.target), F32.x(k.lanes)
        self.columns = k.minimum(k.integer("queries") - first, panel_width(k.target))
        (states,) = scratch_parts(k, "panels")
        state = states + index * k.integer("panel_rows") * self.pitch
        self.top, self.total, self.scales, self.old_share, self.new_share, self.sums = (
            state + row * self.pitch for row in range(PANEL_ROWS + 1)
        )
        self.queries = self.sums + k.integer("features") * self.pitch
        self.words = self.queries + ((k.integer("depth") + (k.lanes - 1)) & -k.lanes) * self.pitch
        self.scores, self.bias, self.products = scratch_parts(k, "scores bias products")

    @contextmanager
    def _vectors(self) -> Iterator[Value]:
        """The offset, within a row, of each vector that holds queries."""
        with self.k.loop(0, self.columns * 4, self.vector.size, at_least_once=True) as offset:
            yield offset

    def _rows_of(self, start: Value, pitch: Value, offset: Value) -> list[Value]:
        """A tensor's row for each query of a vector. Past the end, the last one repeats."""
        first, last = self.first + offset // 4, self.k.integer("queries") - 1
        return [start + self.k.minimum(first + lane, last) * pitch for lane in range(self.k.lanes)]

    def _load(self, start: Value, row: Value | int = 0) -> Value:
        return self.k.load(self.vector, start + row * self.pitch)

    def begin(self, query: Stored, start: Value) -> None:
        k, depth, zeros = self.k, self.k.integer("depth"), self.k.value(0.0, self.vector)
        with self._vectors() as offset:
            rows, staged = self._rows_of(start, k.integer("query_pitch"), offset), self.queries + offset
            with k.loop(0, depth, k.lanes) as feature:
                block = [_load_finite(k, query, row, feature, depth - feature) for row in rows]
                for index, vector in enumerate(transposed(block)):
                    k.store(vector * k.real("scale"), staged + (feature + index) * self.pitch)
            k.store(k.value(LOWEST, self.vector), self.top + offset)
            k.store(zeros, self.total + offset)
            with k.loop(0, k.integer("features")) as feature:
                k.store(zeros, self.sums + offset + feature * self.pitch)
        if self.variant.words:
            with self._vectors() as offset:
                self._round_queries(offset)

    def _round_queries(self, offset: Value) -> None:
        """For an odd depth, the row after the last is zero: it came from lanes that were not loaded."""
        k, staged, half = self.k, self.queries + offset, self.k.integer("half_depth")
        squares = k.variable(0.0, self.vector)
        with k.loop(0, half) as row:
            first, second = self._load(staged, row), self._load(staged, row + half)
            squares.value += k.multiply_add(first, first, second * second)
        factor = _factor_for(k, squares.value)
        k.store(1.0 / factor, self.scales + offset)
        with k.loop(0, half) as row:
            words = _paired(k, self._load(staged, row), self._load(staged, row + half), factor)
            k.store(words, self.words + offset + row * self.pitch)

    def attend(self, chunk: Value, key_rows: Value, mask_rows: list[Value]) -> None:
        """Takes in the keys of one chunk."""
        k, is_causal = self.k, self.k.integer("causal") > 0
        seen = k.where(is_causal, k.minimum(self.first + self.columns, k.integer("keys")), k.integer("keys"))
        count = k.minimum(seen - chunk, CHUNK)
        shows = count > 0
        if self.variant.masks:
            shows &= self._stage_masks(mask_rows, chunk, count)
        with k.when(shows):
            hides_future = is_causal & (chunk + count > self.first + 1)
            with k.when(hides_future):
                self._hide_future(chunk, count)
            if not self.variant.masks:
                (zeros,) = scratch_parts(k, "zeros")
                bias = k.where(hides_future, self.bias, zeros), k.where(hides_future, self.pitch, 0)
            else:
                bias = self.bias, k.value(self.pitch, I64)
            self._score(chunk, count, key_rows, *bias)
            with self._vectors() as offset:
                self._weigh(chunk, count, offset)
            self._add_values(chunk, count)

    def _stage_masks(self, starts: list[Value], chunk: Value, count: Value) -> Value:
        """Writes what the masks add to each score to `bias`, or `_FILLED`. Returns whether any key is in sight."""
        k, kinds, shown = self.k, self.variant.masks, self.k.variable(0, I32.x(self.k.lanes))
        elements = [F32 if kind == "float" else I8 for kind in kinds]
        pitches = [k.integer(f"mask{index}_pitch") for index in range(len(kinds))]

        def combined(stored: Iterable[Value]) -> Value:
            added = None
            for kind, vector in zip(kinds, stored, strict=True):
                if kind == "float":
                    added = vector if added is None else added + vector
                    if "fill" in kinds:
                        k.flag_nan(added - _FILLED)
                    continue
                holds, others = vector.to(I32, signed=False).differs(0), 0.0 if added is None else added
                added = (
                    k.where(holds, _FILLED, others) if kind == "fill" else k.where(holds, others, -math.inf)
                )
            assert added is not None
            shown.value |= added.differs(-math.inf).to(I32)
            return added

        with self._vectors() as offset:
            for is_shared in k.either(functools.reduce(operator.or_, pitches).equals(0)):
                if is_shared:
                    with k.loop(0, count) as key:
                        places = zip(elements, starts, strict=True)
                        added = combined(
                            k.load(t, at + (chunk + key) * t.size).splat(k.lanes) for t, at in places
                        )
                        k.store(added, self.bias + offset + key * self.pitch)
                    continue
                rows = [self._rows_of(*mask, offset) for mask in zip(starts, pitches, strict=True)]
                with k.loop(0, count, k.lanes) as key:

                    def load(index: int, row: Value) -> Value:
                        place = row + (chunk + key) * elements[index].size
                        k.prefetch(place + k.integer(f"mask{index}_ahead"), level=2)
                        return k.load_first(elements[index].x(k.lanes), place, count - key)

                    block = [
                        combined(itertools.starmap(load, enumerate(own))) for own in zip(*rows, strict=True)
                    ]
                    for lane, vector in enumerate(transposed(block)):
                        k.store(vector, self.bias + offset + (key + lane) * self.pitch)
        return k.any(shown.value.differs(0))

    def _hide_future(self, chunk: Value, count: Value) -> None:
        k = self.k
        with self._vectors() as offset, k.loop(0, count) as key:
            place = self.bias + offset + key * self.pitch
            is_future = k.first_lanes(k.maximum(chunk + key - self.first - offset // 4, 0), k.lanes)
            k.store(
                k.where(is_future, -math.inf, self._load(place) if self.variant.masks else 0.0),
                place,
            )

    def _score(self, chunk: Value, count: Value, key_rows: Value, bias: Value, bias_pitch: Value) -> None:
        """Fills `scores`, raises `top` to the largest, and notes by what that shrinks the earlier weights."""
        k, (keys,), staged_pitch = self.k, scratch_parts(self.k, "keys"), self.k.integer("staged_key_pitch")

        def multiply(routine: str, rows: Value, pitch: Value, panel: Value, steps: str) -> None:
            results = self.columns, self.scores, self.pitch
            k.routine(routine)(rows + chunk * pitch, pitch, 4, count, panel, k.integer(steps), *results)

        def finish(in_words: bool) -> None:
            with self._vectors() as offset:
                scores, old = self.scores + offset, self._load(self.top + offset)
                scales, top = self._load(self.scales + offset) if in_words else old, k.variable(old)

                def score(key: Value) -> Value:
                    product, added = (
                        self._load(scores, key),
                        k.load(self.vector, bias + offset + key * bias_pitch),
                    )
                    if in_words:
                        key_scale = k.load(F32, scratch_parts(k, "key_scales")[0] + (chunk + key) * 4)
                        total = k.multiply_add(product.view(I32).to(F32) * scales, key_scale, added)
                    else:
                        total = product + added
                    fills = "fill" in self.variant.masks
                    return k.where(added.equals(_FILLED), k.real("fill"), total) if fills else total

                # Two keys at a time, so that the loop does not wait for each maximum.
                with k.loop(0, count, 2, at_least_once=True) as key:
                    pair = [(at, score(at)) for at in (key, k.minimum(key + 1, count - 1))]
                    for at, vector in pair:
                        k.store(vector, scores + at * self.pitch)
                    top.value = k.maximum(top.value, k.maximum(pair[0][1], pair[1][1]))
                k.store(top.value, self.top + offset)
                k.store(exp_of_negative(k, old - top.value), self.old_share + offset)

        if not self.variant.words:
            multiply("float_product", keys, staged_pitch, self.queries, "depth")
            return finish(False)
        for in_words in k.either(self._has_short_products()):
            if in_words:
                multiply("word_product", keys, staged_pitch, self.words, "half_depth")
            else:
                multiply("float_product", key_rows, k.integer("key_pitch"), self.queries, "depth")
            finish(in_words)

    def _has_short_products(self) -> Value:
        k, (key_scale,) = self.k, scratch_parts(self.k, "largest_key_scale")
        largest = k.variable(0.0, self.vector)
        with self._vectors() as offset:
            largest.value = k.maximum(largest.value, self._load(self.scales + offset))
        return ~k.any(largest.value * k.load(F32, key_scale) > _LONGEST_PRODUCT / _LEVELS**2)

    def _weigh(self, chunk: Value, count: Value, offset: Value) -> None:
        """Turns one vector's scores into weights. In words, two keys share a row."""
        k, scores, top = self.k, self.scores + offset, self._load(self.top + offset)
        total, size = k.variable(0.0, self.vector), k.variable(0.0, self.vector)
        with k.loop(0, count, at_least_once=True) as key:
            weight = exp_of_negative(k, self._load(scores, key) - top)
            total.value += weight
            if self.variant.words:
                weight *= k.load(F32, scratch_parts(k, "value_peaks")[0] + (chunk + key) * 4)
                size.value += weight
            k.store(weight, scores + key * self.pitch)
        earlier = self._load(self.total + offset), self._load(self.old_share + offset)
        k.store(k.multiply_add(*earlier, total.value), self.total + offset)
        if self.variant.words:
            whole = k.maximum(size.value, _TINY * _TINY)
            k.store(whole * _LEVELS**-2, self.new_share + offset)
            k.store(k.value(0.0, self.vector), scores + count * self.pitch)
            factor = _LEVELS / whole
            with k.loop(0, count, 2, at_least_once=True) as key:
                words = _paired(k, self._load(scores, key), self._load(scores, key + 1), factor)
                k.store(words, scores + key * (self.pitch // 2))

    def _add_values(self, chunk: Value, count: Value) -> None:
        k, (values,), words = self.k, scratch_parts(self.k, "values"), self.variant.words
        pitch, features = k.integers("staged_value_pitch features")
        first, steps = (chunk // 2, (count + 1) // 2) if words else (chunk, count)
        multiply = k.routine("word_product" if words else "float_product")
        multiply(
            values + first * pitch,
            4,
            pitch,
            features,
            self.scores,
            steps,
            self.columns,
            self.products,
            self.pitch,
        )
        with self._vectors() as offset:
            old_share, new_share = self._load(self.old_share + offset), self._load(self.new_share + offset)
            with k.loop(0, features, at_least_once=True) as feature:
                added = self._load(self.products + offset, feature)
                added = added.view(I32).to(F32) * new_share if words else added
                place = self.sums + offset + feature * self.pitch
                k.store(k.multiply_add(self._load(place), old_share, added), place)

    def finish(self, y: Stored, start: Value) -> None:
        """A query whose every key is masked gives zeros in torch's attention, and NaN where that is spelled out."""
        k, features, tile = self.k, self.k.integer("features"), self.k.stack(self.k.lanes * self.vector.size)
        with self._vectors() as offset:
            total, first = self._load(self.total + offset), offset // 4
            k.flag_nan(total)
            with k.when((k.integer("spelled_out") > 0) & k.any(total.equals(0.0))):
                k.give_up()
            inverse = k.where(total > 0.0, 1.0 / total, 0.0)
            with k.loop(0, features, k.lanes) as feature:
                rows = (k.minimum(feature + lane, features - 1) for lane in range(k.lanes))
                block = transposed([self._load(self.sums + offset, row) * inverse for row in rows])
                for index, vector in enumerate(block):
                    k.store(vector, tile + index * self.vector.size)
                with k.loop(0, k.minimum(self.columns - first, k.lanes), at_least_once=True) as lane:
                    place = start + (self.first + first + lane) * k.integer("y_pitch") + feature * y.itemsize
                    vector = k.load(self.vector, tile + lane * self.vector.size)
                    y.store(vector, place, feature, k.minimum(features - feature, k.lanes))


def attend(k: Builder, variant: Variant) -> None:
    query, key, value, y = map(Stored, [k] * 4, ("query", "key", "value", "y"), variant.storages)
    width, (queries, block) = panel_width(k.target), k.integers("queries block")

    @contextmanager
    def panels() -> Iterator[_Panel]:
        with k.loop(0, k.minimum(block, queries - first), width, at_least_once=True) as column:
            yield _Panel(k, variant, column // width, first + column)

    with k.tasks() as task:
        head, index = k.unravel(task, k.integer("blocks"))
        query_at, key_at, value_at, y_at, *masks_at = outer_offsets(k, head, 4 + len(variant.masks))
        first, key_rows, value_rows = index * block, key.pointer + key_at, value.pointer + value_at
        with k.when(k.load(I64, scratch_tag(k)).differs(head + 1)):
            keys, values, zeros = scratch_parts(k, "keys values zeros")
            if variant.words:
                _stage_key_words(k, key, key_rows)
                _stage_value_words(k, value, value_rows)
            else:
                _stage_floats(k, key, key_rows, k.integer("depth"), keys)
                _stage_floats(k, value, value_rows, k.integer("features"), values)
            k.store(k.value(0.0, F32.x(width)), zeros)
            k.store(head + 1, scratch_tag(k))
        with panels() as panel:
            panel.begin(query, query.pointer + query_at)
        with k.loop(0, k.integer("keys"), CHUNK) as chunk, panels() as panel:
            panel.attend(chunk, key_rows, [k.pointer(f"mask{i}") + at for i, at in enumerate(masks_at)])
        with panels() as panel:
            panel.finish(y, y.pointer + y_at)
