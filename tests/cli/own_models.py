"""A user's file, for `file.py:callable`."""

import torch
from torch import nn


def picture_net():
    print("building")  # must not end up in the JSON
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.AdaptiveAvgPool2d(1))


def plain_net():
    return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False))


class Branching(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 3)

    def forward(self, x):
        return self.conv(x if x.abs().max() < 100 else x / 255)


class TwoOutputs(Branching):
    def forward(self, x):
        y = self.conv(x)
        return y, (1000 * y).sin() / 1000


def text_net():
    def encode(texts):
        return torch.tensor([list(text.encode().ljust(12)[:12]) for text in texts])

    return nn.Sequential(nn.Embedding(256, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2)), encode


def not_a_model():
    return "model"


def broken():
    raise ValueError("first line\nsecond line")
