"""Lets torch's own switches, such as `torch.ao.quantization.disable_observer`, reach our modules.

Each of them tests a module's class, and passes over any other in silence. torch.ao is never imported here: it
is looked up among the modules that torch or the user has loaded.
"""

import sys
from collections.abc import Callable
from typing import Any, Self

from torch import nn

_SWITCHES = (
    *("enable_observer", "disable_observer", "enable_fake_quant", "disable_fake_quant"),
    *("freeze_bn_stats", "update_bn_stats"),
)


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


class Switchable(nn.Module):
    """Under `apply`, knows a switch by its name, whenever and from whichever of torch's packages it came."""

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        name, package = getattr(fn, "__name__", ""), str(getattr(fn, "__module__", "")).partition(".")[0]
        if package in ("torch", "torchao") and name in _SWITCHES and hasattr(self, name):
            getattr(self, name)()
        return super().apply(fn)


def register_fake_quantizer(kind: type) -> None:
    """For switches that are called directly, in a loop or a function of the user's. They use `isinstance`."""
    if base := _loaded("torch.ao.quantization.fake_quantize", "FakeQuantizeBase"):
        base.register(kind)


_CONV_BN = _loaded("torch.ao.nn.intrinsic.qat", "ConvBn2d")


class PassesForConvBn(type):
    """The same for `freeze_bn_stats` and `update_bn_stats`, which look `type(module)` up in a set of classes.

    No base class passes that test, so the class itself has to compare equal to one in the set.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or (other is _CONV_BN and other is not None)

    def __hash__(cls) -> int:
        return hash(_CONV_BN)
