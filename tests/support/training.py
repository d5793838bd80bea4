"""Preparing and training small models for the tests of quantization-aware training."""

import copy
import warnings

import torch
from torch import nn

import fxquant
from fxquant.capture.structure import leaves_of
from tests.support.nets import conv


def block():
    return nn.Sequential(
        conv(3, 8), nn.BatchNorm2d(8), nn.ReLU(), conv(8, 8), nn.BatchNorm2d(8), nn.ReLU(), conv(8, 4)
    )


def prepare(model, *inputs, mapping=None, **options):
    return fxquant.prepare_qat_fx(model, mapping, inputs, **options)


def unrounded(model, *inputs, **options):
    """Prepared without a warning, and with rounding off."""
    with warnings.catch_warnings(action="error", category=fxquant.FxQuantWarning):
        return prepare(model, *inputs, **options).apply(fxquant.disable_fake_quant)


def step(model, x, rate=0.01):
    """One seeded step of SGD. Returns the outputs and the input's gradient."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.clone().requires_grad_()
    outputs = leaves_of(model(x))
    sum((y - 1).square().mean() for y in outputs).backward()
    torch.optim.SGD(model.parameters(), rate).step()
    return [y.detach() for y in outputs], x.grad


def assert_trains_alike(prepared, model, x):
    """Two steps in the present modes, and then a call in eval mode, which shows what the steps changed."""
    with warnings.catch_warnings(action="error", category=fxquant.FxQuantWarning):
        for _ in range(2):
            torch.testing.assert_close(step(prepared, x, 0.1), step(model, x, 0.1))
        with torch.no_grad():
            torch.testing.assert_close(copy.deepcopy(prepared).eval()(x), copy.deepcopy(model).eval()(x))
