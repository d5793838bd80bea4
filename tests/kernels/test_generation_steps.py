"""Attention over a cache and the rotary embedding, against float64 torch."""

import math

import pytest
import torch

from fxquant import steps
from fxquant.backends.cpu.segment import NativeSegment
from fxquant.backends.cpu.targets import current_target
from fxquant.backends.executor import Executable
from fxquant.core.errors import InputError
from fxquant.program.program import Program
from fxquant.program.sizes import Dim
from tests.kernels.harness import UNNAMED, Case, check, seeded
from tests.native.conftest import segment_for


def attend(query, key, value, mask=None, scale=None):
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.double() @ key.mT * (scale or query.shape[3] ** -0.5)
    if mask is not None:
        scores = scores + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask)
    return scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0) @ value


def cached_attention(rng):
    batch, heads, group = rng.choice([1, 3]), rng.choice([1, 2, 3]), rng.choice([1, 1, 3])
    queries, past, appends = rng.choice([1, 1, 4]), rng.choice([16, 17, 70]), rng.random() < 0.7
    depth, features = (rng.choice([1, 5, 8, 20, 64, 136]) for _ in range(2))
    lengths, scale = [past, queries][: 1 + appends], rng.choice([None, 0.3])
    inputs = [torch.randn(batch, heads * group, queries, depth)]
    inputs += [torch.randn(batch, heads, length, width) for length in lengths for width in (depth, features)]
    count = len(inputs)
    if rng.random() < 0.6:
        shape = [rng.choice([n, n, 1]) for n in (batch, heads * group, queries, sum(lengths))]
        allowed = torch.rand(shape) < 0.7
        inputs.append(rng.choice([allowed, torch.randn(shape).masked_fill(~allowed, -math.inf)]))

    def oracle(*x):
        return attend(x[0], torch.cat(x[1:count:2], 2), torch.cat(x[2:count:2], 2), *x[count:], scale=scale)

    step = steps.CachedAttention(**UNNAMED, appends=appends, scale=scale)
    return Case(step, inputs, oracle, channel_axis=-1, float_inputs=(1, 2, count), exact=False)


def rotary(rng):
    batch, positions, half = rng.choice([1, 3]), rng.choice([1, 5]), rng.choice([1, 4, 9, 32])
    angles = [torch.randn(rng.choice([1, batch]), positions, 2 * half) for _ in range(2)]

    def oracle(x, cos, sin):
        return (
            x * cos[:, None] + x.roll(half, -1) * sin[:, None] * (torch.arange(2 * half) - half + 0.5).sign()
        )

    x = torch.randn(batch, rng.choice([1, 4]), positions, 2 * half)
    return Case(steps.Rotary(**UNNAMED, half=half), [x, *angles], oracle, exact=False)


@pytest.mark.parametrize("make", [cached_attention, rotary])
def test_steps_match_exact_arithmetic(make, seeds):
    for seed in seeds(15):
        rng = seeded(seed)
        check(rng, make(rng))


PROGRAM = Program(
    tuple("qkvm"),
    ("y",),
    (steps.CachedAttention(name="a", inputs=tuple("qkvm"), output="y", appends=False),),
    {},
)


def call(length, dtype=torch.float32):
    """The keys are the start of a longer tensor, as in a cache with room to grow."""
    keys, values = torch.randn(2, 2, length + 7, 20)[:, :, :length], torch.randn(2, 2, length, 12)
    return torch.randn(2, 4, 1, 20), keys.to(dtype), values.to(dtype), torch.randn(2, 1, 1, length) > -1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_plan_serves_many_lengths_within_its_memory(dtype):
    torch.manual_seed(0)
    guarded, plain = segment_for(PROGRAM, {}, current_target()), NativeSegment(PROGRAM, {})
    for length in (9, 2, 1, 100, 4095, 4096, 8191):
        inputs = call(length, dtype)
        for segment in (guarded, plain):
            torch.testing.assert_close(segment(inputs)[0].double(), attend(*inputs), atol=1e-5, rtol=0)
    assert len(plain._schedules) == 2


@pytest.mark.parametrize("position", [1, 2, 3])
def test_lengths_that_disagree_are_an_error_on_a_known_plan(position, no_fallback):
    no_fallback()
    executable, inputs = Executable(PROGRAM, {}, "native"), list(call(9))
    executable(inputs)
    inputs[position] = call(3000)[position]
    with pytest.raises(InputError, match=r"not (fit|broadcast)"):
        executable(inputs)


def test_an_input_that_is_only_measured_may_not_lack_that_axis():
    step = steps.Reshape(name="fold", inputs=("x",), output="y", shape=(Dim("mask", 1), -1))
    executable = Executable(Program(("x", "mask"), ("y",), (step,), {}), {}, "native")
    assert executable([torch.randn(12), torch.ones(5, 3)])[0].shape == (3, 4)
    with pytest.raises(InputError):
        executable([torch.randn(12), torch.ones(5)])
