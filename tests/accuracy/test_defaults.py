import pytest
import torch
from torch import nn

import fxquant
from fxquant.nn.rounding import StaticRounding
from fxquant.observers.site import ObserverSite
from fxquant.passes.numerics.noise import channels_of
from tests.support.checks import prepared_on, rows_of, sqnr
from tests.support.nets import net
from tests.support.planted import images, mlp, quality, unbalanced


def as_written():
    """The default observers in a QConfig of the user's own."""
    return fxquant.QConfigMapping().set_global(fxquant.QConfig(*fxquant.get_default_qconfig()))


def quantize(model, batches, mapping=None, **options):
    return fxquant.quantize(model, batches, mapping, progress=False, **options)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Identity, nn.Hardswish])
@pytest.mark.parametrize("groups", [1, 4, 16])
def test_channels_that_differ_a_hundredfold(activation, groups, backend):
    model, batches, unseen = unbalanced(activation, groups), images(), images(1)[0]
    quantized = quantize(model, batches, backend=backend)
    assert rows_of(quantized)["2"].mode == "static"
    assert quality(model, quantized, unseen) > 30
    assert quality(model, quantize(model, batches, as_written()), unseen) < 25


def test_gains_hold_through_pools_joins_and_residuals(backend):
    def forward(m, x):
        y = m.first(x).relu()
        pooled = nn.functional.max_pool2d(y + m.side(x), 2)
        return m.dense(torch.cat([y, y * 0.5], 1)), m.second(pooled), m.second(y)

    source, side, dense = unbalanced(), unbalanced()[0], nn.Conv2d(32, 32, 1, groups=32, bias=False)
    dense.weight.data /= (300 ** torch.linspace(0, 1, 16)).repeat(2).view(-1, 1, 1, 1)
    model, x = net(forward, first=source[0], second=source[2], side=side, dense=dense), images(1)[0]
    with torch.no_grad():
        assert min(map(sqnr, model(x), quantize(model, images(), backend=backend)(x))) > 28


@pytest.mark.parametrize("recipe", ["default", "accurate"])
@pytest.mark.parametrize("mode", ["auto", "static"])
def test_every_row_of_a_sparse_weight_counts(mode, recipe):
    model, sizes = nn.Sequential(nn.Linear(512, 512, bias=False)), 30 ** torch.rand(512)
    model[0].weight.data = torch.eye(512) / sizes
    quantized = quantize(model, [torch.randn(256, 512) * sizes], mode=mode, recipe=recipe)
    assert quality(model, quantized, torch.randn(64, 512) * sizes) > 30


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_few_samples_are_not_overfitted(rows):
    model, x, unseen = mlp(64, 64, 64, 16), torch.randn(rows, 64), torch.randn(256, 64)
    plain = quality(model, quantize(model, [x], as_written()), unseen)
    assert quality(model, quantize(model, [x]), unseen) > plain - 1


def test_a_channel_that_was_silent_may_wake():
    model, batches = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4, bias=False)), images(channels=4)
    sizes = torch.tensor([1, 0.01, 0.01, 1]).view(-1, 1, 1)
    quantized = quantize(model, [x * sizes * torch.tensor([1, 1, 1, 0]).view(-1, 1, 1) for x in batches])
    x = batches[0] * sizes
    with torch.no_grad():
        assert min(map(sqnr, model(x).unbind(1), quantized(x).unbind(1))) > 28


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(64, 32, bias=False), (512, 64)),
        (nn.Conv2d(32, 32, 3, padding=1, groups=2), (256, 32, 2, 2)),
        (nn.Conv1d(32, 32, 5, stride=2, padding=4, dilation=2), (256, 32, 5)),
        (nn.ConvTranspose2d(32, 32, 4, 2, 1, groups=4), (64, 32, 3, 3)),
    ],
)
def test_bias_correction_removes_the_mean_error(layer, shape):
    model, x = nn.Sequential(layer), torch.rand(shape) + 2

    @torch.no_grad()
    def mean_error(mapping):
        return (quantize(model, [x], mapping)(x) - model(x)).transpose(0, 1).flatten(1).mean(1).norm()

    assert mean_error(None) < mean_error(as_written()) / 5


@pytest.mark.parametrize("recipe", ["default", "accurate"])
@pytest.mark.parametrize("bias", [False, True])
def test_padding_tokens_still_give_zeros(bias, recipe):
    model = nn.Sequential(nn.Linear(16, 16, bias=bias))
    if bias:
        model[0].bias.data[:8] = 0
    quantized = quantize(model, [torch.rand(8, 20, 16)], recipe=recipe)
    assert not quantized(torch.zeros(1, 2, 16))[..., :8].any()


def test_a_weight_scale_is_widened_until_the_bias_fits_int32():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1)), torch.randn(8, 4, 4, 4)
    model[0].weight.data[0] *= 1e-9
    model[0].bias.data[0] = 3
    reference = fxquant.convert_to_reference_fx(prepared_on(model, (x,)))
    (rounding,) = (module for module in reference.modules() if isinstance(module, StaticRounding))
    layer = reference.get_submodule("0")
    assert (layer.bias / (layer.weight_scale * rounding.scale)).abs().max() < 2**31
    assert quality(model, reference, x) > 35


def test_a_users_qconfig_is_honoured_as_written():
    model, x = unbalanced(), images()[0]
    reference = fxquant.convert_to_reference_fx(prepared_on(model, (x,), as_written()))
    for path in "024":
        layer = reference.get_submodule(path)
        assert layer.input_gain is None and torch.equal(layer.bias, model.get_submodule(path).bias)


@pytest.mark.parametrize("size", [1e-20, 1e-9, 1e9, 1e20])
@pytest.mark.parametrize("recipe", ["default", "accurate"])
def test_any_magnitude_stays_finite(size, recipe):
    model, batches = unbalanced(spread=3), [x * size for x in images(2)]
    assert quality(model, quantize(model, batches, recipe=recipe), batches[0]) > 25


def smooth(*shape):
    """Noise in which neighbouring positions are alike, as in a photograph."""
    x = torch.randn(shape)
    for axis in range(2, len(shape)):
        x = sum(x.roll(shift, axis) for shift in range(8))
    return x


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(3, 32, 7, 2, bias=False), (4, 3, 32, 32)),
        (nn.Conv2d(64, 64, 3, groups=64, bias=False), (4, 64, 16, 16)),
        (nn.Conv1d(8, 32, 5, bias=False), (16, 8, 64)),
        (nn.Conv3d(2, 32, (2, 3, 3), bias=False), (4, 2, 12, 12, 12)),
        (nn.ConvTranspose2d(8, 32, (4, 6), 2, groups=2, bias=False), (4, 8, 16, 16)),
    ],
)
@torch.no_grad()
def test_a_kernels_rounding_errors_cancel(layer, shape):
    model, x, noise = nn.Sequential(layer), smooth(*shape), torch.randn(shape)
    balanced, nearest = (
        fxquant.convert_to_reference_fx(prepared_on(model, (x,), mapping)).get_submodule("0")
        for mapping in (None, as_written())
    )
    balanced.bias = None
    assert (balanced.int_weight().int() - nearest.int_weight()).abs().max() == 1
    assert quality(layer, balanced, x) > quality(layer, nearest, x) + 2
    assert quality(layer, balanced, noise) > quality(layer, nearest, noise) - 1


def test_pruned_weights_stay_zero():
    model = nn.Sequential(nn.Conv2d(4, 16, 3))
    pruned = torch.rand(16, 4, 3, 3) < 0.5
    model[0].weight.data[pruned] = 0
    reference = fxquant.convert_to_reference_fx(prepared_on(model, (smooth(4, 4, 16, 16),)))
    assert not reference.get_submodule("0").int_weight()[pruned].any()


@pytest.mark.parametrize("recipe", ["default", "accurate"])
@pytest.mark.parametrize("mode", ["auto", "static"])
@pytest.mark.parametrize("head", [nn.Conv2d(16, 8, 1), nn.Sequential(nn.Flatten(), nn.Linear(16, 8))])
def test_a_pooled_value_may_exceed_what_few_samples_showed(head, mode, recipe):
    model = nn.Sequential(nn.Conv2d(3, 16, 1, bias=False), nn.ReLU(), nn.AdaptiveAvgPool2d(1), head)
    x = torch.rand(4, 3, 8, 8)
    partly_lit = x * (torch.rand(4, 1, 8, 8) < 0.6)
    assert quality(model, quantize(model, [partly_lit], mode=mode, recipe=recipe), x) > 32


@pytest.mark.parametrize("recipe", ["default", "accurate"])
def test_a_gain_does_not_coarsen_a_loud_row(recipe):
    """As in BERT: a rare spike in one input, which a huge weight passes on to one output."""

    def tokens():
        x = torch.randn(16, 40, 512)
        x[:, 0, 0] = 60
        return x

    model, x = nn.Sequential(nn.Linear(512, 512)), tokens()
    model[0].weight.data[301, 0] = 3
    plain = quality(model, quantize(model, [x], mode="dynamic"), x[:, 1:])
    assert quality(model, quantize(model, [tokens()], recipe=recipe), x[:, 1:]) > plain - 0.5


@pytest.mark.parametrize("spike", [0, 30, 300])
def test_the_forecast_of_a_dynamic_step(spike):
    x = torch.randn(2000, 256)
    x[::50, 0] += spike
    site = ObserverSite("x", fxquant.MinMaxObserver(), -1)
    site(x)
    measured = ((x.amax(1) - x.amin(1)) / 255).square().mean().sqrt()
    forecast = channels_of(site, x.shape, None).dynamic_scale(torch.ones(1, 256))
    assert float(forecast) == pytest.approx(float(measured), rel=0.25)


@pytest.mark.parametrize("recipe", ["default", "accurate"])
def test_a_small_channel_that_is_seldom_active(recipe):
    """Only its large weights show that it is small. Room as wide as the others' would swamp the weight."""
    model, sizes = nn.Sequential(nn.Conv2d(64, 32, 1)), 300 ** torch.linspace(0, 1, 64).view(-1, 1, 1)
    thresholds = torch.tensor([4.0, 0, 0, 0]).repeat(16).view(-1, 1, 1)
    *batches, unseen = ((x - thresholds).relu() for x in images(5, 64))
    balanced = quality(model, quantize(model, batches, recipe=recipe), unseen)
    model[0].weight.data /= sizes
    quantized = quantize(model, [x * sizes for x in batches], recipe=recipe)
    assert quality(model, quantized, unseen * sizes) > balanced - 3
