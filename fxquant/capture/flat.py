"""What a front end returns."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

ONE_TRACER_AT_A_TIME = threading.RLock()
"""Both front ends patch things that the whole process shares."""


@dataclass(frozen=True)
class FlatGraph:
    graph: Graph
    """One placeholder per free leaf of the inputs; returns a list with every leaf of the output."""
    attributes: dict[str, Any]
    """The modules and tensors that the graph names."""
    scopes: dict[Node, str]
    """For each call, the path of the called module, or else of the innermost module around it."""
    output: Any
    """The model's output, for its structure."""
    spellings: Mapping[Node, tuple[Any, ...]] = field(default_factory=dict)
    """How the model's code may have written a call, where the node's target does not show it."""
    saw_proxies: bool = False
    """The model's code asked for the type of a value, and would have got another answer when run."""
