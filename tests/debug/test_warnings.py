"""A poor result, useless calibration and inputs that do not fit the ranges get warnings, and nothing else does."""

import copy
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxquant
from tests.eager.kept import kept
from tests.support.checks import sqnr
from tests.support.collapses import columns_far_from_zero, min_max, quiet_clips, stft_before_a_log
from tests.support.nets import TinyResNet, conv, net
from tests.support.planted import images, mlp

pytestmark = pytest.mark.filterwarnings("error::fxquant.FxQuantWarning")


def said(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught if each.category is fxquant.FxQuantWarning]


def quantize(model, batches, *args, **options):
    return fxquant.quantize(model, batches, *args, progress=False, **options)


def branching(model):
    """No graph can stand for it, so `quantize` keeps its class."""
    return net(lambda m, x: {"y": [m.body(x) if x.isfinite().all() else x], "name": "text"}, body=model)


def convs():
    return nn.Sequential(conv(3, 16), nn.ReLU(), conv(16, 16), nn.ReLU(), conv(16, 4)).eval()


def converted(route, model, batches, mapping=None, backend="portable"):
    if route == "graph":
        return quantize(model, batches, mapping, backend=backend)
    return kept(model, lambda m: [m(x) for x in batches], mapping, backend=backend, graphs=route == "kept")


# --- The result of quantize ---


@pytest.mark.parametrize("route", ["graph", "kept"])
@pytest.mark.parametrize("build", [stft_before_a_log, columns_far_from_zero, quiet_clips])
@torch.no_grad()
def test_a_poor_result_gets_a_warning_whose_remedy_works(build, route):
    body, draw, guilty = build()
    model, guilty = (body, guilty) if route == "graph" else (branching(body), f"body.{guilty}")
    qconfig_mapping, batches = min_max(), [draw() for _ in range(4)]
    (message,) = said(lambda: quantize(model, iter(batches), qconfig_mapping))
    assert repr(guilty) in message

    exec(message[message.index("qconfig_mapping.set") :])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No layer")
        repaired, x = quantize(model, batches, qconfig_mapping, backend="portable"), draw()
    expected, actual = body(x), repaired(x) if route == "graph" else repaired(x)["y"][0]
    assert (
        sqnr(expected, actual) > 20 and sqnr(expected[-1], actual[-1]) > 20
    )  # the last clip is the quietest


@pytest.mark.parametrize("options", [{"mode": "dynamic"}, {"mode": "auto", "recipe": "accurate"}])
def test_results_are_checked_without_plain_calibration_too(options):
    mapping = fxquant.get_default_qconfig_mapping(mode=options["mode"], weight_bits=2)
    recipe = options.get("recipe", "default")
    (message,) = said(lambda: quantize(mlp(32, 32, 32, 32), [torch.randn(64, 32)], mapping, recipe=recipe))
    assert "far from the float one" in message


def test_the_check_leaves_both_models_and_the_generator_as_they_were(monkeypatch):
    def forward(self, x):
        y = self.conv(x + self.past) + 0.1 * torch.randn(x.shape)
        self.past.copy_(x)
        return y

    model, batches = net(forward, conv=conv(3, 3)), images(3)
    model.register_buffer("past", torch.zeros_like(batches[0]))
    results = []
    for mapping in (None, fxquant.get_default_qconfig_mapping(weight_bits=2)):
        torch.manual_seed(1)
        messages = said(lambda mapping=mapping: results.append(quantize(model, batches, mapping)))
        assert len(messages) == (mapping is not None)
        results.append(torch.rand(1))
        assert not model.past.any() and not results[-2].past.any()
    monkeypatch.setattr("fxquant.debug.self_check.SelfCheck.judge", lambda *_: None)
    torch.manual_seed(1)
    quantize(model, batches)
    assert results[1] == results[3] == torch.rand(1)


def test_kernels_settle_on_the_size_of_the_users_first_call():
    model, small, x = nn.Sequential(conv(64, 64)).eval(), torch.randn(8, 64, 2, 2), torch.randn(1, 64, 40, 40)

    def kernel_after(first):
        quantized = quantize(model, [small])
        quantized(first)
        return next(row.kernel for row in fxquant.summary(quantized).rows if row.macs)

    assert kernel_after(x) != kernel_after(small)


def test_outputs_that_the_least_error_reorders_are_not_called_poor():
    def forward(self, x):
        return self.boxes(x)[self.scores(x)[:, 0].argsort()]

    model, x = net(forward, boxes=nn.Linear(16, 4), scores=nn.Linear(16, 1)), torch.randn(2000, 16)
    assert sqnr(model(x), quantize(model, [x], backend="portable")(x)) < 5


def test_a_large_batch_is_checked_on_a_few_samples_even_if_they_affect_one_another(monkeypatch):
    monkeypatch.setattr("fxquant.debug.self_check._LIGHT_WORK", 0)
    quantize(net(lambda m, x: m.body(x - x.mean(0)).softmax(0), body=convs()), images(1))
    model, draw, _ = stft_before_a_log()
    assert said(lambda: quantize(model, [draw()], min_max()))


# --- Calibration ---


@pytest.mark.parametrize("route", ["graph", "kept"])
@pytest.mark.parametrize(
    ("build", "batches", "fault"),
    [
        (convs, [torch.ones(1, 3, 16, 16)], "only constant values"),
        (convs, [torch.zeros(2, 3, 16, 16)] * 2, "only zeros"),
        (lambda: mlp(8, 16, 4), [torch.linspace(-1, 2, 8)[None]], "only one row"),
        (lambda: mlp(8, 16, 4), [torch.linspace(-1, 2, 8)[None]] * 5, "only constant values"),
    ],
)
def test_useless_calibration_gets_a_warning_from_its_state_alone(build, batches, fault, route):
    model = build()
    if route == "graph":
        (first, second), convert = (
            (fxquant.prepare_fx(model, None, (batches[0],)) for _ in "12"),
            fxquant.convert_fx,
        )
    else:
        (first, second), convert = (fxquant.prepare(model) for _ in "12"), fxquant.convert
    fxquant.calibrate(first, batches, progress=False)
    fxquant.load_observer_state_dict(second, fxquant.get_observer_state_dict(first))
    (message,) = said(lambda: convert(second))
    assert fault in message


def test_one_picture_and_a_first_state_of_zeros_are_no_useless_calibration():
    quantize(TinyResNet(), [torch.randn(1, 3, 16, 16)])
    model = net(lambda m, h, x: m.state(h) + m.new(x), state=nn.Linear(8, 8), new=nn.Linear(8, 8))
    quantize(model, [(torch.zeros(32, 8), torch.randn(32, 8))])
    quantize(mlp(8, 8), [torch.zeros(1, 8)], mode="dynamic")


# --- Serving ---


@pytest.mark.parametrize("route", ["graph", "kept", "layers"])
def test_inputs_beyond_the_ranges_get_one_warning_also_after_loading(route, backend, tmp_path):
    model, (x,) = convs(), images(1)
    quantized = converted(route, model, images(), backend=backend)
    fxquant.save(quantized, tmp_path / "model.fxq")
    loaded = fxquant.load(tmp_path / "model.fxq", **({} if route == "graph" else {"into": convs()}))
    for served in (quantized, loaded):
        served(x)
        (message,) = said(lambda served=served: [served(20 * x) for _ in range(20)])
        assert re.match(r"The input of \S+ lies far beyond", message)


def test_16_bit_ranges_are_watched():
    wide = fxquant.MinMaxObserver.with_args(dtype=torch.qint32, quant_min=0, quant_max=65535)
    qconfig = fxquant.QConfig(wide, fxquant.default_per_channel_weight_observer)
    quantized = converted("graph", convs(), images(), fxquant.QConfigMapping().set_global(qconfig))
    quantized(0.01 * images(1)[0])
    assert len(said(lambda: quantized(20 * images(1)[0]))) == 1


def test_threads_get_one_warning_between_them():
    quantized, x = converted("layers", convs(), images()), 20 * images(1)[0]
    with ThreadPoolExecutor(4) as pool:
        assert len(said(lambda: list(pool.map(quantized, [x] * 16)))) == 1


def test_a_fault_that_begins_late_is_found():
    quantized, x = quantize(mlp(8, 8), [torch.randn(256, 8)], mode="static"), torch.randn(1, 8)
    for _ in range(300):
        quantized(x)
    assert len(said(lambda: [quantized(20 * x) for _ in range(1200)])) == 1


@pytest.mark.parametrize("front", ["normalises", "pads", "is dynamic"])
def test_ranges_are_watched_behind_the_first_ops(front):
    bodies = {
        "normalises": lambda m, x: m.last((x - 0.5) / 0.25),
        "pads": lambda m, x: m.last(nn.functional.pad(x, (1, 1, 1, 1), "reflect")),
        "is dynamic": lambda m, x: m.last(m.first(x)),
    }
    mapping = fxquant.get_default_qconfig_mapping()
    mapping.set_module_name("first", fxquant.get_default_qconfig(mode="dynamic"))
    model = net(bodies[front], first=conv(3, 3), last=conv(3, 3))
    quantized = quantize(model, images(), mapping, backend="portable")
    quantized(images(1)[0])
    (message,) = said(lambda: quantized(20 * images(1)[0]))
    assert message.startswith("The input of last lies far beyond")


@pytest.mark.parametrize("route", ["graph", "layers"])
def test_inputs_far_below_the_ranges_get_a_warning(route):
    pictures = converted(route, convs(), [255 * torch.rand(4, 3, 16, 16)])
    pictures(255 * torch.rand(1, 3, 16, 16))
    (message,) = said(lambda: pictures(torch.rand(1, 3, 224, 224)))
    assert "far below" in message
    rows = converted(route, mlp(8, 8), [100 * torch.randn(256, 8)], min_max())
    (message,) = said(lambda: [rows(torch.randn(8, 8)) for _ in range(40)])
    assert "far below" in message


@pytest.mark.parametrize("route", ["graph", "layers"])
def test_ordinary_data_placeholders_and_spikes_get_no_warning(route):
    quantized, (x,) = converted(route, convs(), images(1)), images(1)
    spiky, padded, broken = x.clone(), x.clone(), x.clone()
    spiky[:, :, 3, 3], padded[..., 2:], broken[0] = 1e4, 0, torch.nan
    large = torch.ones(1, 3, 224, 224)
    for batch in (x, 1.5 * x, 0 * large, 1e-3 * large, 50 * large, spiky, padded, broken, x[:0], x > 0):
        fresh = copy.deepcopy(quantized)
        for _ in range(4):
            fresh(batch.float())


def test_silence_gets_no_warning():
    quantized = quantize(
        nn.Sequential(nn.Conv1d(1, 4, 8)).eval(), [torch.randn(4, 1, 256)], backend="portable"
    )
    for level in [1e-4] * 100 + [1] * 100 + [1e-4] * 1000:
        quantized(level * torch.randn(1, 1, 64))


def test_compare_leaves_the_warning_to_the_served_model():
    model, x = convs(), 20 * images(1)[0]
    quantized = converted("graph", model, images())
    assert fxquant.compare(model, quantized, [x]).output_sqnr < 10
    assert len(said(lambda: quantized(x))) == 1
