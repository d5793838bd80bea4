"""Models with recurrent layers, bags and stacked weights, for both routes. Each comes with `draw(batch, length)`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fxquant
from fxquant.capture.structure import leaves_of
from tests.support.checks import sqnr


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(12, 16), nn.Linear(48, 5)
        self.rnn = nn.GRU(16, 24, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        y, _ = self.rnn(self.stem(x).relu(), torch.zeros(4, x.size(0), 24))
        return self.head(y[:, 1])


class Stateful(nn.Module):
    """The state comes in as a pair, goes from one call to the next, and is returned whole."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(12, 20, 2, bidirectional=True, proj_size=6)

    def forward(self, x, state):
        y, state = self.rnn(x, state)
        return self.rnn(y, state)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.second = nn.LSTM(12, 16, batch_first=True, bidirectional=True), nn.GRU(32, 16)
        self.head = nn.Linear(16, 5)

    def forward(self, x, lengths):
        y, (h, c) = self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        y, last = self.second(y, h[1:])
        return self.head(pad_packed_sequence(y)[0]), c, last


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.gru, self.plain = (
            nn.LSTMCell(12, 16),
            nn.GRUCell(16, 16),
            nn.RNNCell(16, 8, False, "relu"),
        )

    def forward(self, x, h, c):
        h, c = self.rnn(x, (h, c))
        return self.plain(self.gru(h, hx=c), c[:, :8]), h, c


class Unbatched(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(12, 16, 2, batch_first=True)

    def forward(self, x, h=None):
        return self.rnn(x, h)


def _pair(batch):
    return torch.randn(4, batch, 6), torch.randn(4, batch, 20)


RECURRENT = {
    "tagger": lambda: (Tagger().eval(), lambda b, n: (torch.randn(b, n, 12),)),
    "stateful": lambda: (Stateful().eval(), lambda b, n: (torch.randn(n, b, 12), _pair(b))),
    "packed": lambda: (Packed().eval(), lambda b, n: (torch.randn(b, n, 12), torch.tensor([2, n, 3][:b]))),
    "cells": lambda: (Cells().eval(), lambda b, n: tuple(torch.randn(b, width) for width in (12, 16, 16))),
    "unbatched": lambda: (Unbatched().eval(), lambda b, n: (torch.randn(n, 12),)),
}


class Bags(nn.Module):
    """Each mode, with each way of saying what is in a bag."""

    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(300, 32, mode="sum", padding_idx=-1)
        self.mean = nn.EmbeddingBag(300, 21, mode="mean", include_last_offset=True, padding_idx=2)
        self.most, self.head = nn.EmbeddingBag(300, 16, mode="max"), nn.Linear(32 + 21 + 16 + 16, 8)

    def forward(self, ids, bounds, weights, rows):
        maxima = self.most(rows), F.embedding_bag(ids, self.most.weight, bounds[:-1], mode="max")
        return self.head(torch.cat([self.bag(ids, bounds[:-1], weights), self.mean(ids, bounds), *maxima], 1))


def draw_bags(batch, length):
    """One bag is empty, and one holds only padding."""
    bounds = torch.tensor([0, 0, 1, *range(1 + length, (batch - 2) * length + 2, length)])
    ids = torch.randint(300, (int(bounds[-1]),))
    ids[:3] = torch.tensor([2, 299, 2])
    return ids, bounds, torch.rand(len(ids)), torch.randint(300, (batch, length + 1))[:, 1:]


class Stacked(nn.Module):
    """Experts, in each spelling and with the weight's axes in each order."""

    def __init__(self):
        super().__init__()
        shapes = {"up": (4, 12, 24), "down": (4, 12, 24), "mix": (12, 4, 10), "left": (4, 7, 12)}
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape) / 4))
        self.shift = nn.Parameter(torch.randn(24))

    def forward(self, x):
        y = torch.baddbmm(self.shift, x, self.up).relu()
        y = torch.bmm(y, self.down.transpose(1, 2))
        return torch.einsum("eti,ieo->toe", y, self.mix), self.left @ y.transpose(1, 2), x[0] @ self.up


def draw_stacked(batch, length):
    return (torch.randn(4, batch * length, 12),)


def float_weights(model):
    stored = model.state_dict().values()
    return sum(x.numel() for x in stored if x.is_floating_point() and x.squeeze().dim() > 1)


def assert_same(first, second):
    assert all(torch.equal(*pair) for pair in zip(leaves_of(first), leaves_of(second), strict=True))


def assert_trains_as_it_runs(prepared, convert, inputs):
    """For weights of few bits, whose rounding dwarfs all other error."""

    def agreement(first, second):
        return min(map(sqnr, leaves_of(first), leaves_of(second)))

    parameters = [x for x in prepared.parameters() if x.dim() > 1]
    before, optimizer = [x.detach().clone() for x in parameters], torch.optim.SGD(parameters, 0.05)
    for _ in range(2):
        optimizer.zero_grad()
        sum(y.square().mean() for y in leaves_of(prepared.train()(*inputs))).backward()
        optimizer.step()
    assert not any(map(torch.equal, parameters, before))
    with torch.no_grad():
        quantized = convert(prepared.eval())
        assert agreement(prepared(*inputs), quantized(*inputs)) > 28
        assert agreement(prepared.train()(*inputs), quantized(*inputs)) > 28
        assert agreement(prepared.apply(fxquant.disable_fake_quant)(*inputs), quantized(*inputs)) < 24
    prepared.apply(fxquant.enable_fake_quant)
    assert float_weights(quantized) == 0
