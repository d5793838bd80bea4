"""Turn a float PyTorch model into a fast int8 one."""

from fxquant import config, nn, observers
from fxquant.accuracy.compensation import compensate_rounding
from fxquant.accuracy.input_passes import equalise_channels, search_ranges, smooth_activations
from fxquant.api.calibration import calibrate
from fxquant.api.conversion import convert_fx, convert_to_reference_fx, lower_fx
from fxquant.api.one_call import measure_layers, quantize
from fxquant.api.preparation import fuse_fx, prepare_fx, prepare_qat_fx, rewrite_same_padding
from fxquant.api.tuning import tune
from fxquant.config import *  # noqa: F403
from fxquant.core.errors import FxQuantError, FxQuantWarning
from fxquant.debug.compare import compare
from fxquant.debug.dump import dump_graph
from fxquant.debug.profile import profile
from fxquant.debug.report import report
from fxquant.debug.summary import summary
from fxquant.io.mapping_file import load_qconfig_mapping, save_qconfig_mapping
from fxquant.io.observer_merge import merge_observer_states, sync_observers
from fxquant.io.observer_state import (
    get_observer_state_dict,
    load_observer_state,
    load_observer_state_dict,
    save_observer_state,
)
from fxquant.io.onnx import export_onnx
from fxquant.io.saved import load, save
from fxquant.nn.qat import freeze_bn_stats, update_bn_stats
from fxquant.observers import *  # noqa: F403

__all__ = [
    "FxQuantError",
    "FxQuantWarning",
    "calibrate",
    "compare",
    "compensate_rounding",
    "convert_fx",
    "convert_to_reference_fx",
    "dump_graph",
    "equalise_channels",
    "export_onnx",
    "freeze_bn_stats",
    "fuse_fx",
    "get_observer_state_dict",
    "load",
    "load_observer_state",
    "load_observer_state_dict",
    "load_qconfig_mapping",
    "lower_fx",
    "measure_layers",
    "merge_observer_states",
    "nn",
    "prepare_fx",
    "prepare_qat_fx",
    "profile",
    "quantize",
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
]
__all__ += config.__all__
__all__ += observers.__all__
