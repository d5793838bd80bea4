"""Recurrent layers, bags and stacked weights in models that keep their class."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.core.json_tensor import json_tensor, read_json_tensor
from fxquant.eager.graphs.gate import fused_parts
from tests.eager.kept import fused, kept
from tests.io.runtimes import in_onnx_runtime
from tests.support.checks import assert_matches, converted_on, rows_of, sqnr
from tests.support.nets import net
from tests.support.sequences import (
    RECURRENT,
    Bags,
    Stacked,
    assert_same,
    assert_trains_as_it_runs,
    draw_bags,
    draw_stacked,
    float_weights,
)
from tests.support.strict import no_fallback  # noqa: F401
from tests.support.torchscript import trace

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "error::fxquant.FxQuantWarning")


def check_stored(quantized, build, inputs, folder):
    """`build` makes the float model with other weights."""
    expected = quantized(*inputs)
    fxquant.save(quantized, folder / "model")
    with torch.device("meta"):
        empty = build()
    blank = fxquant.quantize_dynamic(
        build(), {"": fxquant.get_default_qconfig(mode="weight_only")}, graphs=False
    )
    blank.load_state_dict(quantized.state_dict())
    copies = pickle.loads(pickle.dumps(quantized)), copy.deepcopy(quantized)
    for each in (fxquant.load(folder / "model", into=empty), *copies):
        assert_same(each(*inputs), expected)
    assert_matches(quantized, blank, inputs, 40)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("name", RECURRENT)
@torch.no_grad()
def test_recurrent_layers_run_in_int8_and_are_stored(name, graphs, tmp_path):
    model, draw = RECURRENT[name]()
    quantized = fxquant.quantize_dynamic(model, graphs=graphs)
    for sizes in ((3, 5), (2, 9)):
        assert_matches(model, quantized, draw(*sizes), 30)
    assert fused(quantized) == [""] * graphs
    assert type(quantized.rnn) is type(model.rnn) and float_weights(quantized) < 400  # tiny linears stay
    row = rows_of(quantized)["rnn"]
    assert (row.op, row.mode, row.kernel) == ("recurrent", "dynamic", "native recurrent")
    counted = fxquant.summary(quantized, draw(2, 9))
    assert counted.int8_share > 0.95
    check_stored(quantized, lambda: RECURRENT[name]()[0], draw(2, 9), tmp_path)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("mode", ["auto", "dynamic", "weight_only"])
def test_both_routes_give_the_same_bits(mode, graphs):
    (model, draw), mapping = RECURRENT["stateful"](), fxquant.get_default_qconfig_mapping(mode=mode)
    inputs = draw(3, 5)
    quantized = kept(model, lambda prepared: prepared(*inputs), mapping, graphs=graphs)
    assert_same(quantized(*inputs), converted_on(model, inputs, mapping)(*inputs))


@pytest.mark.parametrize("route", ["graph", "layers", "fused", "calibrated"])
@torch.no_grad()
def test_raw_features_of_very_different_sizes(route, tmp_path):
    """As training leaves it: each column of the first weights is as small as its feature is large."""
    sizes = torch.tensor([1e4, 1e4, 1e4, 3e2, 1, 1e-2, 1e6, 5e3, 1e4, 1e4])
    model = net(
        lambda m, x: (m.rnn(x)[0], x @ m.w if route in ("graph", "calibrated") else x),
        rnn=nn.LSTM(10, 24, 2, bidirectional=True),
        w=nn.Parameter(torch.randn(6, 10, 8) / sizes[:, None]),
    )
    for weight in (model.rnn.weight_ih_l0, model.rnn.weight_ih_l0_reverse):
        weight /= sizes
    inputs = (torch.randn(6, 3, 10) * sizes,)
    if route == "graph":
        quantized = converted_on(model, inputs)
        assert_same(quantized(*inputs), converted_on(model, inputs, backend="portable")(*inputs))
        fxquant.export_onnx(quantized, inputs, tmp_path / "model.onnx")
        assert min(map(sqnr, quantized(*inputs), in_onnx_runtime(tmp_path / "model.onnx", inputs))) > 35
    elif route == "calibrated":
        quantized = kept(model, lambda prepared: prepared(*inputs), graphs=False)
    else:
        quantized = fxquant.quantize_dynamic(model, graphs=route == "fused")
    assert_matches(model, quantized, inputs, 30)
    assert rows_of(quantized)["rnn"].kernel == "native recurrent"
    assert bool(fused(quantized)) == (route == "fused")
    fxquant.save(quantized, tmp_path / "model")
    loaded = fxquant.load(tmp_path / "model", into=None if route == "graph" else copy.deepcopy(model))
    assert_same(loaded(*inputs), quantized(*inputs))


def test_a_bare_layer_frees_its_float_weights():
    layer, x = nn.LSTM(16, 32, 2).eval(), torch.randn(5, 3, 16)
    expected, weight = layer(x)[0].detach(), weakref.ref(layer.weight_hh_l1)
    fxquant.quantize_dynamic(layer, inplace=True)
    gc.collect()
    assert weight() is None
    layer.flatten_parameters()
    assert sqnr(expected, layer(x)[0]) > 35
    assert fxquant.summary(layer).int8_share == fxquant.summary(layer, x).int8_share == 1


@pytest.mark.parametrize(("spec", "modes"), [({nn.Linear}, "float dynamic"), ({nn.GRU}, "dynamic float")])
def test_a_graph_quantizes_only_what_the_spec_names(spec, modes):
    model = net(lambda m, x: (m.rnn(x)[0], m.fc(x)), rnn=nn.GRU(32, 32), fc=nn.Linear(32, 64))
    quantized, x = fxquant.quantize_dynamic(model, spec), torch.randn(4, 2, 32)
    is_exact = [sqnr(want.detach(), got) > 100 for want, got in zip(model(x), quantized(x), strict=True)]
    assert fused(quantized) == [""] and is_exact == [mode == "float" for mode in modes.split()]
    assert [rows_of(quantized)[name].mode for name in ("rnn", "fc")] == modes.split()


def test_a_graph_shares_the_layers_integers():
    model = net(lambda m, ids: m.rnn(m.bag(ids))[0], rnn=nn.LSTM(32, 32), bag=nn.EmbeddingBag(99, 32))
    spec = {nn.LSTM: fxquant.default_dynamic_qconfig, "bag": fxquant.float_qparams_weight_only_qconfig}
    (quantized := fxquant.quantize_dynamic(model, spec))(torch.randint(99, (4, 2)))
    (graph,) = fused_parts(quantized).values()
    held = {x.data_ptr() for x in graph.buffers() if x.dtype == torch.int8}
    assert held == {x.data_ptr() for x in quantized.buffers() if x.dtype == torch.int8}


class OwnCell(nn.GRUCell):
    def forward(self, x):
        return F.linear(x, self.weight_ih) * F.linear(x, self.weight_hh)


class Named(nn.GRU):
    pass


@pytest.mark.parametrize(
    ("kind", "kernel"), [(OwnCell, "native direct, dynamic"), (Named, "native recurrent")]
)
def test_subclasses(kind, kernel):
    model = nn.Sequential(kind(32, 32)).eval()
    assert_matches(
        model, quantized := fxquant.quantize_dynamic(model, graphs=False), (torch.randn(4, 32),), 30
    )
    assert rows_of(quantized)["0"].kernel == kernel


def test_a_changed_bias_or_weight_takes_effect():
    model, x = nn.GRU(16, 16).eval(), torch.randn(5, 2, 16)
    (quantized := fxquant.quantize_dynamic(model))(x)
    for each in (model, quantized):
        each.bias_hh_l0.data.fill_(1.0)
    assert_matches(model, quantized, (x,), 30)
    model.weight_hh_l0 = quantized.weight_hh_l0 = nn.Parameter(torch.randn(48, 16) / 4)
    assert_matches(model, quantized, (x,), 30)


def test_a_layer_with_a_computed_matrix_stays_in_float():
    model = net(lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.GRU(32, 32), fc=nn.Linear(32, 64))
    raw = model.rnn.weight_hh_l0
    del model.rnn.weight_hh_l0
    model.rnn.raw, model.rnn.weight_hh_l0 = raw, raw.detach() / 2
    quantized, x = fxquant.quantize_dynamic(model), torch.randn(3, 2, 32)
    assert torch.equal(quantized.rnn(x)[0], model.rnn(x)[0]) and rows_of(quantized)["rnn"].mode == "float"


def test_gradients_reach_the_input_and_train_mode_drops():
    model, x = nn.LSTM(16, 16, 2, dropout=0.5).eval(), torch.randn(5, 2, 16, requires_grad=True)
    quantized = fxquant.quantize_dynamic(model)
    want, got = (torch.autograd.grad(each(x)[0].square().sum(), x)[0] for each in (model, quantized))
    assert sqnr(want, got) > 30 and torch.equal(quantized(x)[0], quantized(x.detach())[0])
    assert not torch.equal(quantized.train()(x)[0], quantized(x)[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    model = nn.GRU(16, 16).eval().to(dtype)
    assert_matches(model, fxquant.quantize_dynamic(model), (torch.randn(5, 2, 16, dtype=dtype),), 30)


@pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
def test_a_trace_follows_its_input():
    model, draw = RECURRENT["tagger"]()
    quantized, inputs = fxquant.quantize_dynamic(model, graphs=False), draw(2, 9)
    assert_same(trace(quantized, draw(3, 5))(*inputs), quantized(*inputs))


@pytest.mark.parametrize("name", ["tagger", "packed", "cells"])
def test_recurrent_layers_train(name):
    (model, draw), mapping = RECURRENT[name](), fxquant.get_default_qat_qconfig_mapping(weight_bits=3)
    prepared = fxquant.prepare_qat(model.train(), qconfig_mapping=mapping)
    assert rows_of(prepared)["rnn"].mode == "dynamic"
    assert_trains_as_it_runs(prepared, fxquant.convert, draw(3, 5))


@pytest.mark.parametrize(
    ("dtype", "least_db", "most_bytes"), [(torch.quint8, 40, 0.45), (torch.quint4x2, 18, 0.33)], ids=str
)
@pytest.mark.parametrize("graphs", [False, True])
def test_bags(dtype, least_db, most_bytes, graphs, tmp_path):
    model, inputs = Bags().eval(), draw_bags(7, 5)
    quantized = fxquant.quantize_dynamic(model, {nn.EmbeddingBag}, dtype, graphs=graphs)
    assert_matches(model, quantized, inputs, least_db)
    assert fused(quantized) == [""] * graphs
    before, after = (sum(x.nbytes for x in each.state_dict().values()) for each in (model, quantized))
    assert after < most_bytes * before
    assert [rows_of(quantized)[name].kernel for name in ("bag", "mean", "most")] == ["native bag"] * 3
    check_stored(quantized, lambda: Bags().eval(), inputs, tmp_path)
    inputs[0][4] = 300
    with pytest.raises(fxquant.FxQuantError, match="index 300 is outside"):
        quantized(*inputs)


def test_a_rule_for_embeddings_leaves_bags_alone_and_so_does_the_default():
    model, inputs = Bags().eval(), draw_bags(7, 5)
    model.table = nn.Embedding(9, 8)
    for quantized in (
        fxquant.quantize_dynamic(model, {nn.Embedding}, torch.quint8),
        kept(model, lambda prepared: prepared(*inputs)),
    ):
        assert_matches(model, quantized, inputs, 30)
        assert torch.equal(quantized.bag.weight, model.bag.weight)


def test_bags_train():
    mapping = fxquant.QConfigMapping().set_global(fxquant.default_embedding_qat_qconfig_4bit)
    model = net(lambda m, ids, bounds, *_: m.bag(ids, bounds), bag=nn.EmbeddingBag(300, 64, sparse=True))
    prepared = fxquant.prepare_qat(model.train(), qconfig_mapping=mapping)
    assert_trains_as_it_runs(prepared, fxquant.convert, draw_bags(9, 3))


@pytest.mark.parametrize("graphs", [False, True])
def test_stacked_weights(graphs, tmp_path):
    model, inputs = nn.Sequential(Stacked()).eval(), draw_stacked(5, 7)
    quantized = kept(model, lambda prepared: prepared(*draw_stacked(2, 3)), graphs=graphs)
    assert_matches(model, quantized, inputs, 33)
    assert fused(quantized) == [""] * graphs and float_weights(quantized) == 0
    assert_matches(converted_on(model, inputs), quantized, inputs, 100)
    assert {row.kernel for row in rows_of(quantized).values() if row.macs} == {"native stacked"}
    assert fxquant.summary(quantized).int8_share == fxquant.summary(quantized, inputs).int8_share == 1
    for name, weight in model.named_parameters():
        assert sqnr(weight.detach(), quantized.get_parameter(name) + 0) > 40
    with pytest.warns(fxquant.FxQuantWarning, match="No layer"):  # only a call shows a stack's axes
        check_stored(quantized, lambda: nn.Sequential(Stacked()), inputs, tmp_path)


def test_experts_that_all_read_one_input():
    model = net(lambda m, x: torch.einsum("...i,eio->...eo", x, m.w), w=nn.Parameter(torch.randn(3, 12, 7)))
    quantized = kept(model, lambda prepared: prepared(torch.randn(2, 5, 12)))
    for shape in ((2, 5, 12), (3, 12), (12,)):
        assert_matches(model, quantized, (torch.randn(shape),), 33)
    assert rows_of(quantized)["w"].kernel == "native stacked"


def test_observer_state_holds_the_axes_of_a_stack():
    model, inputs = Stacked().eval(), draw_stacked(2, 3)
    (prepared := fxquant.prepare(model))(*inputs)
    fresh, state = fxquant.prepare(model), fxquant.get_observer_state_dict(prepared)
    fxquant.load_observer_state_dict(fresh, fxquant.merge_observer_states([state, state]))
    assert_same(*(fxquant.convert(each, graphs=False)(*inputs) for each in (prepared, fresh)))


def test_a_stack_that_is_also_used_along_other_axes_stays_right():
    model = net(lambda m, x: (x @ m.w, x @ m.w.mT, m.w.sum(0)), w=nn.Parameter(torch.randn(4, 12, 12)))
    inputs = draw_stacked(2, 3)
    assert_matches(model, kept(model, lambda prepared: prepared(*inputs)), inputs, 35)


@pytest.mark.parametrize(
    "damage", [{"axes": [0, 1, 1]}, {"axes": []}, {"groups": 0}, {"mode": "static"}], ids=str
)
def test_a_damaged_stack_is_refused(damage):
    quantized = kept(Stacked().eval(), lambda prepared: prepared(*draw_stacked(2, 3)))
    state = quantized.state_dict()
    state["up_fxq.description"] = json_tensor(read_json_tensor(state["up_fxq.description"]) | damage)
    with pytest.raises(fxquant.FxQuantError, match="Nothing was changed"):
        quantized.load_state_dict(state)


def test_stacked_weights_train():
    mapping = fxquant.get_default_qat_qconfig_mapping(weight_bits=3)
    prepared = fxquant.prepare_qat(Stacked(), qconfig_mapping=mapping)
    assert_trains_as_it_runs(prepared, fxquant.convert, draw_stacked(5, 7))


def test_compare_measures_each_kind():
    (tagger, draw), bags, stacked = RECURRENT["tagger"](), Bags().eval(), Stacked().eval()
    for model, inputs, names in (
        (tagger, draw(3, 5), {"rnn"}),
        (bags, draw_bags(4, 3), {"bag", "mean", "most"}),
        (stacked, draw_stacked(2, 3), {"up", "down", "mix", "left"}),
    ):
        mapping = fxquant.get_default_qconfig_mapping(mode="weight_only")
        quantized = kept(model, lambda prepared, inputs=inputs: prepared(*inputs), mapping, graphs=False)
        rows = {row.name: row for row in fxquant.compare(model, quantized, [inputs], to_inputs=tuple).rows}
        assert all(35 < min(rows[name].own_sqnr, rows[name].accumulated_sqnr) < 60 for name in names)


@pytest.mark.parametrize("route", ["graph", "kept"])
@torch.no_grad()
def test_empty_inputs(route):
    def quantized(model, *example):
        mapping = fxquant.get_default_qconfig_mapping().set_object_type(
            nn.EmbeddingBag, fxquant.float_qparams_weight_only_qconfig
        )
        if route == "graph":
            return converted_on(model, example, mapping)
        return kept(model, lambda prepared: prepared(*example), mapping, graphs=False)

    nothing = torch.zeros(0, dtype=torch.int64)
    cases = [
        (net(lambda m, x: m.rnn(x), rnn=nn.LSTM(8, 8)), [torch.randn(3, 2, 8)], [torch.zeros(3, 0, 8)]),
        (Stacked().eval(), draw_stacked(2, 3), draw_stacked(0, 3)),
    ]
    for mode in ("sum", "mean", "max"):
        bag = net(lambda m, *args: m.bag(*args), bag=nn.EmbeddingBag(9, 8, mode=mode))
        example = torch.arange(5), torch.tensor([0, 2])
        cases += [(bag, example, (nothing, torch.tensor([0, 0]))), (bag, example, (nothing, nothing))]
    for model, example, inputs in cases:
        assert_same(quantized(model, *example)(*inputs), model(*inputs))
