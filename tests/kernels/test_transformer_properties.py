"""Norms, softmax, attention and embeddings of random geometry, against float64 torch."""

import math
import operator
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fxquant import steps
from fxquant.backends.executor import Executable
from fxquant.core.errors import InputError
from fxquant.program.program import Program
from fxquant.program.sizes import Dim
from tests.kernels.harness import CHANNELS, UNNAMED, Case, check, image, pick_activation, seeded
from tests.kernels.test_layer_properties import grouped_weight


def layer_norm(rng):
    width, eps = rng.choice([*CHANNELS[2:], 64, 200]), rng.choice([1e-5, 1e-2])
    x = torch.randn(*(rng.choice([1, 2, 9]) for _ in range(rng.randrange(4))), width) * 3 + rng.choice(
        [0, 10]
    )
    constants = {name: torch.randn(width) for name in ("weight", "bias") if rng.random() < 0.7}
    step = steps.LayerNorm(**UNNAMED, width=width, eps=eps, **{name: name for name in constants})
    wide = {name: tensor.double() for name, tensor in constants.items()}
    return Case(step, [x], lambda x: F.layer_norm(x, (width,), eps=eps, **wide), constants, exact=False)


def rms_norm(rng):
    case = layer_norm(rng)
    step, numbers = (
        replace(case.step, centred=False),
        {name: x.double() for name, x in case.constants.items()},
    )
    weight, bias = numbers.get("weight", 1), numbers.get("bias", 0)
    return replace(
        case, step=step, oracle=lambda x: F.rms_norm(x, [step.width], eps=step.eps) * weight + bias
    )


def group_norm(rng):
    groups, size, (activation, function) = (
        rng.choice([1, 2, 5, 32]),
        rng.choice([1, 3, 8]),
        pick_activation(rng),
    )
    x = image(rng, rng.randint(1, 3), groups * size, least=rng.choice([3, 8]), batched=True) + rng.choice(
        [0, 10]
    )
    constants = {name: torch.randn(groups * size) for name in ("weight", "bias") if rng.random() < 0.7}
    names, wide = {name: name for name in constants}, {name: x.double() for name, x in constants.items()}
    step = steps.GroupNorm(
        **UNNAMED, channels=groups * size, groups=groups, eps=1e-3, activation=activation, **names
    )
    wide.setdefault("weight", torch.ones(groups * size).double())
    return Case(
        step, [x], lambda x: function(F.group_norm(x, groups, eps=1e-3, **wide)), constants, exact=False
    )


def softmax(rng):
    x = image(rng, rng.randint(0, 2)) * rng.choice([1, 20])
    axis = rng.randrange(-x.dim(), x.dim())
    return Case(steps.Softmax(**UNNAMED, axis=axis), [x], lambda x: x.softmax(axis), exact=False)


def attention(rng):
    heads = rng.choice([(), (3,), (1, 2), (2, 3), (2, 1, 2), (2, 6), (4,)])
    query_heads, key_heads, value_heads = ([rng.choice([n, n, n, n, 1]) for n in heads] for _ in range(3))
    heads, group = torch.broadcast_shapes(query_heads, key_heads), 1
    if heads and query_heads[-1] > 3 and rng.random() < 0.7:
        value_heads[-1], group = 2, query_heads[-1] // 2
    queries, keys = (rng.choice([1, 2, 7, 16, 37, 70, 97, 200]) for _ in range(2))
    depth, features = (rng.choice([1, 5, 8, 20, 64, 72]) for _ in range(2))
    inputs = [
        torch.randn(*query_heads, queries, depth),
        torch.randn(*key_heads, keys, depth),
        torch.randn(*value_heads, keys, features),
    ]
    scale, causal = rng.choice([None, None, 0.3]), rng.random() < 0.3
    if rng.random() < 0.6:
        allowed = (
            torch.rand([rng.choice([n, n, 1]) for n in (*heads, queries, keys)][rng.randrange(2) :]) < 0.7
        )
        blocked = rng.choice([-math.inf, torch.finfo(torch.float32).min])
        inputs.append(rng.choice([allowed, torch.randn(allowed.shape).masked_fill(~allowed, blocked)]))

    def attend(query, key, value, mask=None):
        scores = query @ key.mT * (scale or depth**-0.5)
        if mask is not None:
            scores = scores + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask)
        if causal:
            scores = scores.masked_fill(torch.ones(queries, keys).triu(1).bool(), -math.inf)
        sees_none = (scores == -math.inf).all(-1, keepdim=True)
        return scores.softmax(-1).masked_fill(sees_none, 0) @ repeated(value)

    def repeated(value):
        return value if group == 1 else value.repeat_interleave(group, -3)

    step = steps.Attention(**UNNAMED, scale=scale, causal=causal)
    # Where torch hides a NaN by the way its kernels work, `tests/ops/test_attention.py` takes over.
    is_plain = not causal and (len(inputs) == 4 or keys >= 16)
    return Case(step, inputs, attend, float_inputs=(3,), exact=False, spreads_nan=is_plain)


def matmul(rng):
    batch = rng.choice([(), (3,), (2, 3)])
    rows, depth, columns = (rng.choice([1, 2, 7, 8, 20, 70, 300]) for _ in range(3))
    if rng.random() < 0.5:
        left, right = ([rng.choice([n, n, 1]) for n in batch][rng.randrange(2) :] for _ in range(2))
        inputs = [torch.randn(*left, rows, depth), torch.randn(*right, depth, columns)]
        return Case(steps.MatMul(**UNNAMED), inputs, torch.matmul, exact=False)
    lengths = dict(zip("ab", batch, strict=False), i=rows, k=depth, j=columns)
    plain = ["ab"[: len(batch)] + own for own in ("ik", "kj", "ij")]
    left, right, result = ("".join(rng.sample(term, len(term))) for term in plain)
    orders = (
        tuple(map(left.index, plain[0])),
        tuple(map(right.index, plain[1])),
        tuple(map(plain[2].index, result)),
    )
    inputs = [torch.randn(*map(lengths.get, term)) for term in (left, right)]
    step = steps.MatMul(**UNNAMED, orders=orders)
    return Case(step, inputs, lambda *both: torch.einsum(f"{left},{right}->{result}", *both), exact=False)


def masked_fill(rng):
    x, value = image(rng, rng.randint(0, 2)), rng.choice([0.0, -3.5])
    mask = torch.rand([rng.choice([n, n, 1]) for n in x.shape][rng.randrange(x.dim()) :]) < 0.4
    return Case(
        steps.MaskedFill(**UNNAMED, value=value),
        [x, mask],
        lambda x, mask: x.masked_fill(mask, value),
        spreads_nan=False,
    )


def size_scale(rng):
    x, power, op = image(rng, 1), rng.choice([1.0, 0.5, -0.5]), rng.choice(["mul", "truediv"])
    step = steps.WithSize(**UNNAMED, op=op, size=Dim("x0", -1), power=power, coefficient=1.5)
    return Case(step, [x], lambda x: getattr(operator, op)(x, 1.5 * x.shape[-1] ** power))


def roll(rng):
    x = image(rng, rng.randint(0, 3))
    axes = tuple(rng.randrange(-x.dim(), x.dim()) for _ in range(rng.randint(1, 3)))
    shifts = tuple(rng.randint(-9, 9) for _ in axes)
    return Case(steps.Roll(**UNNAMED, shifts=shifts, axes=axes), [x], lambda x: x.roll(shifts, axes))


def embedding(rng):
    shape = (rng.choice([1, 11]), rng.choice([*CHANNELS, 64]))
    weight, constants, table = grouped_weight(rng, shape)
    lengths = [rng.choice([1, 3, 8]) for _ in range(rng.randrange(4))]
    indices = torch.randint(shape[0], lengths, dtype=rng.choice([torch.int64, torch.int32]))
    return Case(steps.Embedding(**UNNAMED, weight=weight), [indices], lambda i: table[i.long()], constants)


@pytest.mark.parametrize(
    "make",
    [layer_norm, rms_norm, group_norm, softmax, attention, matmul, masked_fill, size_scale, roll, embedding],
)
def test_steps_match_exact_arithmetic(make, seeds):
    for seed in seeds(15):
        rng = seeded(seed)
        check(rng, make(rng))


@pytest.mark.parametrize("index", [-1, 11, 2**40])
def test_an_index_outside_the_table_is_an_error(index):
    weight, constants, _ = grouped_weight(seeded(0), (11, 16))
    step = steps.Embedding(name="words", inputs=("x",), output="y", weight=weight)
    with pytest.raises(InputError, match=f"words: index {index} "):
        Executable(Program(("x",), ("y",), (step,), {}), constants, "native")([torch.tensor([0, index])])


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("position", range(4))
def test_attention_spreads_special_values_as_torch_does(special, position, no_fallback):
    if special == math.inf:
        no_fallback()  # Its NaN arises inside the kernel.
    inputs = [torch.randn(1, 2, 9, 9) for _ in range(4)]
    inputs[position][0, 1, 4, 3] = special
    step = steps.Attention(name="attention", inputs=tuple("qkvm"), output="y")
    (y,) = Executable(Program(tuple("qkvm"), ("y",), (step,), {}), {}, "native")(inputs)
    torch.testing.assert_close(y, F.scaled_dot_product_attention(*inputs), equal_nan=True)
