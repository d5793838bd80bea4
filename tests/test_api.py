import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxquant
from fxquant import FxQuantError, FxQuantWarning
from tests.support.checks import assert_matches, converted_on, prepared_on, rows_of, sqnr
from tests.support.nets import TinyResNet, TinyUNet, conv, image, net

MODELS = pytest.mark.parametrize("build", [TinyResNet, TinyUNet])


@MODELS
def test_backends_agree_bit_for_bit_and_follow_the_reference(build):
    model, x = build(), image(3, 16, 16, batch=8)
    reference = fxquant.convert_to_reference_fx(prepared_on(model, (x,)))
    native, portable = (fxquant.lower_fx(reference, backend=name) for name in ("native", "portable"))
    assert torch.equal(native(x), portable(x))
    assert sqnr(reference(x), native(x)) > 50
    assert_matches(model, native, (image(3, 12, 20, batch=3),), 25)
    assert all(row.kernel.startswith("native") for row in fxquant.summary(native).rows)


def test_no_pass_changes_what_it_was_given():
    model, x = TinyResNet().train(), image(3)
    state, original = copy.deepcopy(model.state_dict()), x.clone()
    with pytest.warns(FxQuantWarning, match="train mode"):
        prepared = prepared_on(model, (x,))
    before = prepared(x)
    assert torch.equal(fxquant.convert_fx(prepared)(x), fxquant.convert_fx(prepared)(x))
    assert torch.equal(prepared(x), before) and torch.equal(x, original) and model.training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_quantize_equals_the_three_calls_and_drops_labels():
    model, x = TinyResNet(), image(3, batch=12)
    loader = DataLoader(TensorDataset(x, torch.arange(12)), batch_size=4)
    prepared = fxquant.prepare_fx(model, None, (x[:1],))
    fxquant.calibrate(prepared, loader)
    assert torch.equal(fxquant.quantize(model, iter(loader))(x), fxquant.convert_fx(prepared)(x))


def test_batches_may_be_mappings_and_ambiguous_ones_ask_for_to_inputs():
    model, x = net(lambda m, x, extra=None, labels=None: m.a(x), a=conv()), image()
    expected = fxquant.quantize(model, [x])(x)
    assert torch.equal(fxquant.quantize(model, [{"x": x, "labels": x}])(x), expected)
    with pytest.raises(FxQuantError, match="to_inputs"):
        fxquant.quantize(model, [("id", x, 0)])
    assert torch.equal(fxquant.quantize(model, [("id", x, 0)], to_inputs=lambda item: item[1])(x), expected)


@MODELS
def test_observer_state_gives_the_same_integers_with_no_data(build):
    model, x = build(), image(3)
    prepared, fresh = prepared_on(model, (x,)), fxquant.prepare_fx(model, None, (x[:1],))
    fxquant.load_observer_state_dict(fresh, fxquant.get_observer_state_dict(prepared))
    assert torch.equal(fxquant.convert_fx(fresh)(x), fxquant.convert_fx(prepared)(x))


@MODELS
def test_an_uncalibrated_model_raises_until_it_is_given_state(build):
    model, x = build(), image(3)
    with pytest.warns(FxQuantWarning, match="without calibration"):
        blank = fxquant.convert_fx(fxquant.prepare_fx(model, None, (x,)))
    with pytest.raises(FxQuantError, match="load_state_dict"):
        blank(x)
    quantized, file = converted_on(model, (x,)), io.BytesIO()
    torch.save(quantized.state_dict(), file)
    blank.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(blank(x), quantized(x))


def test_state_of_another_model_is_refused_and_changes_nothing():
    x = image(3)
    quantized = converted_on(TinyResNet(), (x,))
    before = quantized(x)
    with pytest.raises(FxQuantError, match="other layers"):
        quantized.load_state_dict(converted_on(TinyResNet(width=4), (x,)).state_dict())
    assert torch.equal(quantized(x), before)


def test_a_layer_that_calibration_never_reached_stays_float_and_reloads_so():
    model, x = net(lambda m, x, y: (m.a(x), m.rare(y)), a=conv(), rare=conv()), image()
    with pytest.warns(FxQuantWarning, match="never reached rare"):
        quantized = converted_on(model, (x, x[:0]))
    with pytest.warns(FxQuantWarning):
        blank = fxquant.convert_fx(fxquant.prepare_fx(model, None, (x, x)))
    blank.load_state_dict(quantized.state_dict())
    for result in (quantized, blank):
        assert rows_of(result)["rare"].mode == "float"
        torch.testing.assert_close(result(x, x)[1], model(x, x)[1])


@pytest.mark.parametrize("stage", [lambda m: m, fxquant.convert_to_reference_fx, fxquant.convert_fx])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_every_stage_survives_copying(stage, duplicate):
    x = image()
    local = net(lambda m, x: nn.functional.max_pool2d(m.a(x), 2).cumsum(1), a=conv())
    model = stage(prepared_on(nn.Sequential(local), (x,)))
    twin = duplicate(model)
    assert torch.equal(twin(x), model(x))
    assert fxquant.summary(twin) == fxquant.summary(model)


def test_a_layer_set_to_none_stays_float():
    mapping = fxquant.get_default_qconfig_mapping().set_module_name("layer1.0", None)
    model, inputs = TinyResNet(), (image(3),)
    quantized = converted_on(model, inputs, mapping)
    rows = rows_of(quantized)
    assert (rows["layer1.0.conv1"].mode, rows["layer1.1.conv1"].mode) == ("float", "static")
    assert 0 < fxquant.summary(quantized).int8_share < 1
    assert_matches(model, quantized, inputs)


def test_a_rule_may_use_any_name_of_a_shared_layer():
    shared, mapping = conv(), fxquant.get_default_qconfig_mapping().set_module_name("2", None)
    quantized = converted_on(nn.Sequential(shared, conv(), shared).eval(), (image(),), mapping)
    assert [row.mode for row in fxquant.summary(quantized).rows if row.macs] == ["float", "static", "float"]


def test_a_misspelt_name_is_an_error_with_the_nearest_one():
    mapping = fxquant.get_default_qconfig_mapping().set_module_name("layer1.0.conv", None)
    with pytest.raises(FxQuantError, match=r"layer1\.0\.conv[12]"):
        fxquant.prepare_fx(TinyResNet(), mapping, (image(3),))


def test_nan_and_infinity_stay_out_of_ranges_and_nan_spreads(backend):
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()).eval(), image(batch=8)
    dirty = x.clone()
    dirty[0, 0, 0, 0], dirty[1, 0, 0, 0] = torch.nan, torch.inf
    quantized = converted_on(model, (dirty,), backend=backend)
    assert_matches(model, quantized, (x,), 28)
    assert torch.equal(quantized(dirty[:1]).isnan(), model(dirty[:1]).isnan())


@pytest.mark.parametrize(
    "bad", [image(5), image().double(), image().long(), torch.ones(4), image()[None], None]
)
def test_a_wrong_input_is_an_error_that_names_the_layer(bad, backend):
    quantized = converted_on(net(lambda m, x: m.first(x), first=conv()), (image(),), backend=backend)
    with pytest.raises(FxQuantError, match="first"):
        quantized(bad)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_outputs_are_fresh_and_have_the_float_strides(layout, backend):
    model = net(lambda m, x: (y := m.a(x), y.permute(0, 2, 3, 1), m.b(y).contiguous()), a=conv(), b=conv())
    quantized = converted_on(model, (image(),), backend=backend)
    x = image().contiguous(memory_format=layout)
    first = quantized(x)
    kept = first[0].clone()
    quantized(x * 0.5)
    assert [y.stride() for y in first] == [y.stride() for y in model(x)]
    assert torch.equal(first[0], kept)


def test_it_all_works_in_inference_mode():
    with torch.inference_mode():
        model, x = TinyResNet(), image(3)
        quantized = fxquant.quantize(model, [x])
        inside = quantized(x)
    assert torch.equal(quantized(x), inside)


def test_awkward_layer_names_stay_text():
    name = 'a"); raise SystemExit #\n<b>é'
    model, inputs = net(lambda m, x: m.parts[name](x), parts=nn.ModuleDict({name: conv()})), (image(),)
    quantized = converted_on(model, inputs)
    assert f"parts.{name}" in rows_of(quantized)
    assert_matches(model, quantized, inputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fxquant.convert_fx(TinyResNet()), "prepare_fx"),
        (lambda: fxquant.lower_fx(prepared_on(conv(), (image(),))), "convert_to_reference_fx"),
        (lambda: fxquant.prepare_fx(conv(), None, (image(5),)), "fails on the example"),
        (lambda: fxquant.prepare_fx(conv().double(), None, (image().double(),)), r"model\.float\(\)"),
        (lambda: fxquant.quantize(conv(), []), "empty"),
        (lambda: converted_on(conv(), (image(),), backend="cuda"), "portable"),
        (lambda: fxquant.calibrate(prepared_on(conv(), (image(),)), [image(), image(5)]), "batch 1"),
    ],
)
def test_misuse_is_refused_with_the_remedy(call, message):
    with pytest.raises(FxQuantError, match=message):
        call()


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(fxquant.FxQuantWarning, match="train mode") as caught:
        fxquant.fuse_fx(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).train())
    assert {warning.filename for warning in caught} == {__file__}
