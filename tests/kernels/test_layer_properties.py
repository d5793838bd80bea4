"""Convs, transposed convs and linears of random geometry, against float64 torch."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fxquant.backends.cpu.segment import NativeSegment
from fxquant.core.layouts import from_rows, pack_int4
from fxquant.core.qparams import ActivationQParams
from fxquant.program.program import Program
from fxquant.steps import Conv, ConvTranspose, Linear, Weight
from tests.kernels.harness import CHANNELS, UNNAMED, Case, check, image, pick_activation, seeded


def integer_weight(rng, shape, outputs, spread):
    """A stored weight and its value. `spread` lays one number per output channel over the weight."""
    values = torch.randint(-128, 128, shape, dtype=torch.int8)
    if rng.random() < 0.15:
        values = torch.where(values < 0, -128, 127).to(torch.int8)
    scale = (torch.rand(outputs) + 0.5) / (100 * math.sqrt(values.numel() / outputs))
    constants, zero_point = {"w": values, "s": scale}, torch.zeros(outputs)
    if rng.random() < 0.2:
        zero_point = constants["z"] = torch.randint(-20, 20, (outputs,)).float()
    weight = Weight("w", "s", tuple(shape), "z" if "z" in constants else None)
    return weight, constants, (values.double() - spread(zero_point)) * spread(scale)


def grouped_weight(rng, shape):
    rows, columns = shape
    bits, size = rng.choice([4, 4, 8]), rng.choice([None, 5, 16, 32, 64])
    values = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)
    per_row = (rows, -(-columns // size)) if size else (rows,)
    constants = {"w": pack_int4(values) if bits == 4 else values, "s": (torch.rand(per_row) + 0.5) / 2**bits}
    if rng.random() < 0.5:
        constants["z"] = torch.randint(-4, 4, per_row).float()

    def spread(numbers):
        return numbers.reshape(rows, -1).repeat_interleave(size or columns, 1)[:, :columns]

    real = (values.double() - spread(constants.get("z", torch.zeros(per_row)))) * spread(constants["s"])
    return Weight("w", "s", shape, "z" if "z" in constants else None, bits, size), constants, real


def grouped_conv_weight(rng, shape, outputs, transposed_groups=None):
    weight, constants, rows = grouped_weight(rng, (outputs, math.prod(shape) // outputs))
    if weight.bits == 8:
        constants["w"] = from_rows(constants["w"], shape, transposed_groups).contiguous()
    return replace(weight, shape=shape), constants, from_rows(rows, shape, transposed_groups)


def on_own_grid(x, axes, qmax, gain):
    """`x`, moved to where a dynamic layer's rounding changes nothing, and what the layer then sees."""
    x = x.double() * gain
    least, most = x.amin(axes, keepdim=True).clamp(max=0), x.amax(axes, keepdim=True).clamp(min=0)
    step = (most - least) / qmax
    zero_point = (-least / step).round()
    steps = (x / step).round() + zero_point
    steps = torch.where(x == least, 0, torch.where(x == most, qmax, steps)).clamp(0, qmax)
    return ((steps - zero_point) * step / gain).float()


def layer_case(rng, kind, mode, x, weight, constants, outputs, linear_part, **geometry):
    rank = len(weight.shape) - 2
    activation, function = pick_activation(rng)
    bias, gain, qmax = torch.zeros(outputs), torch.ones(x.shape[-rank - 1]), 255
    if rng.random() < 0.8:
        bias = constants["b"] = torch.randn(outputs)
    rounds_input, grid = mode in ("dynamic", "int16", "static16"), None
    if rounds_input and rng.random() < 0.3:
        gain = constants["g"] = torch.rand_like(gain) + 0.5
    bias, gain = (v.double().reshape(-1, *(1,) * rank) for v in (bias, gain))
    if mode in ("dynamic", "int16"):
        mode, qmax = "dynamic", rng.choice([255, 255, 127] if mode == "dynamic" else [65535, 65535, 1023])
        x = on_own_grid(x, tuple(range(-rank - 1, 0)), qmax, gain)
    if mode == "static16":
        grid = rng.choice([ActivationQParams(4e-4, 30000, 0, 65535), ActivationQParams(0.01, 1500, 1, 4095)])
        limits = grid.qmin - grid.zero_point, grid.qmax - grid.zero_point
        x = ((x * gain / grid.scale).round().clamp(*limits) * grid.scale / gain).float()
    inputs = [x]
    if rng.random() < 0.35:
        shape = linear_part(x.double()).shape
        inputs.append(torch.randn([n if rng.random() < 0.93 else 1 for n in shape]))
    names = {"bias": "b" if "b" in constants else None, "input_gain": "g" if "g" in constants else None}
    step = kind(
        **UNNAMED,
        **names,
        **geometry,
        mode=mode,
        weight=weight,
        activation=activation,
        input_qmax=qmax,
        input_grid=grid,
    )
    return Case(
        step,
        inputs,
        lambda x, residual=0: function(linear_part(x * gain) + bias + residual),
        constants,
        channel_axis=-rank - 1,
        first_format="plain" if mode == "static" else "any",
        float_inputs=(0,) if rounds_input else (),
        exact=mode != "float",
    )


def channels_and_groups(rng):
    groups = rng.choice([1, 1, 1, 2, 3, 8, 19])
    if groups == 1:
        return rng.choice(CHANNELS), rng.choice(CHANNELS), 1
    if rng.random() < 0.5:
        groups = rng.choice(CHANNELS)
        return groups, groups * rng.choice([1, 1, 1, 2]), groups
    return groups * rng.choice([1, 2, 4, 5, 8]), groups * rng.choice([1, 3, 4, 8, 17]), groups


def window(rng):
    rank = rng.choice([1, 2, 2, 2, 3])
    options = ([1, 1, 2, 3, 3, 4, 5], [1, 1, 1, 2, 2, 3], [1, 1, 1, 2, 3])
    return rank, *(tuple(rng.choice(choices) for _ in range(rank)) for choices in options)


def conv_case(rng, mode):
    (inputs, outputs, groups), (rank, kernel, stride, dilation) = channels_and_groups(rng), window(rng)
    padding = tuple((rng.choice([0, 0, 1, 1, 2, 4, -1]), rng.choice([0, 1, 1, 3])) for _ in range(rank))
    reach = max(d * (k - 1) + 1 - sum(p) for k, d, p in zip(kernel, dilation, padding, strict=True))
    x = image(rng, rank, inputs, least=max(reach, 2 if min(padding)[0] < 0 else 1))
    shape = (outputs, inputs // groups, *kernel)
    weight, constants, real = integer_weight(rng, shape, outputs, lambda v: v.reshape(-1, *(1,) * (rank + 1)))
    if mode == "float" and rng.random() < 0.6:
        weight, constants, real = grouped_conv_weight(rng, shape, outputs)

    def conv(x):
        padded = F.pad(x, [amount for pair in padding[::-1] for amount in pair])
        return getattr(F, f"conv{rank}d")(padded, real, None, stride, 0, dilation, groups)

    geometry = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    return layer_case(rng, Conv, mode, x, weight, constants, outputs, conv, **geometry)


def transposed_case(rng, mode):
    (inputs, outputs, groups), (rank, kernel, stride, dilation) = channels_and_groups(rng), window(rng)
    padding = tuple(rng.choice([0, 0, 1, 2]) for _ in range(rank))
    extra = tuple(rng.randrange(max(s, d)) for s, d in zip(stride, dilation, strict=True))
    x = image(rng, rank, inputs, least=1 + 2 * max(padding))

    def spread(v):
        return v.reshape(groups, -1).repeat_interleave(inputs // groups, 0).reshape(inputs, -1, *(1,) * rank)

    weight, constants, real = integer_weight(rng, (inputs, outputs // groups, *kernel), outputs, spread)
    if mode == "float" and rng.random() < 0.6:
        weight, constants, real = grouped_conv_weight(rng, weight.shape, outputs, groups)

    def conv(x):
        return getattr(F, f"conv_transpose{rank}d")(x, real, None, stride, padding, extra, groups, dilation)

    geometry = {"stride": stride, "dilation": dilation, "padding": padding, "output_padding": extra}
    if rng.random() < 0.3 and all(e < s for e, s in zip(extra, stride, strict=True)):
        geometry |= {"output_padding": (0,) * rank, "output_size": tuple(conv(x.double()).shape[-rank:])}
    return layer_case(
        rng, ConvTranspose, mode, x, weight, constants, outputs, conv, groups=groups, **geometry
    )


def linear_case(rng, mode):
    shape = (rng.choice([*CHANNELS, 100]), rng.choice([*CHANNELS[1:], 64, 128, 301]))
    x = torch.randn(*(rng.choice([1, 2, 3, 7]) for _ in range(rng.randrange(4))), shape[1]) + rng.choice(
        [0, 1]
    )
    if mode == "float" and rng.random() < 0.7:
        weight, constants, real = grouped_weight(rng, shape)
    else:
        weight, constants, real = integer_weight(rng, shape, shape[0], lambda v: v[:, None])
    return layer_case(rng, Linear, mode, x, weight, constants, shape[0], lambda x: F.linear(x, real))


@pytest.mark.parametrize("make", [conv_case, transposed_case, linear_case])
@pytest.mark.parametrize(
    ("mode", "count"), [("static", 25), ("dynamic", 6), ("int16", 3), ("static16", 3), ("float", 14)]
)
def test_layers_match_exact_arithmetic(make, mode, count, seeds):
    for seed in seeds(count):
        rng = seeded(seed)
        check(rng, make(rng, mode))


def test_an_infinite_input_to_4_bit_weights_gives_infinities():
    values, x = torch.randint(-8, 8, (40, 64), dtype=torch.int8), torch.randn(1, 64)
    x[0, 37] = math.inf
    weight = Weight("w", "s", (40, 64), None, 4, 32)
    step = Linear(name="fc", inputs=("x",), output="y", weight=weight, mode="float")
    constants = {"w": pack_int4(values), "s": torch.ones(40, 2)}
    (y,) = NativeSegment(Program(("x",), ("y",), (step,), {}), constants)([x])
    torch.testing.assert_close(y, (x * values).sum(1)[None], equal_nan=True)
