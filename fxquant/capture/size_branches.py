"""Lets symbolic tracing answer questions about sizes and types, by running the graph so far on the example."""

import builtins
import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Interpreter, Node, Proxy

from fxquant.capture.lines import is_users
from fxquant.graph.example import tensors_in, trial_run
from fxquant.ops.builder import measures

_SIZED_BY_VALUES = (
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"),
    *("bincount", "repeat_interleave", "nms", "batched_nms"),
)


class PartialRun:
    def __init__(self, root: nn.Module, graph: Graph, leaves: Sequence[Any]) -> None:
        self.interpreter = Interpreter(root, garbage_collect_values=False, graph=graph)
        self.interpreter.args_iter = (
            x.detach().clone() if isinstance(x, torch.Tensor) else x for x in leaves
        )
        self.from_data: set[Node] = set()
        """Numbers that depend on the values in tensors, and tensors whose sizes do."""

    def value(self, wanted: Node) -> Any:
        interpreter, values = self.interpreter, self.interpreter.env
        if wanted not in values:
            with trial_run(interpreter.module):
                for node in [node for node in interpreter.graph.nodes if node not in values]:
                    values[node] = interpreter.run_node(node)
                    if self._reads_data(node):
                        self.from_data.add(node)
        return values[wanted]

    def outcome(self, condition: Node) -> bool | None:
        """The condition's value on the example; None if it depends on more than sizes."""
        value = self.value(condition)
        return None if condition in self.from_data or tensors_in(value) else bool(value)

    def _reads_data(self, node: Node) -> bool:
        values, name = self.interpreter.env, getattr(node.target, "__name__", node.target)
        tensors = tensors_in([values[source] for source in node.all_input_nodes])
        if not self.from_data.isdisjoint(node.all_input_nodes):
            return True
        if not tensors_in(values[node]):
            is_about_form = name in ("numel", "len") or (node.target is getattr and node.args[1] in _FORM)
            return bool(tensors) and not (measures(node) or is_about_form)
        is_masking = node.target is operator.getitem and any(t.dtype == torch.bool for t in tensors[1:])
        return is_masking or name in _SIZED_BY_VALUES or (name == "where" and len(node.args) == 1)


_FORM = ("dtype", "device")


@contextlib.contextmanager
def traceable_max_and_min() -> Iterator[None]:
    """Python's own would branch on `max(size, 0)`. torch.export replaces them in the same way."""

    def traceable(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
        def pick(*args: Any, **kwargs: Any) -> Any:
            proxy = next((arg for arg in args if issubclass(type(arg), Proxy)), None)
            if proxy is None or len(args) != 2 or kwargs:
                return plain(*args, **kwargs)
            return proxy.tracer.create_proxy("call_function", symbolic, args, {})

        return pick

    before = builtins.max, builtins.min
    builtins.max, builtins.min = map(traceable, before, (torch.sym_max, torch.sym_min))
    try:
        yield
    finally:
        builtins.max, builtins.min = before


@contextlib.contextmanager
def replaced_len(model: nn.Module, length: Callable[[Any], Any]) -> Iterator[None]:
    """Python's `len` must give an int, which would fix the batch size. The model's files get one that need not."""
    forwards = {inspect.unwrap(type(module).forward) for module in model.modules()}
    functions = [f for f in forwards if inspect.isfunction(f) and is_users(f.__code__.co_filename)]
    scopes = {id(f.__globals__): f.__globals__ for f in functions if "len" not in f.__globals__}
    for scope in scopes.values():
        scope["len"] = length
    try:
        yield
    finally:
        for scope in scopes.values():
            del scope["len"]


@contextlib.contextmanager
def answering_isinstance(class_of: Callable[[Proxy], type]) -> Iterator[None]:
    """When the model's code asks for a proxy's type, `class_of` answers.

    A proxy must not claim another `__class__` instead: torch's C code would take it for a tensor, and crash.
    """
    plain = builtins.isinstance

    def answer(value: Any, kinds: Any, /) -> bool:
        if not plain(value, Proxy):
            return plain(value, kinds)
        if plain(value, kinds):
            return True
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        is_models = is_users(caller.f_code.co_filename) or caller.f_code is torch.is_tensor.__code__
        return is_models and issubclass(class_of(value), kinds)

    builtins.isinstance = answer
    try:
        yield
    finally:
        builtins.isinstance = plain
