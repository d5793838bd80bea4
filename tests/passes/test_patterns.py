import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.support.checks import assert_matches, converted_on, rows_of
from tests.support.nets import TinyResNet, conv, image, net, norm

ACTIVATIONS = [
    *(
        nn.ReLU(),
        F.relu,
        torch.relu,
        lambda x: x.relu(),
        lambda x: x.relu_(),
        lambda x: F.relu(input=x, inplace=True),
    ),
    *(
        nn.ReLU6(True),
        F.relu6,
        nn.Hardtanh(-0.5, 0.7),
        lambda x: F.hardtanh(x, max_val=0.3),
        lambda x: x.clamp(0, 1),
    ),
    *(nn.LeakyReLU(0.3), lambda x: F.leaky_relu(x, negative_slope=0.2), nn.Hardswish(), F.hardswish),
    *(nn.Hardsigmoid(), F.hardsigmoid, nn.SiLU(), F.silu, nn.GELU(), nn.GELU("tanh"), F.gelu),
    *(nn.Sigmoid(), torch.sigmoid, lambda x: x.sigmoid(), nn.Tanh(), torch.tanh, lambda x: x.tanh()),
]
ADDS = [
    operator.add,
    lambda y, x: x + y,
    torch.add,
    lambda y, x: y.add(other=x),
    operator.iadd,
    lambda y, x: y.add_(x),
]


def block(add=operator.add, activation=F.relu):
    return net(lambda m, x: m.b(m.act(add(m.bn(m.a(x)), x))), a=conv(), bn=norm(4), b=conv(), act=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_spelling_fuses(activation):
    model, inputs = block(activation=activation), (image(),)
    quantized = converted_on(model, inputs, backend="portable")
    assert len(rows_of(quantized)["a"].fused) == 3
    assert_matches(model, quantized, inputs, 28)


@pytest.mark.parametrize("add", ADDS)
def test_every_add_spelling_fuses(add):
    model, inputs = block(add=add), (image(),)
    quantized = converted_on(model, inputs)
    assert len(rows_of(quantized)["a"].fused) == 3
    assert_matches(model, quantized, inputs, 28)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: (m.bn(y := m.a(x)), y), "bn is not fused: its input is also read by output"),
        (lambda m, x: m.batch_stats(m.a(x)), "each batch's own statistics"),
        (lambda m, x: torch.add(m.a(x), x, alpha=2), "it has an alpha"),
        (lambda m, x: m.a(x) + x[:, :1], "not a tensor of the same shape"),
        (lambda m, x: m.b(x) + m.a(x), "it is fused with b"),
    ],
)
def test_summary_gives_the_reason_for_a_rejected_match(forward, reason):
    model = net(
        forward, a=conv(), b=conv(), bn=norm(4), batch_stats=nn.BatchNorm2d(4, track_running_stats=False)
    )
    inputs = (image(),)
    prepared = fxquant.prepare_fx(model, None, inputs)
    prepared(*inputs)
    quantized = fxquant.convert_fx(prepared)
    assert reason in str(fxquant.summary(prepared))
    assert reason in str(fxquant.summary(quantized))
    assert_matches(model, quantized, inputs)


def test_a_norm_over_another_axis_is_not_folded_into_a_linear():
    model = nn.Sequential(nn.Linear(6, 6), norm(6, nn.BatchNorm1d)).eval()
    inputs = (torch.randn(4, 6, 6),)
    assert_matches(model, converted_on(model, inputs), inputs, 30)


def test_fuse_fx_folds_norms_and_keeps_the_result():
    model, x = TinyResNet(), image(3)
    fused = fxquant.fuse_fx(model)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    torch.testing.assert_close(fused(x), model(x))


def test_fuse_fx_refuses_a_rank_that_its_folding_is_wrong_for():
    model = nn.Sequential(nn.Linear(6, 6), norm(6, nn.BatchNorm1d)).eval()
    fused, x = fxquant.fuse_fx(model), torch.randn(4, 6)
    torch.testing.assert_close(fused(x), model(x))
    with pytest.raises(fxquant.FxQuantError, match="2-d inputs"):
        fused(torch.randn(4, 6, 6))
