"""Data on which a static range of 8 bits collapses, and what the defaults do about it."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.support.checks import sqnr
from tests.support.nets import net

MEANS = torch.tensor([2015, 1013, 48.1, 37, 0, 500, 290, 0.5])
SPREADS = torch.tensor([5, 6, 0.1, 0.5, 1, 200, 8, 0.3])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["graph", "class"])
def quantize(request):
    def with_own_class(model, batches):
        prepared = fxquant.prepare(model)
        for batch in batches:
            prepared(batch)
        return fxquant.convert(prepared)

    return (
        with_own_class
        if request.param == "class"
        else lambda *given: fxquant.quantize(*given, progress=False)
    )


def mlp(*widths):
    layers = (each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU()))
    return nn.Sequential(*list(layers)[:-1]).eval()


def sound(count):
    phase = torch.arange(4000) * torch.rand(count, 4, 1) * 0.6
    return (phase.sin() * torch.rand(count, 4, 1) * 0.2).sum(1, keepdim=True) + 3e-4 * torch.randn(
        count, 1, 4000
    )


def settled(model, x):
    """With its batch norms' statistics taken from `x`."""
    model.train()(x)
    return model.eval()


def centred_sqnr(model, quantized, x):
    wanted = model(x)
    return sqnr(wanted - wanted.mean(0), quantized(x) - wanted.mean(0))


COMPRESSIONS = {
    "log": lambda m, power: torch.log(power + 1e-9),
    "decibels": lambda m, power: 10 * power.clamp(min=1e-9).log10(),
    "power law": lambda m, power: power.sqrt() ** 0.3,
    "bands": lambda m, power: (m.bands(power.transpose(1, 2)).transpose(1, 2) + 1e-9).log(),
}


@pytest.mark.parametrize("compress", COMPRESSIONS.values(), ids=COMPRESSIONS)
def test_a_spectrum_before_a_logarithm_stays_in_float(compress, quantize):
    def forward(m, wave):
        real, imaginary = m.stft(wave).chunk(2, 1)
        return m.b(F.relu(m.a(m.norm(compress(m, real.square() + imaginary.square())))))

    waves = torch.fft.rfft(torch.eye(128)).t() * torch.hann_window(128)
    stft, bands = nn.Conv1d(1, 130, 128, 64, bias=False), nn.Linear(65, 65, bias=False)
    stft.weight.data, bands.weight.data = (
        torch.cat([waves.real, waves.imag])[:, None],
        torch.ones(65, 65).triu(-1).tril(1),
    )
    rest = {"norm": nn.BatchNorm1d(65, momentum=1.0), "a": nn.Conv1d(65, 256, 3), "b": nn.Conv1d(256, 128, 3)}
    model, x = settled(net(forward, stft=stft, bands=bands, **rest), sound(32)), sound(4)
    quantized = quantize(model, [sound(4) for _ in range(16)])
    assert sqnr(model(x), quantized(x)) > 28
    assert 0.8 < fxquant.summary(quantized).int8_share < 0.95


def test_other_ways_to_a_logarithm_cost_no_layer():
    def forward(m, wave):
        x = m.filters(wave)
        return (m.mix(x * (x.square().mean(1, True) + 1e-6).rsqrt()).abs() + 1).log()

    model = net(forward, filters=nn.Conv1d(1, 16, 64, 32), mix=nn.Conv1d(16, 16, 1))
    assert fxquant.summary(fxquant.quantize(model, [sound(4)], progress=False)).int8_share == 1


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("distance", "share"), [(1, 1), (300, 0.9)], ids=["16 bits", "float"])
def test_raw_columns_far_from_zero(distance, share, bias, quantize):
    def draw(count=64):
        return distance * MEANS + SPREADS * torch.randn(count, 8)

    model = nn.Sequential(
        nn.Linear(8, 128, bias), nn.BatchNorm1d(128, momentum=1.0), nn.ReLU(), *mlp(128, 128, 4)
    )
    model[0].weight.data /= SPREADS
    quantized = quantize(settled(model, draw(2000)), [draw() for _ in range(8)])
    assert centred_sqnr(model, quantized, draw(256)) > 28
    assert share <= fxquant.summary(quantized).int8_share < share + 0.1


def test_raw_fields_far_from_zero(quantize):
    def draw():
        return MEANS[:, None, None] + SPREADS[:, None, None] * torch.randn(4, 8, 12, 12)

    model = nn.Sequential(
        nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32, momentum=1.0), nn.ReLU(), nn.Conv2d(32, 4, 3)
    )
    model[0].weight.data /= SPREADS[:, None, None]
    assert centred_sqnr(model, quantize(settled(model, draw()), [draw() for _ in range(4)]), draw()) > 28


def enhancer():
    down, up = nn.Conv1d(1, 64, 16, 8, bias=False), nn.ConvTranspose1d(64, 1, 16, 8, bias=False)
    return nn.Sequential(down, nn.ReLU(), nn.Conv1d(64, 64, 3, padding=1, bias=False), nn.ReLU(), up).eval()


def clips():
    return [sound(8) * torch.logspace(0, -1.5, 8)[:, None, None] for _ in range(8)]


def test_a_quiet_clip_beside_loud_ones(quantize):
    model, x = enhancer(), 0.03 * sound(2)
    assert sqnr(model(x), quantize(model, clips())(x)) > 30


def test_clips_of_one_size_keep_static_ranges():
    quantized = fxquant.quantize(enhancer(), [sound(8) for _ in range(4)], progress=False)
    assert "dynamic" not in str(fxquant.summary(quantized))


@pytest.mark.parametrize("seed", range(3))
def test_columns_with_long_tails(seed, quantize):
    def draw(count=64):
        return ((1.5 * torch.randn(count, 16)).exp() - 3) / 9

    torch.manual_seed(seed)
    model = mlp(16, 128, 128, 4)
    assert centred_sqnr(model, quantize(model, [draw() for _ in range(8)]), draw(1024)) > 25


def test_shards_and_resumed_runs_decide_alike():
    model, batches, x = enhancer(), sorted(torch.cat(clips()).split(1), key=torch.norm), 0.03 * sound(2)
    whole, *shards, merged = (fxquant.prepare_fx(model, None, (batches[0],)) for _ in range(4))
    for index, batch in enumerate(batches):
        whole(batch), shards[index // 32](batch)
    states = [fxquant.get_observer_state_dict(shard) for shard in shards]
    fxquant.load_observer_state_dict(merged, fxquant.merge_observer_states(states))
    resumed = copy.deepcopy(shards[0])
    fxquant.load_observer_state_dict(resumed, states[0])
    for batch in batches[32:]:
        resumed(batch)
    wanted = fxquant.convert_fx(whole)(x)
    assert (
        torch.equal(fxquant.convert_fx(resumed)(x), wanted)
        and sqnr(wanted, fxquant.convert_fx(merged)(x)) > 60
    )

    old = {key: tensor for key, tensor in states[1].items() if "/samples." not in key}
    fxquant.load_observer_state_dict(resumed, old)
    assert fxquant.get_observer_state_dict(resumed).keys() == old.keys() != states[1].keys()
    assert fxquant.merge_observer_states([old, states[0]]).keys() == states[0].keys()


def test_pauses_that_a_norm_brings_up(quantize):
    def speech():
        return sound(2) * torch.where(torch.arange(4000) % 1000 < 300, 1, 0.003)

    def forward(m, wave):
        return F.layer_norm(m.second(F.gelu(m.first(wave))).transpose(1, 2), (32,), eps=1e-12)

    model = net(
        forward, first=nn.Conv1d(1, 32, 10, 5, bias=False), second=nn.Conv1d(32, 32, 3, 2, bias=False)
    )
    x = speech()
    assert sqnr(model(x), quantize(model, [speech() for _ in range(4)])(x)) > 28


def test_edges_in_the_patches_of_a_smooth_picture(quantize):
    def pictures():
        return F.interpolate(torch.randn(2, 3, 2, 2), 32, mode="bilinear") + 0.02 * torch.randn(2, 3, 32, 32)

    def forward(m, x):
        return m.rest(F.layer_norm(m.patches(x).flatten(2).transpose(1, 2), (16,)))

    model, x = net(forward, patches=nn.Conv2d(3, 16, 8, 8, bias=False), rest=mlp(16, 512, 512)), pictures()
    edges = model.patches.weight.data[..., ::2].sign()
    model.patches.weight.data = torch.stack([edges, -edges], -1).flatten(-2)
    assert centred_sqnr(model, quantize(model, [pictures() for _ in range(8)]), x) > 30


@pytest.mark.parametrize(("tokens", "wide"), [(40, 2), (20, 0)])
def test_the_first_linears_over_a_long_sequence_read_16_bits(tokens, wide):
    x = torch.randn(2, tokens, 16) * torch.logspace(0, -3, tokens)[:, None]
    model = nn.Sequential(
        *(nn.Linear(a, b, bias=False) for a, b in itertools.pairwise((16, 16, 16, 512, 16)))
    )
    modes = [
        row.mode for row in fxquant.summary(fxquant.quantize(model, [x], progress=False)).rows if row.macs
    ]
    assert modes == ["int16"] * wide + ["dynamic"] * (4 - wide)
