"""Elementwise steps, pools and moves of random geometry, against float64 torch."""

import operator
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fxquant import steps
from fxquant.program.sizes import Arithmetic, Dim
from tests.kernels.harness import ACTIVATIONS, CHANNELS, UNNAMED, Case, check, image, pick_activation, seeded


def tensor(rng, least_rank=1):
    rank = rng.randint(least_rank, 5)
    return image(rng, rank - 2, batched=True) if rank > 1 else torch.randn([rng.choice(CHANNELS)] * rank)


def channel_axis(rng, x):
    return 1 - x.dim() if x.dim() > 1 and rng.random() < 0.8 else None


def some_axis(rng, x):
    return rng.randrange(-x.dim(), x.dim())


def convert(rng):
    x = tensor(rng, 0)
    return Case(steps.Convert(**UNNAMED), [x], lambda x: x, channel_axis=channel_axis(rng, x))


def activate(rng):
    x, activation = tensor(rng) * rng.choice([1, 5]), rng.choice(list(ACTIVATIONS))
    step = steps.Activate(**UNNAMED, activation=activation)
    return Case(step, [x], ACTIVATIONS[activation], channel_axis=channel_axis(rng, x))


def binary(rng):
    x, op, (activation, function) = tensor(rng), rng.choice(["add", "sub", "mul"]), pick_activation(rng)
    scalar, inputs = None, [x, torch.randn_like(x)]
    kind = rng.choice(["same", "same", "scalar", "excite", "excite", "any"])
    if kind == "scalar":
        scalar, inputs = rng.uniform(-3, 3), [x]
    elif kind == "excite":
        inputs = rng.sample([x, torch.rand(*x.shape[:2], *(1,) * (x.dim() - 2))], 2)
    elif kind == "any":
        inputs = [torch.randn([rng.choice([n, n, 1]) for n in x.shape[rng.randrange(2) :]]) for _ in range(2)]
    step = steps.Binary(**UNNAMED, op=op, scalar=scalar, activation=activation)
    return Case(
        step,
        inputs,
        lambda a, b=scalar: function(getattr(operator, op)(a, b)),
        channel_axis=channel_axis(rng, x),
    )


def affine(rng):
    x, (activation, function) = tensor(rng, 2), pick_activation(rng)
    constants = {"a": torch.randn(x.shape[1]), "b": torch.randn(x.shape[1])}
    a, b = (v.reshape(-1, *(1,) * (x.dim() - 2)) for v in constants.values())
    step = steps.Affine(**UNNAMED, scale="a", shift="b", activation=activation)
    return Case(step, [x], lambda x: function(x * a + b), constants, channel_axis(rng, x))


def prelu(rng):
    x = tensor(rng)
    slopes = torch.randn(rng.choice([1, x.shape[1]]) if x.dim() > 1 else 1)
    step = steps.PRelu(**UNNAMED, slopes="a")
    return Case(step, [x], lambda x: F.prelu(x, slopes.double()), {"a": slopes}, channel_axis(rng, x))


def cat(rng):
    x = tensor(rng)
    axis = rng.choice([some_axis(rng, x), min(1, x.dim() - 1)])
    shapes = [list(x.shape) for _ in range(rng.randint(1, 4))]
    for shape in shapes:
        shape[axis] = rng.choice(CHANNELS[:7])
    inputs = [torch.randn(shape) * rng.choice([1, 3]) for shape in shapes]
    step = steps.Cat(**UNNAMED, axis=axis)
    return Case(step, inputs, lambda *xs: torch.cat(xs, axis), channel_axis=channel_axis(rng, x))


def pad(rng):
    mode, rank = rng.choice(["constant", "constant", "reflect", "replicate", "circular"]), rng.randint(1, 3)
    x = image(rng, rank, least=3)
    count = rng.randint(1, x.dim()) if mode == "constant" else rank
    amounts = tuple(rng.choice([0, 1, 2, -1 if i < 2 * rank else 0]) for i in range(2 * count))
    value = rng.choice([0.0, 0.0, 1.5, -40.0]) if mode == "constant" else 0.0
    step = steps.Pad(**UNNAMED, amounts=amounts, mode=mode, value=value)
    return Case(step, [x], lambda x: F.pad(x, amounts, mode, value or None), channel_axis=-rank - 1)


def upsample(rng):
    rank, exact = rng.randint(1, 3), rng.random() < 0.3
    x, size, factor = image(rng, rank, least=2, batched=True), None, None
    if rng.random() < 0.4:
        size = tuple(rng.randint(1, 20) for _ in range(rank))
    else:
        factor = tuple(rng.choice([2.0, 2.0, 3.0, 1.0, 1.5, 0.5, 2.5, 1.7]) for _ in range(rank))
    step = steps.Upsample(**UNNAMED, size=size, scale_factor=factor, exact=exact)
    mode = "nearest-exact" if exact else "nearest"
    return Case(
        step, [x], lambda x: F.interpolate(x.float(), size, factor, mode).double(), channel_axis=-rank - 1
    )


def interpolate(rng):
    case, align = upsample(rng), rng.random() < 0.4
    size, factor, rank = case.step.size, case.step.scale_factor, case.inputs[0].dim() - 2
    mode = ("linear", "bilinear", "trilinear")[rank - 1]
    step = steps.Interpolate(**UNNAMED, size=size, scale_factor=factor, align_corners=align)
    return replace(case, step=step, oracle=lambda x: F.interpolate(x, size, factor, mode, align))


def bicubic(rng):
    x, size, factor, align = image(rng, 2, least=2, batched=True), None, None, rng.random() < 0.3
    if rng.random() < 0.4:
        size = rng.randint(1, 20), rng.randint(1, 20)
    else:
        factor = tuple(rng.choice([2.0, 4.0, 1.0, 1.05, 0.5, 1.7]) for _ in range(2))
    step = steps.Bicubic(**UNNAMED, size=size, scale_factor=factor, align_corners=align)
    return Case(step, [x], lambda x: F.interpolate(x, size, factor, "bicubic", align), channel_axis=-3)


def pixel_shuffle(rng):
    r, inverse = rng.randint(1, 4), rng.random() < 0.4
    x = image(rng, rng.choice([2, 2, 2, 3]), channels=rng.choice(CHANNELS[:7]))
    x = x.repeat_interleave(r * r, -3).normal_()
    x = F.pixel_shuffle(x, r) if inverse else x
    step = steps.PixelShuffle(**UNNAMED, factor=r, inverse=inverse)
    oracle = F.pixel_unshuffle if inverse else F.pixel_shuffle
    return Case(step, [x], lambda x: oracle(x.contiguous(), r), channel_axis=rng.choice([-3, -3, None]))


def divide(rng):
    x, scalar = tensor(rng), rng.choice([None, -0.3])
    inputs = [x] if scalar else [x, torch.rand_like(x) + 1]
    return Case(steps.Binary(**UNNAMED, op="truediv", scalar=scalar), inputs, lambda a, b=scalar: a / b)


def with_size(rng):
    x, op = tensor(rng), rng.choice(["add", "sub", "mul", "truediv"])
    step = steps.WithSize(**UNNAMED, op=op, size=Arithmetic("add", Dim("x0", -1), 2))
    return Case(step, [x], lambda x: getattr(operator, op)(x, x.shape[-1] + 2))


def outer_sum(rng):
    inputs = [torch.randn(rng.randint(9, 40), 1, 1, 2), torch.randn(5, 7, 2)]
    return Case(steps.Binary(**UNNAMED, op="add"), inputs, operator.add)


def unit_length(rng):
    x, eps = tensor(rng), rng.choice([1e-12, 3.0])
    axis = some_axis(rng, x)
    step = steps.UnitLength(**UNNAMED, axis=axis, eps=eps)
    return Case(step, [x], lambda x: F.normalize(x, 2, axis, eps), exact=False)


def expand(rng):
    shape = tuple(tensor(rng).shape)
    x = torch.randn([rng.choice([n, 1]) for n in shape[rng.randrange(len(shape)) :]])
    return Case(steps.Expand(**UNNAMED, shape=shape), [x], lambda x: x.expand(shape))


def pool_window(rng, rank):
    kernel = tuple(rng.randint(1, 4) for _ in range(rank))
    stride = tuple(rng.randint(1, 3) for _ in range(rank))
    padding = tuple(rng.randint(0, k // 2) for k in kernel)
    return {"kernel": kernel, "stride": stride, "padding": padding, "ceil_mode": rng.random() < 0.4}


def max_pool(rng):
    rank = rng.randint(1, 3)
    window, dilation = pool_window(rng, rank), tuple(rng.choice([1, 1, 2]) for _ in range(rank))
    axes = zip(window["kernel"], dilation, window["padding"], strict=True)
    x = image(rng, rank, least=max(1, *(d * (k - 1) + 1 - 2 * p for k, d, p in axes)))
    kernel, stride, padding, ceil_mode = window.values()
    pool = getattr(F, f"max_pool{rank}d")
    step = steps.MaxPool(**UNNAMED, **window, dilation=dilation)
    return Case(
        step, [x], lambda x: pool(x, kernel, stride, padding, dilation, ceil_mode), channel_axis=-rank - 1
    )


def avg_pool(rng):
    rank = rng.randint(1, 3)
    window, include = pool_window(rng, rank), rng.random() < 0.5
    divisor = [rng.choice([None, None, 3])] if rank > 1 else []
    x = image(rng, rank, least=max(window["kernel"]))
    step = steps.AvgPool(**UNNAMED, **window, count_include_pad=include, divisor=(divisor or [None])[0])
    pool = getattr(F, f"avg_pool{rank}d")
    return Case(
        step, [x], lambda x: pool(x, *window.values(), include, *divisor), {}, -rank - 1, sums_floats=True
    )


def adaptive_avg_pool(rng):
    rank = rng.randint(1, 3)
    size = tuple(rng.choice([1, 1, 2, 3, 7, None if rank > 1 else 4]) for _ in range(rank))
    size = (1,) * rank if rng.random() < 0.3 else size
    pool = getattr(F, f"adaptive_avg_pool{rank}d")
    step = steps.AdaptiveAvgPool(**UNNAMED, size=size)
    return Case(step, [image(rng, rank)], lambda x: pool(x, size), {}, -rank - 1, sums_floats=True)


def mean(rng):
    x, keepdim = tensor(rng), rng.random() < 0.5
    axes = tuple(
        axis - rng.choice([0, x.dim()]) for axis in rng.sample(range(x.dim()), rng.randint(1, x.dim()))
    )
    axes = tuple(range(2, x.dim())) if x.dim() > 2 and rng.random() < 0.5 else axes
    step = steps.Mean(**UNNAMED, axes=axes, keepdim=keepdim)
    return Case(step, [x], lambda x: x.mean(axes, keepdim), {}, channel_axis(rng, x), sums_floats=True)


def reduce(rng):
    case, op = mean(rng), rng.choice(["sum", "norm", "max"])
    along = {"dim": case.step.axes, "keepdim": case.step.keepdim}
    function = {"sum": torch.sum, "norm": torch.linalg.vector_norm, "max": torch.amax}[op]
    step = steps.Reduce(**UNNAMED, op=op, axes=case.step.axes, keepdim=case.step.keepdim)
    return replace(
        case, step=step, oracle=lambda x: function(x, **along), exact=op == "max", sums_floats=False
    )


def view(rng):
    x = tensor(rng, 2)
    a, b, order = some_axis(rng, x), some_axis(rng, x), tuple(rng.sample(range(x.dim()), x.dim()))
    first, last = sorted((a % x.dim(), b % x.dim()))
    shape, index = (
        (*x.shape[:first], 1, -1, x.shape[-1])[: None if first < x.dim() - 1 else -1],
        -x.shape[a] // 2,
    )
    part = slice(rng.choice([None, 0, 1, -2]), rng.choice([None, -1, 5, 2**63 - 1]), rng.randint(1, 3))
    step, oracle = rng.choice(
        [
            (steps.Reshape(**UNNAMED, shape=shape), lambda x: x.reshape(shape)),
            (steps.Flatten(**UNNAMED, start=first, end=last), lambda x: x.flatten(first, last)),
            (steps.Permute(**UNNAMED, axes=order), lambda x: x.permute(order)),
            (steps.Transpose(**UNNAMED, first=a, second=b), lambda x: x.transpose(a, b)),
            (steps.Select(**UNNAMED, axis=a, index=index), lambda x: x.select(a, index)),
            (
                steps.Slice(**UNNAMED, axis=a, start=part.start, stop=part.stop, step=part.step),
                lambda x: x[(slice(None),) * (a % x.dim()) + (part,)],
            ),
        ]
    )
    return Case(step, [x], oracle)


@pytest.mark.parametrize(
    "make",
    [
        convert,
        activate,
        binary,
        affine,
        prelu,
        cat,
        pad,
        upsample,
        interpolate,
        bicubic,
        pixel_shuffle,
        divide,
        with_size,
        outer_sum,
        unit_length,
        expand,
        max_pool,
        avg_pool,
        adaptive_avg_pool,
        mean,
        reduce,
        view,
    ],
)
def test_steps_match_exact_arithmetic(make, seeds):
    for seed in seeds(12):
        rng = seeded(seed)
        check(rng, make(rng))
