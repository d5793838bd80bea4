"""Keeps in a graph what steers the model's backward pass: `no_grad` blocks, custom Functions and hooks.

Neither front end records these by itself. `GradientRecorder` finds them as the model's code runs, and each
front end has a subclass that puts them into its graph.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.fx import Node, Proxy

from fxquant.capture.autograd_watch import AutogradWatch
from fxquant.capture.flat import FlatGraph
from fxquant.capture.structure import assemble, is_literal, leaves_of
from fxquant.core.errors import CaptureError
from fxquant.core.torch_private.autograd import backward_hooks, remove_backward_hooks
from fxquant.graph.edits import respell
from fxquant.graph.facts import record
from fxquant.nn.gradients import FunctionCall, ModuleHooks, TensorHook, pause_gradients, resume_gradients

_STAND_INS = (Proxy, torch.SymInt, torch.SymFloat, torch.SymBool)


class GradientRecorder(AutogradWatch):
    """`inlined` are the custom Functions whose `forward` is captured like any other code."""

    def __init__(self, inlined: Collection[type]) -> None:
        super().__init__()
        self.inlined = inlined
        self.is_recording = False

    def record_call(self, module: nn.Module, args: Any, kwargs: Any, compute: Callable[[], Any]) -> Any:
        """Add a call of `module` to the graph, and return stand-ins for its result, which is like `compute()`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self.watching(), self._set_recording(True):
            yield

    def take_over_hooks(self, module: nn.Module) -> None:
        """Move the backward hooks of a module whose code will be traced into its `forward`."""
        hooks, forward = ModuleHooks(module), module.forward

        def hooked(*args: Any, **kwargs: Any) -> Any:
            result = forward(*self._through(hooks, False, args), **kwargs)
            if not isinstance(result, tuple):
                return self._through(hooks, True, (result,))[0]
            return assemble(type(result), dict(enumerate(self._through(hooks, True, result))))

        if (own := backward_hooks(module)).full or own.pre:
            module.forward = hooked
        remove_backward_hooks(module)

    def record_hook(self, tensor: Any, hook: Callable[..., Any]) -> None:
        if any(map(is_traced, leaves_of(_captured_by(hook)))):
            raise CaptureError("a hook on a tensor uses other values that forward computes")
        self.record_call(TensorHook(hook), (tensor,), {}, lambda: None)

    def on_function(self, function: Any, forward: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        if not self.is_recording or function in self.inlined or not _has_traced((args, kwargs)):
            return forward()
        constants = {i: arg for i, arg in enumerate(args) if not (is_literal(arg) or _has_traced(arg))}
        operands = tuple(None if i in constants else arg for i, arg in enumerate(args))
        with self._set_recording(False):
            return self.record_call(FunctionCall(function, constants), operands, kwargs, forward)

    def _through(self, hooks: ModuleHooks, are_results: bool, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.is_recording:
            return values
        operands = tuple(value if is_traced(value) else None for value in values)
        new = self.record_call(hooks, (are_results, *operands), {}, lambda: operands)
        return tuple(new[index] if is_traced(value) else value for index, value in enumerate(values))

    @contextlib.contextmanager
    def _set_recording(self, is_recording: bool) -> Iterator[None]:
        before, self.is_recording = self.is_recording, is_recording
        try:
            yield
        finally:
            self.is_recording = before


def is_traced(value: Any) -> bool:
    """Whether `value` is a front end's stand-in. Export's tensors are of subclasses."""
    kind = type(value)
    return issubclass(kind, (*_STAND_INS, torch.Tensor)) and kind not in (torch.Tensor, nn.Parameter)


def _has_traced(value: Any) -> bool:
    return any(map(is_traced, leaves_of(value)))


def _captured_by(hook: Any) -> list[Any]:
    if isinstance(hook, functools.partial):
        return [hook.args, hook.keywords, _captured_by(hook.func)]
    if inspect.isfunction(hook):
        return [dict(inspect.getclosurevars(hook).nonlocals), hook.__defaults__, hook.__kwdefaults__]
    return []


def describe_call(node: Node, module: nn.Module, scope: str) -> None:
    """A Function is computed once if its operands are constants, like any op. Hooks always stay."""
    is_function = isinstance(module, FunctionCall)
    kind: Any = module.function if is_function else type(module)
    record(node, name=f"{scope}:{kind.__name__}".removeprefix(":"), effect=not is_function)


def finish_graph(flat: FlatGraph, without_gradients: Collection[Node]) -> None:
    """Put the given calls into `no_grad` blocks, and make the rest of the graph fit for training."""
    graph, pause = flat.graph, None
    for node in [node for node in graph.nodes if node.op.startswith("call_") or node.op == "output"]:
        with graph.inserting_before(node):
            if node in without_gradients and node.op != "output":
                if pause is None:
                    record(pause := graph.call_function(pause_gradients), name="no_grad", effect=True)
            elif pause is not None:
                record(graph.call_function(resume_gradients, (pause,)), name="no_grad:end", effect=True)
                pause = None
        if node.target in ("detach_", torch.detach_, torch.ops.aten.detach_.default):
            _detach_for_later_readers(node)
    for path, value in flat.attributes.items():
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            flat.attributes[path] = value.detach()


def _detach_for_later_readers(node: Node) -> None:
    """`detach_` changes no value, so passes would not take it for a write."""
    source = node.all_input_nodes[0]
    for user in [user for user in source.users if user > node]:
        user.replace_input_with(source, node)
    respell(node, "call_method", "detach", source)
