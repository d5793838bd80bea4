"""Turns torch's error from inside a graph into one that names the layer, and what it was given."""

import linecache
import traceback
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from fxquant.core.errors import InputError
from fxquant.core.user_code import is_generated, is_users
from fxquant.graph.facts import TensorInfo, name_of, tensor_of

# Exactly these: a subclass, such as torch's for a lack of memory, means something that callers may catch.
_COMPLAINTS = (RuntimeError, ValueError, IndexError, TypeError, AttributeError, NotImplementedError)


def explained(error: Exception, model: nn.Module, graph: Graph) -> InputError | None:
    """None unless a node of `graph` failed in torch's code. The user's own errors stay as they are."""
    if type(error) not in _COMPLAINTS or "allocate memory" in str(error):
        return None
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        filename = frame.f_code.co_filename
        if is_users(filename):
            break
        if is_generated(filename) and frame.f_locals.get("self") is model:
            line = linecache.getline(filename, number)
            assigned = line.partition("=")[0].partition(":")[0].strip()
            node = next((node for node in graph.nodes if node.name == assigned), None)
            return None if node is None else _input_error(node, frame.f_locals, error)
    return None


def _input_error(node: Node, values: dict[str, Any], error: Exception) -> InputError:
    sources = [s for s in node.all_input_nodes if s.op != "get_attr" and tensor_of(s) and s.name in values]
    is_rounding = node.op == "call_module" and str(node.target).startswith("rounding")
    culprit = next(iter(node.users), node) if is_rounding else node
    message = f"{name_of(culprit)}: {str(error).strip().rstrip('.')}."
    if sources:
        given = " and ".join(_described(values[source.name]) for source in sources)
        example = " and ".join(_described(tensor_of(source)) for source in sources)
        message += f" It was given {given}, and for the example {example}."
    return InputError(f"{message} Pass inputs with the example's ranks, dtypes and channels.")


def _described(value: Any) -> str:
    if isinstance(value, TensorInfo) or (isinstance(value, torch.Tensor) and not value.is_nested):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
