"""What a profile lists and counts. How well it times is measured by benchmarks/profiler.py."""

import copy

import pytest
import torch
from torch import nn

import fxquant
from tests.support.checks import converted_on, prepared_on
from tests.support.nets import TinyResNet, TinyUNet, conv, image, net


def rows_for(model, inputs):
    return {row.name: row for row in fxquant.profile(model, inputs, repeats=2).rows}


def test_layers_inside_a_region_have_rows_and_totals_follow_the_modules(backend):
    rows = rows_for(converted_on(TinyResNet(), (image(3),), backend=backend), image(3))
    assert rows["layer1.0.conv1"].kernel.startswith(backend)
    assert (rows["layer1.0.conv1"].kind, rows["stem.0:in"].kind) == ("int8", "conversion")
    assert all(row.self_ms > 0 for row in rows.values() if row.kind == "int8" and row.macs)
    inner = sum(row.self_ms for name, row in rows.items() if name.startswith("layer1."))
    assert (rows["layer1"].self_ms, rows["layer1"].total_ms) == (0, pytest.approx(inner))
    assert rows["(model)"].total_ms == pytest.approx(sum(row.self_ms for row in rows.values()))


@pytest.mark.parametrize("stage", ["float", "reference", "native", "portable"])
def test_multiply_adds_are_those_of_the_profiled_input(stage):
    model = TinyUNet()
    if stage != "float":
        model = fxquant.convert_to_reference_fx(prepared_on(model, (image(3),)))
    if stage in ("native", "portable"):
        model = fxquant.lower_fx(model, backend=stage)
    rows = rows_for(model, image(3, 12, 20, batch=3))
    pixels = 3 * 12 * 20
    expected = {
        "down.0": pixels * 8 * 27,
        "middle.1": pixels * 128,
        "up": pixels * 128,
        "head": pixels * 3 * 144,
    }
    assert {name: rows[name].macs for name in expected} == expected
    assert rows["(model)"].macs == sum(expected.values())
    assert rows["head"].gmacs_per_second == pytest.approx(expected["head"] / rows["head"].total_ms / 1e6)


@pytest.mark.parametrize("converted", [False, True])
def test_a_shared_layer_counts_its_calls(converted):
    model = net(lambda self, x: self.conv(self.conv(x).cumsum(1)), conv=conv())
    rows = rows_for(converted_on(model, (image(),)) if converted else model, {"x": image()})
    assert (rows["conv"].calls, rows["conv"].macs) == (2, 2 * 2 * 64 * 4 * 36)
    assert not converted or (rows["cumsum#0"].kind, rows["cumsum#0"].calls) == ("float", 1)


def test_a_float_model_around_a_converted_part():
    model, x = TinyResNet(), image(3)
    model.layer1 = converted_on(model.layer1, (model.stem(x).detach(),))
    rows = rows_for(model, x)
    assert [rows[name].kind for name in ("stem.0", "layer1.1.conv2", "fc")] == ["float", "int8", "float"]
    assert rows["layer1"].calls == rows["layer1.1.conv2"].calls == 1


def test_nothing_is_left_behind_even_after_a_failure():
    x = image(3)
    for model in (TinyResNet().train(), converted_on(TinyResNet(), (x,))):
        attributes, state = set(vars(model)), copy.deepcopy(model.state_dict())
        fxquant.profile(model, x, repeats=1)
        with pytest.raises(fxquant.FxQuantError, match="fails on these inputs"):
            fxquant.profile(model, image(5))
        assert set(vars(model)) == attributes
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())


def test_a_prepared_model_is_refused_because_it_would_learn_from_the_input():
    with pytest.raises(fxquant.FxQuantError, match="Convert it first"):
        fxquant.profile(fxquant.prepare_fx(nn.Sequential(conv()), None, (image(),)), image())
