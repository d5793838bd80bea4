"""What planning a new input size reuses."""

import itertools

import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

from fxquant.backends.cpu import flow
from fxquant.backends.cpu.kernels.layer import LayerKernel
from tests.support.checks import converted_on
from tests.support.nets import conv, image


def residual_pair():
    torch.manual_seed(0)
    blocks = [Bottleneck(16, 16, 1, nn.Conv2d(16, 64, 1)), Bottleneck(64, 32, 2, nn.Conv2d(64, 128, 1, 2))]
    model = nn.Sequential(conv(3, 16), *blocks, *(Bottleneck(128, 32) for _ in range(3))).eval()
    x = image(3, 20, 20)
    return [converted_on(model, (x,), backend=backend) for backend in ("native", "portable")]


def test_odd_and_even_sizes_share_the_plan_of_the_residual_blocks_after_a_stride(monkeypatch):
    planned, plan = [], LayerKernel.plan
    monkeypatch.setattr(LayerKernel, "plan", lambda self, p: (planned.append(self.step.name), plan(self, p)))
    native, portable = residual_pair()
    for height, width in itertools.product((11, 12, 13, 14), (15, 16, 17, 18)):
        x = image(3, height, width, batch=1)
        assert torch.equal(native(x), portable(x))
    assert planned.count("0") == 16 and planned.count("5.conv3") == 4


def test_like_layers_work_out_their_shapes_once(monkeypatch):
    asked, rule = [], flow.output_shapes
    monkeypatch.setattr(
        flow, "output_shapes", lambda step, *rest: (asked.append(step.name), rule(step, *rest))[1]
    )
    native, portable = residual_pair()
    assert torch.equal(native(x := image(3, 9, 14)), portable(x))
    assert "3.conv2" in asked and "2.conv2" in asked and not {"4.conv2", "5.conv2"} & set(asked)
