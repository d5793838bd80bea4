"""torch.ao's custom configs: what to keep whole, swap or carry along. `options.py` gives them meaning."""

import copy
import enum
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from fxquant.config.spelling import check_keys
from fxquant.core.errors import ConfigError
from fxquant.observers.kinds import is_a


class QuantType(enum.IntEnum):
    DYNAMIC = 0
    STATIC = 1
    QAT = 2
    WEIGHT_ONLY = 3


class StandaloneModuleConfigEntry(NamedTuple):
    qconfig_mapping: Any
    """None means the parent's."""
    example_inputs: Any
    prepare_custom_config: Any
    backend_config: Any


class CustomConfig:
    """What the three share: preserved attributes, and the dict form. Every setter returns the config."""

    # Each maps a key of the dict form to an attribute.
    lists: ClassVar[dict[str, str]] = {"preserved_attributes": "preserved_attributes"}
    class_maps: ClassVar[dict[str, str]] = {}
    standalones: ClassVar[dict[str, str]] = {}

    preserved_attributes: list[str]

    def __init__(self) -> None:
        vars(self).update({attribute: [] for attribute in self.lists.values()})
        vars(self).update({attribute: {} for attribute in (self.class_maps | self.standalones).values()})

    def set_preserved_attributes(self, attributes: Iterable[str]) -> Self:
        """Attributes of the model to copy onto the result, though `forward` does not use them."""
        return self._set_list("preserved_attributes", attributes)

    def _set_list(self, attribute: str, values: Any) -> Self:
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ConfigError(f"{attribute} is a list. Write [{values!r}].")
        setattr(self, attribute, list(values))
        return self

    def _map_class(self, attribute: str, source: type, target: type, quant_type: int) -> Self:
        getattr(self, attribute).setdefault(QuantType(quant_type), {})[source] = target
        return self

    def to_dict(self) -> dict[str, Any]:
        """torch.ao's dict form, without the empty entries."""
        result: dict[str, Any] = {key: list(getattr(self, name)) for key, name in self.lists.items()}
        for key, name in self.class_maps.items():
            result[key] = {kind.name.lower(): dict(classes) for kind, classes in getattr(self, name).items()}
        for key, name in self.standalones.items():
            result[key] = [
                (module, _as_dict(mapping), inputs, _as_dict(custom), backend)
                for module, (mapping, inputs, custom, backend) in getattr(self, name).items()
            ]
        return {key: value for key, value in result.items() if value}

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any]) -> Self:
        check_keys(config_dict, cls.lists | cls.class_maps | cls.standalones, f"a {cls.__name__} dict")
        config = cls()
        for key, value in config_dict.items():
            try:
                config._read(key, value)
            except ConfigError:
                raise
            except (AttributeError, TypeError, ValueError) as error:
                raise ConfigError(
                    f"{key!r} has the wrong form ({error}). Use {cls.__name__}'s setters."
                ) from None
        return config

    def _read(self, key: str, value: Any) -> None:
        if key in self.lists:
            self._set_list(self.lists[key], value)
        elif key in self.standalones:
            entries = {module: StandaloneModuleConfigEntry(*entry) for module, *entry in value}
            setattr(self, self.standalones[key], entries)
        else:
            kinds = {kind.name.lower(): kind for kind in QuantType}
            check_keys(value, kinds, repr(key))
            by_kind = {kinds[name]: dict(classes) for name, classes in value.items()}
            setattr(self, self.class_maps[key], by_kind)

    @classmethod
    def of(cls, value: Any) -> Self:
        """A private copy of our config, torch.ao's, or the dict form of either. None is an empty one."""
        if value is not None and not isinstance(value, Mapping) and not is_a(value, cls.__name__):
            raise ConfigError(f"Expected a {cls.__name__} or a dict, but got a {type(value).__name__}.")
        return cls.from_dict(_as_dict(value) or {})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_dict()})"


def _as_dict(config: Any) -> Any:
    return config.to_dict() if hasattr(config, "to_dict") else copy.copy(config)


class FuseCustomConfig(CustomConfig):
    """For `fuse_fx`."""


class ConvertCustomConfig(CustomConfig):
    """For `convert_fx` and `convert_to_reference_fx`."""

    class_maps: ClassVar = {"observed_to_quantized_custom_module_class": "observed_to_quantized_mapping"}

    observed_to_quantized_mapping: dict[QuantType, dict[type, type]]

    def set_observed_to_quantized_mapping(
        self, observed_class: type, quantized_class: type, quant_type: QuantType = QuantType.STATIC
    ) -> Self:
        """Replace each such module by `quantized_class.from_observed(module)`, which gets float tensors."""
        return self._map_class("observed_to_quantized_mapping", observed_class, quantized_class, quant_type)


class PrepareCustomConfig(CustomConfig):
    """For `prepare_fx` and `prepare_qat_fx`."""

    lists: ClassVar = CustomConfig.lists | {
        "non_traceable_module_name": "non_traceable_module_names",
        "non_traceable_module_class": "non_traceable_module_classes",
        "input_quantized_idxs": "input_quantized_indexes",
        "output_quantized_idxs": "output_quantized_indexes",
    }
    class_maps: ClassVar = {"float_to_observed_custom_module_class": "float_to_observed_mapping"}
    standalones: ClassVar = {
        "standalone_module_name": "standalone_module_names",
        "standalone_module_class": "standalone_module_classes",
    }

    non_traceable_module_names: list[str]
    non_traceable_module_classes: list[type]
    input_quantized_indexes: list[int]
    output_quantized_indexes: list[int]
    float_to_observed_mapping: dict[QuantType, dict[type, type]]
    standalone_module_names: dict[str, StandaloneModuleConfigEntry]
    standalone_module_classes: dict[type, StandaloneModuleConfigEntry]

    def set_non_traceable_module_names(self, module_names: Iterable[str]) -> Self:
        """Modules to call as they are, in float, without looking inside."""
        return self._set_list("non_traceable_module_names", module_names)

    def set_non_traceable_module_classes(self, module_classes: Iterable[type]) -> Self:
        return self._set_list("non_traceable_module_classes", module_classes)

    def set_input_quantized_indexes(self, indexes: Iterable[int]) -> Self:
        return self._set_list("input_quantized_indexes", indexes)

    def set_output_quantized_indexes(self, indexes: Iterable[int]) -> Self:
        return self._set_list("output_quantized_indexes", indexes)

    def set_float_to_observed_mapping(
        self, float_class: type, observed_class: type, quant_type: QuantType = QuantType.STATIC
    ) -> Self:
        """Replace each such module by `observed_class.from_float(module)`."""
        return self._map_class("float_to_observed_mapping", float_class, observed_class, quant_type)

    def set_standalone_module_name(
        self,
        module_name: str,
        qconfig_mapping: Any,
        example_inputs: Any,
        prepare_custom_config: Any,
        backend_config: Any,
    ) -> Self:
        """Quantize a submodule by a mapping of its own, whose names start at that submodule."""
        entry = (qconfig_mapping, example_inputs, prepare_custom_config, backend_config)
        self.standalone_module_names[module_name] = StandaloneModuleConfigEntry(*entry)
        return self

    def set_standalone_module_class(
        self,
        module_class: type,
        qconfig_mapping: Any,
        example_inputs: Any,
        prepare_custom_config: Any,
        backend_config: Any,
    ) -> Self:
        entry = (qconfig_mapping, example_inputs, prepare_custom_config, backend_config)
        self.standalone_module_classes[module_class] = StandaloneModuleConfigEntry(*entry)
        return self
