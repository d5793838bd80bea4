"""16-bit activations, from the config to the files."""

import copy

import pytest
import torch
from torch import nn

import fxquant
from fxquant import MinMaxObserver, QConfig, QConfigMapping
from tests.support.strict import no_fallback  # noqa: F401

WIDE = MinMaxObserver.with_args(dtype=torch.qint32, quant_min=0, quant_max=65535)
WEIGHT = fxquant.default_per_channel_weight_observer


def mapping_of(activation):
    return QConfigMapping().set_global(QConfig(activation, WEIGHT))


MAPPINGS = {"static": mapping_of(WIDE), "dynamic": fxquant.get_default_qconfig_mapping(mode="int16")}
each_mapping = pytest.mark.parametrize("mapping", MAPPINGS.values(), ids=MAPPINGS)


class Net(nn.Module):
    """Without biases, so that its output is as quiet as its input."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(16, 32, 5, padding=2, bias=False)
        self.depthwise = nn.Conv1d(32, 32, 3, padding=1, groups=32, bias=False)
        self.up = nn.ConvTranspose1d(32, 24, 4, 2, bias=False)
        self.linear = nn.Linear(24, 16, bias=False)

    def forward(self, x):
        x = self.conv(x).relu()
        x = nn.functional.avg_pool1d(self.depthwise(x) + x, 2)
        return self.linear(self.up(x).transpose(1, 2))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def loud():
    return [torch.randn(2, 16, 50) for _ in range(4)]


def fading():
    """A clip whose second half is 40 dB below its first, which no 8-bit range serves."""
    return torch.randn(2, 16, 50) * torch.tensor([0.5, 0.005]).repeat_interleave(25)


def sqnr(got, wanted):
    return float(10 * (wanted.square().sum() / (got - wanted).square().sum()).log10())


@torch.no_grad()
def quiet_sqnr(quantized, model):
    x = fading()
    return sqnr(quantized(x)[:, -12:], model(x)[:, -12:])


def prepared(model, mapping, keeps_class=False, batches=loud):
    if keeps_class:
        result = fxquant.prepare(model, qconfig_mapping=mapping)
    else:
        result = fxquant.prepare_fx(model, mapping, (loud()[0],))
    for batch in batches():
        result(batch)
    return result


def converted(model, mapping, keeps_class=False):
    return (fxquant.convert if keeps_class else fxquant.convert_fx)(prepared(model, mapping, keeps_class))


def layer_modes(model):
    return [row.mode for row in fxquant.summary(model).rows if row.op.startswith(("conv", "linear"))]


def test_a_quiet_clip_survives_beside_loud_ones():
    model = nn.Sequential(
        nn.Conv1d(16, 64, 5, bias=False), nn.ReLU(), nn.Conv1d(64, 16, 5, bias=False)
    ).eval()
    x = 0.01 * torch.randn(2, 16, 50)
    with torch.no_grad():
        assert sqnr(converted(model, mapping_of(WIDE))(x), model(x)) > 35
        assert sqnr(converted(model, mapping_of(MinMaxObserver))(x), model(x)) < 5


@each_mapping
@pytest.mark.parametrize("keeps_class", [False, True])
def test_both_routes_keep_what_is_quiet_and_say_so(mapping, keeps_class, tmp_path):
    model, x = Net().eval(), fading()
    quantized = converted(model, mapping, keeps_class)
    assert quiet_sqnr(quantized, model) > 30
    assert layer_modes(quantized) == ["int16"] * 4

    fxquant.save(quantized, tmp_path / "net.fxq")
    loaded = fxquant.load(tmp_path / "net.fxq", **({"into": Net().eval()} if keeps_class else {}))
    other = converted(model, None, keeps_class)
    other.load_state_dict(quantized.state_dict())
    with torch.no_grad():
        for twin in (loaded, other, copy.deepcopy(quantized)):
            assert sqnr(twin(x), quantized(x)) > 80


@each_mapping
def test_reference_portable_and_native_agree(mapping, tmp_path):
    observed, x = prepared(Net().eval(), mapping), fading()
    native = fxquant.convert_fx(observed)
    fxquant.save(fxquant.convert_to_reference_fx(observed), tmp_path / "reference.fxq")
    reference = fxquant.load(tmp_path / "reference.fxq")
    assert layer_modes(observed) == layer_modes(reference) == ["int16"] * 4
    with torch.no_grad():
        assert sqnr(native(x), reference(x)) > 70
        x[0, 3, 40] = torch.nan
        wanted = fxquant.convert_fx(observed, backend="portable")(x)
        torch.testing.assert_close(native(x), wanted, rtol=0, atol=1e-4, equal_nan=True)
        assert 0 < wanted.isnan().sum() < wanted[0].numel()
