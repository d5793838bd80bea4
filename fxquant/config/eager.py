"""The configs of torch.ao's eager calls, as mappings."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from fxquant.config import presets
from fxquant.config.mapping import QConfigMapping, as_mapping
from fxquant.config.qconfig import as_qconfig, get_default_qconfig
from fxquant.config.scheme import scheme_of
from fxquant.core.errors import ConfigError, warn
from fxquant.observers.kinds import is_a

_RECURRENT = (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)


def refuse_class_tables(**arguments: Any) -> None:
    """These tell torch.ao which modules to swap for which. Its own tables, which list its classes, are let pass."""
    for name, table in arguments.items():
        if table and not all(map(_is_torchs, table.values() if isinstance(table, Mapping) else [None])):
            hint = " A QConfigMapping goes to qconfig_mapping=." if is_a(table, "QConfigMapping") else ""
            raise ConfigError(
                f"{name} says which modules to swap or observe, but fxquant swaps none: it quantizes each conv and "
                f"linear inside a module, whatever its class. Leave {name} out, and set qconfig = None on modules "
                f"that are to stay in float.{hint}"
            )


def _is_torchs(entry: Any) -> bool:
    if isinstance(entry, Mapping):
        return all(map(_is_torchs, entry.values()))
    return isinstance(entry, type) and entry.__module__.startswith("torch.ao.")


def mapping_for(
    model: nn.Module, qconfig_mapping: Any, allow_list: Collection[type] | None = None
) -> QConfigMapping:
    """`.qconfig` attributes are rules by name, which outrank the mapping's.

    As in torch.ao, if there are any and no mapping, a module that inherits none stays in float.
    """
    own = {path: part.qconfig for path, part in model.named_modules() if hasattr(part, "qconfig")}
    stubs = {path: own.pop(path) for path, part in model.named_modules() if path in own and _is_stub(part)}
    is_chosen = any(qconfig is not None for qconfig in own.values()) or "" in own
    mapping = QConfigMapping() if qconfig_mapping is None and is_chosen else as_mapping(qconfig_mapping)
    for path, qconfig in own.items():
        mapping.set_module_name(path, qconfig) if path else mapping.set_global(qconfig)
    if odd := [
        path
        for path, qconfig in stubs.items()
        if qconfig is not None and all(qconfig is not q for q in own.values())
    ]:
        warn(
            f"The qconfig of {odd[0]} has no effect, as each layer rounds its own input. Set it on the layers."
        )
    for path, part in model.named_modules() if allow_list is not None else ():
        if path and type(part) not in (allow_list or ()) and list(part.parameters(recurse=False)):
            mapping.set_module_name(path, None)
    return mapping


def _is_stub(module: nn.Module) -> bool:
    return type(module).__name__ in ("QuantStub", "DeQuantStub")


def dynamic_mapping(model: nn.Module, spec: Any, dtype: torch.dtype) -> QConfigMapping:
    defaults = {
        torch.qint8: (get_default_qconfig(mode="dynamic"), (nn.Linear, *_RECURRENT)),
        torch.float16: (presets.float16_dynamic_qconfig, (nn.Linear, *_RECURRENT)),
        torch.quint8: (presets.float_qparams_weight_only_qconfig, (nn.Embedding, nn.EmbeddingBag)),
        torch.quint4x2: (presets.float_qparams_weight_only_qconfig_4bit, (nn.EmbeddingBag,)),
    }
    if dtype not in defaults:
        raise ConfigError(f"dtype={dtype} is none of {', '.join(map(str, defaults))}.")
    qconfig, kinds = defaults[dtype]
    if not isinstance(spec, Mapping):
        if isinstance(spec, str) or not isinstance(spec, Collection | None):
            raise ConfigError(
                f"qconfig_spec is a {type(spec).__name__}. Pass a set or a dict, such as {{nn.Linear}}."
            )
        spec = dict.fromkeys(kinds if spec is None else spec, qconfig)
    mapping = QConfigMapping()
    for key, given in spec.items():
        scheme = scheme_of(as_qconfig(given))
        if scheme is not None and scheme.mode in ("auto", "static"):
            raise ConfigError(
                f"The QConfig for {key!r} needs calibration. Use prepare and convert, or a dynamic one."
            )
        given = None if scheme is None else given
        if isinstance(key, str):
            mapping.set_module_name(key, given) if key else mapping.set_global(given)
            continue
        mapping.set_object_type(key, given)
        # In torch.ao a container's class stands for all that is in it, and a name outranks a class.
        for path, part in model.named_modules():
            if type(part) is key and any(part.children()) and not any(_is_under(path, name) for name in spec):
                mapping.set_module_name(path, given) if path else mapping.set_global(given)
    for path, part in model.named_modules():
        if hasattr(part, "qconfig") and part.qconfig is None and path:
            mapping.set_module_name(path, None)
    return mapping


def _is_under(path: str, name: Any) -> bool:
    return isinstance(name, str) and f"{path}.".startswith(f"{name}.")
