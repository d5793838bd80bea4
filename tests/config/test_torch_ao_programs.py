"""Programs for torch.ao's FX mode.

Each runs on torch.ao itself, with every name taken from fxquant, and with only the entry points changed.
"""

import copy
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import backend_config, quantize_fx
from torch.ao.quantization.backend_config import utils, x86  # noqa: F401  (the stock configs need utils)
from torch.ao.quantization.fx import custom_config

import fxquant
from fxquant import FxQuantError
from fxquant.io.observer_state import sites_of
from tests.support.checks import sqnr

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)

AO_NAMES = vars(ao.qconfig) | vars(ao) | vars(custom_config)
ENTRY_POINTS = ("prepare_fx", "convert_fx", "convert_to_reference_fx", "fuse_fx")
LIBRARIES = {
    "torch.ao": SimpleNamespace(**AO_NAMES | {name: getattr(quantize_fx, name) for name in ENTRY_POINTS}),
    "fxquant": fxquant,
    "mixed": SimpleNamespace(**AO_NAMES | {name: getattr(fxquant, name) for name in ENTRY_POINTS}),
}


@pytest.fixture(params=LIBRARIES)
def q(request):
    return LIBRARIES[request.param]


@pytest.fixture(params=["fxquant", "mixed"])
def ours(request):
    return LIBRARIES[request.param]


class Gate(nn.Module):
    """Cannot be traced."""

    def forward(self, x):
        return x if x.sum() > 0 else x / 2


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.second(self.first(x).relu())


class Net(nn.Module):
    def __init__(self, gate=None):
        super().__init__()
        self.quant, self.dequant, self.skip = ao.QuantStub(), ao.DeQuantStub(), FloatFunctional()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.conv, self.gate, self.head = nn.Conv2d(8, 8, 3, padding=1), gate or nn.Identity(), Head()
        self.labels = ["a", "b", "c", "d"]
        self.eval()

    def forward(self, x):
        x = self.stem(self.quant(x))
        x = self.gate(self.skip.add_relu(self.conv(x), x))
        return self.dequant(self.head(x.mean((2, 3))))


X = torch.randn(4, 3, 10, 10, generator=torch.Generator().manual_seed(0))
LAYERS = ("stem.0", "conv", "head.first", "head.second")


def run(q, mapping, model=None, x=X, prepare=(), convert=()):
    model = model or Net()
    prepared = q.prepare_fx(copy.deepcopy(model), mapping, (x,), **dict(prepare))
    prepared(x)
    converted = q.convert_fx(prepared, **dict(convert))
    assert sqnr(model(x), converted(x)) > 20
    return converted


def assert_int8(q, converted, expected, layers=LAYERS):
    if q is LIBRARIES["torch.ao"]:
        found = [name for name in layers if ".quantized" in type(converted.get_submodule(name)).__module__]
    else:
        modes = {row.name: row.mode for row in fxquant.summary(converted).rows}
        found = [name for name in layers if modes[name] != "float"]
    assert found == list(expected)


def test_the_default_mapping_with_stubs(q):
    assert_int8(q, run(q, q.get_default_qconfig_mapping("x86")), LAYERS)


@pytest.mark.parametrize(
    "name",
    [
        "default_qconfig",
        "default_per_channel_qconfig",
        "default_dynamic_qconfig",
        "per_channel_dynamic_qconfig",
    ],
)
def test_presets_in_a_dict(q, name):
    assert_int8(q, run(q, {"object_type": [(nn.Linear, getattr(q, name))]}), LAYERS[2:])


def test_rules_of_every_kind(q):
    qconfig = q.get_default_qconfig("fbgemm")
    mapping = (
        q.QConfigMapping()
        .set_global(qconfig)
        .set_object_type(nn.Linear, None)
        .set_module_name_regex("head.s", qconfig)
        .set_module_name("stem", None)
        .set_module_name_object_type_order("", nn.Conv2d, 0, None)
    )
    assert_int8(q, run(q, mapping), ["head.second"])


def test_embeddings(q):
    model = nn.Sequential(OrderedDict(table=nn.Embedding(20, 16), fc=nn.Linear(16, 4))).eval()
    mapping = q.QConfigMapping().set_global(q.float_qparams_weight_only_qconfig)
    assert_int8(q, run(q, mapping, model, torch.arange(20)), ["table"], ["table", "fc"])


def test_a_mapping_at_convert_keeps_layers_in_float(q):
    mapping = q.get_default_qconfig_mapping()
    later = copy.deepcopy(mapping).set_module_name("head.first", None)
    assert_int8(q, run(q, mapping, convert={"qconfig_mapping": later}), ["stem.0", "conv", "head.second"])


def test_non_traceable_modules_and_preserved_attributes(q):
    for prepare in (
        q.PrepareCustomConfig().set_non_traceable_module_classes([Gate]).set_preserved_attributes(["labels"]),
        {"non_traceable_module_name": ["gate"], "preserved_attributes": ["labels"]},
    ):
        convert = {"convert_custom_config": q.ConvertCustomConfig().set_preserved_attributes(["labels"])}
        converted = run(
            q, q.get_default_qconfig_mapping(), Net(Gate()), X, {"prepare_custom_config": prepare}, convert
        )
        assert_int8(q, converted, LAYERS)
        assert converted.labels == copy.deepcopy(converted).labels == ["a", "b", "c", "d"]


def test_a_standalone_module_has_its_own_mapping(q):
    own = q.get_default_qconfig_mapping().set_module_name("first", None)
    config = q.PrepareCustomConfig().set_standalone_module_class(Head, own, (torch.ones(1, 8),), None, None)
    assert_int8(q, run(q, q.QConfigMapping(), prepare={"prepare_custom_config": config}), ["head.second"])


def test_fusing(q):
    model = Net()
    fused = q.fuse_fx(copy.deepcopy(model), q.FuseCustomConfig().set_preserved_attributes(["labels"]))
    torch.testing.assert_close(fused(X), model(X))
    assert fused.labels == model.labels and not any(isinstance(m, nn.BatchNorm2d) for m in fused.modules())


def test_a_user_written_observer(q):
    class Peak(q.ObserverBase):
        def __init__(self, dtype=torch.quint8):
            super().__init__(dtype)
            self.qscheme = torch.per_tensor_affine
            self.register_buffer("peak", torch.tensor([0.0]))

        def forward(self, x):
            self.peak = self.peak.maximum(x.detach().abs().max())
            return x

        def calculate_qparams(self):
            return self.peak / 60, torch.tensor([64])

    assert_int8(q, run(q, {"": q.QConfig(Peak, q.default_weight_observer)}), LAYERS)


def test_reduce_range_gives_torch_aos_own_grid(ours):
    def mapping(q):
        return {
            "": q.QConfig(
                q.MinMaxObserver.with_args(reduce_range=True), q.default_per_channel_weight_observer
            )
        }

    model, peer = nn.Sequential(nn.Conv2d(3, 4, 3)).eval(), ao.MinMaxObserver(reduce_range=True)
    peer(X)
    scale, zero_point = peer.calculate_qparams()
    weight_peer = ao.default_per_channel_weight_observer()
    weight = torch.fake_quantize_per_channel_affine(
        weight_peer(model[0].weight), weight_peer.calculate_qparams()[0], torch.zeros(4).int(), 0, -128, 127
    )
    rounded = torch.fake_quantize_per_tensor_affine(2 * X, float(scale), int(zero_point), 0, 127)
    # Only the weights that lie on a tie, at 127.5 steps, may round the other way.
    assert (
        sqnr(nn.functional.conv2d(rounded, weight, model[0].bias), run(ours, mapping(ours), model)(2 * X))
        > 50
    )


def test_a_fixed_grid_on_a_sigmoid_applies_to_its_output():
    model = nn.Sequential(nn.Linear(10, 8), nn.Sigmoid(), nn.Linear(8, 8)).eval()
    prepared = fxquant.prepare_fx(model, ao.get_default_qconfig_mapping("x86"), (X,))
    prepared(X)
    assert sites_of(prepared)["1:out"].qparams().scale == 1 / 256


def test_custom_modules_are_swapped_and_get_float_tensors(ours):
    class Observed(nn.Identity):
        @classmethod
        def from_float(cls, module):
            assert module.qconfig.activation is not None
            return cls()

    class Quantized(nn.Module):
        @classmethod
        def from_observed(cls, module):
            return cls()

        def forward(self, x):
            assert x.dtype == torch.float32
            return x

    prepare = {
        "prepare_custom_config": ours.PrepareCustomConfig().set_float_to_observed_mapping(Gate, Observed)
    }
    convert = {
        "convert_custom_config": {
            "observed_to_quantized_custom_module_class": {"static": {Observed: Quantized}}
        }
    }
    converted = run(ours, ours.get_default_qconfig_mapping(), Net(Gate()), X, prepare, convert)
    assert type(converted.gate) is Quantized


def test_float16_presets_warn_and_stay_in_float(ours):
    with pytest.warns(fxquant.FxQuantWarning, match="float16"):
        assert_int8(ours, run(ours, {"": ours.float16_dynamic_qconfig}), [])


@pytest.mark.parametrize("name", ["native", "x86", "fbgemm", "qnnpack", "onednn", "executorch", "tensorrt"])
def test_stock_backend_configs_are_accepted_until_edited(name):
    stock = getattr(getattr(backend_config, name), f"get_{name}_backend_config")()
    for form in (stock, stock.to_dict()):
        fxquant.fuse_fx(nn.Sequential(nn.ReLU()).eval(), backend_config=form)
    stock.set_backend_pattern_config(backend_config.BackendPatternConfig(Gate))
    with pytest.raises(FxQuantError, match="custom or edited"):
        fxquant.prepare_fx(Net(), None, (X,), backend_config=stock)


@pytest.mark.parametrize(
    ("prepare", "convert", "message"),
    [
        ({"prepare_custom_config": {"input_quantized_idxs": [0]}}, {}, "float tensors"),
        (
            {"prepare_custom_config": custom_config.PrepareCustomConfig().set_output_quantized_indexes([0])},
            {},
            "float tensors",
        ),
        (
            {"prepare_custom_config": {"non_traceable_module_names": ["gate"]}},
            {},
            "'non_traceable_module_name'",
        ),
        ({"prepare_custom_config": {"non_traceable_module_name": ["gaet"]}}, {}, "Nearest: 'gate'"),
        ({"prepare_custom_config": {"non_traceable_module_name": "gate"}}, {}, r"\['gate'\]"),
        ({"prepare_custom_config": {"preserved_attributes": ["lables"]}}, {}, "Nearest: 'labels'"),
        ({"prepare_custom_config": fxquant.ConvertCustomConfig()}, {}, "PrepareCustomConfig"),
        ({"_equalization_config": {"": fxquant.default_qconfig}}, {}, "_equalization_config"),
        ({"backend_config": backend_config.BackendConfig("mine")}, {}, "register_op"),
        ({}, {"backend_config": "x86"}, "backend="),
        ({}, {"qconfig_mapping": {"": fxquant.default_qconfig}}, "only set layers to None"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(prepare, convert, message):
    with pytest.raises(FxQuantError, match=message):
        run(fxquant, None, prepare=prepare, convert=convert)


def test_custom_config_dicts_equal_torch_aos():
    def build(q):
        config = q.PrepareCustomConfig().set_float_to_observed_mapping(Gate, Head)
        config.set_standalone_module_name("head", q.QConfigMapping(), (1,), q.PrepareCustomConfig(), None)
        return config.set_non_traceable_module_classes([Gate]).set_input_quantized_indexes([0]).to_dict()

    assert build(fxquant) == build(LIBRARIES["torch.ao"])
    assert fxquant.PrepareCustomConfig.from_dict(build(fxquant)).to_dict() == build(fxquant)
