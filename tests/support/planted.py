"""Models and data with one planted difficulty each."""

import itertools

import torch
from torch import nn

from tests.support.checks import sqnr


def mlp(*widths):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1]).eval()


def unbalanced(activation=nn.ReLU, groups=16, spread=300):
    """The first conv's channels differ by a factor of `spread`, and the second undoes that."""
    first, second = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1, groups=groups)
    factors = spread ** torch.linspace(0, 1, 16)
    with torch.no_grad():
        first.weight *= factors.view(-1, 1, 1, 1)
        first.bias *= factors
        second.weight.view(groups, 16 // groups, 16 // groups, 9).div_(factors.view(groups, 1, -1, 1))
    return nn.Sequential(first, activation(), second, nn.ReLU(), nn.Conv2d(16, 8, 1)).eval()


def images(count=4, channels=3, size=16):
    return [torch.randn(8, channels, size, size) for _ in range(count)]


def correlated(*shape, channels=32, axis=1):
    """Noise whose channels mostly follow four sources, the same ones in every call."""
    mixing = torch.randn(4, channels, generator=torch.Generator().manual_seed(1))
    return (torch.randn(*shape, 4) @ mixing + 0.2 * torch.randn(*shape, channels)).movedim(-1, axis)


@torch.no_grad()
def quality(model, quantized, x):
    return sqnr(model(x), quantized(x))
