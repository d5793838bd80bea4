"""The module that stands in a prepared graph and watches one tensor."""

import math
from typing import Any

import torch
from torch import nn

from fxquant.core.errors import ConfigError, FxQuantError
from fxquant.core.qparams import ActivationQParams
from fxquant.observers.base import take_saved_shapes
from fxquant.observers.grids import unsigned_grid, word_limits
from fxquant.observers.kinds import is_a
from fxquant.observers.minmax import MinMaxObserver
from fxquant.observers.samples import SampleSizes
from fxquant.observers.settings import settings_of
from fxquant.observers.statistics import ChannelStatistics, read


class ObserverSite(nn.Module):
    """Passes a tensor through, and shows its finite values to `observer` and to `channels`.

    `channel_axis` is counted from the end; None treats the tensor as one channel. `width` is the number of
    channels that the next layer takes. A tensor that it is about to refuse leaves the statistics alone.
    """

    def __init__(
        self, name: str, observer: nn.Module, channel_axis: int | None = None, width: int | None = None
    ) -> None:
        super().__init__()
        self.name = name
        self.observer: Any = observer
        self.settings = settings_of(observer)
        """The observer's plain attributes before it saw any data."""
        self.channel_axis, self.width = channel_axis, width
        self.channels, self.samples = ChannelStatistics(), SampleSizes()
        self.fingerprint = ""
        """A digest of the weights upstream, by which state from another model is noticed."""
        self.register_load_state_dict_pre_hook(take_saved_shapes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self._fits(x) or (reading := read(x, self.channel_axis)) is None:
            return x
        self.channels.update(reading)
        if reading.complete and self.channel_axis is not None:
            self.samples.update(reading, math.prod(x.shape[: self.channel_axis]))
        observer = self.observer
        if type(observer).forward is MinMaxObserver.forward:
            observer.observe(reading)
        else:
            observer(x.detach().float() if reading.complete else reading.values.to(x.device))
        return x

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Statistics from version 1 have no sizes of samples, and replace ours all the same."""
        if f"{prefix}channels.count" in state_dict:
            self.samples = SampleSizes()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "samples"):
            self.samples = SampleSizes()

    def _fits(self, x: object) -> bool:
        if not isinstance(x, torch.Tensor) or x.is_meta:
            return False
        if self.width is None or self.channel_axis is None:
            return True
        has_channels = x.dim() >= -self.channel_axis and x.shape[self.channel_axis] == self.width
        return has_channels and x.is_floating_point()

    @property
    def has_data(self) -> bool:
        return self.channels.has_data

    @property
    def has_range(self) -> bool:
        return self.has_data or is_a(self.observer, "FixedQParamsObserver")

    def qparams(self) -> ActivationQParams:
        """The observer's grid, as uint8 or uint16."""
        where = f"The {type(self.observer).__name__} at {self.name!r}"
        if not self.has_range:
            raise FxQuantError(f"{where} has seen no data. Calibrate the model, or load observer state.")
        if is_a(self.observer, "RecordingObserver"):
            raise ConfigError(f"{where} only records. To convert, prepare with an observer that has a grid.")
        qmin, qmax = word_limits(self.observer)
        scales, zero_points = (torch.as_tensor(value) for value in self.observer.calculate_qparams())
        if scales.numel() != 1 or zero_points.numel() != 1:
            raise ConfigError(
                f"{where} gave {scales.numel()} scales. Activations need a per-tensor observer."
            )
        scale, zero_point = float(scales.float()), float(zero_points)
        if not (0 < scale < math.inf and qmin <= zero_point <= qmax and zero_point.is_integer()):
            raise ConfigError(
                f"{where} gave scale {scale} and zero point {zero_point}. Its calculate_qparams must return "
                f"a positive scale and a whole zero point in {qmin}..{qmax}."
            )
        return unsigned_grid(scale, int(zero_point), qmin, qmax)

    def extra_repr(self) -> str:
        return repr(self.name)
