"""Computes once what is the same in every call, such as a mask or a table of position biases."""

import functools
import math
from typing import Any

import torch
from torch.fx import Node

from fxquant.graph import edits
from fxquant.graph.facts import facts, record, tensor_of
from fxquant.graph.model import Model
from fxquant.graph.registry import call_of
from fxquant.graph.state import FIXED
from fxquant.ops.indexing import Index
from fxquant.ops.views import Expand, View

_ALWAYS_STORED = 1 << 20
"""A result with more elements than this is stored only if it is no larger than what it is computed from."""


def fold_constants(model: Model) -> None:
    """Needs marked effects and recorded tensors. What is folded can no longer be trained."""
    stored: dict[Node, int] = {}  # for each constant, the number of stored elements that it comes from
    for node in model.graph.nodes:
        sources = node.all_input_nodes
        if node.op in ("placeholder", "output") or facts(node).effect or not set(sources) <= stored.keys():
            continue
        module = edits.module_of(node)
        own = _count(node) if node.op == "get_attr" else 0
        own += 0 if module is None else sum(parameter.numel() for parameter in module.parameters())
        if not any(map(_hands_over, node.users)):
            stored[node] = own + max((stored[source] for source in sources), default=0)
    paths = edits.PathChooser.around(model.graph)
    needed = [node for node in stored if node.op != "get_attr" and not node.users.keys() <= stored.keys()]
    for node, value in zip(needed, edits.constant_value(needed), strict=True):
        sources = node.all_input_nodes
        if isinstance(value, torch.Tensor) and _count(node) <= max(stored[node], _ALWAYS_STORED):
            edits.set_attribute(model, path := paths.choose(f"constants.{node.name}"), value.detach().clone())
            record(node, origin=None, macs=0, other_macs=0)
            edits.respell(node, "get_attr", path)
        elif type(value) in (int, float, bool):
            for user in list(node.users):
                inline = functools.partial(_replacing, node, value)
                user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), inline)
            if _reads_values(node):
                # The number is now part of the code. This copy lets load_state_dict see that it differs.
                path = paths.choose(f"{FIXED}.{node.name}")
                edits.set_attribute(model, path, torch.tensor(value, dtype=torch.float64))
                record(node, effect=True)
                edits.respell(node, "get_attr", path)
            else:
                model.graph.erase_node(node)
        edits.remove_if_unused(*(source for source in sources if source not in needed))


def _reads_values(number: Node) -> bool:
    found = [number]
    for node in found:
        if node.target in ("item", "tolist", bool, int, float) and tensor_of(node.args[0]):
            return True
        found += [source for source in node.all_input_nodes if not tensor_of(source)]
    return False


def _count(node: Node) -> int:
    info = tensor_of(node)
    return math.prod(info.shape) if info else 0


def _hands_over(user: Node) -> bool:
    """The caller may write to an output, so each call needs a new one."""
    is_view = call_of(user, (View, Expand, Index)) is not None and any(map(_hands_over, user.users))
    return is_view or user.op == "output" or facts(user).name == "output"


def _replacing(old: torch.fx.Node, new: Any, source: torch.fx.Node) -> Any:
    return new if source is old else source
