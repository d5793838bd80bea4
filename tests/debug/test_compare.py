import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.eager.kept import kept
from tests.support.checks import converted_on, prepared_on, sqnr
from tests.support.collapses import COLLAPSES, min_max
from tests.support.nets import TinyResNet, TinyUNet, conv, image, net, norm
from tests.support.traps import CASES


def by_name(comparison):
    return {row.name: row for row in comparison.rows}


def narrow(scale):
    return fxquant.QConfig(
        fxquant.FixedQParamsObserver.with_args(scale=scale, zero_point=128),
        fxquant.default_per_channel_weight_observer,
    )


@pytest.mark.parametrize(
    "fault", [fxquant.get_default_qconfig(weight_bits=2), narrow(1e-3)], ids=["weight", "range"]
)
@pytest.mark.parametrize(
    ("build", "planted", "frontend"),
    [
        (TinyResNet, "layer1.0.conv1", "symbolic"),
        (TinyResNet, "layer1.1.conv2", "export"),
        (TinyUNet, "middle.1", "symbolic"),  # after a max pool and a pad, which round early for it
    ],
)
def test_a_planted_noisy_layer_comes_first_and_the_suggested_line_repairs_it(build, planted, frontend, fault):
    model, x = build(), image(3, 16, 16, batch=4)
    if build is TinyResNet:
        model.pool, model.fc = nn.Identity(), nn.Identity()  # an average would hide the noise
    qconfig_mapping = fxquant.get_default_qconfig_mapping().set_module_name(planted, fault)
    before = fxquant.compare(model, converted_on(model, (x,), qconfig_mapping, frontend=frontend), [x])
    assert before.rows[0].name == planted
    assert before.rows[0].own_sqnr + 10 < before.rows[1].own_sqnr
    assert before.suggestion in str(before)

    exec(before.suggestion)
    repaired = converted_on(model, (x,), qconfig_mapping, frontend=frontend)
    with torch.no_grad():
        assert sqnr(model(x), repaired(x)) > max(before.output_sqnr + 6, 30)


def test_a_layer_with_an_outlier_weight_comes_first_under_the_default_config():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)).eval()
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0] = model[0].weight[1], model[0].bias[1]
        model[1].weight[:, 0], model[1].weight[:, 1] = 300, -300  # they cancel, so they only coarsen the grid
    x = torch.randn(64, 16)
    assert fxquant.compare(model, converted_on(model, (x,)), [x]).rows[0].name == "1"


@pytest.mark.parametrize("stage", ["reference", "converted", "loaded"])
def test_figures_equal_those_worked_out_by_hand(stage, backend, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)).eval()
    batches = [torch.randn(32, 8), 2 * torch.randn(7, 8)]
    mapping = fxquant.QConfigMapping().set_global(narrow(0.01))
    quantized = reference = fxquant.convert_to_reference_fx(prepared_on(model, (batches[0],), mapping))
    if stage != "reference":
        quantized = fxquant.lower_fx(reference, backend=backend)
    if stage == "loaded":
        fxquant.save(quantized, tmp_path / "model.fxq")
        quantized = fxquant.load(tmp_path / "model.fxq")
    result = fxquant.compare(model, quantized, batches)

    def rounded_layer(layer, x):
        step = layer.weight.abs().amax(1, keepdim=True) / 127.5
        weight = (layer.weight / step).round().clamp(-128, 127) * step
        return F.linear((x / 0.01).round().clamp(-128, 127) * 0.01, weight, layer.bias)

    with torch.no_grad():
        x = torch.cat(batches)
        hidden, rounded_hidden = model[:2](x), rounded_layer(model[0], x).relu()
        first, last = by_name(result)["0"], by_name(result)["2"]
        assert (
            first.own_sqnr == first.accumulated_sqnr == pytest.approx(sqnr(hidden, rounded_hidden), abs=0.05)
        )
        assert last.own_sqnr == pytest.approx(sqnr(model(x), rounded_layer(model[2], hidden)), abs=0.05)
        whole = sqnr(model(x), rounded_layer(model[2], rounded_hidden))
        assert [last.accumulated_sqnr, result.output_sqnr] == pytest.approx([whole, whole], abs=0.05)
        assert first.clipped == pytest.approx(float(((x < -1.285) | (x > 1.275)).float().mean()))


@pytest.mark.parametrize("mode", ["dynamic", "weight_only"])
def test_modes_without_a_range_clip_nothing(mode):
    model, x = TinyResNet(), image(3)
    result = fxquant.compare(model, fxquant.quantize(model, [x], mode=mode, progress=False), [x])
    assert {(row.mode, row.clipped) for row in result.rows} == {(mode, None)}
    assert len(result.rows) == 6
    assert all(30 < row.own_sqnr < 80 for row in result.rows)


def test_a_float_layer_adds_no_error_but_passes_it_on():
    model, x = TinyResNet(), image(3)
    mapping = fxquant.get_default_qconfig_mapping().set_module_name("layer1.0.conv2", None)
    last = fxquant.compare(model, converted_on(model, (x,), mapping), [x]).rows[-1]
    assert (last.name, last.mode, last.own_sqnr) == ("layer1.0.conv2", "float", math.inf)
    assert 20 < last.accumulated_sqnr < 60


def test_keyword_batches_labels_dict_outputs_and_writes_to_the_input():
    def forward(self, pixels, mask):
        y = self.conv(pixels.mul_(2))
        return {"scores": self.conv(y).masked_fill(mask, -math.inf), "best": y.argmax(1)}

    model = net(forward, conv=conv())
    batch = {"pixels": image(), "mask": image() > 1, "labels": torch.zeros(2)}
    pixels = batch["pixels"].clone()
    result = fxquant.compare(model, fxquant.quantize(model, [batch], progress=False), [batch])
    assert set(by_name(result)) == {"conv", "conv#1"}
    assert all(30 < figure < 60 for figure in (result.output_sqnr, *(row.own_sqnr for row in result.rows)))
    assert torch.equal(batch["pixels"], pixels)


def test_a_model_that_holds_a_converted_part():
    model, x = TinyResNet(), image(3)
    mixed = copy.deepcopy(model)
    mixed.layer1 = fxquant.quantize(model.layer1, [model.stem(x).detach()], progress=False)
    result = fxquant.compare(model, mixed, [x])
    assert set(by_name(result)) == {f"layer1.{block}.conv{n}" for block in (0, 1) for n in (1, 2)}
    assert by_name(result).keys() < {row.name for row in fxquant.summary(mixed).rows}
    assert min(row.own_sqnr for row in result.rows) > 30


def test_a_hugging_face_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=32)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    batches = [
        {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape, dtype=torch.int64)}
        for shape in ((2, 9), (3, 5))
    ]
    quantized = fxquant.quantize(model, batches, progress=False)
    result = fxquant.compare(model, quantized, batches)
    assert {name for name, module in model.named_modules() if isinstance(module, nn.Linear)} <= set(
        by_name(result)
    )
    assert min(result.output_sqnr, result.rows[0].own_sqnr) > 20
    assert "classifier" in {row.name for row in fxquant.profile(quantized, batches[1], repeats=1).rows}


def test_a_model_in_train_mode_is_left_as_it_was():
    model, x = TinyResNet(), image(3)
    quantized, state = converted_on(model, (x,)), copy.deepcopy(model.state_dict())
    expected = fxquant.compare(model, quantized, [x])
    assert fxquant.compare(model.train(), quantized, [x]) == expected
    assert all(module.training for module in model.modules())
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())


def test_results_convert_to_plain_data_and_keep_names_as_text(oddly_named):
    (model, names), x = oddly_named, image()
    quantized = converted_on(model, (x,))
    comparison = fxquant.compare(model, quantized, [x])
    for result in (comparison, fxquant.summary(quantized), fxquant.profile(quantized, x, repeats=1)):
        data = result.to_dict()
        assert json.loads(json.dumps(data)) == data
        assert set(names) <= {row["name"] for row in data["rows"]}
        assert "<img" not in result._repr_html_()
        assert "&lt;img" in result._repr_html_()
        assert "two\\nlines" in str(result)
        assert "\a" not in str(result)


def test_wrong_arguments_are_refused():
    model, x = TinyResNet(), image(3)
    prepared = prepared_on(model, (x,))
    quantized = fxquant.convert_fx(prepared)
    for arguments, message in [
        ((quantized, model, [x]), "float model first"),
        ((model, prepared, [x]), "not converted"),
        ((model, quantized, []), "empty"),
        ((model, quantized, [x, image(5)]), "batch 1"),
        ((TinyUNet(), quantized, [x]), "float model that was quantized"),
        (("model", quantized, [x]), "got a str"),
    ]:
        with pytest.raises(fxquant.FxQuantError, match=message):
            fxquant.compare(*arguments)


@pytest.mark.parametrize("name", [name for name in CASES if name != "branch_on_data"][::4])
def test_every_layer_of_a_trap_is_matched_with_its_float_self(name):
    model, inputs = CASES[name]()
    quantized = converted_on(model, inputs, backend="portable")
    result = fxquant.compare(model, quantized, [inputs], to_inputs=tuple)
    assert {row.name for row in fxquant.summary(quantized).rows if row.macs} <= set(by_name(result))
    assert all(row.own_sqnr > 20 and row.accumulated_sqnr > 20 for row in result.rows)


def test_a_module_that_was_kept_whole_and_a_trained_model():
    class Branches(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    model, x = nn.Sequential(conv(), norm(4), Branches(), conv()).eval(), image()
    config = {"non_traceable_module_name": ["2"]}
    for prepare in (fxquant.prepare_fx, fxquant.prepare_qat_fx):
        prepared = prepare(model, None, (x,), config)
        prepared(x)
        result = fxquant.compare(model, fxquant.convert_fx(prepared), [x])
        assert set(by_name(result)) == {"0", "3"}
        assert result.rows[0].own_sqnr > 30


def on_route(route, model, batches, mapping):
    if route == "kept":
        return kept(model, lambda m: [m(x) for x in batches], mapping, graphs=False, backend="portable")
    prepared = fxquant.calibrate(fxquant.prepare_fx(model, mapping, (batches[0],)), batches, progress=False)
    return fxquant.convert_fx(prepared, backend="portable")


@pytest.mark.parametrize("route", ["graph", "kept"])
@pytest.mark.parametrize("build", COLLAPSES)
@torch.no_grad()
def test_the_layer_that_ruins_the_output_is_blamed(build, route):
    model, draw, guilty = build()
    batches, x = [draw() for _ in range(8)], draw()
    result = fxquant.compare(model, on_route(route, model, batches, min_max()), [x])
    assert result.worst.name == guilty

    only_guilty = fxquant.QConfigMapping().set_module_name(guilty, min_max().global_qconfig)
    expected, actual = model(x), on_route(route, model, batches, only_guilty)(x)
    (output,) = result.outputs
    by_hand = sqnr(expected, actual) - (output.sqnr - output.varying_sqnr)
    assert result.worst.effect_sqnr == pytest.approx(by_hand, abs=0.1)


@pytest.mark.parametrize("route", ["graph", "kept"])
def test_in_a_deep_model_gradients_find_the_layer_and_a_run_confirms_it(route):
    """Each branch has about the same error of its own, and counts in the output by its factor."""
    factors = [2 ** (i / 4) for i in range(16)]
    factors[5] = 100

    def forward(self, x):
        return sum(factor * branch(x) for factor, branch in zip(factors, self.branches, strict=True))

    model, x = net(forward, branches=nn.ModuleList(nn.Linear(32, 32) for _ in factors)), torch.randn(64, 32)
    result = fxquant.compare(model, on_route(route, model, [x], min_max()), [x])
    assert (result.worst.name, result.worst.is_estimate) == ("branches.5", False)
    assert sum(row.is_estimate for row in result.rows) >= 8
    for index, factor in enumerate(factors):
        expected = result.worst.effect_sqnr + 20 * math.log10(100 / factor)
        assert by_name(result)[f"branches.{index}"].effect_sqnr == pytest.approx(expected, abs=2)


def test_a_model_without_gradients_has_its_layers_run():
    def forward(self, x):
        return torch.from_numpy(self.fine(x).numpy() + 30 * self.loud(x).numpy())

    model, x = net(forward, fine=nn.Linear(16, 16), loud=nn.Linear(16, 16)), torch.randn(64, 16)
    loud, fine = fxquant.compare(model, on_route("kept", model, [x], None), [x]).rows
    assert loud.name == "loud" and 25 < fine.effect_sqnr - loud.effect_sqnr < 35


@pytest.mark.parametrize("route", ["graph", "kept"])
def test_a_recurrent_layer_has_an_effect_through_its_last_state(route):
    model, x = net(lambda m, x: m.rnn(x)[1][1], rnn=nn.LSTM(16, 16)), torch.randn(5, 8, 16)
    result = fxquant.compare(model, on_route(route, model, [x], None), [x])
    assert result.worst.effect_sqnr == pytest.approx(result.outputs[0].varying_sqnr, abs=0.1)


@torch.no_grad()
def test_each_output_and_its_worst_channels_are_reported():
    def forward(self, x):
        y = self.head(x)
        rare = (self.rare(x) - self.twin(x)) * 0.1  # a small difference of large numbers
        return {"found": torch.cat([100 * y, rare], 1), "pressure": [y.transpose(1, 2) + 50]}

    model = net(forward, head=nn.Conv1d(8, 6, 1), rare=nn.Conv1d(8, 2, 1), twin=nn.Conv1d(8, 2, 1))
    model.twin.weight.copy_(model.rare.weight + 0.01 * torch.randn(2, 8, 1))
    model.twin.bias.copy_(model.rare.bias)
    batches = [torch.randn(4, 8, 40), torch.randn(4, 8, 40)]
    quantized = on_route("graph", model, batches, None)
    result, x = fxquant.compare(model, quantized, batches), torch.cat(batches)
    (found, pressure), want, got = result.outputs, model(x), quantized(x)

    assert (found.name, found.channel_axis, pressure.name) == ("output['found']", 1, "output['pressure'][0]")
    assert {channel.index for channel in found.worst_channels[:2]} == {6, 7}
    worst = found.worst_channels[0]
    assert worst.sqnr == pytest.approx(sqnr(want["found"][:, worst.index], got["found"][:, worst.index]))
    assert worst.sqnr + 10 < found.sqnr == pytest.approx(sqnr(want["found"], got["found"]), abs=0.01)
    mean = want["pressure"][0].mean((0, 1))
    varying = sqnr(want["pressure"][0] - mean, got["pressure"][0] - mean)
    assert pressure.sqnr - 30 > pressure.varying_sqnr == pytest.approx(varying, abs=1)
    assert "in what varies" in str(result) and f"worst are {worst.index} " in str(result)
