"""The accurate recipe is judged by the model's outputs."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import fxquant
from fxquant.accuracy import recipe, records, replays
from fxquant.api.one_call import quantize_layers
from tests.support.checks import rows_of
from tests.support.planted import correlated, quality

ROUTES = ["graph", "kept"]


def quantize(route, model, batches, recipe, **options):
    mapping = fxquant.get_default_qconfig_mapping(**options)
    if route == "kept":
        return quantize_layers(model, iter(batches), mapping, recipe, None, "portable", False)
    return fxquant.quantize(model, iter(batches), mapping, recipe=recipe, backend="portable", progress=False)


def gain(route, model, batches, unseen, **options):
    accurate, default = (quantize(route, model, batches, name, **options) for name in ("accurate", "default"))
    return quality(model, accurate, unseen) - quality(model, default, unseen)


class FewChannelsCount(nn.Module):
    """Each quarter of the inputs feeds its own outputs, and the model all but drops three of the quarters."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.layer.weight.data *= torch.block_diag(*torch.ones(4, 16, 16))
        self.register_buffer("shares", torch.tensor([1, 0.01, 0.01, 0.01]).repeat_interleave(16))
        self.eval()

    def forward(self, x):
        return self.layer(x).relu_() * self.shares


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("mode", "others"), [("static", 1.6), ("dynamic", 8.0)])
def test_precision_goes_to_the_channels_that_the_outputs_need(route, mode, others):
    sizes = torch.tensor([1, others, others, others]).repeat_interleave(16)
    batch, unseen = torch.randn(2, 40, 30, 64) * sizes
    model = FewChannelsCount()
    assert gain(route, model, [batch], unseen, mode=mode) > 2


class FirstToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)
        self.eval()

    def forward(self, x):
        return self.layer(x)[:, 0]


@pytest.mark.parametrize("route", ROUTES)
def test_rounding_serves_the_tokens_that_the_outputs_need(route):
    x = torch.randn(400, 8, 32)
    x[:, 0] = torch.randn(400, 3) @ torch.randn(3, 32) / 8
    assert gain(route, FirstToken(), x[:300].split(50), x[300:], mode="weight_only") > 2.5


@pytest.mark.parametrize("route", ROUTES)
def test_the_defaults_stay_unless_the_held_out_error_falls(route, monkeypatch):
    def spoil(refinement, influences):
        for layer in refinement.measured_layers():
            choice = replace(refinement.choice(layer), input_mean=torch.full((1, 32), 50.0))
            refinement.adopt_choices("spoilt", [layer], [choice])

    monkeypatch.setattr(recipe, "compensate_for_outputs", spoil)
    model, x = FirstToken(), torch.randn(20, 8, 32)
    accurate, default = (quantize(route, model, [x], name) for name in ("accurate", "default"))
    assert torch.equal(accurate(x), default(x))


class Detached(FirstToken):
    def forward(self, x):
        return self.layer(x).detach()


@pytest.mark.parametrize("route", ROUTES)
def test_a_model_without_gradients_is_refined_layer_by_layer(route):
    *batches, unseen = (correlated(8, 30, 32, axis=-1) for _ in range(7))
    assert gain(route, Detached(), batches, unseen, mode="weight_only", weight_bits=4) > 3


@pytest.mark.parametrize("mode", ["auto", "dynamic"])
def test_only_a_small_and_costly_layer_gets_16_bits(mode):
    model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 4)).eval()
    rows = rows_of(quantize("graph", model, [torch.randn(400, 128)], "accurate", mode=mode))
    assert (rows["0"].mode != "int16") and rows["2"].mode == ("int16" if mode == "auto" else mode)


@pytest.mark.parametrize("widest", [64, 2304])
def test_rounding_is_compensated_behind_a_rotation(widest, monkeypatch):
    monkeypatch.setattr(records, "_WIDEST_BLOCK", widest)
    model, x = nn.Sequential(nn.Linear(128, 64)).eval(), torch.randn(24, 100, 8) @ torch.randn(8, 128)
    model[0].weight.data[range(64), range(64)] = 2
    mapping = fxquant.get_default_qconfig_mapping(weight_bits=5)
    refinement = fxquant.measure_layers(fxquant.prepare_fx(model, mapping, (x,)), [x[:20]], progress=False)
    before = quality(model, fxquant.convert_fx(refinement.model), x[20:])
    fxquant.compensate_rounding(refinement)
    after = fxquant.convert_fx(refinement.model)
    assert (
        any("rotation" in note for note in rows_of(after)["0"].notes)
        and quality(model, after, x[20:]) > before + 6
    )


def test_the_kept_batches_are_bounded_and_evenly_spread(monkeypatch):
    monkeypatch.setattr(replays, "_MOST_BYTES", 4000)
    kept = replays.KeptCalls()
    for number in range(100):
        kept(None, (torch.full((100,), float(number)),), {})
    assert [int(x[0]) for (x,), _ in kept.calls] == list(range(0, 100, 16))
