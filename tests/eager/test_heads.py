"""A language model's head, and the table that is tied to it."""

import copy

import pytest
import torch
from torch import nn

import fxquant
from fxquant.debug.parts import stored_bytes
from tests.eager.kept import kept
from tests.support.checks import sqnr


class Tied(nn.Module):
    def __init__(self, spike=1.0, max_norm=None, is_tied=True):
        super().__init__()
        self.table, self.norm = nn.Embedding(600, 64, max_norm=max_norm), nn.LayerNorm(64)
        self.blocks = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64))
        self.head = nn.Linear(64, 600, bias=False)
        with torch.no_grad():
            # As in GPT-2: a few channels are large for every token, and say little about the next.
            self.norm.weight[:2], self.norm.bias[:2] = spike, 6 * (spike - 1)
            self.table.weight[:, :2] /= 6 * spike
        self.head.weight = self.table.weight if is_tied else nn.Parameter(self.table.weight.detach().clone())
        self.eval()

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.table(ids))))


IDS = torch.arange(600).view(4, 150)


@pytest.mark.parametrize("is_tied", [True, False])
def test_large_channels_do_not_spoil_a_dynamic_head(is_tied):
    model = Tied(spike=20.0, is_tied=is_tied)
    assert sqnr(model(IDS), fxquant.quantize_dynamic(model)(IDS)) > 30


def test_a_head_keeps_eight_bits_among_4_bit_layers():
    model, four_bits = Tied(spike=20.0), fxquant.get_default_qconfig(mode="weight_only", weight_bits=4)
    assert sqnr(model(IDS), fxquant.quantize_dynamic(model, {"head": four_bits})(IDS)) > 30


@pytest.mark.parametrize("spike", [1.0, 20.0])
@pytest.mark.parametrize("make", [fxquant.quantize_dynamic, lambda model: kept(model, lambda m: m(IDS))])
def test_a_head_and_its_table_are_stored_once(make, spike, tmp_path):
    model = Tied(spike)
    quantized = make(model)
    assert quantized.table.weight is quantized.head.weight
    assert stored_bytes(quantized) < 0.35 * stored_bytes(model)
    assert sqnr(model.table(IDS), quantized.table(IDS)) > 30
    expected, fresh = quantized(IDS), make(Tied())
    fresh.load_state_dict(quantized.state_dict())
    fxquant.save(quantized, tmp_path / "tied.fxq")
    for other in (fresh, copy.deepcopy(quantized), fxquant.load(tmp_path / "tied.fxq", into=Tied())):
        assert other.table.weight is other.head.weight and torch.equal(other(IDS), expected)
    for index in (-1, 600):
        with pytest.raises(fxquant.FxQuantError, match="outside the table"):
            quantized(torch.tensor([[index]]))


def test_a_table_whose_lookups_write_to_it_stays_in_float():
    quantized = fxquant.quantize_dynamic(model := Tied(max_norm=1.0))
    assert sqnr(model.table(IDS), quantized.table(IDS)) > 100
