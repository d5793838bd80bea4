"""16-bit activations, from the config to the files."""

import copy

import onnxruntime
import pytest
import torch
from torch import nn

import fxquant
from fxquant import MinMaxObserver, QConfig, QConfigMapping
from tests.io.runtimes import in_onnx_runtime, openvino_core
from tests.support.checks import rows_of
from tests.support.nets import net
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


SPELLINGS = {
    "int16": MinMaxObserver.with_args(dtype=torch.int16),
    "uint16, symmetric": MinMaxObserver.with_args(dtype=torch.uint16, qscheme=torch.per_tensor_symmetric),
    "signed": fxquant.MovingAverageMinMaxObserver.with_args(
        dtype=torch.qint32, quant_min=-32768, quant_max=32767
    ),
    "histogram": fxquant.HistogramObserver.with_args(dtype=torch.qint32, quant_min=0, quant_max=65535),
    "fixed": fxquant.FixedQParamsObserver.with_args(
        scale=2**-14, zero_point=0, dtype=torch.qint32, quant_min=-32768, quant_max=32767
    ),
    "dynamic": fxquant.PlaceholderObserver.with_args(dtype=torch.uint16, is_dynamic=True),
}


@pytest.mark.parametrize("observer", SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_also_through_json(observer, tmp_path):
    model = Net().eval()
    fxquant.save_qconfig_mapping(mapping_of(observer), tmp_path / "mapping.json")
    assert quiet_sqnr(converted(model, fxquant.load_qconfig_mapping(tmp_path / "mapping.json")), model) > 30


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["MinMaxObserver", "HistogramObserver"])
def test_observers_of_torch_ao(name):
    ao, model = pytest.importorskip("torch.ao.quantization"), Net().eval()
    observer = getattr(ao, name).with_args(dtype=torch.qint32, quant_min=-32768, quant_max=32767)
    mapping = ao.QConfigMapping().set_global(ao.QConfig(observer, ao.default_per_channel_weight_observer))
    assert quiet_sqnr(converted(model, mapping), model) > 30


@pytest.mark.parametrize(
    ("qconfig", "message"),
    [
        (QConfig(MinMaxObserver.with_args(dtype=torch.qint32), WEIGHT), "quant_max=65535"),
        (QConfig(WIDE, WIDE), "8 bits of a weight"),
    ],
)
def test_what_is_too_wide_is_refused(qconfig, message):
    with pytest.raises(fxquant.FxQuantError, match=message):
        prepared(Net().eval(), QConfigMapping().set_global(qconfig))


@pytest.mark.parametrize("name", MAPPINGS)
@pytest.mark.parametrize("keeps_class", [False, True])
def test_training(name, keeps_class):
    fake = fxquant.FakeQuantize.with_args(dtype=torch.qint32, quant_min=-32768, quant_max=32767)
    qconfig = QConfig(fake, fxquant.get_default_qat_qconfig().weight)
    model, mapping = Net(), QConfigMapping().set_global(qconfig) if name == "static" else MAPPINGS[name]
    if keeps_class:
        trained = fxquant.prepare_qat(model, qconfig_mapping=mapping)
    else:
        trained = fxquant.prepare_qat_fx(model, mapping, (loud()[0],))
    for batch in loud():
        trained(batch).square().mean().backward()
    assert all(parameter.grad.any() for parameter in trained.parameters())
    quantized = (fxquant.convert if keeps_class else fxquant.convert_fx)(
        trained.eval().apply(fxquant.disable_observer)
    )
    assert layer_modes(quantized) == ["int16"] * 4
    assert quiet_sqnr(quantized, model) > 30 and quiet_sqnr(quantized, trained) > 45


@pytest.mark.parametrize(
    "wide", [QConfig(WIDE, WEIGHT), fxquant.get_default_qconfig(mode="int16")], ids=MAPPINGS
)
@pytest.mark.parametrize("keeps_class", [False, True])
def test_one_value_for_8_and_for_16_bits(wide, keeps_class):
    def forward(m, x):
        x = m.first(x).relu()
        return m.coarse(x), m.fine(x)

    model = net(forward, **{name: nn.Conv1d(16, 16, 3) for name in ("first", "coarse", "fine")}).eval()
    mapping = fxquant.get_default_qconfig_mapping(mode="static").set_module_name("fine", wide)
    quantized, x = converted(model, mapping, keeps_class), loud()[0] / 2
    with torch.no_grad():
        assert min(map(sqnr, quantized(x), model(x))) > 25
    assert [rows_of(quantized)[name].mode for name in ("coarse", "fine")] == ["static", "int16"]


@each_mapping
@pytest.mark.parametrize("keeps_class", [False, True])
def test_observer_state_resumes(mapping, keeps_class, tmp_path):
    model, x = Net().eval(), fading()
    for layer in (model.conv, model.depthwise):  # so that their statistics matter in either mode
        layer.bias = nn.Parameter(torch.randn(32))
    first, second = prepared(model, mapping, keeps_class), prepared(model, mapping, keeps_class, list)
    fxquant.save_observer_state(first, tmp_path / "state.safetensors")
    fxquant.load_observer_state(second, tmp_path / "state.safetensors")
    convert = fxquant.convert if keeps_class else fxquant.convert_fx
    with torch.no_grad():
        assert torch.equal(convert(first)(x), convert(second)(x))


@pytest.mark.parametrize("keeps_class", [False, True])
def test_the_mode_needs_no_calibration_and_rounds_no_recurrent_input(keeps_class):
    model = net(lambda m, x: m.rnn(m.net(x))[0], net=Net(), rnn=nn.GRU(16, 16, bias=False)).eval()
    observed = prepared(model, MAPPINGS["dynamic"], keeps_class, list)
    quantized = (fxquant.convert if keeps_class else fxquant.convert_fx)(observed)
    assert quiet_sqnr(quantized, model) > 30
    assert {row.mode for name, row in rows_of(quantized).items() if name.startswith("rnn")} == {"weight_only"}


@pytest.mark.parametrize("recipe", ["default", "accurate"])
def test_quantize_and_the_reports(recipe, tmp_path):
    model = Net().eval()
    quantized = fxquant.quantize(model, loud(), mode="int16", recipe=recipe, progress=False)
    assert quiet_sqnr(quantized, model) > 30 and fxquant.summary(quantized).int8_share == 1
    rows = fxquant.compare(model, quantized, loud()).rows
    assert [row.mode for row in rows if row.name in ("conv", "linear")] == ["int16"] * 2


@each_mapping
def test_onnx_runtimes_keep_16_bits_with_their_default_settings(mapping, tmp_path):
    """One large channel leaves the others nothing if a runtime rounds a row to 8 bits."""
    model, path = (
        nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 32)).eval(),
        tmp_path / "net.onnx",
    )
    model[0].weight.data[:, 0] = 0
    x = torch.randn(8, 5, 128) + 200 * torch.eye(128)[0]
    fxquant.export_onnx(fxquant.quantize(model, [x], mapping, progress=False), (x,), path)
    assert path.stat().st_size < 2 * sum(parameter.numel() for parameter in model.parameters())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert sqnr(torch.as_tensor(y), model(x).detach()) > 35
    compiled = openvino_core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert sqnr(torch.as_tensor(compiled([x.numpy()])[0]), model(x).detach()) > 35


@pytest.mark.parametrize("keeps_class", [False, True])
def test_gains_save_the_small_weights_of_large_channels(keeps_class):
    model, sizes = nn.Sequential(nn.Conv1d(16, 32, 3)).eval(), torch.logspace(0, 3, 16)[:, None]
    model[0].weight.data /= sizes
    observed = prepared(model, MAPPINGS["dynamic"], keeps_class, lambda: [x * sizes for x in loud()])
    quantized, x = (fxquant.convert if keeps_class else fxquant.convert_fx)(observed), loud()[0] * sizes
    assert sqnr(quantized(x).detach(), model(x).detach()) > 38


@pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
@pytest.mark.parametrize("keeps_class", [False, True])
def test_compare_counts_what_a_fixed_range_clips(keeps_class):
    model = nn.Sequential(nn.Conv1d(16, 8, 3)).eval()
    quantized, x = converted(model, MAPPINGS["static"], keeps_class), torch.zeros(2, 16, 50)
    x[0, :8] = 100
    (row,) = fxquant.compare(model, quantized, [x]).rows
    assert (row.mode, row.clipped) == ("int16", 0.25)


def test_a_channel_that_calibration_found_silent_may_wake():
    model, sizes = nn.Sequential(nn.Conv1d(16, 32, 3)).eval(), torch.logspace(0, 3, 16)[:, None]
    model[0].weight.data /= sizes
    quiet = sizes * torch.tensor([1.0] * 7 + [0.0] + [1.0] * 8)[:, None]
    observed = prepared(model, MAPPINGS["dynamic"], batches=lambda: [x * quiet for x in loud()])
    x = loud()[0] * sizes
    assert sqnr(fxquant.convert_fx(observed)(x).detach(), model(x).detach()) > 30


def test_a_rotation_spreads_out_large_weights(tmp_path):
    model, x = nn.Sequential(nn.Linear(128, 128)).eval(), torch.randn(64, 128)
    model[0].weight.data += 3 * torch.eye(128)
    quantized = fxquant.quantize(model, [x], mode="int16", progress=False)
    assert any("rotation" in note for note in rows_of(quantized)["0"].notes)
    fxquant.export_onnx(quantized, (x,), tmp_path / "net.onnx")
    for y in (quantized(x).detach(), *in_onnx_runtime(tmp_path / "net.onnx", [x])):
        assert sqnr(y, model(x).detach()) > 38
