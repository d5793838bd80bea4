"""Attention's int16 products on every target, against float64 torch."""

import math

import pytest
import torch
import torch.nn.functional as F

from fxquant import steps
from fxquant.program.program import Program
from tests.native.conftest import ALL_TARGETS, segment_for
from tests.support.checks import sqnr


def attend(target, *inputs, **settings):
    step = steps.Attention(name="a", inputs=tuple("qkvm")[: len(inputs)], output="y", int16=True, **settings)
    return segment_for(Program(step.inputs, ("y",), (step,), {}), {}, target)(list(inputs))[0]


def exact(*inputs, causal=False):
    wide = (x.double() if x.is_floating_point() else x for x in inputs)
    return F.scaled_dot_product_attention(*wide, is_causal=causal).float()


def operands(queries=100, keys=203, depth=17, features=20):
    torch.manual_seed(0)
    return 2 * torch.randn(2, queries, depth), torch.randn(2, keys, depth), torch.randn(2, keys, features)


@pytest.mark.parametrize("mask", ["none", "causal", "keys", "bool", "float"])
def test_long_sequences_are_rounded_and_stay_accurate(target, mask):
    masks = {
        "keys": torch.arange(203) < 90,
        "bool": torch.rand(100, 203) < 0.5,
        "float": torch.randn(2, 100, 203),
    }
    inputs = *operands(), *([masks[mask].reshape(-1, *masks[mask].shape[-2:])] if mask in masks else [])
    quality = sqnr(exact(*inputs, causal=mask == "causal"), attend(target, *inputs, causal=mask == "causal"))
    assert 65 < quality < 90 if target.word_products else quality > 110


def test_equal_operands_do_not_overflow(target):
    inputs = torch.ones(1, 96, 64), torch.ones(1, 200, 64), torch.full((1, 200, 8), -3.0)
    torch.testing.assert_close(attend(target, *inputs), exact(*inputs), rtol=2e-3, atol=0)


@pytest.mark.parametrize("fault", ["key offset", "sink", "value channel", "tiny", "huge"])
def test_hard_operands(fault):
    query, key, value = operands(keys=1500)
    mask = torch.zeros(1, 1500)
    if fault == "key offset":  # It cancels in the softmax, and would leave int16 no bits for the rest.
        key[..., 0] += 5000
    elif fault == "sink":  # It takes nearly all the weight, so that the result is the sum of a long tail.
        mask[0, 0], value[:, 0] = 16, 0
    elif fault == "value channel":
        value[..., 0] *= 200
    else:
        value *= 1e-9 if fault == "tiny" else 1e25
    y, wanted = attend(ALL_TARGETS[0], query, key, value, mask), exact(query, key, value, mask)
    assert sqnr(wanted[..., 1:].double(), y[..., 1:].double()) > 45


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_tokens_do_not_touch_the_others(hidden):
    query, key, value = operands()
    mask = torch.where(torch.arange(203) < 120, 0.0, hidden)[None]
    value[:, 120:] *= 1e6
    short = attend(ALL_TARGETS[0], query, key[:, :120], value[:, :120], mask[:, :120])
    assert torch.equal(attend(ALL_TARGETS[0], query, key, value, mask), short)


def test_a_query_that_sees_nothing():
    mask = torch.zeros(100, 203)
    mask[3], mask[70] = -math.inf, torch.finfo(torch.float32).min
    y = attend(ALL_TARGETS[0], *operands(), mask)
    assert not y[:, 3].any() and sqnr(operands()[2].mean(1), y[:, 70]) > 55
