"""Writes to weights, and code that relies on how a tensor lies in memory."""

import copy
import io

import pytest
import torch
from torch import nn

import fxquant
from tests.support.checks import assert_matches, converted_on, rows_of
from tests.support.nets import conv, image, net


def masking(m, x):
    m.a.weight.data *= m.mask
    return m.a(x)


def limiting(m, x):
    m.a.weight.data = torch.renorm(m.a.weight.data, 2, 0, 0.25)
    return m.a(x)


def clamping(m, x):
    m.a.weight.data.clamp_(-0.1, 0.1)
    return m.a(x)


@pytest.mark.parametrize("forward", [masking, limiting, clamping])
def test_a_constraint_that_each_call_applies_again_leaves_the_layer_in_int8(forward):
    model, x = net(forward, a=conv(), mask=torch.rand(4, 4, 3, 3).round()), image()
    before = model.a.weight.clone()
    quantized = converted_on(model, (x,))
    assert torch.equal(model.a.weight, before)
    assert fxquant.summary(quantized).int8_share == 1
    assert_matches(model, quantized, (x,))


def test_a_layer_whose_weight_each_call_rewrites_stays_in_float():
    def forward(m, x):
        m.b.weight.data.copy_(m.a(x)[:4])
        return m.b(x)

    model = net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    quantized = converted_on(model, (torch.randn(64, 4),))
    assert (rows_of(quantized)["a"].mode != "float", rows_of(quantized)["b"].mode) == (True, "float")
    assert_matches(model, quantized, (torch.randn(8, 4),))


def test_a_write_that_is_idle_only_at_first_is_kept():
    def forward(m, x):
        m.total.add_(m.last)
        m.last.copy_(x.mean().abs() + 1)
        return m.a(x) + m.total

    model, x = net(forward, a=conv()), image()
    model.register_buffer("total", torch.zeros(1))
    model.register_buffer("last", torch.zeros(1))
    prepared, twin = fxquant.prepare_fx(model, None, (x,)), copy.deepcopy(model)
    for _ in range(3):
        torch.testing.assert_close(prepared(x), twin(x))


def through_a_view(y):
    z = y.permute(0, 2, 3, 1) * 2
    z.permute(0, 3, 1, 2).view(y.size(0), -1).clamp_(min=0)
    return z.permute(0, 3, 1, 2)


def to_a_copy(y):
    z = y.transpose(2, 3).relu()
    z.reshape(y.size(0), -1).mul_(-3)  # of these strides, reshape makes a copy
    return z


def through_data(y):
    y.data = y.data * 2
    return y


@pytest.mark.parametrize(
    "middle",
    [
        through_a_view,
        to_a_copy,
        through_data,
        lambda y: (y.transpose(2, 3) * 2).as_strided((2, 4, 4, 4), (256, 16, 4, 1)),
    ],
)
def test_a_kernels_result_lies_in_memory_as_the_float_one_where_that_shows(middle):
    model, x = net(lambda m, x: m.b(middle(m.a(x))), a=conv(), b=conv()), image()
    torch.save(converted_on(model, (x,)), file := io.BytesIO())
    assert_matches(model, torch.load(io.BytesIO(file.getvalue()), weights_only=False), (x,))


class WritesToItsCopy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        y = self.first(x)
        return self.last(y.contiguous().relu_() + y)


def both_layouts():
    x = image()
    return x, x.contiguous(memory_format=torch.channels_last)


def test_a_traced_write_that_the_example_shows_is_followed_in_both_layouts():
    model, inputs = WritesToItsCopy().eval(), both_layouts()
    prepared = fxquant.prepare_fx(model, None, inputs[:1], frontend="symbolic")
    converted = fxquant.convert_fx(fxquant.calibrate(prepared, inputs, progress=False))
    for x in inputs:
        assert_matches(model, converted, (x,))


@pytest.mark.parametrize(("frontend", "chosen"), [("export", 0), ("symbolic", 1)])
def test_a_graph_that_holds_for_one_layout_refuses_the_other(frontend, chosen, tmp_path):
    model, inputs = WritesToItsCopy().eval(), both_layouts()
    prepared = fxquant.prepare_fx(model, None, (inputs[chosen],), frontend=frontend)
    prepared(inputs[chosen])
    fxquant.save(fxquant.convert_fx(prepared), tmp_path / "model.fxq")
    loaded = fxquant.load(tmp_path / "model.fxq")
    torch.testing.assert_close(loaded(inputs[chosen]), model(inputs[chosen]), rtol=0, atol=0.05)
    with pytest.raises(fxquant.FxQuantError, match="memory layout of x"):
        loaded(inputs[1 - chosen])
