"""Whole programs with recurrent layers, bags and stacked weights, as users of other quantizers write them."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fxquant
from tests.eager.kept import assert_int8, kept
from tests.support.checks import assert_matches
from tests.support.nets import net


def packed_sentences():
    def forward(m, x, lengths):
        _, (h, _) = m.lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return m.out(torch.cat([h[0], h[1]], 1))

    model = net(forward, lstm=nn.LSTM(64, 96, batch_first=True, bidirectional=True), out=nn.Linear(192, 5))
    mapping = fxquant.QConfigMapping().set_global(fxquant.default_dynamic_qconfig)
    return model, lambda: (torch.randn(4, 12, 64), torch.randint(1, 13, (4,))), mapping


def decoder_step():
    def forward(m, x, h, c, g):
        h, c = m.lstm(x, (h, c))
        g = m.gru(h, g)
        return m.out(g), h, c, g

    model = net(forward, lstm=nn.LSTMCell(128, 128), gru=nn.GRUCell(128, 128), out=nn.Linear(128, 16))
    return model, lambda: tuple(torch.randn(4, 4, 128)), None


def mean_of_bags():
    bag = nn.EmbeddingBag(4000, 64, mode="mean", include_last_offset=True)
    model = net(lambda m, ids, offsets: m.out(m.bag(ids, offsets)), bag=bag, out=nn.Linear(64, 8))
    mapping = fxquant.get_default_qconfig_mapping()
    mapping.set_object_type(nn.EmbeddingBag, fxquant.float_qparams_weight_only_qconfig)
    return model, lambda: (torch.randint(4000, (30,)), torch.tensor([0, 4, 4, 17, 30])), mapping


def grouped_linear():
    def forward(m, x):
        return m.out(torch.einsum("btgi,gio->btgo", x.unflatten(-1, (4, 64)), m.w).flatten(2).relu())

    model = net(forward, w=nn.Parameter(torch.randn(4, 64, 64) / 8), out=nn.Linear(256, 4))
    return model, lambda: (torch.randn(2, 10, 256),), None


@pytest.mark.parametrize("keeps_class", [False, True])
@pytest.mark.parametrize("program", [packed_sentences, decoder_step, mean_of_bags, grouped_linear])
def test_they_run_in_int8(program, keeps_class):
    model, draw, mapping = program()
    batches = [draw() for _ in range(8)]
    if keeps_class:
        quantized = kept(model, lambda prepared: [prepared(*batch) for batch in batches], mapping)
    else:
        quantized = fxquant.quantize(model, batches, mapping, progress=False)
    assert_matches(model, quantized, draw())
    assert_int8(quantized, model)


@pytest.mark.parametrize("keeps_class", [False, True])
def test_an_lstm_with_a_given_state_trains(keeps_class):
    lstm, mapping = nn.LSTM(32, 96, batch_first=True), fxquant.get_default_qat_qconfig_mapping()
    model = net(lambda m, x, h, c: m.out(m.lstm(x, (h, c))[0]), lstm=lstm, out=nn.Linear(96, 4)).train()
    inputs = torch.randn(8, 7, 32), torch.randn(1, 8, 96), torch.randn(1, 8, 96)
    if keeps_class:
        prepared = fxquant.prepare_qat(model, qconfig_mapping=mapping)
    else:
        prepared = fxquant.prepare_qat_fx(model, mapping, inputs)
    optimizer = torch.optim.Adam(prepared.parameters(), 1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        prepared(*inputs).square().mean().backward()
        optimizer.step()
    prepared.eval().apply(fxquant.disable_observer)
    quantized = (fxquant.convert if keeps_class else fxquant.convert_fx)(prepared)
    assert_matches(prepared, quantized, inputs)
    assert_int8(quantized, model)
