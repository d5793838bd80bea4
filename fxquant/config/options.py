"""What torch.ao's optional arguments mean for one model: checked, and in the terms that the passes use."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxquant.config.backends import check_backend_config
from fxquant.config.custom import ConvertCustomConfig, FuseCustomConfig, PrepareCustomConfig
from fxquant.config.mapping import as_mapping
from fxquant.config.resolve import NestedMappings
from fxquant.config.spelling import nearest
from fxquant.core.errors import ConfigError


@dataclass
class PrepareOptions:
    mapping: NestedMappings
    """For `resolve`."""
    preserved: tuple[str, ...] = ()
    opaque: set[str] = field(default_factory=set)
    """The paths of the modules that capture must keep whole."""
    observed: dict[str, type] = field(default_factory=dict)
    """By path, the class whose `from_float` replaces an opaque module."""

    def is_opaque(self, path: str, module: nn.Module) -> bool:
        return path in self.opaque


@dataclass(frozen=True)
class ConvertOptions:
    preserved: tuple[str, ...]
    quantized: dict[type, type]
    """By the class of an opaque module, the class whose `from_observed` replaces it."""


def prepare_options(
    model: nn.Module,
    qconfig_mapping: Any,
    prepare_custom_config: Any = None,
    equalization_config: Any = None,
    backend_config: Any = None,
) -> PrepareOptions:
    config = PrepareCustomConfig.of(prepare_custom_config)
    if config.input_quantized_indexes or config.output_quantized_indexes:
        raise ConfigError(
            "input_quantized_idxs and output_quantized_idxs ask for tensors of torch's deprecated quantized "
            "dtypes, which fxquant never takes or makes. Remove them, and pass and receive float tensors."
        )
    if equalization_config is not None and any(as_mapping(equalization_config).to_dict().values()):
        raise ConfigError(
            "_equalization_config is not supported. Leave it out: the default mapping evens out channels by "
            "itself, and quantize(..., recipe='accurate') goes further."
        )
    return _options_within(model, qconfig_mapping, config, backend_config)


def _options_within(
    model: nn.Module, qconfig_mapping: Any, config: PrepareCustomConfig, backend_config: Any
) -> PrepareOptions:
    check_backend_config(backend_config)
    mapping, inner = as_mapping(qconfig_mapping), {}
    modules = {path: module for path, module in model.named_modules(remove_duplicate=False) if path}
    for name in (*config.non_traceable_module_names, *config.standalone_module_names):
        if name not in modules and not mapping.unmatched_allowed:
            raise ConfigError(
                f"The custom config names {name!r}, which is no submodule. {nearest(name, modules)}"
            )
    observers = _class_map(config.float_to_observed_mapping.values(), "from_float")
    observed = {path: observers[type(m)] for path, m in modules.items() if type(m) in observers}
    named = {modules[name] for name in config.non_traceable_module_names if name in modules}
    classes = config.non_traceable_module_classes
    opaque = {path for path, m in modules.items() if m in named or type(m) in classes} | observed.keys()
    for path, module in modules.items():
        entry = config.standalone_module_names.get(path) or config.standalone_module_classes.get(type(module))
        if entry is None:
            continue
        # Its quantized input and output indexes lie inside the model, where planning decides what is int8.
        own_config = PrepareCustomConfig.of(entry.prepare_custom_config)
        if own_config.preserved_attributes:
            raise ConfigError(
                f"Standalone module {path!r} joins the model's graph, so it keeps no attributes."
            )
        own = _options_within(module, entry.qconfig_mapping, own_config, entry.backend_config)
        if entry.qconfig_mapping is not None:
            inner[path] = own.mapping
        else:
            inner.update({f"{path}.{below}": nested for below, nested in own.mapping.inner.items()})
        opaque.update(f"{path}.{below}" for below in own.opaque)
        observed.update({f"{path}.{below}": kind for below, kind in own.observed.items()})
    preserved = _existing(model, config.preserved_attributes)
    return PrepareOptions(NestedMappings(mapping, inner), preserved, opaque, observed)


def convert_options(prepared: nn.Module, convert_custom_config: Any, backend_config: Any) -> ConvertOptions:
    check_backend_config(backend_config)
    config = ConvertCustomConfig.of(convert_custom_config)
    preserved = _existing(prepared, config.preserved_attributes, " List it in the PrepareCustomConfig too.")
    quantized = _class_map(config.observed_to_quantized_mapping.values(), "from_observed")
    return ConvertOptions(preserved, quantized)


def fuse_options(model: nn.Module, fuse_custom_config: Any, backend_config: Any) -> tuple[str, ...]:
    """The attributes to preserve."""
    check_backend_config(backend_config)
    return _existing(model, FuseCustomConfig.of(fuse_custom_config).preserved_attributes)


def _class_map(by_quant_type: Iterable[dict[type, type]], method: str) -> dict[type, type]:
    classes: dict[type, type] = {}
    for source, target in (pair for group in by_quant_type for pair in group.items()):
        if not hasattr(target, method):
            raise ConfigError(f"{target!r} needs a classmethod {method} to replace {source!r}.")
        if classes.setdefault(source, target) is not target:
            raise ConfigError(f"{source!r} has a different replacement for each QuantType. Keep only one.")
    return classes


def _existing(model: nn.Module, names: list[str], remedy: str = "") -> tuple[str, ...]:
    for name in names:
        if not (isinstance(name, str) and hasattr(model, name)):
            raise ConfigError(
                f"There is no attribute {name!r} to preserve. {nearest(name, dir(model))}{remedy}"
            )
    return tuple(names)
