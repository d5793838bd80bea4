"""What a QConfig means, in the terms that the passes work with."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from fxquant.config.qconfig import QConfig
from fxquant.core.errors import ConfigError, FxQuantError, warn
from fxquant.core.qparams import BYTE_MAX
from fxquant.observers import grids
from fxquant.observers.base import Factory
from fxquant.observers.kinds import is_a
from fxquant.observers.settings import settings_of

Mode = Literal["auto", "static", "dynamic", "weight_only"]
"""A QConfig's "int16" is "dynamic" with a larger `input_qmax`."""


@dataclass(frozen=True)
class Scheme:
    mode: Mode
    activation: Factory | None
    """Makes the observer of a static range, or the one of "int16". None where calibration is of no use."""
    weight: Factory
    tunable: bool = False
    """Whether conversion may improve on what the observers say, with bias correction and gains."""
    weight_bits: int | None = 8
    """None if `weight` has no grid, which suits only ops without a weight."""
    group_size: int | None = None
    input_qmax: int = 255
    """A dynamic input is rounded to 0..input_qmax. For a static one it only tells 8 bits from 16."""
    fixed: bool = False
    """Whether `activation` is a fixed grid. Set on a sigmoid, say, it describes that op's output."""
    embeddings_only: bool = False
    """Fractional zero points suit only table lookups. As in torch.ao, other layers then stay in float."""
    input_gain: tuple[float, ...] = ()
    """A dynamic layer's gain, where it is known without statistics."""
    notes: tuple[str, ...] = ()
    """For reports, where conversion has departed from the QConfig."""

    @property
    def known_gain(self) -> torch.Tensor | None:
        return torch.tensor(self.input_gain) if self.input_gain else None

    @property
    def is_wide(self) -> bool:
        """Whether inputs get 16 bits."""
        return self.input_qmax > BYTE_MAX

    @property
    def label(self) -> str:
        """The mode, as reports give it."""
        return "int16" if self.is_wide else self.mode

    @property
    def is_observed(self) -> bool:
        """Whether a layer's input gets an observer. In "int16" its statistics serve only the weight."""
        return self.mode in ("auto", "static") or (self.tunable and self.activation is not None)

    def means(self, other: "Scheme") -> bool:
        """Like `==`, but it compares what the factories make: torch.ao's are equal only to themselves."""
        if replace(self, activation=other.activation, weight=other.weight) != other:
            return False
        pairs = ((self.activation, other.activation), (self.weight, other.weight))
        made = [(_build(own, "own"), _build(given, "given")) for own, given in pairs if own != given]
        return all(type(a) is type(b) and settings_of(a) == settings_of(b) for a, b in made)


def scheme_of(qconfig: QConfig | None) -> Scheme | None:
    """None means float. Raises if no kernel can do what `qconfig` says."""
    if qconfig is None:
        return None
    activation, weight = _build(qconfig.activation, "activation"), _build(qconfig.weight, "weight")
    placeholders = [each for each in (activation, weight) if is_a(each, "PlaceholderObserver")]
    if any(each.dtype == torch.float16 for each in placeholders):
        warn(
            "A QConfig asks for float16, but fxquant has only integer kernels, so its layers stay in float32. "
            "For smaller weights with float activations, use get_default_qconfig(mode='weight_only')."
        )
        return None
    mode, input_qmax = _read_activation(activation)
    weight_bits = None
    if not _stays_float(weight):
        low, high = grids.byte_limits(weight)
        weight_bits = (high - low).bit_length()
    elif mode != "static":
        return None
    group_size = getattr(weight, "group_size", None)
    is_fractional = getattr(weight, "qscheme", None) == torch.per_channel_affine_float_qparams
    if mode != "weight_only" and (group_size or is_fractional):
        raise ConfigError(
            "Weights with groups or fractional zero points need float activations. "
            "Use activation=PlaceholderObserver, or a per-channel weight observer."
        )
    return Scheme(
        mode="dynamic" if qconfig.default_mode == "int16" else qconfig.default_mode or mode,
        activation=qconfig.activation if mode == "static" else None,
        weight=qconfig.weight,
        tunable=qconfig.default_mode is not None,
        weight_bits=weight_bits,
        group_size=group_size,
        input_qmax=input_qmax,
        fixed=is_a(activation, "FixedQParamsObserver"),
        embeddings_only=is_fractional,
    )


def reuses_input(qconfig: QConfig | None) -> bool:
    """Whether `qconfig` only says that an op keeps its input's grid, as every op that can does anyway."""
    return qconfig is not None and is_a(_build(qconfig.activation, "activation"), "ReuseInputObserver")


def _build(factory: Factory | None, role: str) -> Any:
    if factory is None:
        return nn.Identity()
    try:
        observer = factory()
    except FxQuantError:
        raise
    except (TypeError, ValueError, AssertionError, RuntimeError, OverflowError) as error:
        raise ConfigError(
            f"The QConfig's {role} observer cannot be built from {factory!r}: {error}"
        ) from error
    is_observer = isinstance(observer, nn.Module) and hasattr(observer, "calculate_qparams")
    if not (is_observer or isinstance(observer, nn.Identity)):
        raise ConfigError(
            f"The QConfig's {role} factory made a {type(observer).__name__}, which is not an observer. "
            "Subclass ObserverBase, and give it forward and calculate_qparams."
        )
    return observer


def _stays_float(observer: Any) -> bool:
    is_inert = isinstance(observer, nn.Identity) or is_a(observer, "NoopObserver")
    return is_inert or getattr(observer, "dtype", None) == torch.float32


def _read_activation(observer: Any) -> tuple[Mode, int]:
    if _stays_float(observer):
        return "weight_only", 255
    name, qscheme = type(observer).__name__, getattr(observer, "qscheme", None)
    low, high = grids.word_limits(observer)
    if qscheme in grids.PER_CHANNEL:
        raise ConfigError(
            f"{name} gives activations a scale per channel, which integer kernels cannot use. "
            "Choose a per-tensor observer; the default QConfig evens out channels by itself."
        )
    if getattr(observer, "is_dynamic", False):
        if qscheme in grids.SYMMETRIC:
            raise ConfigError("Dynamic ranges are affine. Use qscheme=torch.per_tensor_affine.")
        return "dynamic", high - low
    if is_a(observer, "PlaceholderObserver"):
        raise ConfigError(
            f"{name} has no range for {observer.dtype}. Add is_dynamic=True, or use an observer."
        )
    return "static", max(grids.unsigned_grid(1.0, 0, low, high).qmax, BYTE_MAX)
