"""QConfigs for quantization-aware training."""

import torch

from fxquant.config.mapping import QConfigMapping
from fxquant.config.qconfig import QConfig, get_default_qconfig
from fxquant.core.errors import ConfigError
from fxquant.observers.averaging import MovingAverageMinMaxObserver, MovingAveragePerChannelMinMaxObserver
from fxquant.observers.fake_quant import FakeQuantize
from fxquant.observers.minmax import PerChannelMinMaxObserver
from fxquant.observers.presets import LEAST_SCALE

_SIGNED = {"quant_min": -128, "quant_max": 127, "dtype": torch.qint8}
_NARROW = {"quant_min": -127, "quant_max": 127, "dtype": torch.qint8, "eps": 2**-12}
_PER_TENSOR = {"observer": MovingAverageMinMaxObserver, "qscheme": torch.per_tensor_symmetric}
_PER_CHANNEL = {"observer": MovingAveragePerChannelMinMaxObserver, "qscheme": torch.per_channel_symmetric}

# torch.ao's presets, with its numerics.
default_fake_quant = FakeQuantize.with_args(quant_min=0, quant_max=255, reduce_range=True)
default_fused_act_fake_quant = FakeQuantize.with_args(quant_min=0, quant_max=255)
default_weight_fake_quant = FakeQuantize.with_args(**_PER_TENSOR, **_SIGNED)
default_per_channel_weight_fake_quant = FakeQuantize.with_args(**_PER_CHANNEL, **_SIGNED)
default_dynamic_fake_quant = FakeQuantize.with_args(
    quant_min=0, quant_max=255, is_dynamic=True, averaging_constant=1
)

default_qat_qconfig = QConfig(default_fake_quant, default_weight_fake_quant)
default_qat_qconfig_v2 = QConfig(default_fused_act_fake_quant, default_weight_fake_quant)
default_dynamic_qat_qconfig = QConfig(default_dynamic_fake_quant, default_weight_fake_quant)
default_weight_only_qconfig = QConfig(torch.nn.Identity, default_weight_fake_quant)
default_activation_only_qconfig = QConfig(default_fake_quant, torch.nn.Identity)

_signed_activations = FakeQuantize.with_args(**_SIGNED, eps=2**-12)
default_symmetric_qnnpack_qat_qconfig = QConfig(
    _signed_activations, FakeQuantize.with_args(**_PER_TENSOR, **_NARROW)
)
default_per_channel_symmetric_qnnpack_qat_qconfig = QConfig(
    _signed_activations, FakeQuantize.with_args(**_PER_CHANNEL, **_NARROW)
)

_embedding = FakeQuantize.with_args(
    observer=PerChannelMinMaxObserver, qscheme=torch.per_channel_affine_float_qparams
)
default_embedding_qat_qconfig = QConfig(torch.nn.Identity, _embedding.with_args(dtype=torch.quint8))
default_embedding_qat_qconfig_4bit = QConfig(torch.nn.Identity, _embedding.with_args(dtype=torch.quint4x2))


def get_default_qat_qconfig(backend: str = "x86", version: int = 1, *, weight_bits: int = 8) -> QConfig:
    """fxquant's defaults for training: the grids of `get_default_qconfig`, with weights of 2 to 8 bits."""
    if version not in (0, 1):
        raise ConfigError(f"version={version!r}: use 0 or 1, which mean the same here.")
    grid = get_default_qconfig(backend, weight_bits=weight_bits).weight()
    limits = {"quant_min": grid.quant_min, "quant_max": grid.quant_max, "dtype": torch.qint8}
    # A weight's range is known exactly at each step, so there is nothing to average.
    weight = FakeQuantize.with_args(**_PER_CHANNEL, **limits, averaging_constant=1, eps=LEAST_SCALE)
    symmetric = _PER_TENSOR | _SIGNED if backend == "tensorrt" else {}
    return QConfig(FakeQuantize.with_args(**symmetric, eps=LEAST_SCALE), weight)


def get_default_qat_qconfig_mapping(
    backend: str = "x86", version: int = 1, *, weight_bits: int = 8
) -> QConfigMapping:
    """`get_default_qat_qconfig`, with the same arguments, for every layer."""
    return QConfigMapping().set_global(get_default_qat_qconfig(backend, version, weight_bits=weight_bits))
