"""Makes a graph safe to fuse and reorder, though the model writes to tensors in place.

Most writes become out-of-place ops. The rest (through a view, to an input, to a buffer) stay, and are
fenced in: the tensors that share the written memory are marked as effects, and other nodes read copies.
A write that changes nothing, such as a mask that each call applies to a weight again, is dropped.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from fxquant.core.torch_private.exporting import overload_parts
from fxquant.core.torch_private.graphs import shallow_module_copy
from fxquant.graph.edits import PathChooser, bypass, module_of, set_attribute, target_of
from fxquant.graph.example import Behaviour
from fxquant.graph.facts import facts, inherit, record, tensor_of
from fxquant.nn.gradients import pause_gradients, resume_gradients

AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WITH_PURE_FORM = (
    *("add", "sub", "mul", "div", "neg", "abs", "exp", "sqrt", "pow", "masked_fill"),
    *("relu", "leaky_relu", "hardtanh", "elu", "clamp", "clip", "clamp_min", "clamp_max", "sigmoid", "tanh"),
    *("silu", "hardswish", "hardsigmoid", "relu6", "gelu", "mish", "dropout"),
)
_STRIDE_READERS = ("as_strided", "stride", "sym_stride", "storage_offset", "is_contiguous")


def augmented(target: Any, operation: str, operand: Any) -> Any:
    """Called by graphs: `target += operand` and its like. fx's own code for these would rebind an int."""
    return getattr(operator, f"__i{operation}__")(target, operand)


def isolate_writes(
    model: GraphModule, behaviours: Mapping[Node, Behaviour], will_train: bool = False
) -> None:
    position = {node: index for index, node in enumerate(model.graph.nodes)}
    paths = PathChooser.around(model.graph)
    sharing: dict[Node, list[Node]] = {}  # each node's list of the nodes so far that share its memory
    successor: dict[Node, Node] = {}  # for a written tensor, the node that gives its new value
    writers: list[Node] = []
    # A write under no_grad leaves its tensor's history alone, where a new tensor would have none.
    paused_at = -1

    def current(node: Node) -> Node:
        while node in successor:
            node = successor[node]
        return node

    for node in model.graph.nodes:
        behaviour = behaviours[node]
        written = [current(target) for target in behaviour.writes]
        sharing[node] = [node]
        if node.target in (pause_gradients, resume_gradients):
            paused_at = position[node] if node.target is pause_gradients else -1
        is_local = bool(written) and position[written[0]] > paused_at
        if behaviour.impure:
            record(node, effect=True)
        if node.target is augmented and tensor_of(node.args[0]) is None:
            _make_pure(node, paths)
        elif is_local and _only_reader(node, written, sharing, position) and _make_pure(node, paths):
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
    # What reads strides must see the float model's, as what writes must see its views.
    busy = [node for node in writers if will_train or not behaviours[node].is_idle]
    busy += [node.all_input_nodes[0] for node in sharing if _reads_strides(node)]
    mutable = _mutable(busy, writers, sharing)
    for writer in reversed(writers):
        if writer not in mutable:
            bypass(writer, current(behaviours[writer].writes[0]))
    for node in _users_of_written_weights(model, mutable):
        record(node, effect=True)
    _fence(model, mutable, behaviours)


def _mutable(busy: list[Node], writers: list[Node], sharing: Mapping[Node, list[Node]]) -> set[Node]:
    """What shares memory with `busy`, or with an idle write whose operands change from call to call."""
    mutable = {member for node in busy for member in sharing[node]}
    changing = set(mutable)
    for node in sharing:
        if not changing.isdisjoint(node.all_input_nodes):
            changing.add(node)
    woken = [writer for writer in writers if writer in changing and writer not in mutable]
    return _mutable(busy + woken, writers, sharing) if woken else mutable


def _reads_strides(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    return node.op in ("call_function", "call_method") and name in _STRIDE_READERS


def _users_of_written_weights(model: GraphModule, mutable: set[Node]) -> set[Node]:
    """The calls of modules whose own tensors the graph writes to. Their weights are no constants."""
    written = {id(target_of(node)) for node in mutable if node.op == "get_attr"}
    calls = {node: target_of(node) for node in model.graph.find_nodes(op="call_module")}
    return {node for node, m in calls.items() if written & set(map(id, (*m.parameters(), *m.buffers())))}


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
        pure = shallow_module_copy(module)  # type: ignore[arg-type]
        pure.inplace = False
        node.target = paths.choose(f"{node.target}_pure")
        set_attribute(node.graph.owning_module, node.target, pure)  # type: ignore[arg-type]
    elif node.target is augmented:
        target, operation, operand = node.args
        node.target, node.args = getattr(operator, f"__{operation}__"), (target, operand)
    elif node.kwargs.get("inplace") is True:
        node.update_kwarg("inplace", False)
    elif (parts := overload_parts(node.target)) is not None:
        pure = getattr(getattr(torch.ops.aten, parts[0][:-1], None), parts[1], None)
        if parts[0][:-1] not in _WITH_PURE_FORM or pure is None:
            return False
        node.target = pure
    elif module is None and name.endswith("_") and name[:-1] in _WITH_PURE_FORM:
        function = getattr(torch, name[:-1], None) or getattr(F, name[:-1])
        node.target = name[:-1] if node.op == "call_method" else function
    else:
        return False
    return True


def _fence(model: GraphModule, mutable: set[Node], behaviours: Mapping[Node, Behaviour]) -> None:
    for node in [node for node in model.graph.nodes if node in mutable]:
        is_fresh = not (behaviours[node].views or behaviours[node].writes)
        if node.op.startswith("call_") and tensor_of(node) and is_fresh:
            # The node that first made the tensor is an ordinary one; the writes go to a copy.
            users = list(node.users)
            mutable.remove(node)
            mutable.add(original := _copy_of(node, node.next, behaviours[node].order))
            for user in users:
                user.replace_input_with(node, original)
    for node in [node for node in model.graph.nodes if node in mutable]:
        record(node, effect=True)
        for user in [user for user in node.users if user not in mutable and user.op != "output"]:
            if tensor_of(node):
                user.replace_input_with(node, _copy_of(node, before=user))
            else:
                record(user, effect=True)


def _copy_of(node: Node, before: Node, order: tuple[int, ...] | None = None) -> Node:
    """With `order`, the copy's axes lie in memory in that order, however a kernel leaves `node`'s."""
    with node.graph.inserting_before(before):
        if order is None:
            copy = node.graph.call_function(torch.clone, (node,))
        else:
            turned = node.graph.call_function(torch.permute, (node, order))
            layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
            dense = node.graph.call_function(torch.clone, (turned,), layout)
            inverse = tuple(map(order.index, range(len(order))))
            copy = node.graph.call_function(torch.permute, (dense, inverse))
            record(turned, effect=True)
            record(dense, effect=True)
    inherit(copy, before, f"copy_of_{node.name}")
    record(copy, effect=True, tensor=tensor_of(node))
    return copy
