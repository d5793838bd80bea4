import warnings

import pytest
import torch
from torch import nn

import fxquant
from tests.support.checks import rows_of
from tests.support.nets import TinyResNet, net
from tests.support.planted import images, mlp, quality, unbalanced


def quantize(model, batches, mapping=None, **options):
    return fxquant.quantize(model, batches, mapping, progress=False, **options)


def modes(model):
    return {name: row.mode for name, row in rows_of(model).items() if row.macs}


@pytest.mark.parametrize("shape", [(64, 32), (8, 20, 32)])
def test_auto_is_static_on_tame_data(shape, backend):
    model = mlp(32, 64, 64, 8)
    quantized = quantize(model, [torch.randn(shape) for _ in range(8)], backend=backend)
    assert set(modes(quantized).values()) == {"static"}
    assert "fits one range" in rows_of(quantized)["0"].notes[0]
    assert quality(model, quantized, torch.randn(shape)) > 30


@pytest.mark.parametrize(
    ("model", "shape", "outlier"),
    [
        (nn.Linear(32, 16), (8, 20, 32), (0, 0)),
        (nn.Linear(32, 16), (64, 32), 0),
        (nn.Conv2d(4, 8, 3), (32, 4, 8, 8), 0),
        (nn.ConvTranspose1d(4, 8, 3, 2), (32, 4, 16), 0),
    ],
)
def test_auto_is_dynamic_where_outliers_ruin_a_range(model, shape, outlier, backend):
    model, x = nn.Sequential(model), torch.randn(shape)
    x[outlier] *= 500
    auto, static = (quantize(model, [x], mode=mode, backend=backend) for mode in ("auto", "static"))
    assert (modes(auto), modes(static)) == ({"0": "dynamic"}, {"0": "static"})
    assert "outliers" in rows_of(auto)["0"].notes[0]
    usual = torch.randn(shape)
    assert quality(model, static, usual) < 15 < 30 < quality(model, auto, usual)


def test_layers_that_calibration_never_reached(backend):
    model = net(
        lambda m, x, y: (m.a(x), m.b(y), m.c(y)), a=mlp(8, 8), b=nn.Linear(8, 4), c=nn.Conv1d(2, 2, 1)
    )
    x, y = torch.randn(16, 8), torch.randn(4, 2, 8)
    prepared = fxquant.prepare_fx(model, None, (x, y))
    prepared(x, y[:0])
    with pytest.warns(fxquant.FxQuantWarning) as caught:
        quantized = fxquant.convert_fx(prepared, backend=backend)
    messages = " ".join(str(warning.message) for warning in caught)
    assert (
        "reached b, so no static range is known and each is dynamic" in messages and "reached c," in messages
    )
    assert modes(quantized) == {"a.0": "static", "b": "dynamic", "c": "float"}
    assert quality(model.b, lambda y: quantized(x, y)[1], y) > 30


def test_linears_work_with_no_calibration_at_all(backend):
    model, x = mlp(16, 32, 4), torch.randn(8, 16)
    with pytest.warns(fxquant.FxQuantWarning, match="never reached 0, 2"):
        quantized = fxquant.convert_fx(fxquant.prepare_fx(model, None, (x,)), backend=backend)
    assert quality(model, quantized, x) > 30


def test_an_input_of_only_zeros_gives_no_static_range():
    model = mlp(16, 4)
    assert quality(model, quantize(model, [torch.zeros(4, 16)]), torch.randn(8, 16)) > 30


@pytest.mark.parametrize(
    ("settings", "least_db"),
    [
        ({"mode": "dynamic"}, 30),
        ({"mode": "weight_only"}, 35),
        ({"mode": "weight_only", "weight_bits": 4}, 15),
    ],
)
@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_modes_that_need_no_calibration(kind, settings, least_db, backend):
    model, x = (
        (mlp(80, 64, 8), torch.randn(3, 5, 80)) if kind == "linear" else (unbalanced(spread=1), images()[0])
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxquant.FxQuantWarning)
        prepared = fxquant.prepare_fx(model, fxquant.get_default_qconfig_mapping(**settings), (x,))
        quantized = fxquant.convert_fx(prepared, backend=backend)
    assert set(modes(quantized).values()) == {settings["mode"]}
    assert quality(model, quantized, 10 * x) > least_db


@pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
@pytest.mark.parametrize("recipe", ["default", "accurate"])
@pytest.mark.parametrize("build", [unbalanced, TinyResNet])
def test_an_uncalibrated_conversion_takes_any_choices(build, recipe):
    model, batches = build().eval(), images()
    quantized = quantize(model, batches, recipe=recipe)
    blank = fxquant.convert_fx(fxquant.prepare_fx(model, None, (batches[0],)))
    blank.load_state_dict(quantized.state_dict())
    assert torch.equal(blank(batches[0]), quantized(batches[0]))
