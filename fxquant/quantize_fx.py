"""The whole API, under the module name that torch.ao's programs import from. `fxquant` serves these names too."""

# ruff: noqa: F403, F405

import fxquant.nn as nn
from fxquant.accuracy.compensation import compensate_rounding
from fxquant.accuracy.input_passes import equalise_channels, search_ranges, smooth_activations
from fxquant.api.calibration import calibrate
from fxquant.api.conversion import convert_fx, convert_to_reference_fx, lower_fx
from fxquant.api.eager import convert, prepare, prepare_qat, quantize_dynamic
from fxquant.api.fusion import fuse_modules, fuse_modules_qat
from fxquant.api.one_call import measure_layers, quantize
from fxquant.api.preparation import fuse_fx, prepare_fx, prepare_qat_fx, rewrite_same_padding
from fxquant.api.tuning import tune
from fxquant.config import *
from fxquant.core.errors import FxQuantError, FxQuantWarning
from fxquant.debug.compare import compare
from fxquant.debug.dump import dump_graph
from fxquant.debug.profile import profile
from fxquant.debug.report import report
from fxquant.debug.summary import summary
from fxquant.eager.modules import DeQuantStub, QuantStub, QuantWrapper
from fxquant.io.mapping_file import load_qconfig_mapping, save_qconfig_mapping
from fxquant.io.observer_merge import merge_observer_states, sync_observers
from fxquant.io.observer_state import (
    get_observer_state_dict,
    load_observer_state,
    load_observer_state_dict,
    save_observer_state,
)
from fxquant.io.onnx.export import export_onnx
from fxquant.io.saved import load, save
from fxquant.nn.qat import freeze_bn_stats, update_bn_stats
from fxquant.observers import *

__all__ = [
    "ConvertCustomConfig",
    "DeQuantStub",
    "FakeQuantize",
    "FixedQParamsFakeQuantize",
    "FixedQParamsObserver",
    "FuseCustomConfig",
    "FusedMovingAvgObsFakeQuantize",
    "FxQuantError",
    "FxQuantWarning",
    "HistogramObserver",
    "MinMaxObserver",
    "MovingAverageMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
    "NoopObserver",
    "ObserverBase",
    "PerChannelMinMaxObserver",
    "PercentileObserver",
    "PlaceholderObserver",
    "PrepareCustomConfig",
    "QConfig",
    "QConfigMapping",
    "QuantStub",
    "QuantType",
    "QuantWrapper",
    "RecordingObserver",
    "ReuseInputObserver",
    "calibrate",
    "compare",
    "compensate_rounding",
    "convert",
    "convert_fx",
    "convert_to_reference_fx",
    "default_activation_only_qconfig",
    "default_debug_qconfig",
    "default_dynamic_qat_qconfig",
    "default_dynamic_qconfig",
    "default_dynamic_quant_observer",
    "default_embedding_qat_qconfig",
    "default_embedding_qat_qconfig_4bit",
    "default_fixed_qparams_range_0to1_observer",
    "default_fixed_qparams_range_neg1to1_observer",
    "default_float_qparams_observer",
    "default_histogram_observer",
    "default_observer",
    "default_per_channel_qconfig",
    "default_per_channel_symmetric_qnnpack_qat_qconfig",
    "default_per_channel_symmetric_qnnpack_qconfig",
    "default_per_channel_weight_observer",
    "default_placeholder_observer",
    "default_qat_qconfig",
    "default_qat_qconfig_v2",
    "default_qconfig",
    "default_reuse_input_qconfig",
    "default_symmetric_qnnpack_qat_qconfig",
    "default_symmetric_qnnpack_qconfig",
    "default_weight_observer",
    "default_weight_only_qconfig",
    "disable_fake_quant",
    "disable_observer",
    "dump_graph",
    "enable_fake_quant",
    "enable_observer",
    "equalise_channels",
    "export_onnx",
    "float16_dynamic_qconfig",
    "float16_static_qconfig",
    "float_qparams_weight_only_qconfig",
    "float_qparams_weight_only_qconfig_4bit",
    "freeze_bn_stats",
    "fuse_fx",
    "fuse_modules",
    "fuse_modules_qat",
    "get_default_qat_qconfig",
    "get_default_qat_qconfig_mapping",
    "get_default_qconfig",
    "get_default_qconfig_mapping",
    "get_observer_state_dict",
    "load",
    "load_observer_state",
    "load_observer_state_dict",
    "load_qconfig_mapping",
    "lower_fx",
    "measure_layers",
    "merge_observer_states",
    "nn",
    "per_channel_dynamic_qconfig",
    "per_channel_weight_observer_range_neg_127_to_127",
    "prepare",
    "prepare_fx",
    "prepare_qat",
    "prepare_qat_fx",
    "profile",
    "quantize",
    "quantize_dynamic",
    "report",
    "rewrite_same_padding",
    "save",
    "save_observer_state",
    "save_qconfig_mapping",
    "search_ranges",
    "smooth_activations",
    "summary",
    "sync_observers",
    "tune",
    "update_bn_stats",
    "weight_observer_range_neg_127_to_127",
]
