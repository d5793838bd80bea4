"""What to quantize, and how."""

# ruff: noqa: F401, F403

from fxquant.config.custom import ConvertCustomConfig, FuseCustomConfig, PrepareCustomConfig, QuantType
from fxquant.config.mapping import QConfigMapping, get_default_qconfig_mapping
from fxquant.config.presets import *
from fxquant.config.qat import *
from fxquant.config.qconfig import QConfig, get_default_qconfig
