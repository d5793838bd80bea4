"""How one layer is quantized: a factory of observers for its activations, and one for its weight."""

from collections import namedtuple
from typing import Any, Literal, Self, get_args

import torch
from torch import nn

from fxquant.core.errors import ConfigError
from fxquant.observers import presets
from fxquant.observers.base import Factory
from fxquant.observers.fixed import PlaceholderObserver
from fxquant.observers.minmax import GroupedMinMaxObserver

Mode = Literal["auto", "static", "dynamic", "int16", "weight_only"]
MODES: tuple[Mode, ...] = get_args(Mode)
_BACKENDS = ("x86", "fbgemm", "onednn", "qnnpack", "tensorrt")


class QConfig(namedtuple("QConfig", ["activation", "weight"])):
    """Two observer factories, such as `MinMaxObserver` or `MinMaxObserver.with_args(dtype=torch.qint8)`."""

    default_mode: Mode | None = None
    """Set by `get_default_qconfig`, whose results fxquant may improve on. Others are honoured as written."""

    def __new__(cls, activation: Factory | None, weight: Factory | None) -> Self:
        for role, factory in (("activation", activation), ("weight", weight)):
            if isinstance(factory, nn.Module) or not (factory is None or callable(factory)):
                raise ConfigError(
                    f"QConfig's {role} is a {type(factory).__name__} instance, but each layer needs an "
                    "observer of its own. Pass the class, or Class.with_args(...)."
                )
        return super().__new__(cls, activation, weight)

    def __eq__(self, other: Any) -> bool:
        return tuple.__eq__(self, other) is True and self.default_mode == getattr(other, "default_mode", None)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        if self.default_mode is None:
            return super().__repr__()
        arguments = ", ".join(f"{name}={value!r}" for name, value in default_arguments(self).items())
        return f"get_default_qconfig({arguments})"


def get_default_qconfig(
    backend: str = "x86",
    version: int = 0,
    *,
    mode: Mode = "auto",
    weight_bits: int = 8,
    group_size: int | None = None,
) -> QConfig:
    """fxquant's defaults: per-channel symmetric weights, and uint8 activations, or symmetric int8 for "tensorrt".

    `mode="int16"` rounds each row or sample of a layer's input to 16 bits over its own range. It needs no
    calibration, but uses any to round the weight better. `group_size` gives each run of that many weights a scale
    and zero point, and needs `mode="weight_only"`. There it defaults to 32 for weights of 4 bits or fewer.
    """
    if backend not in _BACKENDS or version != 0:
        raise ConfigError(f"backend={backend!r}, version={version!r}: use one of {_BACKENDS} and version 0.")
    if mode not in MODES:
        raise ConfigError(f"Unknown mode {mode!r}. Use one of {MODES}.")
    if not isinstance(weight_bits, int) or not 2 <= weight_bits <= 8:
        raise ConfigError(f"weight_bits must be a whole number from 2 to 8, not {weight_bits!r}.")
    if group_size is not None and mode != "weight_only":
        raise ConfigError(f"group_size needs mode='weight_only', not {mode!r}.")
    if group_size is None and mode == "weight_only" and weight_bits <= 4:
        group_size = 32
    qmax = 2 ** (weight_bits - 1) - 1
    weight = presets.int8_weight_observer.with_args(quant_min=-qmax, quant_max=qmax)
    if group_size is not None:
        weight = GroupedMinMaxObserver.with_args(
            group_size=group_size, quant_min=-qmax - 1, quant_max=qmax, eps=presets.LEAST_SCALE
        )
    activations: dict[str, Factory] = {
        "dynamic": presets.default_dynamic_quant_observer,
        "int16": presets.uint16_activation_observer,
        "weight_only": PlaceholderObserver,
    }
    static = (
        presets.symmetric_activation_observer if backend == "tensorrt" else presets.uint8_activation_observer
    )
    qconfig = QConfig(activations.get(mode, static), weight)
    qconfig.default_mode = mode
    return qconfig


def default_arguments(qconfig: QConfig) -> dict[str, Any]:
    """The keywords with which `get_default_qconfig` made `qconfig`."""
    weight = qconfig.weight.arguments
    arguments: dict[str, Any] = {"mode": qconfig.default_mode}
    if getattr(qconfig.activation, "arguments", {}).get("qscheme") == torch.per_tensor_symmetric:
        arguments["backend"] = "tensorrt"
    if weight["quant_max"] != 127:
        arguments["weight_bits"] = weight["quant_max"].bit_length() + 1
    if "group_size" in weight:
        arguments["group_size"] = weight["group_size"]
    return arguments


def as_qconfig(value: Any) -> QConfig | None:
    """Ours, torch.ao's or None."""
    if value is None or isinstance(value, QConfig):
        return value
    if isinstance(value, tuple) and hasattr(value, "activation") and hasattr(value, "weight"):
        return QConfig(value.activation, value.weight)
    raise ConfigError(f"Expected a QConfig, or None to stay in float, but got {value!r}.")
