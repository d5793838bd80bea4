"""Models full of ops that version 0.1 left to torch. `fixtures/outsiders_v1.tar.xz` holds all that it stored of them.

Its pickles name these classes, and the fixture is never written again.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Upscaler(nn.Module):
    """Pixel shuffles before, between and after the layers, and on both sides of an add."""

    def __init__(self):
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.skip, self.head, self.shuffle = nn.Conv2d(3, 16, 1), nn.Conv2d(4, 12, 1), nn.PixelShuffle(2)
        self.eval()

    def forward(self, x):
        x = F.pixel_shuffle(x, 2)
        y = F.relu(self.body(F.leaky_relu(self.shuffle(self.stem(x)), 0.1)))
        y = F.max_pool2d(y + self.shuffle(self.skip(x)), 3, 1, 1)
        return self.shuffle(self.head(y)).sigmoid()


class Medley(nn.Module):
    """A pool with indices, an unpool, a product of activations, a recurrent layer and other movers."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Conv2d(48, 8, 1), nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.pool, self.unpool = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)
        self.mix, self.recurrent, self.head = (
            nn.Linear(8, 8),
            nn.LSTM(8, 8, batch_first=True),
            nn.Linear(8, 3),
        )
        self.eval()

    def forward(self, x):
        y, indices = self.pool(self.a(F.pixel_unshuffle(x, 2)))
        y = self.unpool(F.relu(self.b(y)), indices).roll(1, 2)
        y = self.c(F.interpolate(y, scale_factor=2.0, mode="bicubic")).flatten(2)
        y = self.mix(torch.bmm(y, y.transpose(1, 2)) / 8).exp()
        return self.head(self.recurrent(y)[0])


MODELS = {"upscaler": Upscaler, "medley": Medley}
FRONTENDS = ("symbolic", "export")
