"""torch.nn modules as their public constructor arguments and their tensors."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxquant.core.typed_json import expect, require
from fxquant.graph.edits import attribute
from fxquant.io.saved import allowed
from fxquant.io.saved.functions import find_function, function_name
from fxquant.io.saved.values import TensorReader, TensorWriter, read_literal, write_literal
from fxquant.nn.same import SameConv1d, SameConv2d, SameConv3d

CLASSES: dict[str, type[nn.Module]] = {f"torch.nn.{name}": getattr(nn, name) for name in allowed.MODULES}
CLASSES |= {f"fxquant.nn.{cls.__name__}": cls for cls in (SameConv1d, SameConv2d, SameConv3d)}
NAMES = {cls: name for name, cls in CLASSES.items()}

_NOT_SETTINGS = {
    "device",
    "dtype",
    "init",
    "min_value",
    "max_value",
    "size_average",
    "reduce",
    "process_group",
}
_RECURRENT = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional")
_HIDDEN_SIGNATURES = {
    nn.RNN: (*_RECURRENT, "nonlinearity"),
    nn.GRU: _RECURRENT,
    nn.LSTM: (*_RECURRENT, "proj_size"),
}

# How to read the arguments that a module does not keep under their own names.
Getters = dict[str, Callable[[Any], Any]]
_TRANSFORMER_LAYER: Getters = {
    "d_model": lambda m: m.self_attn.embed_dim,
    "nhead": lambda m: m.self_attn.num_heads,
    "dim_feedforward": lambda m: m.linear1.out_features,
    "dropout": lambda m: m.dropout.p,
    "layer_norm_eps": lambda m: m.norm1.eps,
    "batch_first": lambda m: m.self_attn.batch_first,
    "bias": lambda m: m.linear1.bias is not None,
}
_GETTERS: dict[type, Getters] = {
    nn.MultiheadAttention: {
        "bias": lambda m: m.in_proj_bias is not None,
        "add_bias_kv": lambda m: m.bias_k is not None,
    },
    nn.TransformerEncoderLayer: _TRANSFORMER_LAYER,
    nn.TransformerDecoderLayer: _TRANSFORMER_LAYER,
    nn.TransformerEncoder: {"encoder_layer": lambda m: m.layers[0]},
    nn.TransformerDecoder: {"decoder_layer": lambda m: m.layers[0]},
    **{cls: {"padding": lambda m: m.padding_rule} for cls in (SameConv1d, SameConv2d, SameConv3d)},
}


class _Uninitialised(TorchFunctionMode):
    """Skips constructors' in-place fills. On the meta device they do nothing, but some take seconds to import."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_", "fill_", "zero_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def argument_names(cls: type[nn.Module]) -> tuple[str, ...]:
    parameters = inspect.signature(cls).parameters.values()
    named = (p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    settings = tuple(name for name in named if name not in _NOT_SETTINGS and not name.startswith("_"))
    return _HIDDEN_SIGNATURES.get(cls, settings)


def write_torch_module(module: nn.Module, path: str, tensors: TensorWriter) -> dict[str, Any]:
    data = _describe(module, path, tensors)
    with torch.device("meta"), _Uninitialised():
        rebuilt = _construct(data, len(data["tensors"]))
    for (name, part), replica in zip(module.named_modules(), rebuilt.modules(), strict=True):
        changed = _changed_settings(part, replica)
        require(
            not changed, f"its constructor cannot restore {name + '.' if name else ''}{', '.join(changed)}"
        )
    require(_shapes(rebuilt) == _shapes(module), "its tensors are not those that its constructor makes")
    return data


def read_torch_module(data: dict[str, Any], tensors: TensorReader) -> nn.Module:
    loaded = {name: tensors.read(item) for name, item in expect(dict, data["tensors"]).items()}
    # On the meta device, no size in the file allocates anything.
    with torch.device("meta"), _Uninitialised():
        module = _construct(data, len(loaded))
    shapes = {name: tensor.shape for name, tensor in loaded.items()}
    require(shapes == _shapes(module), "its tensors do not fit its settings")
    for path, tensor in loaded.items():
        parent, _, name = path.rpartition(".")
        setattr(attribute(module, parent) if parent else module, name, tensor)
    return module


def _describe(module: nn.Module, path: str, tensors: TensorWriter | None) -> dict[str, Any]:
    cls = type(module)
    require(cls in NAMES, f"it is a {cls.__module__}.{cls.__qualname__}, which is not on the allow-list")
    values = {name: _argument(module, name) for name in argument_names(cls)}
    parameters = inspect.signature(cls).parameters
    # Defaults are left out, so that an older torch can open the file though it lacks a newer argument.
    defaults = {name: p.default for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY}
    arguments = {
        k: _write_argument(v) for k, v in values.items() if k not in defaults or v is not defaults[k]
    }
    data: dict[str, Any] = {"module": NAMES[cls], "arguments": arguments}
    if tensors is not None:
        data["tensors"] = {name: tensors.write(t, f"{path}.{name}") for name, t in _tensors(module)}
    return data


def _argument(module: nn.Module, name: str) -> Any:
    if getter := _GETTERS.get(type(module), {}).get(name):
        return getter(module)
    value = getattr(module, name)
    return value is not None if name == "bias" and not isinstance(value, int) else value


def _write_argument(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return _describe(value, "", None)
    if callable(value) and (name := function_name(value)):
        return {"function": name}
    return write_literal(value)


def _construct(data: dict[str, Any], most_layers: int) -> nn.Module:
    """`most_layers` bounds the one argument that costs time and memory even on the meta device."""
    require(expect(str, data["module"]) in CLASSES, f"{data['module']!r} is not on the allow-list")
    cls, arguments = CLASSES[data["module"]], expect(dict, data["arguments"])
    if arguments.get("affine") is False and "bias" not in argument_names(cls):
        # Newer versions of torch give norms a `bias` argument, which means nothing without `affine`.
        arguments = {name: item for name, item in arguments.items() if name != "bias"}
    require(arguments.keys() <= set(argument_names(cls)), f"its class does not take {sorted(arguments)}")
    require(expect(int, arguments.get("num_layers", 0)) <= most_layers, "it has more layers than tensors")
    with warnings.catch_warnings(action="ignore"):  # the user saw them when the float model was built
        return cls(**{name: _read_argument(item) for name, item in arguments.items()})


def _read_argument(data: Any) -> Any:
    if isinstance(data, dict) and "module" in data:
        return _construct(data, most_layers=0)
    if isinstance(data, dict) and "function" in data:
        function = find_function(expect(str, data["function"]))
        require(function and data["function"].startswith("torch."), "it holds a function that is not allowed")
        return function
    return read_literal(data)


def _tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in _tensors(module)}


def _changed_settings(module: nn.Module, rebuilt: nn.Module) -> list[str]:
    if type(module) is not type(rebuilt) or "forward" in vars(module):
        return ["forward"]
    public = (name for name in vars(rebuilt) if not name.startswith("_"))
    ours, theirs = vars(module), vars(rebuilt)
    unset = _NOT_SETTINGS | {"training"}
    return [name for name in public if name not in unset and _plain(ours.get(name)) != _plain(theirs[name])]


def _plain(value: Any) -> Any:
    """Constructors turn lists into tuples."""
    return tuple(value) if isinstance(value, list) else value
