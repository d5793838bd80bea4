"""What the tests of models that keep their class share."""

import itertools

import torch
from torch import nn

import fxquant
from fxquant.eager.graphs.gate import fused_parts


def mlp(*widths):
    layers = [part for a, b in itertools.pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


def kept(model, run, mapping=None, **options):
    prepared = fxquant.prepare(model, qconfig_mapping=mapping)
    with torch.no_grad():
        run(prepared)
    quantized = fxquant.convert(prepared, **options)
    assert type(quantized) is type(model)
    return quantized


def assert_int8(quantized, model):
    def floats(each):
        return sum(x.numel() for x in each.state_dict().values() if x.is_floating_point() and x.dim() > 1)

    assert floats(quantized) <= 0.2 * floats(model)
    assert fxquant.summary(quantized).int8_share >= 0.9


def fused(model):
    """The paths of the modules whose last call a graph took."""
    return list(fused_parts(model))


class Experts(nn.Module):
    """It skips the experts that get no token."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(mlp(64, 96, 32) for _ in range(4))
        self.eval()

    def forward(self, x):
        choice, y = x[:, :4].argmax(1), x.new_zeros(len(x), 32)
        for number, expert in enumerate(self.experts):
            if (chosen := choice == number).any():
                y[chosen] = expert(x[chosen])
        return y


def tokens(count=128):
    return torch.randn(count, 64)
