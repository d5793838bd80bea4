"""A small model, data and observers for tests of observer state. Other processes import it too."""

import torch
from torch import nn

import fxquant


def small_model(seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        convs = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.SiLU()]
        return nn.Sequential(*convs, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)).eval()


def small_batches(count=6):
    """Of differing ranges, and large enough that histograms sample them."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(2, 3, 30, 30, generator=generator) * (1 + index % 4) for index in range(count)]


def mapping_with(activation):
    qconfig = fxquant.QConfig(activation, fxquant.default_per_channel_weight_observer)
    return fxquant.QConfigMapping().set_global(qconfig)


def calibrated(batches=(), mapping=None, seed=0):
    prepared = fxquant.prepare_fx(small_model(seed), mapping, (torch.zeros(2, 3, 30, 30),))
    for batch in batches:
        prepared(batch)
    return prepared


def assert_same_state(actual, expected):
    states = (m if isinstance(m, dict) else fxquant.get_observer_state_dict(m) for m in (actual, expected))
    torch.testing.assert_close(*map(dict, states), rtol=0, atol=0)


class PeakObserver(fxquant.ObserverBase):
    """A user's observer that keeps its statistics in a plain number, a list and a buffer that grows."""

    def __init__(self, headroom=1.0):
        super().__init__(torch.quint8)
        self.headroom, self.peak, self.means = headroom, 0, []
        self.register_buffer("lows", torch.empty(0))

    def forward(self, x):
        self.peak = max(self.peak, float(x.abs().max()))
        self.means.append(float(x.mean()))
        self.lows = torch.cat([self.lows, x.min()[None]])
        return x

    def calculate_qparams(self):
        spread = self.peak + abs(sum(self.means)) + float(self.lows.abs().mean())
        return torch.tensor([self.headroom * spread / 127]), torch.tensor([128])
