"""The symbolic tracing front end."""

import contextlib
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import Node, Proxy, Tracer
from torch.fx.proxy import Attribute

from fxquant.capture.boundary import Boundary, returned_leaves
from fxquant.capture.conditions import require
from fxquant.capture.flat import ONE_TRACER_AT_A_TIME, FlatGraph
from fxquant.capture.in_place import AUGMENTED, augmented
from fxquant.capture.layers import is_layer
from fxquant.capture.lines import current_line
from fxquant.capture.size_branches import (
    PartialRun,
    answering_isinstance,
    replaced_len,
    traceable_max_and_min,
)
from fxquant.graph.edits import attribute

# These wrap functions only so that their own tests can trace them, and the functions have no side effects.
_LIBRARIES = ("torchvision.", "timm.")


class _WritingProxy(Proxy):
    """Records `y += x` and `y[i] = x` as the writes they are; torch's proxy makes the first a plain add."""

    def __getattr__(self, name: str) -> Attribute:
        return _WritingAttribute(self, name)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})


class _WritingAttribute(Attribute, _WritingProxy):
    pass


def _recording(operation: str) -> Callable[[Proxy, Any], Proxy]:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", augmented, (self, operation, other), {}
    )


for _operation in AUGMENTED:
    setattr(_WritingProxy, f"__i{_operation}__", _recording(_operation))


class _Tracer(Tracer):
    proxy_buffer_attributes = True

    def __init__(
        self, boundary: Boundary, is_opaque: Callable[[str, nn.Module], bool], follows_sizes: bool
    ) -> None:
        super().__init__()
        self.boundary = boundary
        self.is_opaque = is_opaque
        self.paths = [""]
        self.scopes: dict[Node, str] = {}
        self.output: Any = None
        self.saw_proxies = False
        self.follows_sizes = follows_sizes
        self.partial_run: PartialRun | None = None
        self.is_running = False

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> Any:
        if inspect.isfunction(target) and target.__module__.startswith(_LIBRARIES):
            count, before = len(self.graph.nodes), (self.saw_proxies, self.follows_sizes)
            self.saw_proxies, self.follows_sizes = False, True
            try:
                with contextlib.suppress(Exception):  # then the function stays one call
                    result = target(*args, **kwargs)
                    if not self.saw_proxies:
                        return result
            finally:
                self.saw_proxies, self.follows_sizes = before
            self._undo(count)
        return super().create_proxy(kind, target, args, kwargs, *more, **options)

    def to_bool(self, obj: Proxy) -> bool:
        outcome = self._ask(lambda run: run.outcome(obj.node))
        if outcome is None:
            return super().to_bool(obj)
        holds = self.create_proxy("call_function", operator.ne if outcome else operator.eq, (obj, 0), {})
        self.create_proxy("call_function", require, (holds, current_line()), {})
        return outcome

    def class_of(self, obj: Proxy) -> type:
        node = obj.node
        kind = self._ask(lambda run: type(run.value(node)))
        self.saw_proxies |= kind is None
        return kind or type(obj)

    def length(self, value: Any) -> Any:
        if isinstance(value, Proxy):
            node = value.node
            if self._ask(lambda run: isinstance(run.value(node), torch.Tensor)):
                return value.size(0)
            if self.follows_sizes:
                return self.create_proxy("call_function", len, (value,), {})
        return len(value)

    def _ask(self, question: Callable[[PartialRun], Any]) -> Any:
        if not (self.follows_sizes and self.boundary.has_example):
            return None
        self.is_running = True
        try:
            self.partial_run = self.partial_run or PartialRun(self.root, self.graph, self.boundary.leaves())
            return question(self.partial_run)
        finally:
            self.is_running = False

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        return attr_val if self.is_running else super().getattr(attr, attr_val, parameter_proxy_cache)

    def _undo(self, count: int) -> None:
        for node in list(self.graph.nodes)[: count - 1 : -1]:
            if (
                not node.users and node.op != "get_attr" and node.target is not getattr
            ):  # proxies remember these
                self.graph.erase_node(node)

    def proxy(self, node: Node) -> Proxy:
        self.scopes[node] = self.paths[-1]
        return _WritingProxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m is not self.root and (self.is_opaque(module_qualified_name, m) or is_layer(m))

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.is_running:
            return forward(*args, **kwargs)
        self.paths.append(self.path_of_module(m))
        try:
            return super().call_module(m, forward, args, kwargs)
        finally:
            self.paths.pop()

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        def run(*leaves: Proxy) -> list[Any]:
            self.output = self.boundary.call(self.root, leaves)
            return returned_leaves(self.output)

        count = len(self.boundary.leaves())
        return run, [self.create_proxy("placeholder", f"leaf_{index}", (), {}) for index in range(count)]


def trace(
    model: nn.Module, boundary: Boundary, is_opaque: Callable[[str, nn.Module], bool], follows_sizes: bool
) -> FlatGraph:
    """With `follows_sizes`, branches on sizes and types go as in the example, and sizes are checked in each call."""
    tracer = _Tracer(boundary, is_opaque, follows_sizes)
    with (
        ONE_TRACER_AT_A_TIME,
        traceable_max_and_min(),
        replaced_len(model, tracer.length),
        answering_isinstance(tracer.class_of),
    ):
        graph = tracer.trace(model)
    for node in graph.nodes:
        node.meta.pop(
            "is_wrapped", None
        )  # generated code would register the call's name with every later tracer
    named = (node for node in graph.nodes if node.op in ("call_module", "get_attr"))
    attributes = {str(node.target): attribute(model, str(node.target)) for node in named}
    return FlatGraph(graph, attributes, tracer.scopes, tracer.output, saw_proxies=tracer.saw_proxies)
