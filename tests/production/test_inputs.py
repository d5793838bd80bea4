"""Whatever float torch takes, a converted model takes; and extreme values are right or refused."""

import pytest
import torch
from torch import nn

import fxquant
from tests.support.checks import assert_matches, converted_on, sqnr
from tests.support.nets import conv, image, net
from tests.support.strict import no_fallback  # noqa: F401


def unaligned(x):
    memory = bytearray(4 * x.numel() + 4)
    return torch.frombuffer(memory, dtype=torch.float32, offset=1, count=x.numel()).view(x.shape).copy_(x)


LAYOUTS = {
    "transposed": lambda x: x.transpose(-1, -2),
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1, :, :1].expand(x.shape),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "unaligned": unaligned,
    "unbatched": lambda x: x[0],
    "empty": lambda x: x[:0],
    "one_pixel": lambda x: x[:, :, :1, :1],
    "needs_grad": lambda x: x.clone().requires_grad_(),
    "parameter": nn.Parameter,
}


@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
def test_any_layout_gives_the_result_of_a_plain_copy(mode, backend):
    layers = [conv(), nn.ReLU(), nn.ConvTranspose2d(4, 8, 2, 2), nn.MaxPool2d(2), conv(8, 8, groups=8)]
    model, x = nn.Sequential(*layers).eval(), image()
    quantized = converted_on(model, (x,), fxquant.get_default_qconfig_mapping(mode=mode), backend)
    for name, layout in LAYOUTS.items():
        given = layout(x)
        plain = given.detach().clone(memory_format=torch.contiguous_format)
        torch.testing.assert_close(quantized(given), quantized(plain), msg=name)
        assert quantized(given).shape == model(plain).shape, name
        assert sqnr(model(plain).detach(), quantized(given)) > 25, name


@pytest.mark.parametrize("mode", ["auto", "static", "dynamic"])
@pytest.mark.parametrize("size", [0, 1e-30, 1e-12, 1e12, 1e30])
def test_tiny_and_huge_ranges(mode, size, backend):
    model = nn.Sequential(conv(bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(256, 5, bias=False)).eval()
    inputs = (image() * size,)
    quantized = converted_on(model, inputs, fxquant.get_default_qconfig_mapping(mode=mode), backend)
    assert_matches(model, quantized, inputs, 25)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_a_sum_too_long_for_int32_is_right(mode, backend, no_fallback):  # noqa: F811
    no_fallback()  # No kernel takes it.
    model = nn.Linear(140_000, 3, bias=False)
    model.weight.data.fill_(1)
    x = torch.ones(2, 140_000)
    quantized = converted_on(model, (x,), fxquant.get_default_qconfig_mapping(mode=mode), backend)
    torch.testing.assert_close(quantized(x), model(x), rtol=1e-3, atol=0)


def test_infinity_saturates_and_nan_stays_in_its_sample(backend):
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()).eval(), image()
    quantized = converted_on(model, (x,), fxquant.get_default_qconfig_mapping(mode="static"), backend)
    infinite, large, missing = x.clone(), x.clone(), x.clone()
    infinite[0, 0, 0, 0], large[0, 0, 0, 0], missing[0, 0, 0, 0] = torch.inf, 1e6, torch.nan
    assert torch.equal(quantized(infinite), quantized(large))
    assert torch.equal(quantized(missing).isnan(), model(missing).isnan())
    assert torch.equal(quantized(missing)[1], quantized(x)[1])


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d((3, 2), (3, 5), (1, 0), (1, 2), ceil_mode=True),
        nn.AvgPool2d((2, 3), (2, 2), (1, 1), ceil_mode=True),
    ],
)
def test_an_exported_pool_with_ceil_mode_takes_every_size(pool):
    # The sizes are read back, so that the graph's own arithmetic on them is checked too.
    model = net(lambda m, x: (y := m.pool(m.a(x))).reshape(-1, y.shape[2] * y.shape[3]), a=conv(), pool=pool)
    quantized = converted_on(model, (image(4, 14, 14),), frontend="export")
    for size in range(5, 16):
        assert_matches(model, quantized, (image(4, size, 20 - size),))
