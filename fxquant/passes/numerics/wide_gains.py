"""Gains for layers that read 16 bits. Their inputs have levels to spare, so a gain serves the weight's rounding."""

from collections.abc import Sequence

import torch

from fxquant.core.qparams import BYTE_MAX, WORD_MAX
from fxquant.passes.numerics.noise import Channels, Reader
from fxquant.passes.numerics.smoothing import bounded, predicted_errors, smoothing_gains

_STRENGTHS = (0.0, 0.25, 0.5, 0.75)
_LEAST_BENEFIT = {"linear": 1.25, "conv": 2.0}
"""By which a gain must divide the predicted error. At 1.25, encoders gained 0.5 to 1.2 dB and ResNet-18 lost 0.5."""


def wide_gain(channels: Channels, readers: Sequence[Reader], is_linear: bool) -> torch.Tensor | None:
    """A loud channel gets a small gain, and so larger weights, whose rounding errors it then multiplies less."""
    width, column_power = channels.typical_width, torch.stack([each.column_power for each in readers]).sum(0)
    plain = bounded(torch.stack([width**-strength for strength in _STRENGTHS]))
    gains = torch.cat((plain, smoothing_gains(width, column_power, _STRENGTHS)))
    of_input, of_weight = predicted_errors(channels, readers, True, gains)
    errors = of_input * (BYTE_MAX / WORD_MAX) ** 2 + of_weight
    best = int(errors.argmin())
    benefit = _LEAST_BENEFIT["linear" if is_linear else "conv"]
    return gains[best].float() if errors[best] * benefit < errors[0] else None
