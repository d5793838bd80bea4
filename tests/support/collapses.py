"""Models that collapse under plain min-max ranges. Each gives a model, a batch maker and the guilty layer."""

import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.support.nets import net
from tests.support.planted import mlp


def min_max():
    """Conversion honours it as written, so no default repairs anything."""
    qconfig = fxquant.QConfig(fxquant.MinMaxObserver, fxquant.default_per_channel_weight_observer)
    return fxquant.QConfigMapping().set_global(qconfig)


def sound(count, length=4000):
    phase = torch.arange(length) * torch.rand(count, 4, 1) * 0.6
    return (phase.sin() * torch.rand(count, 4, 1) * 0.2).sum(1) + 3e-4 * torch.randn(count, length)


def stft_before_a_log():
    def forward(self, wave):
        real, imaginary = self.stft(wave[:, None]).chunk(2, 1)
        level = torch.log(real.square() + imaginary.square() + 1e-9)
        return self.b(F.relu(self.a(self.norm(level))))

    waves, stft = (
        torch.fft.rfft(torch.eye(128)).t() * torch.hann_window(128),
        nn.Conv1d(1, 130, 128, 64, bias=False),
    )
    stft.weight.data = torch.cat([waves.real, waves.imag])[:, None]
    parts = {"norm": nn.BatchNorm1d(65, momentum=1.0), "a": nn.Conv1d(65, 64, 3), "b": nn.Conv1d(64, 32, 3)}
    model = net(forward, stft=stft, **parts)
    model.train()(sound(32))
    return model.eval(), lambda: sound(4), "stft"


def columns_far_from_zero():
    mean = torch.tensor([2015, 1013, 48.1, 37, 0, 500, 290, 0.5])
    spread = torch.tensor([5, 6, 0.1, 0.5, 1, 200, 8, 0.3])
    model = nn.Sequential(nn.Linear(8, 128), nn.BatchNorm1d(128, momentum=1.0), nn.ReLU(), *mlp(128, 128, 4))
    model[0].weight.data /= spread
    model.train()(mean + spread * torch.randn(2000, 8))
    return model.eval(), lambda: mean + spread * torch.randn(64, 8), "0"


def quiet_clips():
    down, up = nn.Conv1d(1, 64, 16, 8, bias=False), nn.ConvTranspose1d(64, 1, 16, 8, bias=False)
    model = nn.Sequential(down, nn.ReLU(), nn.Conv1d(64, 64, 3, padding=1, bias=False), nn.ReLU(), up).eval()
    return model, lambda: sound(8)[:, None] * torch.logspace(0, -2, 8)[:, None, None], "0"


def long_tails():
    return mlp(16, 128, 128, 4), lambda: ((1.5 * torch.randn(64, 16)).exp() - 3) / 9, "0"


COLLAPSES = [stft_before_a_log, columns_far_from_zero, quiet_clips, long_tails]
