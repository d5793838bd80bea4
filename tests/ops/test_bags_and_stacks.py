"""Embedding bags and stacked weights in whole graphs."""

import pickle

import pytest
import torch
from torch import nn

import fxquant
from tests.io.runtimes import in_each_runtime
from tests.support.checks import assert_matches, converted_on, rows_of, sqnr, stored_bytes
from tests.support.nets import net
from tests.support.sequences import (
    Bags,
    Stacked,
    assert_same,
    assert_trains_as_it_runs,
    draw_bags,
    draw_stacked,
)
from tests.support.strict import no_fallback  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::fxquant.FxQuantWarning")


def check_files(quantized, example, inputs, folder, least_db):
    expected = quantized(*inputs)
    fxquant.save(quantized, folder / "model")
    for loaded in (fxquant.load(folder / "model"), pickle.loads(pickle.dumps(quantized))):
        assert_same(loaded(*inputs), expected)
    fxquant.export_onnx(quantized, example, folder / "model.onnx")
    for runtime, outputs in in_each_runtime(folder / "model.onnx", [x.contiguous() for x in inputs]):
        assert min(map(sqnr, expected if isinstance(expected, tuple) else [expected], outputs)) > least_db, (
            runtime
        )


@pytest.mark.parametrize(
    ("qconfig", "frontend", "least_db", "most_bytes"),
    [
        (fxquant.float_qparams_weight_only_qconfig, "symbolic", 40, 0.45),
        (fxquant.float_qparams_weight_only_qconfig_4bit, "export", 18, 0.33),
    ],
)
def test_bags(qconfig, frontend, least_db, most_bytes, tmp_path):
    model, example, inputs = Bags().eval(), draw_bags(4, 3), draw_bags(7, 5)
    quantized = converted_on(model, example, fxquant.QConfigMapping().set_global(qconfig), frontend=frontend)
    assert_matches(model, quantized, inputs, least_db)
    assert stored_bytes(quantized) < most_bytes * stored_bytes(model)
    assert [row.mode for row in rows_of(quantized).values() if row.kernel == "native bag"] == [
        "weight_only"
    ] * 4
    check_files(quantized, example, inputs, tmp_path, 80)
    inputs[0][4] = 300
    with pytest.raises(fxquant.FxQuantError, match=r"bag.*: index 300 is outside"):
        quantized(*inputs)


def test_bags_stay_exact_unless_a_config_asks_for_less():
    model = Bags().eval()
    assert torch.equal(converted_on(model, draw_bags(4, 3)).bag.weight, model.bag.weight)


def test_a_bag_with_max_norm_stays_in_float():
    model = net(lambda m, ids: m.bag(ids), bag=nn.EmbeddingBag(9, 8, max_norm=1.0))
    mapping, inputs = fxquant.get_default_qconfig_mapping(mode="weight_only"), (torch.randint(9, (3, 2)),)
    with pytest.warns(fxquant.FxQuantWarning, match="bag"):
        assert_matches(model, converted_on(model, inputs, mapping), inputs, 100)


def test_bags_train():
    inputs, mapping = (
        draw_bags(9, 3),
        fxquant.QConfigMapping().set_global(fxquant.default_embedding_qat_qconfig_4bit),
    )
    model = net(
        lambda m, ids, bounds, *_: m.bag(ids, bounds), bag=nn.EmbeddingBag(300, 64, sparse=True)
    ).train()
    prepared = fxquant.prepare_qat_fx(model, mapping, inputs)
    assert_trains_as_it_runs(prepared, fxquant.convert_fx, inputs)


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
def test_stacked_weights(frontend, tmp_path):
    model, example, inputs = Stacked().eval(), draw_stacked(2, 3), draw_stacked(5, 7)
    quantized = converted_on(model, example, frontend=frontend)
    assert_matches(model, quantized, inputs, 33)
    assert [row.mode for row in rows_of(quantized).values() if row.kernel == "native stacked"] == [
        "dynamic"
    ] * 5
    assert fxquant.summary(quantized).int8_share == 1
    assert not [x for x in quantized.state_dict().values() if x.is_floating_point() and x.dim() > 1]
    if frontend == "symbolic":
        check_files(quantized, example, inputs, tmp_path, 45)


def test_stacked_weights_train():
    inputs, mapping = draw_stacked(5, 7), fxquant.get_default_qat_qconfig_mapping(weight_bits=3)
    assert_trains_as_it_runs(fxquant.prepare_qat_fx(Stacked(), mapping, inputs), fxquant.convert_fx, inputs)


def test_a_fixed_table_is_no_stacked_weight():
    model = net(lambda m, x: m.fc(x) @ m.basis, fc=nn.Linear(12, 12))
    model.register_buffer("basis", torch.randn(4, 12, 12))
    assert torch.equal(converted_on(model, draw_stacked(2, 3)).basis, model.basis)
