import collections
import dataclasses
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import FxQuantError, load, save
from fxquant.capture.structure import cloned, leaves_of
from tests.support.checks import converted_on, prepared_on
from tests.support.nets import TinyResNet, TinyUNet, conv, image, net, norm
from tests.support.traps import CASES


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fxq"


def assert_same_outputs(model, other, inputs):
    with torch.no_grad():
        expected, actual = model(*cloned(inputs)), other(*cloned(inputs))
    assert type(actual) is type(expected)
    torch.testing.assert_close(leaves_of(actual), leaves_of(expected), rtol=0, atol=0, equal_nan=True)


def reloaded(model, path):
    save(model, path)
    return load(path)


@pytest.mark.parametrize("name", [name for name in CASES if name != "branch_on_data"])
def test_every_trap_survives(name, path):
    model, inputs = CASES[name]()
    quantized = converted_on(model, inputs, backend="portable")
    loaded = reloaded(quantized, path)
    assert_same_outputs(quantized, loaded, inputs)
    assert fxquant.summary(loaded) == fxquant.summary(quantized)


@pytest.mark.parametrize("build", [TinyResNet, TinyUNet])
def test_a_loaded_model_is_whole(build, path, backend):
    quantized = converted_on(build(), (image(3),), backend=backend)
    loaded = reloaded(quantized, path)
    assert_same_outputs(quantized, loaded, (image(3, 12, 16, batch=3),))
    assert fxquant.summary(loaded) == fxquant.summary(quantized)
    assert loaded.code == quantized.code
    assert loaded.meta["call_form"] == quantized.meta["call_form"]
    assert loaded.state_dict().keys() == quantized.state_dict().keys()
    assert_same_outputs(quantized, reloaded(loaded, path), (image(3),))


@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
def test_a_reference_model_survives_and_can_be_lowered(mode, path):
    def forward(m, x, tokens):
        return m.up(F.relu(m.same(x)) + x), m.fc(m.table(tokens))

    parts = {
        "same": fxquant.nn.SameConv2d(4, 4, 2),
        "up": nn.ConvTranspose2d(4, 6, 2, 2, groups=2, bias=False),
    }
    model = net(forward, **parts, table=nn.Embedding(50, 64), fc=nn.Linear(64, 3))
    inputs = (image() * torch.logspace(-2, 1, 4)[:, None, None], torch.randint(50, (2, 5)))
    mapping = fxquant.get_default_qconfig_mapping(mode=mode)
    reference = fxquant.convert_to_reference_fx(prepared_on(model, inputs, mapping))
    loaded = reloaded(reference, path)
    assert_same_outputs(reference, loaded, inputs)
    assert fxquant.summary(loaded) == fxquant.summary(reference)
    assert_same_outputs(*(fxquant.lower_fx(m, backend="portable") for m in (reference, loaded)), inputs)


def test_loading_draws_no_random_numbers_and_takes_a_backend(path):
    save(converted_on(nn.Sequential(conv(), nn.PReLU(4), nn.GroupNorm(2, 4)).eval(), (image(),)), path)
    state = torch.get_rng_state()
    loaded = load(path, backend="portable")
    assert torch.equal(torch.get_rng_state(), state)
    assert fxquant.summary(loaded).rows[0].kernel.startswith("portable")


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)


SEQUENCE_MODULES = {
    "lstm": lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True, proj_size=4),
    "gru": lambda: nn.GRU(8, 6, bias=False),
    "rnn": lambda: nn.RNN(8, 6, nonlinearity="relu"),
    "layer": lambda: encoder_layer(activation="gelu", norm_first=True),
    "encoder": lambda: nn.TransformerEncoder(encoder_layer(activation=nn.SiLU()), 2, nn.LayerNorm(8)),
    "instance_norm": lambda: nn.InstanceNorm1d(5, affine=True, track_running_stats=True),
    "batch_norm": lambda: norm(5, nn.BatchNorm1d),
    "rms_norm": lambda: nn.RMSNorm(8),
    "same_conv": lambda: fxquant.nn.SameConv1d(5, 5, 4, 2, "same_minimal"),
    "conv_transpose": lambda: nn.ConvTranspose1d(5, 3, 3, 2, output_padding=1, bias=False),
    "upsample": lambda: nn.Upsample(scale_factor=1.5, mode="linear"),
    "hardtanh": lambda: nn.Hardtanh(-0.1, float("inf")),
    "unflatten": lambda: nn.Unflatten(2, (2, 4)),
    "lp_pool": lambda: nn.LPPool1d(2, 2),
}


@pytest.mark.parametrize("name", SEQUENCE_MODULES)
def test_float_modules_survive(name, path):
    model, inputs = nn.Sequential(nn.Linear(8, 8), SEQUENCE_MODULES[name]()).eval(), (torch.randn(2, 5, 8),)
    mapping = fxquant.get_default_qconfig_mapping().set_module_name("1", None)
    quantized = converted_on(model, inputs, mapping, "portable")
    assert_same_outputs(quantized, reloaded(quantized, path), inputs)


def test_literals_layouts_and_ties_survive(path):
    def forward(m, x, scale=2.0, *, note="a'\n\"b"):
        y = m.b(m.c(m.a(x)))[..., 1::2, None].to(torch.float64).clamp(max=float("inf"))
        return {"y": y * scale, 3: (y * 2j).abs().max(1).values, "shape": x.shape, "none": None}

    model = net(forward, a=conv(), b=conv(), c=conv()).to(memory_format=torch.channels_last)
    model.c.weight = model.b.weight
    mapping = fxquant.get_default_qconfig_mapping().set_module_name("b", None).set_module_name("c", None)
    quantized = converted_on(model, (image(),), mapping, "portable")
    loaded = reloaded(quantized, path)
    assert_same_outputs(quantized, loaded, (image(), 3.0))
    assert loaded.b.weight is loaded.c.weight
    assert loaded.b.weight.stride() == model.b.weight.stride()


Pair = collections.namedtuple("Pair", "logits extra")


@dataclasses.dataclass
class Record:
    logits: torch.Tensor
    extra: torch.Tensor


@pytest.mark.parametrize("cls", [Pair, Record])
def test_an_output_class_is_used_only_if_it_is_imported(cls, path, monkeypatch):
    x = image()
    quantized = converted_on(net(lambda m, x: cls(m.a(x), x + 1), a=conv()), (x,), backend="portable")
    assert type(reloaded(quantized, path)(x)) is cls
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, __name__)
        loaded = load(path)
        assert __name__ not in sys.modules
    output = loaded(x)
    assert list(output) == ["logits", "extra"]
    assert output.logits is output["logits"] is output[0]
    assert torch.equal(output.logits, quantized(x).logits)
    assert torch.equal(torch.export.export(loaded, (x,)).module()(x).extra, x + 1)
    assert type(reloaded(loaded, path)(x)) is cls


def test_what_a_file_cannot_hold_is_refused_by_name(path):
    path.write_text("earlier")
    strided = net(lambda m, x: m.a(x).as_strided((2, 2), (1, 1)), a=conv())
    with pytest.raises(FxQuantError, match=r"as_strided#0.*allow-list"):
        save(converted_on(strided, (image(),)), path)

    quantized = converted_on(nn.Sequential(conv(), nn.Softplus()).eval(), (image(),))
    hook = quantized.get_submodule("1").register_forward_hook(lambda module, args, output: F.relu(output))
    with pytest.raises(FxQuantError, match=r"'1'.*hook"):
        save(quantized, path)
    hook.remove()
    with pytest.raises(FxQuantError, match=r"model\.eval\(\)"):
        save(quantized.train(), path)
    quantized.eval()
    quantized.add_module("1", type("Own", (nn.Softplus,), {})().eval())
    with pytest.raises(FxQuantError, match=r"'1'.*Own"):
        save(quantized, path)

    prepared = fxquant.prepare_fx(conv().eval(), None, (image(),))
    with pytest.raises(FxQuantError, match="save_observer_state"):
        save(prepared, path)
    with pytest.warns(fxquant.FxQuantWarning), pytest.raises(FxQuantError, match="without calibration"):
        save(fxquant.convert_fx(prepared), path)
    assert path.read_text() == "earlier"
