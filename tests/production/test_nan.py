"""NaN goes where it goes in float and nowhere else, infinity saturates, and neither leaves the native kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.support.checks import prepared_on, sqnr
from tests.support.nets import TinyResNet, TinyUNet, conv, image, net, norm
from tests.support.strict import no_fallback  # noqa: F401


def depthwise():
    layers = [conv(3, 3, groups=3), nn.Hardswish(), conv(3, 6, groups=3, stride=2), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, nn.ReflectionPad2d(1), conv(6, 8, groups=2, padding=0)).eval()


def encoder():
    def forward(m, x):
        tokens = m.patches(x).flatten(2).transpose(1, 2)
        q, k, v = m.qkv(m.norm(tokens)).view(len(x), -1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        return tokens + m.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    parts = {"norm": nn.LayerNorm(16), "qkv": nn.Linear(16, 48), "out": nn.Linear(16, 16)}
    return net(forward, patches=nn.Conv2d(3, 16, 4, 4), **parts)


def lowered(model, x, mode):
    """The reference model and both backends."""
    prepared = prepared_on(model, (x,), fxquant.get_default_qconfig_mapping(mode=mode))
    reference = fxquant.convert_to_reference_fx(prepared)
    return reference, *(fxquant.lower_fx(reference, backend=name) for name in ("portable", "native"))


@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
@pytest.mark.parametrize("build", [TinyUNet, TinyResNet, depthwise, encoder])
@torch.no_grad()
def test_nan_spreads_as_in_float(build, mode):
    model, x = build(), image(3, 32, 24, batch=3)
    reference, portable, native = lowered(model, x, mode)
    one, many, sample = x.clone(), x.clone(memory_format=torch.channels_last), x.clone()
    one[1, 0, 5, 6], sample[2] = math.nan, math.nan
    many[:2].masked_fill_(torch.rand(x[:2].shape) < 0.002, math.nan)
    for given in (one, many, sample):
        kept, expected = given.clone(), model(given)
        rest = ~expected.isnan()
        for quantized in (reference, portable, native):
            y = quantized(given)
            assert torch.equal(y.isnan(), ~rest) and sqnr(expected[rest], y[rest]) > 25
        assert torch.equal(given.isnan(), kept.isnan())
        if mode != "dynamic" or given is sample:
            assert torch.equal(y[rest], native(x)[rest])
        elif build is not encoder:
            assert torch.equal(y[rest], portable(given)[rest])


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "layer", [lambda: conv(4, 8), lambda: nn.ConvTranspose2d(4, 8, 2, 3), lambda: nn.Linear(40, 8)]
)
@torch.no_grad()
def test_a_dynamic_range_is_that_of_the_finite_values(layer, special):
    model, x = layer().eval(), image(4, 110, 40).clamp(-2, 3)  # A sample is measured in two parts.
    x[..., :2] = torch.tensor([-2.0, 3.0])
    given, saturated = x.clone(), x.clone()
    given[0, 1, 7, 9] = special
    saturated[0, 1, 7, 9] = 3 if special > 0 else -2
    reached = model(given).isnan() if math.isnan(special) else torch.tensor(False)
    for quantized in lowered(model, x, "dynamic"):
        expected = quantized(saturated).masked_fill(reached, math.nan)
        torch.testing.assert_close(quantized(given), expected, rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def test_what_stands_in_for_nan_widens_no_dynamic_range():
    """Temperatures in kelvin, with gaps. Any small number in a gap would be far outside their range."""
    scaling = norm(3)
    scaling.running_mean += 300
    model, x = nn.Sequential(scaling, conv(3, 8), nn.ReLU(), conv(8, 4)).eval(), image(3, 16, 16) + 300
    _, portable, native = lowered(model, x, "dynamic")
    x[:, :, 2:5, 3] = math.nan
    y, rest = native(x), ~model(x).isnan()
    torch.testing.assert_close(y, portable(x), rtol=0, atol=0, equal_nan=True)
    assert sqnr(model(x)[rest], y[rest]) > 35
