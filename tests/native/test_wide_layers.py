"""Layers with 16-bit inputs give the bits of exact integer sums, on every target."""

import random

import pytest
import torch

from fxquant.core.errors import InputError
from fxquant.core.qparams import ActivationQParams
from fxquant.steps import Conv, ConvTranspose, Linear
from tests.native.test_layers import (  # noqa: F401
    RELU,
    conv_case,
    kernel_of,
    layer_case,
    random_geometry,
    seeded,
    winograd_always,
)

DYNAMIC = {"mode": "dynamic", "input_qmax": 65535, "output": "float"}
STATIC = {"mode": "static16", "input_grid": ActivationQParams(1e-4, 20001, 3, 65000), "output": "float"}


def test_random_geometries(check):
    checked = 0
    while checked < 6:
        sizes = random.choice([(1, 3, 20), (1, 201, 20), (1, 5, 1), (3, 5, 20), (20, 1, 1)])
        fields = random.choice([DYNAMIC, STATIC]) | {"asymmetric": random.random() < 0.2}
        try:
            case = random_geometry(random.choice([Conv, ConvTranspose]), *sizes, **fields)
        except InputError:
            continue
        check(*case)
        checked += 1


@pytest.mark.parametrize("depth", [256, 257, 505, 70001])
def test_the_largest_sums_do_not_overflow(check, depth):
    values = torch.tensor([-128, 127] * 10, dtype=torch.int8)[:, None].repeat(1, depth)
    fields = STATIC | {"input_grid": ActivationQParams(1.0, 1, 0, 65535)}
    program, constants, _ = layer_case(Linear, values.shape, (1, depth), values=values, **fields)
    constants["scale"], constants["bias"] = torch.ones(20), torch.zeros(20)
    levels = torch.randint(-1, 65535, (29 if depth < 1000 else 3, depth))
    levels[0], levels[1] = -1, 65534
    (y,) = check(program, constants, [levels.float()])([levels.float()])
    assert torch.equal(y, (levels @ values.long().T).float())


def test_small_sums_take_any_algorithm_in_one_pass(check, target):
    cases = {
        "depthwise": conv_case((83, 1, 3, 3), (2, 83, 6, 7), 2, padding=1, groups=83, **DYNAMIC),
        "boxed": conv_case((20, 3, 3, 3), (2, 6, 9, 30), 2, padding=1, groups=2, **DYNAMIC),
    }
    for algorithm, case in cases.items():
        assert (
            kernel_of(check(*case))
            == f"{algorithm}, dynamic, {'words' if target.word_products else 'planes'}"
        )


def test_two_passes_over_bytes(check, winograd_always):  # noqa: F811
    fused = {"residual": "float", "activation": RELU}
    cases = {
        "winograd": conv_case((20, 9, 3, 3), (2, 9, 9, 7), padding=1, **DYNAMIC, **fused),
        "depthwise": conv_case((37, 1, 31, 31), (2, 37, 26, 27), padding=4, groups=37, **STATIC),
    }
    for algorithm, case in cases.items():
        kernel = kernel_of(check(*case))
        assert kernel.startswith(algorithm) and kernel.endswith("planes")


@pytest.mark.parametrize("fields", [DYNAMIC, STATIC], ids=["dynamic", "static"])
def test_gains_epilogues_and_values_that_are_no_numbers(check, fields):
    fields = fields | {"input_gain": "input_gain", "residual": "uint8", "output": "uint8", "activation": RELU}
    program, constants, (x, residual) = conv_case((20, 67, 1, 1), (2, 67, 20, 15), **fields)
    constants["input_gain"] = torch.rand(67) + 0.5
    x.view(-1)[0], x.view(-1)[-1] = -torch.inf, torch.inf
    segment = check(program, constants, [x, residual], [torch.zeros_like(x), residual])
    x.view(-1)[-1] = torch.nan
    assert segment([x, residual]) is None
