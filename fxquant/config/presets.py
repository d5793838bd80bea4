"""torch.ao's ready-made QConfigs, with its meanings. They are honoured as written."""

import torch

from fxquant import observers
from fxquant.config.qconfig import QConfig
from fxquant.observers import HistogramObserver, NoopObserver, PlaceholderObserver

default_qconfig = QConfig(observers.default_observer, observers.default_weight_observer)
default_per_channel_qconfig = QConfig(
    observers.default_observer, observers.default_per_channel_weight_observer
)
default_debug_qconfig = QConfig(observers.default_debug_observer, observers.default_weight_observer)
default_reuse_input_qconfig = QConfig(observers.default_reuse_input_observer, NoopObserver)

_dynamic = observers.default_dynamic_quant_observer
default_dynamic_qconfig = QConfig(_dynamic, observers.default_weight_observer)
per_channel_dynamic_qconfig = QConfig(_dynamic, observers.default_per_channel_weight_observer)

_half = PlaceholderObserver.with_args(dtype=torch.float16)
float16_dynamic_qconfig = QConfig(_half.with_args(is_dynamic=True), _half)
float16_static_qconfig = QConfig(_half, _half)

float_qparams_weight_only_qconfig = QConfig(PlaceholderObserver, observers.default_float_qparams_observer)
float_qparams_weight_only_qconfig_4bit = QConfig(
    PlaceholderObserver, observers.default_float_qparams_observer_4bit
)

_signed = HistogramObserver.with_args(dtype=torch.qint8, eps=2**-12)
default_symmetric_qnnpack_qconfig = QConfig(_signed, observers.weight_observer_range_neg_127_to_127)
default_per_channel_symmetric_qnnpack_qconfig = QConfig(
    _signed, observers.per_channel_weight_observer_range_neg_127_to_127
)
