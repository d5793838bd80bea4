"""Ready-made observer factories. Those named `default_...` have torch.ao's meanings."""

import torch

from fxquant.observers.fixed import (
    FixedQParamsObserver,
    PlaceholderObserver,
    RecordingObserver,
    ReuseInputObserver,
)
from fxquant.observers.histogram import HistogramObserver
from fxquant.observers.minmax import MinMaxObserver, PerChannelMinMaxObserver

LEAST_SCALE = 2.0**-50
"""Low enough that tiny tensors keep all their levels, while two scales still multiply within float32."""

# fxquant's own defaults.
uint8_activation_observer = HistogramObserver.with_args(eps=LEAST_SCALE)
uint16_activation_observer = MinMaxObserver.with_args(dtype=torch.uint16, eps=LEAST_SCALE)
symmetric_activation_observer = HistogramObserver.with_args(
    dtype=torch.qint8, qscheme=torch.per_tensor_symmetric, eps=LEAST_SCALE
)
int8_weight_observer = PerChannelMinMaxObserver.with_args(
    dtype=torch.qint8, qscheme=torch.per_channel_symmetric, quant_min=-127, quant_max=127, eps=LEAST_SCALE
)

default_observer = MinMaxObserver.with_args(quant_min=0, quant_max=127)
default_histogram_observer = HistogramObserver.with_args(quant_min=0, quant_max=127)
default_dynamic_quant_observer = PlaceholderObserver.with_args(
    dtype=torch.quint8, quant_min=0, quant_max=255, is_dynamic=True
)
default_placeholder_observer = PlaceholderObserver
default_debug_observer = RecordingObserver
default_reuse_input_observer = ReuseInputObserver
default_fixed_qparams_range_0to1_observer = FixedQParamsObserver.with_args(scale=1 / 256, zero_point=0)
default_fixed_qparams_range_neg1to1_observer = FixedQParamsObserver.with_args(scale=2 / 256, zero_point=128)

default_weight_observer = MinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_tensor_symmetric)
default_per_channel_weight_observer = PerChannelMinMaxObserver.with_args(
    dtype=torch.qint8, qscheme=torch.per_channel_symmetric
)
_WITHIN_127 = {"quant_min": -127, "quant_max": 127, "eps": 2**-12}
weight_observer_range_neg_127_to_127 = default_weight_observer.with_args(**_WITHIN_127)
per_channel_weight_observer_range_neg_127_to_127 = default_per_channel_weight_observer.with_args(
    **_WITHIN_127
)
default_float_qparams_observer = PerChannelMinMaxObserver.with_args(
    qscheme=torch.per_channel_affine_float_qparams
)
default_float_qparams_observer_4bit = default_float_qparams_observer.with_args(dtype=torch.quint4x2)
