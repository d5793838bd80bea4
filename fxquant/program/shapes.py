"""The shape of every step's output, and the errors for inputs that do not fit.

Lengths may be symbolic integers, so they are only compared and computed with.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fxquant import steps
from fxquant.program import geometry
from fxquant.program.geometry import misfit, normal_axis
from fxquant.program.program import Constants, Program, Step
from fxquant.program.sizes import Shape, evaluate

Shapes = Mapping[str, Shape]
ShapeRule = Callable[[Any, Shapes], Shape]
Rule = TypeVar("Rule", bound=ShapeRule)

RULES: dict[type[Step], ShapeRule] = {}


def shape_rule(*step_types: type[Step]) -> Callable[[Rule], Rule]:
    """Register `rule(step, shapes)`, which gives a step's output shape from those of earlier values."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(step_types, rule))
        return rule

    return register


def infer(program: Program, constants: Constants, input_shapes: Sequence[Sequence[int]]) -> dict[str, Shape]:
    """The shape of every value. Raises `InputError` if a step cannot take what it is given."""
    shapes = {name: tuple(shape) for name, shape in zip(program.inputs, input_shapes, strict=True)}
    for step in program.steps:
        shapes[step.output] = output_shape(step, program, constants, shapes)
    return shapes


def output_shape(step: Step, program: Program, constants: Constants, shapes: Shapes) -> Shape:
    shape = RULES[type(step)](step, shapes)
    # A step has no way to see a constant, so lengths that only constants fix are checked here.
    quant = program.formats.get(step.output)
    if quant is not None and quant.gain is not None:
        _check_channels(step, shape, quant.axis, constants[quant.gain].shape[0])
    if isinstance(step, steps.Affine):
        _check_channels(step, shape, 1, constants[step.scale].shape[0])
    if isinstance(step, steps.PRelu) and (slopes := constants[step.slopes].shape[0]) > 1:
        _check_channels(step, shape, 1, slopes)
    return shape


def broadcast(step: Step, first: Shape, second: Shape) -> Shape:
    rank = max(len(first), len(second))
    pairs = zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True)
    lengths = []
    for a, b in pairs:
        # A fixed 1 gives way unasked: a free length that is 1 on the example would compare equal to it.
        if type(a) is int and a == 1:
            lengths.append(b)
        elif (type(b) is int and b == 1) or a == b or b == 1:
            lengths.append(a)
        elif a == 1:
            lengths.append(b)
        else:
            raise misfit(step, f"shapes {first} and {second} do not broadcast")
    return tuple(lengths)


def _check_channels(step: Step, shape: Shape, axis: int, channels: int) -> None:
    if not -len(shape) <= axis < len(shape) or shape[axis] != channels:
        raise misfit(step, f"expected {channels} channels on axis {axis}, but the shape is {shape}")


def _image(step: Step, shapes: Shapes, rank: int) -> Shape:
    """The first input's shape: channels and `rank` non-empty spatial axes, with or without a batch."""
    shape = shapes[step.inputs[0]]
    if len(shape) not in (rank + 1, rank + 2):
        raise misfit(step, f"expected {rank + 2} dimensions ({rank + 1} unbatched), but the shape is {shape}")
    if any(length == 0 for length in shape[-rank:]):
        raise misfit(step, f"an input of shape {shape} has an empty spatial axis")
    return shape


def _spatial(step: Step, shape: Shape, lengths: Sequence[int]) -> Shape:
    """`shape` with new trailing lengths."""
    if any(length < 1 for length in lengths):
        raise misfit(step, f"an input of shape {shape} is too small: its output would be {tuple(lengths)}")
    return (*shape[: len(shape) - len(lengths)], *lengths)


def _with_residual(step: steps.Layer, shapes: Shapes, shape: Shape, axis: int, channels: int) -> Shape:
    shape = (*shape[:axis], channels, *shape[len(shape) + axis + 1 :])
    return broadcast(step, shape, shapes[step.inputs[1]]) if len(step.inputs) > 1 else shape


@shape_rule(steps.Linear)
def _linear(step: steps.Linear, shapes: Shapes) -> Shape:
    shape = shapes[step.inputs[0]]
    _check_channels(step, shape, -1, step.weight.shape[1])
    return _with_residual(step, shapes, shape, -1, step.weight.shape[0])


@shape_rule(steps.Conv)
def _conv(step: steps.Conv, shapes: Shapes) -> Shape:
    outputs, inputs, *kernel = step.weight.shape
    shape, axis = _image(step, shapes, len(kernel)), -len(kernel) - 1
    _check_channels(step, shape, axis, inputs * step.groups)
    padding = geometry.conv_padding(step, shapes)
    lengths = [
        geometry.window_count(n + before + after, k, s, d)
        for n, (before, after), k, s, d in zip(
            shape[axis + 1 :], padding, kernel, step.stride, step.dilation, strict=True
        )
    ]
    return _with_residual(step, shapes, _spatial(step, shape, lengths), axis, outputs)


@shape_rule(steps.ConvTranspose)
def _conv_transpose(step: steps.ConvTranspose, shapes: Shapes) -> Shape:
    inputs, outputs, *kernel = step.weight.shape
    shape, axis = _image(step, shapes, len(kernel)), -len(kernel) - 1
    _check_channels(step, shape, axis, inputs)
    least, extra = geometry.transposed_lengths(step, shapes), geometry.output_padding(step, shapes)
    lengths = [n + more for n, more in zip(least, extra, strict=True)]
    return _with_residual(step, shapes, _spatial(step, shape, lengths), axis, outputs * step.groups)


@shape_rule(steps.Convert, steps.Activate, steps.Affine)
def _same(step: Step, shapes: Shapes) -> Shape:
    return shapes[step.inputs[0]]


@shape_rule(steps.PRelu)
def _prelu(step: steps.PRelu, shapes: Shapes) -> Shape:
    normal_axis(step, 0, shapes[step.inputs[0]])
    return shapes[step.inputs[0]]


@shape_rule(steps.Binary)
def _binary(step: steps.Binary, shapes: Shapes) -> Shape:
    return broadcast(step, shapes[step.inputs[0]], shapes[step.inputs[-1]])


@shape_rule(steps.Cat)
def _cat(step: steps.Cat, shapes: Shapes) -> Shape:
    # torch lets a one-dimensional empty tensor join anything.
    parts = [shapes[name] for name in step.inputs if shapes[name] != (0,)] or [(0,)]
    axis = normal_axis(step, step.axis, parts[0])
    before, after = parts[0][:axis], parts[0][axis + 1 :]
    if any(
        len(part) != len(parts[0]) or (part[:axis], part[axis + 1 :]) != (before, after) for part in parts
    ):
        raise misfit(step, f"shapes {parts} cannot be joined on axis {step.axis}")
    return (*before, sum(part[axis] for part in parts), *after)


@shape_rule(steps.Pad)
def _pad(step: steps.Pad, shapes: Shapes) -> Shape:
    rank = len(step.amounts) // 2
    shape = shapes[step.inputs[0]] if step.mode == "constant" else _image(step, shapes, rank)
    if rank > len(shape):
        raise misfit(step, f"cannot pad {rank} axes of a tensor of shape {shape}")
    lengths = []
    for n, (before, after) in zip(shape, geometry.pad_amounts(step, shapes), strict=True):
        widest = {"reflect": n - 1, "circular": n}.get(step.mode)
        too_wide = widest is not None and (before > widest or after > widest)
        if too_wide or n + before < 0 or n + after < 0 or n + before + after < 0:
            raise misfit(step, f"{step.mode} padding of {(before, after)} does not fit the shape {shape}")
        lengths.append(n + before + after)
    return tuple(lengths) if step.mode == "constant" else _spatial(step, shape, lengths[-rank:])


@shape_rule(steps.Upsample, steps.Interpolate)
def _resize(step: steps.Upsample | steps.Interpolate, shapes: Shapes) -> Shape:
    rank = len(step.size or step.scale_factor or ())
    shape = _image(step, shapes, rank)
    if len(shape) != rank + 2:
        raise misfit(step, f"expected {rank + 2} dimensions, but the shape is {shape}")
    if step.size is not None:
        return _spatial(step, shape, [evaluate(size, shapes) for size in step.size])
    factors = zip(shape[2:], step.scale_factor or (), strict=True)
    return _spatial(step, shape, [n * int(f) if f == int(f) else math.floor(n * f) for n, f in factors])


@shape_rule(steps.MaxPool, steps.AvgPool)
def _pool(step: steps.Pool, shapes: Shapes) -> Shape:
    rank = len(step.kernel)
    shape = _image(step, shapes, rank)
    dilation = step.dilation if isinstance(step, steps.MaxPool) else (1,) * rank
    axes = zip(shape[-rank:], step.kernel, step.stride, dilation, step.padding, strict=True)
    return _spatial(step, shape, [geometry.pooled_length(*axis, step.ceil_mode) for axis in axes])


@shape_rule(steps.AdaptiveAvgPool)
def _adaptive_pool(step: steps.AdaptiveAvgPool, shapes: Shapes) -> Shape:
    shape = _image(step, shapes, len(step.size))
    axes = zip(shape[-len(step.size) :], step.size, strict=True)
    return _spatial(step, shape, [n if size is None else evaluate(size, shapes) for n, size in axes])


@shape_rule(steps.Mean, steps.Reduce)
def _reduce(step: steps.Mean | steps.Reduce, shapes: Shapes) -> Shape:
    shape = shapes[step.inputs[0]]
    axes = {normal_axis(step, axis, shape) for axis in step.axes}
    if len(axes) != len(step.axes):
        raise misfit(step, f"axes {step.axes} name one axis of the shape {shape} twice")
    if isinstance(step, steps.Reduce) and step.op == "max" and any(shape[axis] == 0 for axis in axes):
        raise misfit(step, f"the shape {shape} has no maximum along axes {step.axes}")
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if step.keepdim or i not in axes)


@shape_rule(steps.Reshape)
def _reshape(step: steps.Reshape, shapes: Shapes) -> Shape:
    source = shapes[step.inputs[0]]
    wanted = [evaluate(size, shapes) for size in step.shape]
    count, lengths = math.prod(source), list(wanted)
    free = [i for i, n in enumerate(wanted) if n == -1]
    known = math.prod(n for n in wanted if n != -1)
    if len(free) == 1 and known > 0:
        lengths[free[0]] = count // known
    if any(n < 0 for n in lengths) or math.prod(lengths) != count:
        raise misfit(step, f"a tensor of shape {source} cannot be viewed as {tuple(wanted)}")
    return tuple(lengths)


@shape_rule(steps.Flatten)
def _flatten(step: steps.Flatten, shapes: Shapes) -> Shape:
    shape = shapes[step.inputs[0]] or (1,)
    start, stop = normal_axis(step, step.start, shape), normal_axis(step, step.end, shape) + 1
    if start >= stop:
        raise misfit(step, f"cannot flatten axes {step.start} to {step.end} of the shape {shape}")
    return (*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


@shape_rule(steps.Permute, steps.Transpose)
def _permute(step: steps.Permute | steps.Transpose, shapes: Shapes) -> Shape:
    shape = shapes[step.inputs[0]]
    return tuple(shape[axis] for axis in geometry.axis_order(step, shape))


@shape_rule(steps.Slice)
def _slice(step: steps.Slice, shapes: Shapes) -> Shape:
    shape = shapes[step.inputs[0]]
    axis = normal_axis(step, step.axis, shape)
    return (*shape[:axis], geometry.slice_range(step, shapes)[1], *shape[axis + 1 :])


@shape_rule(steps.Select)
def _select(step: steps.Select, shapes: Shapes) -> Shape:
    shape = shapes[step.inputs[0]]
    axis = normal_axis(step, step.axis, shape)
    if not -shape[axis] <= step.index < shape[axis]:
        raise misfit(step, f"index {step.index} is outside axis {step.axis} of the shape {shape}")
    return (*shape[:axis], *shape[axis + 1 :])


@shape_rule(steps.LayerNorm)
def _layer_norm(step: steps.LayerNorm, shapes: Shapes) -> Shape:
    _check_channels(step, shapes[step.inputs[0]], -1, step.width)
    return shapes[step.inputs[0]]


@shape_rule(steps.GroupNorm)
def _group_norm(step: steps.GroupNorm, shapes: Shapes) -> Shape:
    _check_channels(step, shapes[step.inputs[0]], 1, step.channels)
    return shapes[step.inputs[0]]


@shape_rule(steps.Softmax)
def _softmax(step: steps.Softmax, shapes: Shapes) -> Shape:
    normal_axis(step, step.axis, shapes[step.inputs[0]])
    return shapes[step.inputs[0]]


@shape_rule(steps.Attention)
def _attention(step: steps.Attention, shapes: Shapes) -> Shape:
    query, key, value, *mask = (shapes[name] for name in step.inputs)
    if min(len(query), len(key), len(value)) < 2 or query[-1] != key[-1] or key[-2] != value[-2]:
        raise misfit(step, f"a query {query}, a key {key} and a value {value} do not fit together")
    scores = (*broadcast(step, query[:-2], key[:-2]), query[-2], key[-2])
    if mask and broadcast(step, scores, mask[0]) != scores:
        raise misfit(step, f"a mask of shape {mask[0]} does not fit scores of shape {scores}")
    if (group := geometry.value_group(step, shapes)) > 1:
        value = (*value[:-3], value[-3] * group, *value[-2:])
    return (*broadcast(step, scores[:-2], value[:-2]), query[-2], value[-1])


@shape_rule(steps.Embedding)
def _embedding(step: steps.Embedding, shapes: Shapes) -> Shape:
    return (*shapes[step.inputs[0]], step.weight.shape[1])
