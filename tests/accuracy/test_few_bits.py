"""The defaults for 4-bit weights: searched ranges, and the layers of a language model that keep 8 bits."""

import pytest
import torch
from torch import nn

import fxquant
from fxquant.debug.parts import stored_bytes
from fxquant.observers.range_search import RangeSearch
from fxquant.observers.weights import weight_qparams
from tests.support.checks import sqnr

FOUR_BITS = fxquant.get_default_qconfig(mode="weight_only", weight_bits=4)
BY_HAND = fxquant.QConfig(FOUR_BITS.activation, FOUR_BITS.weight)
IDS = torch.arange(120).view(2, 60)


def through(route, model, qconfig, x=IDS, name=""):
    mapping = fxquant.QConfigMapping()
    mapping = mapping.set_module_name(name, qconfig) if name else mapping.set_global(qconfig)
    if route == "graph":
        return fxquant.quantize(model, [x], mapping, progress=False, backend="portable")
    if route == "kept":
        return fxquant.convert(
            fxquant.prepare(model, qconfig_mapping=mapping), backend="portable", graphs=False
        )
    return fxquant.quantize_dynamic(model, {name: qconfig}, backend="portable", graphs=False)


ROUTES = ["graph", "kept", "no data"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.squeeze, self.up, self.down = nn.Linear(64, 16), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(self.up(x).relu()) * self.squeeze(x).mean(-1, keepdim=True)


class LanguageModel(nn.Module):
    def __init__(self, words, blocks, size=0.02):
        super().__init__()
        self.table, self.blocks = nn.Embedding(words, 64), nn.Sequential(*(Block() for _ in range(blocks)))
        self.norm, self.head = nn.LayerNorm(64), nn.Linear(64, words, bias=False)
        self.head.weight = self.table.weight
        with torch.no_grad():
            self.table.weight *= size
            self.norm.weight[5], self.norm.bias[5] = 12, 100
        self.eval()

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.table(ids))))


def with_8_bits(model):
    return {row.name for row in fxquant.summary(model).rows if any("keeps 8 bits" in n for n in row.notes)}


@pytest.mark.parametrize("columns", [5, 32, 75])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e30])
def test_a_search_lowers_the_error_and_raises_no_groups(columns, size):
    rows = torch.randn(200, columns) * size
    rows[0], rows[1], rows[2] = 0, size, rows[2].abs()
    errors = []
    for factory in (FOUR_BITS.weight, RangeSearch(FOUR_BITS.weight)):
        grid = weight_qparams(factory, rows)
        error = ((grid.dequantize(grid.quantize(rows)) - rows) / size).square()
        errors.append(torch.stack([group.sum(1) for group in error.split(32, 1)]))
    assert (errors[1] <= errors[0] + 1e-6).all() and errors[1].sum() < 0.92 * errors[0].sum()


@pytest.mark.parametrize("route", ROUTES)
def test_only_a_default_qconfig_is_searched(route):
    model, x = nn.Sequential(nn.Linear(128, 64, bias=False)).eval(), torch.eye(128)
    grid = weight_qparams(BY_HAND.weight, model[0].weight)
    by_hand = through(route, model, BY_HAND, x)(x)
    torch.testing.assert_close(by_hand, grid.dequantize(grid.quantize(model[0].weight)).T)
    assert sqnr(model(x), through(route, model, FOUR_BITS, x)(x)) > sqnr(model(x), by_hand) + 0.3


def test_every_route_keeps_the_same_fragile_layers_at_8_bits():
    model = LanguageModel(200, 12)
    model.blocks[4].down.weight.data[3, 3] = 1
    ends = {f"blocks.{n}.{role}" for n in (0, 11) for role in ("up", "down")}
    expected = {"head", "blocks.4.down", *ends, *(f"blocks.{n}.squeeze" for n in range(12))}
    results = [through(route, model, FOUR_BITS) for route in ROUTES]
    for quantized in results:
        assert with_8_bits(quantized) - {"table"} == expected
        assert sqnr(results[0](IDS), quantized(IDS)) > 80
    by_hand = through("graph", model, BY_HAND)
    assert (
        not with_8_bits(by_hand) and sqnr(model(IDS), results[0](IDS)) > sqnr(model(IDS), by_hand(IDS)) + 10
    )


def test_most_bytes_stay_at_4_bits():
    quantized = through("no data", LanguageModel(200, 3), FOUR_BITS)
    layers = {name: part for name, part in quantized.named_modules() if isinstance(part, nn.Linear)}
    wide = sum(stored_bytes(layers[name]) for name in with_8_bits(quantized))
    assert 0.2 < wide / sum(map(stored_bytes, layers.values())) < 0.42


@pytest.mark.parametrize("route", ROUTES)
def test_a_head_that_is_most_of_the_model_takes_4_bits_only_if_it_can_bear_them(route):
    model = LanguageModel(1000, 1)
    quantized, by_hand = (through(route, model, qconfig) for qconfig in (FOUR_BITS, BY_HAND))
    assert "head" not in with_8_bits(quantized)
    assert sqnr(model(IDS), quantized(IDS)) > sqnr(model(IDS), by_hand(IDS)) + 6
    assert "head" in with_8_bits(through(route, LanguageModel(1000, 1, size=1.0), FOUR_BITS))


@pytest.mark.parametrize("route", ROUTES)
def test_a_large_channel_whose_weights_are_under_a_step_gets_a_gain(route):
    model = LanguageModel(200, 1, size=1.0)
    model.table.weight.data[:, 5] /= 100
    assert sqnr(model(IDS), through(route, model, FOUR_BITS, name="head")(IDS)) > 30
