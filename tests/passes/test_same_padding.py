import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.support.checks import assert_matches, converted_on, rows_of
from tests.support.nets import image, net

CONVS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


def pads(model):
    return [node for node in model.graph.nodes if node.target is F.pad]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_modules(rank, mode):
    kernel, dilation = (4, 3, 2)[:rank], (1, 2, 3)[:rank]
    model = nn.Sequential(CONVS[rank](2, 3, kernel, padding="same", dilation=dilation, padding_mode=mode))
    rewritten = fxquant.rewrite_same_padding(model)
    assert len(pads(rewritten)) == 1
    assert rewritten.get_submodule("0").padding == (0,) * rank
    assert model[0].padding == "same"
    assert rewritten.state_dict().keys() == model.state_dict().keys()
    x = torch.randn(2, 2, *(7, 6, 5)[:rank])
    torch.testing.assert_close(rewritten(x), model(x))


def test_valid_becomes_zero():
    rewritten = fxquant.rewrite_same_padding(nn.Sequential(nn.Conv2d(4, 4, 3, padding="valid")))
    assert not pads(rewritten)
    assert rewritten.get_submodule("0").padding == (0, 0)


def test_functional_call_with_a_weight_from_the_input():
    model = net(lambda m, x, w: F.conv2d(x, weight=w, padding="same", dilation=(2, 1)))
    rewritten = fxquant.rewrite_same_padding(model)
    assert len(pads(rewritten)) == 1
    for kernel in [(2, 4), (3, 1)]:
        x, w = image(), torch.randn(5, 4, *kernel)
        torch.testing.assert_close(rewritten(x, w), model(x, w))


def test_shared_conv_is_padded_at_each_call():
    model = net(lambda m, x: m.a(m.a(x)), a=nn.Conv2d(4, 4, 2, padding="same"))
    rewritten, x = fxquant.rewrite_same_padding(model, (image(),)), image()
    assert len(pads(rewritten)) == 2
    torch.testing.assert_close(rewritten(x), model(x))


@pytest.mark.parametrize("rule", ["same", "same_minimal"])
@pytest.mark.parametrize(("kernel", "dilation", "stride"), [(3, 1, 2), (2, 1, 3), (4, 2, 3), (1, 1, 2)])
def test_strided_same_padding_is_right_at_every_size(rule, kernel, dilation, stride):
    layer = fxquant.nn.SameConv1d(2, 3, kernel, stride, rule, dilation)
    rewritten = fxquant.rewrite_same_padding(nn.Sequential(layer), (torch.randn(1, 2, 8),))
    for size in range(1, 12):
        total = dilation * (kernel - 1)
        if rule == "same_minimal":
            total = max(0, total - (size - 1) % stride)
        x = torch.randn(2, 2, size)
        expected = F.conv1d(
            F.pad(x, (total // 2, total - total // 2)), layer.weight, layer.bias, stride, 0, dilation
        )
        assert expected.shape[-1] == -(-size // stride)
        torch.testing.assert_close(rewritten(x), expected)


def test_lowering_folds_computed_padding_into_the_kernel(backend):
    layers = [
        fxquant.nn.SameConv2d(4, 4, 3, 2, "same_minimal"),
        nn.ReLU(),
        nn.Conv2d(4, 4, 4, padding="same"),
    ]
    model = nn.Sequential(*layers).eval()
    quantized = converted_on(model, (image(height=32, width=32),), backend=backend)
    rows = rows_of(quantized)
    assert "0:pad" in rows["0"].fused and "2:pad" in rows["2"].fused
    assert not any(row.op == "pad" for row in rows.values())
    for height, width in itertools.product((5, 6), (9, 12)):
        assert_matches(model, quantized, (image(height=height, width=width),), 25)


@pytest.mark.parametrize("reassigned", [(0, 0), (2, 1), "same", "valid"])
def test_a_conv_that_reflects_keeps_the_padding_that_it_was_built_with(reassigned):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, padding=(1, 2), padding_mode="reflect")).eval()
    model[0].padding, x = reassigned, torch.randn(2, 4, 8, 8)
    torch.testing.assert_close(fxquant.prepare_fx(model, None, (x,))(x), model(x))
