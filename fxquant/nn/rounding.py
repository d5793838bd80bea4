"""Quantize and dequantize in one step, as reference graphs do it. Values stay float, so NaN survives."""

import torch
from torch import nn

from fxquant.core.errors import InputError
from fxquant.core.qparams import ActivationQParams
from fxquant.core.rotation import rotated, unrotated


def uncalibrated_error(name: str) -> InputError:
    return InputError(
        f"{name} has no range, because the model was converted without calibration. Run the prepared model on "
        "sample data and convert again, or give this one a calibrated model's state with load_state_dict."
    )


def _along(gain: torch.Tensor | None, axis: int, x: torch.Tensor) -> torch.Tensor | float:
    """Refuses what the layer would refuse, and the rounding would turn into something that it takes."""
    if not x.is_floating_point():
        raise TypeError(f"it takes floats, not {x.dtype}")
    if gain is None:
        return 1.0
    if x.dim() < -axis or x.shape[axis] != len(gain):
        raise ValueError(f"it takes {len(gain)} channels on axis {axis}")
    return gain.to(x.device).reshape(-1, *[1] * (-axis - 1))


class StaticRounding(nn.Module):
    """Rounds to a fixed grid of 8 or 16 bits. `gain` scales each channel on `axis` before, and back after."""

    scale: torch.Tensor
    zero_point: torch.Tensor
    limits: torch.Tensor
    gain: torch.Tensor | None

    def __init__(
        self,
        name: str,
        qparams: ActivationQParams | None,
        gain: torch.Tensor | None = None,
        axis: int | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.axis = -1 if axis is None else axis
        self.has_range = qparams is not None
        grid = qparams or ActivationQParams(float("nan"), 0)
        self.register_buffer("scale", torch.tensor(grid.scale, dtype=torch.float32))
        self.register_buffer("zero_point", torch.tensor(grid.zero_point))
        self.register_buffer("limits", torch.tensor([grid.qmin, grid.qmax]))
        self.register_buffer("gain", gain)
        self.register_load_state_dict_post_hook(_note_range)

    @property
    def qparams(self) -> ActivationQParams | None:
        if not self.has_range:
            return None
        return ActivationQParams(float(self.scale), int(self.zero_point), *self.limits.tolist())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.has_range:
            raise uncalibrated_error(self.name)
        gain, (low, high) = _along(self.gain, self.axis, x), self.limits - self.zero_point
        return (x * (gain / self.scale)).round().clamp(low, high) * (self.scale / gain)

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.qparams}"


def _note_range(rounding: StaticRounding, _: object) -> None:
    rounding.has_range = bool(rounding.scale.isfinite())


class DynamicRounding(nn.Module):
    """Rounds each row (each sample, before a conv) over its own range: that of `axis` and the axes after it.

    The range is that of the finite values, so a NaN or an infinity does not change its neighbours, unless a
    `rotation` mixes it with them.
    """

    gain: torch.Tensor | None
    rotation = 1

    def __init__(
        self, axis: int, qmax: int = 255, gain: torch.Tensor | None = None, rotation: int = 1
    ) -> None:
        super().__init__()
        self.axis = axis
        self.qmax = qmax
        self.rotation = rotation
        self.register_buffer("gain", gain)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel() == 0:
            return x
        gain, axes = _along(self.gain, self.axis, x), tuple(range(self.axis, 0))
        x = rotated(x * gain, self.rotation)
        finite = x.nan_to_num(0, 0, 0)
        low, high = finite.amin(axes, keepdim=True).clamp(max=0), finite.amax(axes, keepdim=True).clamp(min=0)
        scale = ((high - low) / self.qmax).clamp(min=torch.finfo(torch.float32).tiny)
        zero_point = (-low / scale).round()
        levels = (x / scale).round().clamp(-zero_point, self.qmax - zero_point)
        return unrotated(levels * scale, self.rotation) / gain
