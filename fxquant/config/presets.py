"""torch.ao's ready-made QConfigs, with its meanings. They are honoured as written."""

import torch

from fxquant.config.qconfig import QConfig
from fxquant.observers import HistogramObserver, NoopObserver, PlaceholderObserver, presets

default_qconfig = QConfig(presets.default_observer, presets.default_weight_observer)
default_per_channel_qconfig = QConfig(presets.default_observer, presets.default_per_channel_weight_observer)
default_debug_qconfig = QConfig(presets.default_debug_observer, presets.default_weight_observer)
default_reuse_input_qconfig = QConfig(presets.default_reuse_input_observer, NoopObserver)

_dynamic = presets.default_dynamic_quant_observer
default_dynamic_qconfig = QConfig(_dynamic, presets.default_weight_observer)
per_channel_dynamic_qconfig = QConfig(_dynamic, presets.default_per_channel_weight_observer)

_half = PlaceholderObserver.with_args(dtype=torch.float16)
float16_dynamic_qconfig = QConfig(_half.with_args(is_dynamic=True), _half)
float16_static_qconfig = QConfig(_half, _half)

float_qparams_weight_only_qconfig = QConfig(PlaceholderObserver, presets.default_float_qparams_observer)
float_qparams_weight_only_qconfig_4bit = QConfig(
    PlaceholderObserver, presets.default_float_qparams_observer_4bit
)

_signed = HistogramObserver.with_args(dtype=torch.qint8, eps=2**-12)
default_symmetric_qnnpack_qconfig = QConfig(_signed, presets.weight_observer_range_neg_127_to_127)
default_per_channel_symmetric_qnnpack_qconfig = QConfig(
    _signed, presets.per_channel_weight_observer_range_neg_127_to_127
)
