"""Which input position each tap of a conv reads, for each output position."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

OUTSIDE = -1


def tap_sources(layer: Any, inputs: Sequence[int], outputs: Sequence[int]) -> list[torch.Tensor]:
    """For each spatial axis, (output length, taps) of input indices. A tap on a zero gets `OUTSIDE`.

    `inputs` and `outputs` are the shapes of the layer's tensors. A linear has no such axes.
    """
    sources = []
    for axis in range(-len(getattr(layer, "kernel_size", ())), 0):
        output, stride = torch.arange(outputs[axis], device="cpu")[:, None], layer.stride[axis]
        taps = torch.arange(layer.kernel_size[axis], device="cpu")
        offset = taps * layer.dilation[axis] - layer.padding[axis]
        if layer.transposed:
            index = torch.where((output - offset) % stride == 0, (output - offset) // stride, OUTSIDE)
        else:
            index = output * stride + offset
        sources.append(torch.where((index >= 0) & (index < inputs[axis]), index, OUTSIDE))
    return sources


def tap_coverage(layer: Any, inputs: Sequence[int], outputs: Sequence[int]) -> torch.Tensor:
    """For each tap, in the weight's order, the share of outputs for which it reads the input."""
    shares = [(source != OUTSIDE).float().mean(0) for source in tap_sources(layer, inputs, outputs)]
    return functools.reduce(torch.kron, shares, torch.ones(1, device="cpu")).nan_to_num(0)
