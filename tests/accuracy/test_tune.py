import pytest
import torch
from torch import nn

import fxquant
from fxquant import tune
from fxquant.accuracy.search import Suspect, fewest_changes
from tests.support.checks import rows_of, sqnr
from tests.support.nets import net
from tests.support.planted import mlp, quality


def with_fragile_layer(index):
    """Its input has two large, equal channels that must cancel, in a weight that rounds to nothing else."""
    model = mlp(16, 32, 32, 32, 32, 8)
    with torch.no_grad():
        before, layer = model[index - 2], model[index]
        before.weight[1], before.bias[1] = before.weight[0], before.bias[0]
        layer.weight[:, 0], layer.weight[:, 1] = 3000, -3000
        before.weight[:2] *= 3
    return model


def judge(model):
    x = torch.randn(256, 16)
    return lambda candidate: min(quality(model, candidate, x), 60)


@pytest.mark.parametrize("index", [2, 4, 8])
def test_only_the_fragile_layer_changes(index, tmp_path):
    model, batches = with_fragile_layer(index), [torch.randn(64, 16) for _ in range(4)]
    result = tune(model, iter(batches), judge(model), 32, progress=False)
    tuned, mapping = result
    assert result.met and result.changes == {str(index): "float"} and result.score >= 28
    assert [name for name, row in rows_of(tuned).items() if row.macs and row.mode == "float"] == [str(index)]
    fxquant.save_qconfig_mapping(mapping, tmp_path / "mapping.json")
    again = fxquant.quantize(model, batches, fxquant.load_qconfig_mapping(tmp_path / "mapping.json"))
    assert torch.equal(again(batches[0]), tuned(batches[0]))


def test_dynamic_is_preferred_to_float():
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
    batches = [torch.randn(64, 16), 100 * torch.randn(1, 16)]
    start = fxquant.get_default_qconfig_mapping(mode="static")
    result = tune(model, batches, judge(model), 30, qconfig_mapping=start, progress=False)
    assert result.changes == {"0": "dynamic"} and not start.module_name_qconfigs


def test_nothing_changes_within_the_budget():
    model = mlp(16, 16, 4)
    result = tune(model, [torch.randn(64, 16)], judge(model), 40, progress=False)
    assert result.met and not result.changes and result.mapping == fxquant.get_default_qconfig_mapping()


def test_a_budget_that_cannot_be_met():
    model, scores = mlp(16, 16, 16, 4), iter([1.0, 0.5, 0.8, 0.7, float("nan")])
    with pytest.warns(fxquant.FxQuantWarning, match="cannot be met"):
        result = tune(model, [torch.randn(64, 16)], lambda _: next(scores), 0.01, progress=False)
    assert (result.met, result.score, len(result.changes)) == (False, 0.8, 1)
    assert 0 < fxquant.summary(result.model).int8_share < 1


@pytest.mark.parametrize("guilty", [{0}, {99}, {3, 40, 41}])
def test_the_search_survives_a_wrong_ranking(guilty):
    ranked, tried = [Suspect(str(i), 1 / (i + 1), i % 7, True) for i in range(100)], []

    def is_enough(changes):
        tried.append(changes)
        return all(changes.get(str(i)) == "float" for i in guilty)

    assert fewest_changes(ranked, is_enough) == {str(i): "float" for i in guilty}
    assert len(tried) < 20 + 15 * len(guilty)


@pytest.mark.parametrize(
    ("evaluate", "max_drop", "message"),
    [
        (0.9, 0.1, "evaluate is a float"),
        (lambda _: 1.0, "1%", "max_drop must be a number"),
        (lambda _: {"top1": 1}, 0.1, "must return one number"),
        (lambda _: float("nan"), 0.1, "NaN"),
    ],
)
def test_bad_arguments(evaluate, max_drop, message):
    with pytest.raises(fxquant.FxQuantError, match=message):
        tune(mlp(4, 4), [torch.randn(2, 4)], evaluate, max_drop, progress=False)


@pytest.mark.parametrize("branches", [False, True], ids=["graph", "kept"])
@pytest.mark.parametrize("fragile", ["rnn", "experts"])
def test_recurrent_layers_and_stacks_are_among_the_suspects(fragile, branches):
    """The fragile part's input has two large channels that cancel, and leave the others no levels."""

    def forward(m, x):
        x = x.flip(0) if branches and x.sum() > 1e9 else x
        spiky = torch.cat([x[..., :2] + 1e3, x[..., 2:]], -1)
        y = m.rnn(spiky if fragile == "rnn" else x)[0] + m.experts(spiky if fragile == "experts" else x)
        return m.fc(y)

    experts = net(lambda m, x: x @ m.w, w=nn.Parameter(torch.randn(4, 16, 16) / 16))
    model = net(forward, rnn=nn.GRU(16, 16), experts=experts, fc=nn.Linear(16, 64))
    for weight in (model.rnn.weight_ih_l0.data, experts.w.data):
        weight[:, 0] = -weight[:, 1]
    batches = [torch.randn(4, 8, 16) for _ in range(4)]

    def evaluate(candidate):
        return min(sqnr(model(batches[0]).detach(), candidate(batches[0]).detach()), 60)

    result = tune(model, batches, evaluate, 30, progress=False)
    assert result.met and [name.startswith(fragile) for name in result.changes] == [True]


@pytest.mark.parametrize("branches", [False, True], ids=["graph", "kept"])
def test_16_bits_are_preferred_to_float(branches):
    """One large channel, which the first layer ignores, leaves the others no levels of 256, static or dynamic."""
    model = net(lambda m, x: m.layers(x.flip(0) if branches and x.sum() > 1e9 else x), layers=mlp(16, 32, 8))
    model.layers[0].weight.data[:, 0] = 0
    batches = [torch.randn(64, 16) + 300 * torch.eye(16)[0] for _ in range(2)]
    start = fxquant.QConfigMapping().set_global(fxquant.default_per_channel_qconfig)

    def evaluate(candidate):
        return min(quality(model, candidate, batches[0]), 60)

    result = tune(model, batches, evaluate, 30, qconfig_mapping=start, progress=False)
    assert result.met and result.changes == {"layers.0": "int16"}
    assert rows_of(result.model)["layers.0"].mode == "int16"
