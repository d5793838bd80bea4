"""The modules that torch.ao's eager programs put in their models.

fxquant rounds inside each layer, and tensors between modules stay float. So the stubs pass their input on.
"""

from typing import Any

import torch
from torch import nn

from fxquant.observers.torch_switches import PassesForConvBn, Switchable


class _Stub(nn.Module):
    def __init__(self, qconfig: Any = None) -> None:
        super().__init__()
        if qconfig:
            self.qconfig = qconfig

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x


class QuantStub(_Stub):
    """Marks where a model's quantized part begins."""


class DeQuantStub(_Stub):
    """Marks where a model's quantized part ends."""


class QuantWrapper(nn.Module):
    """`module` between a `QuantStub` and a `DeQuantStub`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        qconfig = getattr(module, "qconfig", None)
        self.quant, self.dequant, self.module = QuantStub(qconfig), DeQuantStub(qconfig), module
        self.train(module.training)

    def forward(self, X: torch.Tensor) -> torch.Tensor:
        return self.dequant(self.module(self.quant(X)))


class Fused(Switchable, nn.Sequential, metaclass=PassesForConvBn):
    """What `fuse_modules` leaves in the place of the first of its modules."""

    _is_frozen = False

    def freeze_bn_stats(self) -> None:
        self._is_frozen = True
        self.train(self.training)

    def update_bn_stats(self) -> None:
        self._is_frozen = False
        self.train(self.training)

    def train(self, mode: bool = True) -> "Fused":
        super().train(mode)
        for part in self if self._is_frozen else ():
            part.training = part.training and not hasattr(part, "running_mean")
        return self
