"""Recurrent layers in whole graphs: capture, conversion, training, files, reports and ONNX."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import fxquant
from fxquant.capture.structure import leaves_of
from fxquant.nn.region import Region
from tests.io.runtimes import in_each_runtime
from tests.support.checks import assert_matches, converted_on, prepared_on, rows_of, sqnr
from tests.support.nets import net
from tests.support.sequences import RECURRENT, assert_same, assert_trains_as_it_runs, float_weights
from tests.support.strict import no_fallback  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "error::fxquant.FxQuantWarning")


@pytest.mark.parametrize("name", RECURRENT)
@torch.no_grad()
def test_models_run_in_int8_at_any_size_and_are_stored(name, tmp_path):
    model, draw = RECURRENT[name]()
    prepared, other = prepared_on(model, draw(3, 5)), draw(2, 9)
    prepared(*draw(3, 40))  # States grow for more than five steps, and the head's range has to hold them.
    reference = fxquant.convert_to_reference_fx(prepared)
    quantized = fxquant.lower_fx(reference)
    assert_matches(model, quantized, other, 28)
    assert_matches(reference, quantized, other, 40)
    assert float_weights(quantized) == 0
    for stage in (prepared, reference, quantized):
        assert fxquant.summary(stage).int8_share == 1 and rows_of(stage)["rnn"].mode == "dynamic"
    assert rows_of(quantized)["rnn"].kernel == "native recurrent"

    fxquant.save(reference, tmp_path / "reference")
    fxquant.save(quantized, tmp_path / "model")
    blank = converted_on(RECURRENT[name]()[0], draw(3, 5))
    blank.load_state_dict(quantized.state_dict())
    loaded = fxquant.load(tmp_path / "model"), fxquant.lower_fx(fxquant.load(tmp_path / "reference"))
    for each in (*loaded, blank, pickle.loads(pickle.dumps(quantized)), copy.deepcopy(quantized)):
        assert_same(each(*other), quantized(*other))


@pytest.mark.parametrize("name", ["stateful", "cells"])
def test_export_takes_them_too(name):
    model, draw = RECURRENT[name]()
    quantized = converted_on(model, draw(3, 5), frontend="export")
    assert_matches(model, quantized, draw(2, 5), 28)
    assert float_weights(quantized) == 0


def test_a_recurrent_layer_joins_its_neighbours_in_one_region():
    model, draw = RECURRENT["tagger"]()
    quantized = converted_on(model, draw(3, 5))
    assert [row.name for row in rows_of(quantized).values() if row.kernel == "torch"] == []
    assert sum(isinstance(part, Region) for part in quantized.modules()) == 1


def test_a_cell_in_a_loop_is_stored_once():
    def forward(m, x):
        state = None
        for step in range(8):
            state = m.rnn(x[step], state)
        return state[0]

    model = net(forward, rnn=nn.LSTMCell(64, 64))
    quantized = converted_on(model, inputs := (torch.randn(8, 2, 64),))
    assert_matches(model, quantized, inputs, 30)
    assert sum(x.nbytes for x in quantized.state_dict().values()) < 1.5 * 8 * 64 * 64


@pytest.mark.parametrize(("bits", "least_db"), [(8, 40), (4, 18)])
def test_weight_only(bits, least_db, tmp_path):
    model, draw = RECURRENT["stateful"]()
    mapping = fxquant.get_default_qconfig_mapping(mode="weight_only", weight_bits=bits)
    quantized = converted_on(model, draw(3, 5), mapping)
    assert_matches(model, quantized, inputs := draw(2, 9), least_db)
    assert rows_of(quantized)["rnn"].mode == "weight_only"
    fxquant.export_onnx(quantized, draw(3, 5), tmp_path / "model.onnx")
    for runtime, outputs in in_each_runtime(tmp_path / "model.onnx", leaves_of(inputs)):
        assert min(map(sqnr, leaves_of(quantized(*inputs)), outputs)) > 80, runtime


@pytest.mark.parametrize("name", ["tagger", "cells", "unbatched"])
def test_onnx_leaves_the_batch_and_the_length_free(name, tmp_path):
    model, draw = RECURRENT[name]()
    quantized, inputs = converted_on(model, draw(3, 5)), draw(2, 9)
    fxquant.export_onnx(quantized, draw(3, 5), tmp_path / "model.onnx")
    for runtime, outputs in in_each_runtime(tmp_path / "model.onnx", leaves_of(inputs)):
        assert min(map(sqnr, leaves_of(quantized(*inputs)), outputs)) > 35, runtime


def test_onnx_refuses_packed_sequences(tmp_path):
    model, draw = RECURRENT["packed"]()
    with pytest.raises(fxquant.FxQuantError, match=r"rnn: .*packed"):
        fxquant.export_onnx(converted_on(model, draw(3, 5)), draw(3, 5), tmp_path / "model.onnx")


@pytest.mark.parametrize("when", ["prepare", "convert"])
def test_a_config_of_none_keeps_it_exact(when):
    model, draw = RECURRENT["tagger"]()
    mapping, inputs = fxquant.get_default_qconfig_mapping().set_object_type(nn.GRU, None), draw(3, 5)
    prepared = prepared_on(model, inputs, mapping if when == "prepare" else None)
    quantized = fxquant.convert_fx(prepared, qconfig_mapping=mapping if when == "convert" else None)
    assert torch.equal(quantized.rnn.weight_hh_l0, model.rnn.weight_hh_l0)
    assert_matches(model, quantized, inputs)


def test_a_rule_for_its_class_alone_is_enough():
    model, draw = RECURRENT["tagger"]()
    mapping = fxquant.QConfigMapping().set_object_type(nn.GRU, fxquant.default_dynamic_qconfig)
    quantized = converted_on(model, draw(3, 5), mapping)
    assert_matches(model, quantized, draw(2, 9), 30)
    assert (rows_of(quantized)["rnn"].mode, rows_of(quantized)["head"].mode) == ("dynamic", "float")


@pytest.mark.parametrize(
    ("name", "frontend"), [("tagger", "symbolic"), ("packed", "symbolic"), ("stateful", "export")]
)
def test_training_rounds_the_weights_as_conversion_does(name, frontend):
    model, draw = RECURRENT[name]()
    mapping, inputs = fxquant.get_default_qat_qconfig_mapping(weight_bits=3), draw(3, 5)
    prepared = fxquant.prepare_qat_fx(model.train(), mapping, inputs, frontend=frontend)
    assert_trains_as_it_runs(prepared, fxquant.convert_fx, inputs)
    fresh = fxquant.prepare_qat_fx(model.train(), mapping, inputs, frontend=frontend)
    torch.save(prepared.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(
        fxquant.convert_fx(fresh)(*inputs), fxquant.convert_fx(pickle.loads(pickle.dumps(prepared)))(*inputs)
    )


def test_dropout_between_layers_follows_the_mode():
    model = net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(8, 8, 2, dropout=0.5))
    prepared = fxquant.prepare_qat_fx(model.train(), None, (x := torch.randn(4, 2, 8),))
    assert not torch.equal(prepared(x), prepared(x)) and torch.equal(prepared.eval()(x), prepared(x))
    assert rows_of(fxquant.convert_fx(prepared))["rnn"].mode == "dynamic"


def test_reports_measure_it():
    model, draw = RECURRENT["tagger"]()
    quantized, inputs = converted_on(model, draw(3, 5)), draw(6, 5)
    (row,) = (
        row for row in fxquant.compare(model, quantized, [inputs], to_inputs=tuple).rows if row.name == "rnn"
    )
    assert 30 < row.own_sqnr < 60
    counted = {row.name: row.macs for row in fxquant.summary(quantized, inputs).rows}
    assert counted["rnn"] == 2 * rows_of(quantized)["rnn"].macs > 0
    assert [row.kind for row in fxquant.profile(quantized, inputs, repeats=1).rows if row.name == "rnn"] == [
        "int8"
    ]
