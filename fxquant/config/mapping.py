"""Rules that say which QConfig applies where in a model."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from torch import nn

from fxquant.config import json_form
from fxquant.config.qconfig import Mode, QConfig, as_qconfig, get_default_qconfig
from fxquant.config.spelling import check_keys
from fxquant.core.errors import ConfigError
from fxquant.observers.kinds import is_a

ObjectType = Callable[..., Any] | str

RULE_FIELDS = {
    "object_type": ("object_type",),
    "module_name_regex": ("module_name_regex",),
    "module_name": ("module_name",),
    "module_name_object_type_order": ("module_name", "object_type", "index"),
}
"""The kinds of rule, weakest first, and what each matches on. Each has a `set_<kind>` method."""


class QConfigMapping:
    """Rules from weakest to strongest: global, object type, regex, name, and order of call.

    None in place of a QConfig keeps the layer in float. Every setter returns the mapping.
    """

    def __init__(self) -> None:
        self.global_qconfig: QConfig | None = None
        self.object_type_qconfigs: dict[ObjectType, QConfig | None] = {}
        self.module_name_regex_qconfigs: dict[str, QConfig | None] = {}
        self.module_name_qconfigs: dict[str, QConfig | None] = {}
        self.module_name_object_type_order_qconfigs: dict[tuple[str, ObjectType, int], QConfig | None] = {}
        self.unmatched_allowed = False

    def set_global(self, global_qconfig: QConfig | None) -> Self:
        self.global_qconfig = as_qconfig(global_qconfig)
        return self

    def set_object_type(self, object_type: ObjectType, qconfig: QConfig | None) -> Self:
        """For a module class (not its subclasses), a function, or a tensor method's name."""
        self.object_type_qconfigs[_checked_type(object_type)] = as_qconfig(qconfig)
        return self

    def set_module_name_regex(self, module_name_regex: str, qconfig: QConfig | None) -> Self:
        """For the modules whose path starts with a match. The first regex that was set wins."""
        try:
            re.compile(module_name_regex)
        except (re.error, TypeError, RecursionError, OverflowError) as error:
            raise ConfigError(f"{module_name_regex!r} is not a regular expression: {error}.") from None
        self.module_name_regex_qconfigs[module_name_regex] = as_qconfig(qconfig)
        return self

    def set_module_name(self, module_name: str, qconfig: QConfig | None) -> Self:
        """For a module and all inside it, or for one call by the name that `summary` shows."""
        self.module_name_qconfigs[_checked_name(module_name)] = as_qconfig(qconfig)
        return self

    def set_module_name_object_type_order(
        self, module_name: str, object_type: ObjectType, index: int, qconfig: QConfig | None
    ) -> Self:
        """For the call of `object_type` number `index`, from zero, in the module's own forward."""
        if not isinstance(index, int) or isinstance(index, bool):
            raise ConfigError(f"The index of a call is a whole number, not {index!r}.")
        key = (_checked_name(module_name), _checked_type(object_type), index)
        self.module_name_object_type_order_qconfigs[key] = as_qconfig(qconfig)
        return self

    def allow_unmatched(self, allowed: bool = True) -> Self:
        """Let name, regex and order rules match nothing, as when one mapping serves several models."""
        self.unmatched_allowed = allowed
        return self

    def to_dict(self) -> dict[str, Any]:
        """torch.ao's dict form: "" holds the global QConfig, and each kind of rule a list of tuples."""
        result: dict[str, Any] = {"": self.global_qconfig}
        for kind, fields in RULE_FIELDS.items():
            rules = getattr(self, f"{kind}_qconfigs").items()
            result[kind] = [(*key, qconfig) if len(fields) > 1 else (key, qconfig) for key, qconfig in rules]
        if self.unmatched_allowed:
            result["allow_unmatched"] = True
        return result

    @classmethod
    def from_dict(cls, qconfig_dict: Mapping[str, Any]) -> Self:
        check_keys(qconfig_dict, ["", *RULE_FIELDS, "allow_unmatched"], "a qconfig dict (global is '')")
        mapping = cls().set_global(qconfig_dict.get(""))
        for kind, fields in RULE_FIELDS.items():
            rules = qconfig_dict.get(kind) or ()
            for rule in rules if isinstance(rules, Iterable) else [rules]:
                if not isinstance(rule, tuple | list) or len(rule) != len(fields) + 1:
                    raise ConfigError(
                        f"{kind!r} takes a list of ({', '.join(fields)}, qconfig), not {rule!r}."
                    )
                getattr(mapping, f"set_{kind}")(*rule)
        return mapping.allow_unmatched(bool(qconfig_dict.get("allow_unmatched")))

    def to_json(self) -> str:
        """The mapping as text that `from_json` reads back."""
        return json_form.write(self.to_dict(), RULE_FIELDS)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read the form that docs/configuration.md describes. It imports nothing and evaluates nothing."""
        return cls.from_dict(json_form.read(text, RULE_FIELDS))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QConfigMapping) or vars(self) != vars(other):
            return False
        # Only among regexes does the order matter.
        return list(self.module_name_regex_qconfigs) == list(other.module_name_regex_qconfigs)

    def __repr__(self) -> str:
        rules = self.to_dict()
        calls = [f".set_global({self.global_qconfig!r})"]
        calls += [f".set_{kind}{rule!r}" for kind in RULE_FIELDS for rule in rules[kind]]
        calls += [".allow_unmatched()"] * self.unmatched_allowed
        return "\n    ".join(["QConfigMapping()", *calls])


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise ConfigError(f"A module's name is its path, such as 'layer1.0', not a {type(name).__name__}.")
    return name


def _checked_type(object_type: Any) -> ObjectType:
    if isinstance(object_type, nn.Module) or not (callable(object_type) or isinstance(object_type, str)):
        raise ConfigError(
            f"An object type is a module class, a function or a method's name, not a "
            f"{type(object_type).__name__} instance. For one module, use set_module_name."
        )
    return object_type


def get_default_qconfig_mapping(
    backend: str = "x86",
    version: int = 0,
    *,
    mode: Mode = "auto",
    weight_bits: int = 8,
    group_size: int | None = None,
) -> QConfigMapping:
    """`get_default_qconfig`, with the same arguments, for every layer."""
    qconfig = get_default_qconfig(backend, version, mode=mode, weight_bits=weight_bits, group_size=group_size)
    return QConfigMapping().set_global(qconfig)


def as_mapping(value: Any) -> QConfigMapping:
    """A private copy of our mapping, torch.ao's, or the dict form of either. None is the default."""
    if value is None:
        return get_default_qconfig_mapping()
    if is_a(value, "QConfigMapping"):
        value = value.to_dict()
    if isinstance(value, Mapping):
        return QConfigMapping.from_dict(value)
    remedy = "QConfigMapping().set_global(qconfig)" if is_a(value, "QConfig") else "None for the defaults"
    raise ConfigError(
        f"qconfig_mapping must be a QConfigMapping, not a {type(value).__name__}. Use {remedy}."
    )
