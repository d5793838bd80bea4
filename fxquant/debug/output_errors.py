"""The error of each of a model's outputs, and of each channel of one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fxquant.capture.structure import leaves_of, parts_of
from fxquant.core.errors import ConfigError
from fxquant.debug.layer_errors import Error, decibels

_WORST_CHANNELS = 5
_FEWEST_DRAWS = 8
"""Values of a channel, below which its mean cannot be told from what varies."""
_LEAST_VARIATION = 1e-6
"""As a share of the power. An output that varies less is a constant, and is judged as a whole."""
_MOST_AS_FLOAT64 = 1 << 22


@dataclass(frozen=True)
class Channel:
    index: int
    sqnr: float


@dataclass(frozen=True)
class Output:
    name: str
    """As Python would index the result, such as `output[0]` or `output['logits']`."""
    sqnr: float
    varying_sqnr: float
    """With each channel's mean taken from the signal, so that a large constant part cannot flatter."""
    channel_axis: int | None
    median_channel_sqnr: float | None
    worst_channels: tuple[Channel, ...]
    """Worst first. Empty if the output has no channels, or there are too few values in each."""


def paired(
    expected: Any, actual: Any, name: str = "output"
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each float tensor of `expected`, with its name and its counterpart, whose shape may differ."""
    wanted, given = parts_of(expected), parts_of(actual)
    if wanted is not None and given is not None and wanted[1].keys() & given[1].keys():
        for key in (key for key in wanted[1] if key in given[1]):
            step = f".{key}" if wanted[0] == "fields" else f"[{key!r}]"
            yield from paired(wanted[1][key], given[1][key], name + step)
    elif any(isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for leaf in leaves_of(expected)):
        if wanted is not None or not isinstance(actual, torch.Tensor):
            raise ConfigError(
                "The two models' outputs are not alike. Pass the float model that was quantized."
            )
        yield name, expected, actual


@dataclass
class _Sums:
    """Over all values of each channel: of the float output, its square, the error and its square."""

    draws: int
    sums: torch.Tensor

    @classmethod
    def of(cls, signal: torch.Tensor, noise: torch.Tensor, axis: int | None) -> "_Sums":
        if axis is None:
            signal, noise, axis = signal.reshape(-1, 1), noise.reshape(-1, 1), 1
        others = [other for other in range(signal.dim()) if other != axis]
        draws, rows = signal.numel() // signal.shape[axis], []
        for x in (signal, noise):
            variance, mean = (each.double().cpu() for each in torch.var_mean(x, others, correction=0))
            rows += [mean, variance + mean.square()]
        return cls(draws, draws * torch.stack(rows).nan_to_num(math.inf, math.inf, -math.inf))

    def varying(self, row: int) -> float:
        """The sum of squares about each channel's mean: of the output for row 0, of the error for row 2."""
        about_mean = (self.sums[row + 1] - self.sums[row].square() / self.draws).sum().nan_to_num(math.inf)
        return max(float(about_mean), 0) * self.draws / (self.draws - 1)

    def unevenness(self) -> float:
        """How much the channels differ in size."""
        power = self.sums[1][self.sums[1] > 0]
        return float(power.log().var(correction=0)) if len(power) else 0.0


class OutputError:
    """One output, over all batches.

    Nothing says whether its channels are on the second axis, as a conv's are, or on the last, as a token's are. Both
    are added up. An axis whose length changes is none, and of the two, the one that differs more in size is taken.
    """

    def __init__(self) -> None:
        self.whole, self.count = Error(), 0
        self._by_axis: dict[int | None, _Sums] | None = None

    def add(self, expected: torch.Tensor, actual: torch.Tensor) -> None:
        self.whole.add(expected, actual)
        if not expected.numel():
            return
        self.count += expected.numel()
        dtype = torch.float64 if expected.numel() <= _MOST_AS_FLOAT64 else torch.float32
        signal, finite = expected.to(dtype), expected.isfinite()
        signal, noise = signal.where(finite, 0), (actual.to(dtype) - signal).where(finite, 0)
        axes = dict.fromkeys((None, 1, expected.dim() - 1) if expected.dim() > 1 else (None,))
        new = {axis: _Sums.of(signal, noise, axis) for axis in axes}
        if (old := self._by_axis) is not None:
            same = (axis for axis in old if axis in new and old[axis].sums.shape == new[axis].sums.shape)
            new = {a: _Sums(old[a].draws + new[a].draws, old[a].sums + new[a].sums) for a in same}
        self._by_axis = new

    def _channels(self) -> tuple[int | None, _Sums | None]:
        known = self._by_axis or {}
        axes = [axis for axis, each in known.items() if axis is not None and each.sums.shape[1] > 1]
        axis = max(axes, key=lambda axis: known[axis].unevenness(), default=None)
        return (axis, known[axis]) if known and known[axis].draws >= _FEWEST_DRAWS else (None, None)

    @property
    def varying_share(self) -> float:
        """Of the float output's power."""
        _, sums = self._channels()
        share = sums.varying(0) / self.whole.signal if sums and self.whole.signal else 1.0
        return share if _LEAST_VARIATION < share < 1 else 1.0

    @property
    def variation_sqnr(self) -> float:
        """How well the changes from sample to sample are kept: neither a mean nor an error in it counts."""
        _, sums = self._channels()
        if sums is None or self.varying_share == 1:
            return self.whole.sqnr
        return decibels(sums.varying(0), sums.varying(2))

    def result(self, name: str) -> Output:
        (axis, sums), whole = self._channels(), self.whole
        varying = decibels(whole.signal * self.varying_share, whole.noise)
        if axis is None or sums is None:
            return Output(name, whole.sqnr, varying, None, None, ())
        powers = enumerate(zip(sums.sums[1].tolist(), sums.sums[3].tolist(), strict=True))
        channels = sorted((Channel(index, decibels(*pair)) for index, pair in powers), key=lambda c: c.sqnr)
        median = channels[len(channels) // 2].sqnr
        return Output(name, whole.sqnr, varying, axis, median, tuple(channels[:_WORST_CHANNELS]))


class OutputErrors:
    """`strict` refuses an output whose shape differs from float's, and otherwise it is left out."""

    def __init__(self, strict: bool = True) -> None:
        self.by_name: dict[str, OutputError] = {}
        self._strict = strict

    def add(self, expected: Any, actual: Any) -> None:
        for name, want, got in paired(expected, actual):
            if want.shape == got.shape:
                self.by_name.setdefault(name, OutputError()).add(want, got)
            elif self._strict:
                raise ConfigError(
                    f"An output has the shape {tuple(want.shape)} in float and {tuple(got.shape)} when "
                    "quantized, so they cannot be compared. Pass the float model that was quantized."
                )

    @property
    def sqnr(self) -> float:
        """Of all outputs together. NaN if there are none."""
        errors = [each.whole for each in self.by_name.values()]
        return decibels(sum(e.signal for e in errors), sum(e.noise for e in errors)) if errors else math.nan
