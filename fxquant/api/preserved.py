"""Gives a graph the attributes and methods that a custom config asks to keep."""

import copy
import functools
import inspect
import types
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from fxquant.api.stand_in import AbsentWeight, Methods
from fxquant.capture.copies import copy_model, settle_weights, unwrapped
from fxquant.core.torch_private.modules import buffer_table, hook_tables, own_state, parameter_table
from fxquant.graph.edits import attribute, safe_name
from fxquant.graph.meta import CAPTURED_PATHS, PRESERVED, TRAINS
from fxquant.graph.model import METHODS, Model
from fxquant.graph.registry import calls_of
from fxquant.ops.layer import LayerOp

_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)
_LARGEST_KEPT, _DEEPEST = 1024, 8
_SETTINGS = (bool, int, float, str, type(None))


def preserve(model: Model, source: nn.Module, names: Sequence[str]) -> Model:
    source, captured = unwrapped(source), set(CAPTURED_PATHS.pop(model) or ())
    names = list(dict.fromkeys((*names, *_plain_attributes(source, model))))
    PRESERVED.set(model, tuple(names))
    # A module that the graph uses is there already.
    values = {name: getattr(source, name) for name in names if not hasattr(model, name)}
    methods = []
    if any(isinstance(value, _CALLABLES) for value in values.values()):
        stand_in = copy_model(source)
        # A copy has callables of its own only where they mention the model.
        methods = [n for n, v in values.items() if isinstance(v, _CALLABLES) and getattr(stand_in, n) != v]
    for name in values.keys() - methods:
        setattr(model, name, copy.deepcopy(values[name]))
    if methods:
        plain = [name for name in values if name not in methods and not hasattr(type(source), name)]
        METHODS.set(model, _methods(model, stand_in, methods, plain, captured))
        model.recompile()
    return model


def _plain_attributes(source: nn.Module, model: Model) -> list[str]:
    """Such as class names or a stride: what callers read off a model, and any file can hold."""

    def is_plain(value: object, depth: int = 0) -> bool:
        if type(value) in (tuple, list, dict):
            parts: Any = [*value, *value.values()] if isinstance(value, dict) else value
            return depth < _DEEPEST and all(is_plain(part, depth + 1) for part in parts)
        is_small = type(value) is torch.Tensor and value.numel() <= _LARGEST_KEPT and value.is_leaf
        return type(value) in _SETTINGS or (depth == 0 and is_small and value.layout == torch.strided)  # type: ignore[attr-defined]

    public = (
        (name, value) for name, value in own_state(source) if name[:1] != "_" and name == safe_name(name)
    )
    return [
        name for name, value in public if name != "qconfig" and not hasattr(model, name) and is_plain(value)
    ]


def _methods(
    model: Model, stand_in: nn.Module, names: list[str], plain: list[str], captured: set[str]
) -> Methods:
    """`captured` are the graph's paths for what `forward` uses."""
    settle_weights(stand_in)
    for hooks in hook_tables(stand_in):
        hooks.clear()  # the graph holds what they do
    # Folding and padding change a layer, so the graph's own is no longer the one that a method means.
    layers = {call.node.target for call in calls_of(model.graph, LayerOp)}
    present = {node.target for node in model.graph.nodes if node.op in ("call_module", "get_attr")} - layers
    links, fixed, trains = dict(zip(plain, plain, strict=True)), [], bool(TRAINS.get(model))
    inside: dict[
        str, bool
    ] = {}  # for each module that lies in one that forward calls: whether that is linked
    for path, module in stand_in.named_modules():
        if (parent := path.rpartition(".")[0]) in inside:
            inside[path] = inside[parent]
        elif _in_graph(path) in captured:
            inside[path] = _in_graph(path) in present
            links.update({path: _in_graph(path)} if inside[path] else {})
        read = _names_read_by(module)
        for name, value in list(own_state(module)):
            own = f"{path}.{name}".lstrip(".")
            is_used, is_linked = path in inside or _in_graph(own) in captured, inside.get(path, False)
            if path not in inside and is_used and _in_graph(own) in present:
                links[own], is_linked = _in_graph(own), True
            is_weight = isinstance(value, nn.Parameter) and is_used and (trains or value.dim() > 1)
            is_statistic = trains and path in inside and buffer_table(module).get(name) is not None
            if is_weight or is_statistic:
                table = parameter_table(module) if is_weight else buffer_table(module)
                table[name] = AbsentWeight.of(own, value.shape, value.dtype, value.device)
            elif not is_linked and (is_used if torch.is_tensor(value) else name in read):
                fixed += [own] if isinstance(value, (torch.Tensor, *_SETTINGS)) else []
    pairs = {own: (path, attribute(stand_in, own)) for own, path in links.items()}
    return Methods(stand_in, names, pairs, fixed)


def _in_graph(path: str) -> str:
    return ".".join(map(safe_name, path.split(".")))


def _names_read_by(module: nn.Module) -> Iterable[str]:
    """The names in the code of `forward`, and in that of the class's methods among them."""
    names = ["forward"]
    for name in names:
        function = inspect.unwrap(getattr(type(module), name, None))  # type: ignore[arg-type]
        if isinstance(function, types.FunctionType):
            names += [each for each in function.__code__.co_names if each not in names]
    return names
