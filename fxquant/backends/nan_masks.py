"""Which elements of each value a NaN in the inputs reaches, worked out from the steps' geometry alone.

A mask is a bool array of its value's rank that broadcasts against it: an axis along which nothing varies has
length 1. After one conv all channels of a pixel are alike, so a mask is usually far smaller than its value,
and following it costs far less than the step. They are NumPy arrays because most are tiny, and there an op's
overhead is its whole cost.
"""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F

from fxquant import steps
from fxquant.backends.portable.moves import linear_neighbours
from fxquant.program import geometry
from fxquant.program.program import Step
from fxquant.program.sizes import Shape

Mask = np.ndarray


@dataclass
class Reach:
    """The masks of one call. A value that no NaN reaches has none."""

    shapes: Mapping[str, Shape]
    channels_last: Container[str]
    """The values that the float model would hold channels-last."""
    masks: dict[str, Mask]

    def of(self, name: str) -> Mask:
        mask = self.masks.get(name)
        return np.zeros((1,) * len(self.shapes[name]), bool) if mask is None else mask

    def follow(self, step: Step) -> None:
        if any(name in self.masks for name in step.inputs):
            self.note(step.output, RULES[type(step)](step, self.of(step.inputs[0]), self))

    def note(self, name: str, mask: Mask) -> None:
        if np.count_nonzero(mask):
            self.masks[name] = np.asarray(mask)


Rule = TypeVar("Rule", bound=Callable[[Any, Mask, Reach], Mask])

RULES: dict[type[Step], Callable[[Any, Mask, Reach], Mask]] = {}
"""For each step that has a native kernel, its output's mask from that of its first input."""


def _rule(*step_types: type[Step]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(step_types, rule))
        return rule

    return register


# One axis at a time. Windows, paddings and resizings are all separable.


def _any(mask: Mask, axes: int | tuple[int, ...]) -> Mask:
    return np.logical_or.reduce(mask, axes, keepdims=True)


def _part(mask: Mask, axis: int, start: int | None, stop: int | None, step: int = 1) -> Mask:
    return mask[(slice(None),) * (axis % mask.ndim) + (slice(start, stop, step),)]


def _with_length(shape: Sequence[int], axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis:][1:])


def _spread(mask: Mask, axis: int, length: int, move: Callable[..., Mask], *settings: Any) -> Mask:
    """`move(mask, axis, *settings)`, for a move that may leave some outputs without any input."""
    if mask.shape[axis] > 1:
        return move(mask, axis, *settings)
    fed = _fed(move, length, *settings)
    return mask if fed is None else mask & fed.reshape(_with_length((1,) * mask.ndim, axis, -1))


@functools.lru_cache(maxsize=256)
def _fed(move: Callable[..., Mask], length: int, *settings: Any) -> Mask | None:
    """The outputs of a move that read any input, or None if all do."""
    fed = move(np.ones(length, bool), 0, *settings)
    return None if fed.all() else fed


def _shifted(mask: Mask, axis: int, before: int, length: int) -> Mask:
    """`length` elements, of which the first `before` are new. A negative amount crops."""
    if before == 0 and length == mask.shape[axis]:
        return mask
    result = np.zeros(_with_length(mask.shape, axis, length), bool)
    room = _part(result, axis, max(before, 0), max(before + mask.shape[axis], 0))
    room[...] = _part(mask, axis, max(-before, 0), max(-before, 0) + room.shape[axis])
    return result


def _windows(mask: Mask, axis: int, count: int, kernel: int, stride: int, dilation: int, before: int) -> Mask:
    """Whether any tap of each of `count` windows is set. Each pass doubles the taps that an element covers."""
    mask, taps = _shifted(mask, axis, before, (count - 1) * stride + (kernel - 1) * dilation + 1), 1
    while taps < kernel:
        more = min(taps, kernel - taps)
        mask = _part(mask, axis, None, -more * dilation) | _part(mask, axis, more * dilation, None)
        taps += more
    return _part(mask, axis, None, None, stride)


def _transposed_windows(
    mask: Mask, axis: int, count: int, kernel: int, stride: int, dilation: int, padding: int
) -> Mask:
    """A transposed conv is a plain one over an input whose elements are `stride` apart."""
    apart = np.zeros(_with_length(mask.shape, axis, mask.shape[axis] * stride), bool)
    _part(apart, axis, None, None, stride)[...] = mask
    return _windows(apart, axis, count, kernel, 1, dilation, (kernel - 1) * dilation - padding)


def _slide(step: Step, mask: Mask, reach: Reach, move: Callable[..., Mask], *settings: Sequence[int]) -> Mask:
    """Applies `move` to each spatial axis, with the output's length and that axis's entry of each setting."""
    for axis in range(-len(settings[0]), 0):
        length, count = reach.shapes[step.inputs[0]][axis], reach.shapes[step.output][axis]
        mask = _spread(mask, axis, length, move, count, *(setting[axis] for setting in settings))
    # Deep in a network whole samples are reached, and from then on each step is trivial.
    if math.prod(mask.shape[-len(settings[0]) :]) == 1:
        return mask
    whole = _any(mask, tuple(range(-len(settings[0]), 0)))
    return whole if np.count_nonzero(mask) == np.count_nonzero(whole) * (mask.size // whole.size) else mask


def _within_groups(mask: Mask, axis: int, groups: int, outputs: int) -> Mask:
    """Every channel on `axis` reaches the `outputs // groups` channels of its group."""
    if groups == 1 or mask.shape[axis] == 1:
        return _any(mask, axis)
    if groups == mask.shape[axis] == outputs:
        return mask
    grouped = mask.reshape(*mask.shape[:axis], groups, -1, *mask.shape[axis:][1:])
    return grouped.any(axis % mask.ndim + 1).repeat(outputs // groups, axis)


# The rules.


@_rule(steps.Convert, steps.Activate, steps.Affine, steps.PRelu)
def _same(step: Step, mask: Mask, reach: Reach) -> Mask:
    return mask


@_rule(steps.Binary)
def _with_last_input(step: Step, mask: Mask, reach: Reach) -> Mask:
    return mask | reach.of(step.inputs[1]) if len(step.inputs) > 1 else mask


@_rule(steps.Linear, steps.LayerNorm)
def _whole_rows(step: Step, mask: Mask, reach: Reach) -> Mask:
    return _with_last_input(step, _any(mask, -1), reach)


@_rule(steps.Conv, steps.ConvTranspose)
def _conv(step: steps.Conv | steps.ConvTranspose, mask: Mask, reach: Reach) -> Mask:
    kernel = step.weight.shape[2:]
    axis = -len(kernel) - 1
    mask = _within_groups(mask, axis, step.groups, reach.shapes[step.output][axis])
    if isinstance(step, steps.Conv):
        before = [amount for amount, _ in geometry.conv_padding(step, reach.shapes)]
        mask = _slide(step, mask, reach, _windows, kernel, step.stride, step.dilation, before)
    else:
        mask = _slide(
            step, mask, reach, _transposed_windows, kernel, step.stride, step.dilation, step.padding
        )
    return _with_last_input(step, mask, reach)


@_rule(steps.MaxPool, steps.AvgPool)
def _pool(step: steps.Pool, mask: Mask, reach: Reach) -> Mask:
    dilation = step.dilation if isinstance(step, steps.MaxPool) else (1,) * len(step.kernel)
    return _slide(step, mask, reach, _windows, step.kernel, step.stride, dilation, step.padding)


@_rule(steps.AdaptiveAvgPool)
def _adaptive_pool(step: steps.AdaptiveAvgPool, mask: Mask, reach: Reach) -> Mask:
    for axis in range(-len(step.size), 0):
        length, count = mask.shape[axis], reach.shapes[step.output][axis]
        if length > 1:
            # A window runs to the next one's start, and takes that too unless the border falls between them.
            borders = np.arange(count + 1) * length
            starts, lasts = borders[:-1] // count, (borders[1:] - 1) // count
            mask = np.logical_or.reduceat(mask, starts, axis) | mask.take(lasts, axis)
    return mask


@_rule(steps.Mean, steps.Reduce)
def _reduce(step: steps.Mean | steps.Reduce, mask: Mask, reach: Reach) -> Mask:
    return _any(mask, step.axes) if step.keepdim else _any(mask, step.axes).squeeze(step.axes)


@_rule(steps.Softmax)
def _softmax(step: steps.Softmax, mask: Mask, reach: Reach) -> Mask:
    return _any(mask, step.axis)


@_rule(steps.GroupNorm)
def _group_norm(step: steps.GroupNorm, mask: Mask, reach: Reach) -> Mask:
    return _within_groups(_any(mask, tuple(range(2, mask.ndim))), 1, step.groups, step.channels)


@_rule(steps.Upsample)
def _upsample(step: steps.Upsample, mask: Mask, reach: Reach) -> Mask:
    channels_last = step.inputs[0] in reach.channels_last
    for axis, sources in enumerate(geometry.nearest_sources(step, reach.shapes, channels_last), 2):
        mask = mask.take(sources, axis) if mask.shape[axis] > 1 else mask
    return mask


@_rule(steps.Interpolate)
def _interpolate(step: steps.Interpolate, mask: Mask, reach: Reach) -> Mask:
    for axis, (before, after, _) in enumerate(linear_neighbours(step, reach.shapes), 2):
        if mask.shape[axis] > 1:
            mask = mask.take(before.numpy(), axis) | mask.take(after.numpy(), axis)
    return mask


@_rule(steps.Pad)
def _pad(step: steps.Pad, mask: Mask, reach: Reach) -> Mask:
    lengths = reach.shapes[step.inputs[0]]
    for axis, (before, after) in enumerate(geometry.pad_amounts(step, reach.shapes)):
        if step.mode == "constant":
            mask = _spread(mask, axis, lengths[axis], _shifted, before, before + lengths[axis] + after)
        elif (before or after) and mask.shape[axis] > 1:
            places = torch.arange(lengths[axis], dtype=torch.float64, device="cpu")
            mask = mask.take(F.pad(places[None], (before, after), step.mode)[0].long().numpy(), axis)
    return mask


@_rule(steps.Cat)
def _cat(step: steps.Cat, _: Mask, reach: Reach) -> Mask:
    masks = [reach.of(name) for name in step.inputs]
    common = np.broadcast_shapes(*(_with_length(mask.shape, step.axis, 1) for mask in masks))
    shapes = (_with_length(common, step.axis, reach.shapes[name][step.axis]) for name in step.inputs)
    return np.concatenate(list(map(np.broadcast_to, masks, shapes)), step.axis)


@_rule(steps.Reshape, steps.Flatten)
def _reshape(step: Step, mask: Mask, reach: Reach) -> Mask:
    """Axes are regrouped within runs of equal size. A run along which nothing varies stays of length 1."""
    old, new = (
        list(zip(reach.shapes[step.inputs[0]], mask.shape, strict=True)),
        list(reach.shapes[step.output]),
    )
    before: list[int] = []
    after: list[int] = []
    while old and new:
        sources, targets = [old.pop(0)], [new.pop(0)]
        while (size := math.prod(length for length, _ in sources)) != math.prod(targets):
            if size < math.prod(targets):
                sources.append(old.pop(0))
            else:
                targets.append(new.pop(0))
        varies = any(kept > 1 for _, kept in sources)
        before += [length if varies else 1 for length, _ in sources]
        after += targets if varies else [1] * len(targets)
    return np.broadcast_to(mask, before + [1] * len(old)).reshape(after + new)


@_rule(steps.Permute, steps.Transpose)
def _permute(step: steps.Permute | steps.Transpose, mask: Mask, reach: Reach) -> Mask:
    return mask.transpose(geometry.axis_order(step, mask.shape))


@_rule(steps.Slice)
def _slice(step: steps.Slice, mask: Mask, reach: Reach) -> Mask:
    if mask.shape[step.axis] == 1:
        return mask
    start, count = geometry.slice_range(step, reach.shapes)
    return _part(mask, step.axis, start, start + count * step.step, step.step)


@_rule(steps.Select)
def _select(step: steps.Select, mask: Mask, reach: Reach) -> Mask:
    return mask.take(step.index if mask.shape[step.axis] > 1 else 0, step.axis)


@_rule(steps.Attention)
def _attention(step: steps.Attention, query: Mask, reach: Reach) -> Mask:
    """A NaN score spoils its query's row, and a NaN value its feature, even under a weight of zero."""
    key, value, *masks = map(reach.of, step.inputs[1:])
    if (group := geometry.value_group(step, reach.shapes)) > 1 and value.shape[-3] > 1:
        value = value.repeat(group, -3)
    if step.causal and not masks:
        return _any(query, -1) | _causally_reached(step, _any(key, -1), value, reach)
    masks = [np.broadcast_to(mask, np.broadcast_shapes(mask.shape, (1, 1))) for mask in masks]
    if step.causal:
        past = np.tri(*(reach.shapes[name][-2] for name in step.inputs[:2]), dtype=np.bool_)
        masks = [mask & past for mask in masks]
    rows = [_any(part, -1) for part in (query, *masks)]
    return functools.reduce(np.logical_or, rows, _any(key, (-2, -1)) | _any(value, -2))


def _causally_reached(step: steps.Attention, key: Mask, value: Mask, reach: Reach) -> Mask:
    """torch skips whole blocks of the future, so a NaN value reaches some of the earlier queries.

    Which ones depends on its kernel. So it is asked, with operands that take the same kernel and are narrow.
    """
    real = [list(reach.shapes[name]) for name in step.inputs]
    if (group := geometry.value_group(step, reach.shapes)) > 1:
        real[2][-3] *= group
    if real[0][:-2] == real[1][:-2] == real[2][:-2]:
        for shape in real:
            shape[:-2] = np.broadcast_shapes(key.shape[:-2], value.shape[:-2])
    features = value.shape[-1]
    depth = features + (real[0][-1] != real[2][-1])
    probes = [
        np.zeros((*shape[:-1], n), np.float32)
        for shape, n in zip(real, (depth, depth, features), strict=True)
    ]
    for probe, mask in zip(probes[1:], (key, value), strict=True):
        np.copyto(probe, math.nan, where=mask)
    queries, keys, values = map(torch.from_numpy, probes)
    with torch.autocast("cpu", enabled=False):
        result = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
    # On short rows torch turns scores that are all NaN into zeros. The first key is every query's.
    return np.isnan(result.numpy()) | _part(key, -2, 0, 1)
