"""A mapping's dict form as JSON, and back."""

import contextlib
import functools
import inspect
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fxquant.config import json_names, presets
from fxquant.config.qconfig import MODES, QConfig, default_arguments, get_default_qconfig
from fxquant.config.scheme import reuses_input, scheme_of
from fxquant.config.spelling import check_keys, nearest
from fxquant.core.errors import ConfigError
from fxquant.core.json_text import parse_json
from fxquant.observers import grids
from fxquant.observers.base import ObserverFactory
from fxquant.observers.kinds import is_a, stock_name

VERSION = 1

RuleFields = Mapping[str, Sequence[str]]

_DTYPES = (*grids.DTYPE_LIMITS, torch.float16, torch.float32)
_CONSTANTS = {"dtype": _DTYPES, "compute_dtype": _DTYPES, "qscheme": grids.PER_TENSOR + grids.PER_CHANNEL}
_FLAGS = ("reduce_range", "is_dynamic")


def write(rules: Mapping[str, Any], kinds: RuleFields) -> str:
    """One rule to a line, so that files diff well."""
    lines = [f'"version": {VERSION}', f'"global": {json.dumps(_encode_qconfig(rules[""]))}']
    for kind, fields in kinds.items():
        rows = []
        for *keys, qconfig in rules[kind]:
            pairs = zip(fields, keys, strict=True)
            names = [
                json_names.object_type_name(key) if field == "object_type" else key for field, key in pairs
            ]
            if any(not isinstance(name, str | int) for name in names):
                raise ConfigError(
                    f"The rule for {keys!r} cannot be written as JSON. Give regexes as strings."
                )
            rows.append(f"\n    {json.dumps([*names, _encode_qconfig(qconfig)])}")
        if rows:
            lines.append(f'"{kind}": [{",".join(rows)}\n  ]')
    if rules.get("allow_unmatched"):
        lines.append('"allow_unmatched": true')
    return "{\n  " + ",\n  ".join(lines) + "\n}\n"


def _encode_qconfig(qconfig: QConfig | None) -> Any:
    if qconfig is None:
        return None
    if qconfig.default_mode is not None:
        arguments = default_arguments(qconfig)
        return arguments if len(arguments) > 1 else qconfig.default_mode
    return {role: _encode_factory(factory) for role, factory in zip(qconfig._fields, qconfig, strict=True)}


def _encode_factory(factory: Any) -> Any:
    if factory is None:
        return None
    kind, arguments = _taken_apart(factory)
    name = json_names.observer_name(kind)
    json_names.observer_named(name)  # write only what can be read
    encoded = {key: _encode_argument(key, value) for key, value in arguments.items()}
    return {"class": name, **encoded} if encoded else name


def _taken_apart(factory: Any) -> tuple[Any, dict[str, Any]]:
    if getattr(factory, "callable_arguments", None) or getattr(factory, "callable_args", None):
        raise ConfigError(f"{factory!r} computes its arguments, which JSON cannot hold. Use with_args.")
    if isinstance(factory, ObserverFactory):
        inner, arguments = factory.observer_class, factory.arguments
    elif isinstance(factory, functools.partial) and not factory.args:
        inner, arguments = factory.func, factory.keywords
    elif is_a(factory, "_PartialWrapper"):  # what torch.ao's with_args returns
        inner, arguments = factory.p, {}
    else:
        return factory, {}
    kind, earlier = _taken_apart(inner)
    return kind, {**earlier, **arguments}


def _encode_argument(key: str, value: Any) -> Any:
    if key == "observer":
        return _encode_factory(value)
    if key in _CONSTANTS and value in _CONSTANTS[key]:
        return str(value)
    if not _is_plain(value):
        raise ConfigError(
            f"The observer argument {key}={value!r} cannot be written as JSON. Use a number or text."
        )
    return value


def _is_plain(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)


def read(text: str | bytes, kinds: RuleFields) -> dict[str, Any]:
    if isinstance(text, str | bytes) and not text.strip():
        raise ConfigError("The config is empty. The JSON for the defaults is {}.")
    try:
        document = parse_json(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"The config is not valid JSON: {error}. JSON has double quotes and null, and no comments or "
            "trailing commas."
        ) from None
    if not isinstance(document, dict):
        raise ConfigError(
            'A config is a JSON object, such as {"global": "auto", "module_name": {"fc": null}}.'
        )
    if (version := document.get("version", VERSION)) != VERSION:
        remedy = "Upgrade fxquant" if isinstance(version, int) else "A version is a number, without quotes"
        raise ConfigError(f"The config has version {version!r}, and this fxquant reads {VERSION}. {remedy}.")
    check_keys(document, ["version", "global", "", *kinds, "allow_unmatched"], "the config")
    if "" in document and "global" in document:
        raise ConfigError('The config has both "" and "global", which mean the same. Keep one.')
    allows = _flag("allow_unmatched", document.get("allow_unmatched", False))
    rules: dict[str, Any] = {"allow_unmatched": allows}
    with _at("global"):
        rules[""] = _decode_qconfig(document.get("global", document.get("", "auto")))
    for kind, fields in kinds.items():
        rows = document.get(kind, [])
        rows = [list(row) for row in rows.items()] if isinstance(rows, dict) else rows
        with _at(kind):
            rules[kind] = [_decode_rule(row, fields) for row in (rows if isinstance(rows, list) else [rows])]
    return rules


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None


def _decode_rule(row: Any, fields: Sequence[str]) -> tuple[Any, ...]:
    if not isinstance(row, list) or len(row) != len(fields) + 1:
        raise ConfigError(f"each rule is [{', '.join(fields)}, qconfig], which {json.dumps(row)} is not.")
    pairs = zip(fields, row, strict=False)
    keys = [json_names.object_type_named(key) if field == "object_type" else key for field, key in pairs]
    with _at(repr(row[0])):
        return *keys, _decode_qconfig(row[-1])


def _decode_qconfig(value: Any) -> QConfig | None:
    if value is None:
        return None
    if isinstance(value, str):
        known = {name: preset for name, preset in vars(presets).items() if isinstance(preset, QConfig)}
        known.update({mode: get_default_qconfig(mode=mode) for mode in MODES})
        if value not in known:
            raise ConfigError(
                f"{value!r} is no mode or preset. {nearest(value, known)} For float, write null."
            )
        return known[value]
    if not isinstance(value, dict):
        raise ConfigError(
            f'a qconfig is null, a mode such as "static", or an object, not {json.dumps(value)}.'
        )
    check_keys(value, ["mode", "backend", "weight_bits", "group_size", "activation", "weight"], "a qconfig")
    if value.keys().isdisjoint(QConfig._fields):
        qconfig = get_default_qconfig(**value)
    elif value.keys() == set(QConfig._fields):
        qconfig = QConfig(_decode_factory(value["activation"]), _decode_factory(value["weight"]))
    else:
        raise ConfigError('a qconfig has either "activation" and "weight", or a "mode" and its options.')
    if not reuses_input(qconfig):
        scheme_of(qconfig)  # so that a bad argument is reported with its place in the file
    return qconfig


def _decode_factory(value: Any) -> Any:
    if not isinstance(value, dict):
        return None if value is None else json_names.observer_named(value)
    if "class" not in value:
        raise ConfigError(f'an observer needs a "class". {nearest("class", value)}')
    kind, preset = _taken_apart(json_names.observer_named(value["class"]))
    arguments = {key: _decode_argument(key, item) for key, item in value.items() if key != "class"}
    parameters = inspect.signature(kind).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_keys(arguments, parameters, f"the arguments of {kind.__name__}")
    if stock_name(kind):
        for key, item in arguments.items():
            if isinstance(item, str | bool) and key not in (*_FLAGS, "custom_op_name"):
                raise ConfigError(f"{key} must be a number, not {json.dumps(item)}.")
    return ObserverFactory(kind, preset | arguments)


def _decode_argument(key: str, value: Any) -> Any:
    if key == "observer":
        return _decode_factory(value)
    if key in _FLAGS:
        return _flag(key, value)
    if not _is_plain(value):
        raise ConfigError(f"{key} must be a finite number or text, not {json.dumps(value)}.")
    if key in _CONSTANTS and value is not None:
        known = {str(constant): constant for constant in _CONSTANTS[key]}
        if (name := "torch." + str(value).removeprefix("torch.")) not in known:
            raise ConfigError(f"{value!r} is not a {key}. {nearest(name, known)}")
        return known[name]
    return value


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{key} must be true or false, without quotes, not {json.dumps(value)}.")
    return value
