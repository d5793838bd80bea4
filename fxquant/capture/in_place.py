"""Makes a graph safe to fuse and reorder, though the model writes to tensors in place.

Most writes become out-of-place ops. The rest (through a view, to an input, to a buffer) stay, and are
fenced in: the tensors that share the written memory are marked as effects, and other nodes read copies.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from fxquant.core.torch_private.exporting import overload_parts
from fxquant.core.torch_private.graphs import shallow_module_copy
from fxquant.graph.edits import PathChooser, module_of, set_attribute
from fxquant.graph.example import Behaviour
from fxquant.graph.facts import facts, inherit, record, tensor_of

AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_PURE_TWINS = (
    *("add", "sub", "mul", "div", "neg", "abs", "exp", "sqrt", "pow", "masked_fill"),
    *("relu", "leaky_relu", "hardtanh", "elu", "clamp", "clip", "clamp_min", "clamp_max", "sigmoid", "tanh"),
    *("silu", "hardswish", "hardsigmoid", "relu6", "gelu", "mish", "dropout"),
)


def augmented(target: Any, operation: str, operand: Any) -> Any:
    """Called by graphs: `target += operand` and its like. fx's own code for these would rebind an int."""
    return getattr(operator, f"__i{operation}__")(target, operand)


def isolate_writes(model: GraphModule, behaviours: Mapping[Node, Behaviour]) -> None:
    position = {node: index for index, node in enumerate(model.graph.nodes)}
    paths = PathChooser.around(model.graph)
    sharing: dict[Node, list[Node]] = {}  # each node's list of the nodes so far that share its memory
    successor: dict[Node, Node] = {}  # for a written tensor, the node that gives its new value
    writers: list[Node] = []

    def current(node: Node) -> Node:
        while node in successor:
            node = successor[node]
        return node

    for node in model.graph.nodes:
        behaviour = behaviours[node]
        written = [current(target) for target in behaviour.writes]
        sharing[node] = [node]
        if behaviour.impure:
            record(node, effect=True)
        if node.target is augmented and tensor_of(node.args[0]) is None:
            _make_pure(node, paths)
        elif written and _only_reader(node, written, sharing, position) and _make_pure(node, paths):
            for user in [user for user in written[0].users if position[user] > position[node]]:
                user.replace_input_with(written[0], node)
            successor[written[0]] = node
        else:
            for source in (*written, *map(current, behaviour.views)):
                _join(sharing, node, source)
            if written:
                writers.append(node)
    attributes = model.graph.find_nodes(op="get_attr")
    first_use = {node.target: node for node in reversed(attributes)}
    for node in attributes:
        _join(sharing, node, first_use[node.target])
    _fence(model, {member for writer in writers for member in sharing[writer]}, behaviours)


def _join(sharing: dict[Node, list[Node]], first: Node, second: Node) -> None:
    small, large = sorted((sharing[first], sharing[second]), key=len)
    if small is not large:
        large += small
        sharing.update(dict.fromkeys(small, large))


def _only_reader(
    node: Node, written: list[Node], sharing: Mapping[Node, list[Node]], position: Mapping[Node, int]
) -> bool:
    """Whether the write can be seen only through the very tensor that it was made to."""
    target, *others = written
    if others or tensor_of(node) != tensor_of(target) or facts(node).effect:
        return False
    dtypes = {info.dtype for info in map(tensor_of, node.all_input_nodes) if info}
    return len(dtypes - {torch.bool}) <= 1 and not any(
        member.op in ("placeholder", "get_attr")
        or (member is not target and any(position[user] > position[node] for user in member.users))
        for member in sharing[target]
    )


def _make_pure(node: Node, paths: PathChooser) -> bool:
    """Respell a write as the op that returns a new tensor, if there is one."""
    module = module_of(node)
    name = getattr(node.target, "__name__", str(node.target))
    if getattr(module, "inplace", False):
        twin = shallow_module_copy(module)  # type: ignore[arg-type]
        twin.inplace = False
        node.target = paths.choose(f"{node.target}_pure")
        set_attribute(node.graph.owning_module, node.target, twin)  # type: ignore[arg-type]
    elif node.target is augmented:
        target, operation, operand = node.args
        node.target, node.args = getattr(operator, f"__{operation}__"), (target, operand)
    elif node.kwargs.get("inplace") is True:
        node.update_kwarg("inplace", False)
    elif (parts := overload_parts(node.target)) is not None:
        twin = getattr(getattr(torch.ops.aten, parts[0][:-1], None), parts[1], None)
        if parts[0][:-1] not in _PURE_TWINS or twin is None:
            return False
        node.target = twin
    elif module is None and name.endswith("_") and name[:-1] in _PURE_TWINS:
        function = getattr(torch, name[:-1], None) or getattr(F, name[:-1])
        node.target = name[:-1] if node.op == "call_method" else function
    else:
        return False
    return True


def _fence(model: GraphModule, mutable: set[Node], behaviours: Mapping[Node, Behaviour]) -> None:
    for node in [node for node in model.graph.nodes if node in mutable]:
        if (
            node.op.startswith("call_")
            and tensor_of(node)
            and not (behaviours[node].views or behaviours[node].writes)
        ):
            # The node that first made the tensor is an ordinary one; the writes go to a copy.
            users = list(node.users)
            mutable.remove(node)
            mutable.add(original := _copy_of(node, before=node.next))
            for user in users:
                user.replace_input_with(node, original)
    for node in [node for node in model.graph.nodes if node in mutable]:
        record(node, effect=True)
        for user in [user for user in node.users if user not in mutable and user.op != "output"]:
            if tensor_of(node):
                user.replace_input_with(node, _copy_of(node, before=user))
            else:
                record(user, effect=True)


def _copy_of(node: Node, before: Node) -> Node:
    with node.graph.inserting_before(before):
        copy = node.graph.call_function(torch.clone, (node,))
    inherit(copy, before, f"copy_of_{node.name}")
    record(copy, effect=True, tensor=tensor_of(node))
    return copy
