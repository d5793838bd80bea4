"""The models behind the version 1 fixtures, which also seed the fuzzer. The fixtures are never written again."""

import collections
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

FIXTURES = Path(__file__).parent / "fixtures"
Result = collections.namedtuple("Result", "picture scores")


class Everything(nn.Module):
    """Most kinds of step, with float modules, functions and methods between the regions."""

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 8, 2, padding="same"), nn.Conv2d(8, 8, 3, 1, 1, groups=8)
        self.up, self.norm = nn.ConvTranspose2d(8, 4, 2, 2, groups=2), nn.GroupNorm(2, 4)
        self.table, self.query, self.layer_norm = nn.Embedding(20, 32), nn.Linear(32, 8), nn.LayerNorm(8)
        self.recurrent, self.head = nn.GRU(8, 8, batch_first=True), nn.Linear(8, 3)
        self.offset = nn.Parameter(torch.randn(3))
        spread = torch.logspace(-1, 1, 8)[:, None, None, None]
        self.stem.weight.data *= spread
        self.depthwise.weight.data /= spread
        self.eval()

    def forward(self, x, tokens, factor=2.0):
        y = F.silu(self.depthwise(F.relu(self.stem(x))))
        y = self.up(F.max_pool2d(y, 2) + F.avg_pool2d(y, 2))
        words = self.layer_norm(self.query(self.table(tokens)))
        words = self.recurrent(F.scaled_dot_product_attention(words, words, words))[0]
        scores = self.head(words[:, -1]).softmax(-1) * factor + self.offset
        return Result(self.norm(y).clamp(max=float("inf"))[..., : x.shape[-1] - 1], scores)


def small_cnn():
    left_in_float = nn.Hardshrink(0.1)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), left_in_float, nn.Conv2d(8, 2, 1)
    ).eval()


class Windows(nn.Module):
    """Has a rotation, a roll, a fill, products of activations and a power."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.mix, self.out = nn.Linear(64, 16), nn.Linear(16, 8)
        for parameter in self.parameters():
            parameter.data = torch.randn(parameter.shape, generator=generator) ** 3 / 16
        self.register_buffer("future", torch.ones(6, 6).triu(1).bool())

    def forward(self, x):
        x = self.mix(x).roll(2, 1)
        scores = (x @ x.transpose(1, 2) * x.size(2) ** -2.0).masked_fill(self.future, -1e9)
        return self.out((scores.softmax(-1) @ x).abs() ** 0.7)
