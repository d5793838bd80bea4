"""Spellings between two linears: each stays inside one region, on both front ends and at a new size."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import steps
from fxquant.nn.region import Region
from tests.support.checks import assert_matches, converted_on, prepared_on, sqnr
from tests.support.nets import conv, image, net


def heads(y):
    return y.unflatten(-1, (2, 4)).transpose(1, 2)


def merged(y):
    return y.transpose(1, 2).flatten(2)


def new_gelu(y):
    return 0.5 * y * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * torch.pow(y, 3.0))))


MIDDLES = {
    "attention": lambda m, y: merged(F.scaled_dot_product_attention(heads(y), heads(y), heads(y))),
    "causal": lambda m, y: F.scaled_dot_product_attention(y, y, y, is_causal=True, scale=0.7),
    "eager_attention": lambda m, y: (y @ y.transpose(-2, -1) / 3).softmax(-1) @ y,
    "eager_bmm": lambda m, y: torch.bmm(F.softmax(0.4 * torch.bmm(y, y.permute(0, 2, 1)), dim=2), y),
    "matmul": lambda m, y: y @ m.weight + m.bias,
    "matmul_transposed": lambda m, y: torch.matmul(y, m.weight.t()),
    "addmm": lambda m, y: torch.addmm(m.bias, y.view(-1, 8), m.weight).view_as(y),
    "new_gelu": lambda m, y: new_gelu(y),
    "erf_gelu": lambda m, y: y * 0.5 * (1 + torch.erf(y / math.sqrt(2))),
    "swish": lambda m, y: y * y.sigmoid(),
    "quick_gelu": lambda m, y: y * torch.sigmoid(1.702 * y),
    "hard_swish": lambda m, y: y * F.relu6(y + 3) / 6,
    "divide": lambda m, y: -y / 4,
    "one_minus": lambda m, y: 1 - y.sigmoid(),
    "unbind": lambda m, y: torch.cat([y.unflatten(2, (2, 4)).unbind(2)[i] for i in (1, 0)], -1),
    "narrow": lambda m, y: y.narrow(1, 1, 2),
    "index": lambda m, y: y[:, None, 1:, ...][..., 0, ::2, :],
    "unsqueeze": lambda m, y: y * y.mean(-1).unsqueeze(-1).expand_as(y),
    "rms_norm": lambda m, y: F.rms_norm(y, (8,), m.bias),
    "t5_norm": lambda m, y: (
        m.bias * (y * torch.rsqrt(y.to(torch.float32).pow(2).mean(-1, keepdim=True) + 1e-6))
    ),
    "group_norm": lambda m, y: F.group_norm(y.transpose(1, 2), 2, m.bias).transpose(1, 2),
    "softmax": lambda m, y: y.softmax(1) / (2 + y.tanh()),
    "linear_resize": lambda m, y: F.interpolate(y.transpose(1, 2), scale_factor=2, mode="linear").transpose(
        1, 2
    ),
    "addcmul": lambda m, y: torch.addcmul(m.bias, m.weight[0], y),
    "casts": lambda m, y: y.float().to(torch.float32).detach().type_as(y),
    "constant": lambda m, y: y + m.weight.sin().sum(0, keepdim=True).expand(2, 8)[:1, None],
}


def regions_of(model):
    return [module for module in model.modules() if isinstance(module, Region)]


def steps_of(model):
    return [step for region in regions_of(model) for step in region.program.steps]


def between_linears(middle):
    weight, bias = nn.Parameter(torch.randn(8, 8) * 0.3), nn.Parameter(torch.randn(8))
    parts = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8), "weight": weight, "bias": bias}
    return net(lambda m, x: m.b(middle(m, m.a(x))), **parts)


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
@pytest.mark.parametrize("name", MIDDLES)
def test_op_stays_in_one_region(name, frontend):
    model, x = between_linears(MIDDLES[name]), torch.randn(16, 6, 8)
    prepared = prepared_on(model, (x,), frontend=frontend)
    assert sqnr(model(x).detach(), prepared(x).detach()) > 100
    quantized = fxquant.convert_fx(prepared)
    assert len(regions_of(quantized)) == 1
    assert sqnr(fxquant.convert_to_reference_fx(prepared)(x).detach(), quantized(x)) > 50
    assert fxquant.summary(quantized).int8_share == 1
    assert_matches(model, quantized, (x,), 28)
    assert_matches(model, quantized, (torch.randn(1, 9, 8) * 0.7,), 22)


def test_a_product_with_a_parameter_counts_as_a_linear():
    quantized = converted_on(between_linears(MIDDLES["addmm"]), (torch.randn(2, 6, 8),))
    assert [row.macs for row in fxquant.summary(quantized).rows if row.macs] == [2 * 6 * 8 * 8] * 3


@pytest.mark.parametrize(
    ("middle", "kinds"),
    [
        (MIDDLES["new_gelu"], ["gelu_tanh"]),
        (MIDDLES["erf_gelu"], ["gelu"]),
        (lambda m, y: y * torch.sigmoid(1.001 * y), ["sigmoid"]),
        (lambda m, y: y * F.relu6(y + 3) / 6.01, ["clamp"]),
    ],
)
def test_only_the_exact_formula_is_taken_for_an_activation(middle, kinds):
    quantized = converted_on(between_linears(middle), (torch.randn(2, 6, 8),))
    assert [s.activation.kind for s in steps_of(quantized) if getattr(s, "activation", None)] == kinds


def test_attention_whose_weights_are_returned_stays_spelled_out():
    def forward(m, x):
        y = m.a(x)
        weights = (y @ y.transpose(1, 2)).softmax(-1)
        return weights @ y, weights

    model, inputs = net(forward, a=nn.Linear(8, 8)), (torch.randn(2, 6, 8),)
    quantized = converted_on(model, inputs)
    assert not any(isinstance(step, steps.Attention) for step in steps_of(quantized))
    assert_matches(model, quantized, inputs, 28)


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_a_frozen_batch_norm_is_folded(frontend):
    frozen = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d(4)
    for buffer in frozen.buffers():
        buffer.uniform_(0.5, 2)
    model, inputs = nn.Sequential(conv(), frozen, nn.ReLU(), conv()).eval(), (image(),)
    quantized = converted_on(model, inputs, frontend=frontend)
    assert [type(step) for step in steps_of(quantized)] == [steps.Convert, steps.Conv, steps.Conv]
    assert_matches(model, quantized, inputs, 28)


def test_a_constant_output_is_new_in_every_call():
    model = net(lambda m, x: (m.a(x), m.a.weight.sum(0)), a=nn.Linear(8, 8))
    quantized, x = converted_on(model, (torch.randn(2, 8),)), torch.randn(2, 8)
    quantized(x)[1].detach().zero_()
    assert torch.equal(quantized(x)[1], model(x)[1])
