"""A graph's records as JSON. fx pastes names into generated code as they are, so each is checked to be only a name."""

import keyword
import operator
import re
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxquant.capture.changes import store_parts
from fxquant.capture.structure import Assemble
from fxquant.core.typed_json import Unfit, at, expect, expect_all, require
from fxquant.graph.facts import Facts, TensorInfo, facts
from fxquant.graph.frozen import NodeRecord, Reference
from fxquant.io.saved.functions import check_arguments, find_function, function_name, is_method
from fxquant.io.saved.values import read_literal, write_literal
from fxquant.nn.region import Region

_KINDS = {
    "placeholder": "input",
    "get_attr": "attribute",
    "call_function": "function",
    "call_method": "method",
    "call_module": "module",
    "output": "output",
}
_OPS = {kind: op for op, kind in _KINDS.items()}
_NUMBERS = {"macs": int, "other_macs": int, "effect": bool, "kernel": bool}
_TEXTS = ("folded", "fused", "notes")


def write_node(node: NodeRecord) -> dict[str, Any]:
    target = node.target
    if node.op == "call_function" and (target := function_name(target)) is None:
        raise Unfit(f"it calls {_described(node.target)}, which is not on the allow-list")
    data = {"name": node.name, "kind": _KINDS[node.op], "target": target, "args": write_literal(node.args)}
    if node.kwargs:
        data["kwargs"] = {name: write_literal(value) for name, value in node.kwargs.items()}
    return data | {"facts": _write_facts(node.facts)}


def read_graph(items: list[Any], attributes: Mapping[str, Any]) -> Graph:
    graph = Graph()
    nodes: dict[str, Node] = {}
    for data in items:
        with at(f"node {_label(data)!r}"):
            record = _read_node(data, nodes, attributes)
            node = record.add_to(graph, nodes)
            require(node.name == record.name, "its name is taken")
    outputs = graph.find_nodes(op="output")
    require(len(outputs) == 1 and outputs[0] is node, "its graph does not end in one output")
    for node in nodes.values():
        require(all(name in nodes for name in facts(node).fused), f"{node.name} is fused with a missing node")
        _check_uses(node, attributes)
    return graph


def _check_uses(node: Node, attributes: Mapping[str, Any]) -> None:
    def module_of(node: Node) -> Any:
        return attributes[str(node.target)] if node.op == "call_module" else None

    if isinstance(module := module_of(node), Assemble):
        # Any op on an instance of an output class would run that class's code.
        is_returned = all(
            user.op == "output" or isinstance(module_of(user), Assemble) or _only_stores(user, node)
            for user in node.users
        )
        require(is_returned, f"the output {node.name} is used as an operand")
    if isinstance(module, Region):
        picks = [(node, index) for index in range(len(module.program.outputs))]
        is_picked = all(user.target is operator.getitem and user.args in picks for user in node.users)
        fits = len(node.args) == len(module.program.inputs) and not node.kwargs and is_picked
        require(fits, f"the call of {node.name} does not fit its inputs and outputs")


def _only_stores(user: Node, value: Node) -> bool:
    """Whether `user` just puts `value` in a container of the caller's."""
    others: list[Node] = []
    map_arg((user.args[:2], user.args[3:], user.kwargs), others.append)
    return user.target is store_parts and value not in others


def _label(data: Any) -> Any:
    known = expect(dict, expect(dict, data).get("facts", {}))
    return known.get("name") or data.get("name")


def _read_node(data: Any, nodes: Container[str], attributes: Mapping[str, Any]) -> NodeRecord:
    name, op, target = _identifier(data["name"]), _OPS[data["kind"]], expect(str, data["target"])
    args = read_literal(expect(list, data["args"]), nodes)
    kwargs = {_identifier(k): read_literal(v, nodes) for k, v in expect(dict, data.get("kwargs", {})).items()}
    function = None
    match op:
        case "placeholder":
            _identifier(re.sub(r"^\*\*?", "", target))
            require(len(args) <= 1, "it has several defaults")
            read_literal(data["args"])  # a default cannot be another node
        case "get_attr" | "call_module":
            require(target in attributes, f"the model has no attribute {target!r}")
            # As a value, a module would offer its own methods to the method calls.
            require(isinstance(attributes[target], nn.Module) == (op == "call_module"), "it misuses a module")
        case "call_method":
            require(is_method(target), f"it calls the method {target!r}, which is not on the allow-list")
            require(args and isinstance(args[0], Reference), "it calls a method of a constant")
        case "call_function":
            function = find_function(target)
            require(function is not None, f"it calls {target!r}, which is not on the allow-list")
            check_arguments(function, args, kwargs)
        case "output":
            require(len(args) == 1, "it does not return one value")
    known = _read_facts(expect(dict, data.get("facts", {})))
    return NodeRecord(name, op, target if function is None else function, args, kwargs, known)


def _identifier(name: Any) -> str:
    is_name = expect(str, name).isidentifier() and not keyword.iskeyword(name)
    require(is_name and name not in ("self", "torch"), f"{name!r} cannot be used as a name")
    return name


def _described(function: Any) -> str:
    if hasattr(function, "overloadpacket") or not hasattr(function, "__name__"):
        return str(function)
    return f"{getattr(function, '__module__', None) or 'builtins'}.{function.__name__}"


def _write_facts(known: Facts) -> dict[str, Any]:
    data: dict[str, Any] = {"name": known.name} | {name: getattr(known, name) for name in _NUMBERS}
    data |= {name: list(getattr(known, name)) for name in _TEXTS}
    if (info := known.tensor) is not None:
        dtype = write_literal(info.dtype)
        data["tensor"] = {"shape": list(info.shape), "dtype": dtype, "channels_last": info.channels_last}
    return {name: value for name, value in data.items() if value}


def _read_facts(data: dict[str, Any]) -> Facts:
    """Only reports use these, so keys from a later fxquant are passed over."""
    fields: dict[str, Any] = {name: expect(kind, data.get(name, kind())) for name, kind in _NUMBERS.items()}
    fields |= {name: expect_all(str, data.get(name, [])) for name in _TEXTS}
    counts = fields["macs"], fields["other_macs"]
    require(min(counts) >= 0, "its count of multiply-adds is out of range")
    if (info := data.get("tensor")) is not None:
        shape, dtype = expect_all(int, info["shape"]), expect(torch.dtype, read_literal(info["dtype"]))
        fields["tensor"] = TensorInfo(shape, dtype, expect(bool, info["channels_last"]))
    return Facts(name=expect(str, data.get("name", "")), **fields)
