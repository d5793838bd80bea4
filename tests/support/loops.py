"""Models that call one layer many times."""

import torch
import torch.nn.functional as F
from torch import nn


class Cell(nn.Module):
    """A recurrent cell written by hand. It unrolls into one region."""

    def __init__(self, inputs=64, width=128):
        super().__init__()
        self.from_input, self.from_state = nn.Linear(inputs, 2 * width), nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, 8)
        self.eval()

    def forward(self, x):
        h = x.new_zeros(x.shape[0], self.out.in_features)
        for t in range(x.shape[1]):
            gate, new = (self.from_input(x[:, t]) + self.from_state(h)).chunk(2, 1)
            h = h + gate.sigmoid() * (new.tanh() - h)
        return self.out(h)


class Refiner(nn.Module):
    """Each round is a region of its own, with a folded norm and channels that call for a gain."""

    rounds = 5

    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b = (
            nn.Conv2d(16, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.Conv2d(16, 16, 3, 1, 1),
        )
        spread = torch.logspace(-1.2, 1.2, 16)
        self.norm.weight.data *= spread
        self.b.weight.data *= 4 / spread[:, None, None]
        self.eval()

    def forward(self, x):
        h = x
        for _ in range(self.rounds):
            h = F.softsign(self.b(F.relu(self.norm(self.a(h)))))
        return h
