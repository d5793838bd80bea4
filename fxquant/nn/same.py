"""Convolutions with same padding at any stride, which torch's own refuse."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fxquant.core.errors import ConfigError
from fxquant.core.padding import SAME_RULES, same_padding, same_padding_needs_size


class SamePadding:
    """Pads a convolution's input by a same rule. Written in the subset that TorchScript compiles."""

    kernel_size: tuple[int, ...]
    dilation: tuple[int, ...]
    stride: tuple[int, ...]
    padding_mode: Any

    def pad_same(self, input: torch.Tensor, rule: str) -> torch.Tensor:
        amounts: list[int] = []
        for back in range(1, len(self.kernel_size) + 1):
            axis = len(self.kernel_size) - back
            kernel, dilation, stride = self.kernel_size[axis], self.dilation[axis], self.stride[axis]
            needs_size = same_padding_needs_size(kernel, dilation, stride, rule)
            size = input.size(-back) if needs_size else 0
            before, after = same_padding(kernel, dilation, stride, size, rule)
            amounts += [before, after]
        return F.pad(input, amounts, "constant" if self.padding_mode == "zeros" else self.padding_mode)


class SameConv(SamePadding, nn.Module):
    """A convolution whose output has ceil(n / stride) elements on each axis.

    With `padding="same"` the total is dilation * (kernel - 1). `"same_minimal"` is TensorFlow's rule,
    which pads no more than the last window needs. An odd total puts its extra element at the end.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, ...],
        stride: int | tuple[int, ...] = 1,
        padding: str = "same",
        dilation: int | tuple[int, ...] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if padding not in SAME_RULES:
            raise ConfigError(
                f"{type(self).__name__} takes padding='same' or 'same_minimal', not {padding!r}. "
                "For a fixed amount, use torch's convolution."
            )
        geometry = (in_channels, out_channels, kernel_size, stride, 0, dilation, groups)
        super().__init__(*geometry, bias, padding_mode, device, dtype)
        self.padding_rule = padding

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, padding={self.padding_rule!r}"


class SameConv1d(SameConv, nn.Conv1d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        padded = self.pad_same(input, self.padding_rule)
        return F.conv1d(padded, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)


class SameConv2d(SameConv, nn.Conv2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        padded = self.pad_same(input, self.padding_rule)
        return F.conv2d(padded, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)


class SameConv3d(SameConv, nn.Conv3d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        padded = self.pad_same(input, self.padding_rule)
        return F.conv3d(padded, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)
