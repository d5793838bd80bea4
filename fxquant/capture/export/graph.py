"""From an exported program to the graph that symbolic tracing would give: torch's layers are calls again."""

import inspect
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from fxquant.capture.boundary import returned_leaves
from fxquant.capture.conditions import require
from fxquant.capture.flat import FlatGraph
from fxquant.capture.layers import is_layer
from fxquant.core.errors import CaptureError
from fxquant.core.torch_private import exporting
from fxquant.graph.edits import attribute, bypass, named_paths

_PREFIX = "model"
_OPERATORS = {"div": "truediv", "rsub": "sub", "floor_divide": "floordiv", "remainder": "mod"}


def flat_graph(
    program: Any, model: nn.Module, output: Any, is_traced: Sequence[bool], reconfigured: set[str]
) -> FlatGraph:
    """`is_traced` tells, for each leaf of `output`, whether the program returns it."""
    copier = _Copier(model)
    values = {**program.state_dict, **program.constants}
    inputs: list[Any] = []
    for spec in program.graph_signature.input_specs:
        if spec.kind.name == "USER_INPUT":
            inputs.append(copier.graph.placeholder(spec.arg.name))
        else:
            inputs.append((spec.target, values[spec.target]))
    results = iter(copier.copy(program.graph_module, inputs))
    leaves = zip(returned_leaves(output), is_traced, strict=True)
    copier.graph.output([next(results) if traced else leaf for leaf, traced in leaves])
    copier.restore_layers(reconfigured)
    used = set(named_paths(copier.graph))
    attributes = {path: value for path, value in copier.attributes.items() if path in used}
    return FlatGraph(copier.graph, attributes, copier.scopes, output, copier.spellings)


class _Copier:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.first_paths = {module: path for path, module in model.named_modules()}
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        self.scopes: dict[Node, str] = {}
        self.spellings: dict[Node, tuple[Any, ...]] = {}
        self.module_calls: dict[Node, str] = {}

    def copy(self, source: GraphModule, inputs: Sequence[Any]) -> Any:
        """Copy `source`'s calls. An input is a node, or the path and value of a tensor."""
        new: dict[Node, Any] = dict(zip(source.graph.find_nodes(op="placeholder"), inputs, strict=True))

        def read(node: Node) -> Any:
            if node.op == "placeholder" and isinstance(new[node], tuple):
                new[node] = self._attribute(*new[node])
            return new[node]

        for node in source.graph.nodes:
            if node.op == "get_attr":
                new[node] = attribute(source, str(node.target))
            elif node.op == "call_function" and node.target is not exporting.ASSERT_METADATA:
                new[node] = self._call(node, *map_arg((node.args, node.kwargs), read))
        return map_arg(source.graph.output_node().args[0], read)

    def _attribute(self, target: str, value: Any) -> Node:
        path = target.removeprefix(f"{_PREFIX}.")
        try:
            own = attribute(self.model, path)
        except AttributeError:
            own = None
        self.attributes[path] = own if isinstance(own, torch.Tensor) and own.shape == value.shape else value
        return self.graph.create_node("get_attr", path)

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        target = node.target
        if exporting.is_higher_order(target):
            return self._inline(target.__name__, args)  # type: ignore[union-attr]
        if target is operator.getitem and isinstance(args[0], tuple | list):
            return args[0][args[1]]
        if target is exporting.ASSERT_SCALAR:
            target = require
        if _is_idle_cast(node):
            return args[0]
        if (axis := _squeezed_axis(node)) is not None:
            target, args = torch.ops.aten.select.int, (args[0], axis, 0)
        call = self.graph.create_node("call_function", target, args, kwargs, node.name)
        call.meta["is_tensor"] = isinstance(node.meta.get("val"), torch.Tensor)
        for key, path in reversed(exporting.called_modules(node)):
            if (module := self._module_at(path)) is not None:
                self.scopes[call], self.module_calls[call] = self.first_paths[module], key
                break
        if spellings := _spellings(node):
            self.spellings[call] = spellings
        return call

    def _inline(self, name: str, args: Sequence[Any]) -> Any:
        if name == "wrap_with_set_grad_enabled":
            return self.copy(args[1], args[2:])
        if name == "wrap_with_autocast" and (not args[2] or args[0] != "cpu"):
            return self.copy(args[4], args[5:])
        what = "torch.autocast" if name == "wrap_with_autocast" else f"the control-flow operator {name}"
        raise CaptureError(f"it uses {what}, which has no place in a plain float32 graph")

    def _module_at(self, path: str) -> nn.Module | None:
        try:
            module = self.model.get_submodule(path.removeprefix(_PREFIX).removeprefix("."))
        except AttributeError:  # a module that was made inside forward
            return None
        return module if module in self.first_paths else None

    def restore_layers(self, but: set[str]) -> None:
        calls = [node for node in self.graph.nodes if node in self.module_calls]
        for _, group in itertools.groupby(calls, self.module_calls.get):
            nodes = list(group)
            path = self.scopes[nodes[0]]
            if path and path not in but and is_layer(module := self.model.get_submodule(path)):
                self._restore_layer(path, module, nodes)
        for node in self.graph.nodes:
            node.meta.pop("is_tensor", None)

    def _restore_layer(self, path: str, module: nn.Module, nodes: list[Node]) -> None:
        """Only if the nodes plainly are `module(x)`. Otherwise they stay, and compute the same."""
        inside = [node for node in nodes if node.meta["is_tensor"]]
        own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        read = dict.fromkeys(source for node in inside for source in node.all_input_nodes)
        weights = [n for n in read if n.op == "get_attr" and id(self.attributes[str(n.target)]) in own]
        sources = [n for n in read if n not in inside and n not in weights and n.meta.get("is_tensor", True)]
        if len(sources) != 1 or not _takes_one_input(module):
            return
        if any(node.target is operator.getitem for node in nodes):
            return
        if any(user not in inside for node in inside[:-1] for user in node.users):
            return
        with self.graph.inserting_before(inside[-1]):
            size = _output_size(module, sources[0], inside[-1])
            call = self.graph.create_node("call_module", path, (sources[0],), size)
        self.attributes[path], self.scopes[call] = module, path
        bypass(inside[-1], call)
        for node in (*reversed(inside[:-1]), *weights):
            if not node.users:
                self.graph.erase_node(node)


def _is_idle_cast(node: Node) -> bool:
    """The inputs' dtypes are checked, so a cast that does nothing on the example never does anything."""
    parts = exporting.overload_parts(node.target)
    if parts is None or parts[0] not in ("to", "type_as") or True in (*node.args[1:], *node.kwargs.values()):
        return False
    before, after = node.args[0].meta["val"], node.meta["val"]  # type: ignore[union-attr]
    return (before.dtype, before.device) == (after.dtype, after.device) and "memory_format" not in node.kwargs


def _squeezed_axis(node: Node) -> int | None:
    """The axis that a squeeze is certain to remove, which makes it a select."""
    if node.target is not torch.ops.aten.squeeze.dim:
        return None
    source: Any = node.args[0]
    return node.args[1] if node.meta["val"].dim() < source.meta["val"].dim() else None  # type: ignore[return-value]


def _takes_one_input(module: nn.Module) -> bool:
    return list(inspect.signature(module.forward).parameters)[1:] in ([], ["output_size"])


def _output_size(module: Any, x: Node, exported: Any) -> dict[str, Any]:
    """For a transposed conv, the `output_size` argument that led to the exported call's output padding."""
    if not getattr(module, "transposed", False):
        return {}
    extra = exported.args[5] if len(exported.args) > 5 else [0] * (module.weight.dim() - 2)
    if tuple(extra) == module.output_padding:
        return {}
    tracer, sizes = GraphAppendingTracer(x.graph), []
    geometry = zip(module.kernel_size, module.stride, module.padding, module.dilation, extra, strict=True)
    for axis, (kernel, stride, padding, dilation, more) in enumerate(geometry, start=-len(extra)):
        length: Any = Proxy(x, tracer).size(axis)
        least = (length - 1) * stride + (dilation * (kernel - 1) + 1 - 2 * padding)
        sizes.append((least + (Proxy(more, tracer) if isinstance(more, Node) else more)).node)
    return {"output_size": sizes}


def _spellings(node: Node) -> tuple[Any, ...]:
    """What a config rule may call this operator, the likeliest written form first."""
    parts = exporting.overload_parts(node.target)
    if parts is None:
        return ()
    kind, written = exporting.written_as(node)
    name = parts[0].strip("_")
    if written == "__getitem__":
        return (operator.getitem, node.target.overloadpacket)  # type: ignore[union-attr]
    if written == "interpolate":
        name = written
    functions = [getattr(namespace, name, None) for namespace in (torch, F)]
    symbol = getattr(operator, _OPERATORS.get(name, name), None) if name not in ("index", "abs") else None
    if kind == "builtin_function_or_method":
        found = functions
    elif kind == "function" and not written.startswith("__") and written == name:
        found = functions[::-1]
    else:
        found = [symbol, written if written.rstrip("_") == name else None]
        found = found if any(found) else [*functions[::-1], name]
    if name == "addmm":
        found.append(F.linear)
    return (*dict.fromkeys(filter(None, found)), node.target.overloadpacket)  # type: ignore[union-attr]
