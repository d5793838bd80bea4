"""The export front end's `GradientRecorder`.

A graph cannot be added to while it is exported. So the recorder calls an operator that does nothing, `mark`,
and afterwards puts what each mark stands for in its place.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Node, Proxy
from torch.fx.node import has_side_effect
from torch.fx.proxy import GraphAppendingTracer

from fxquant.capture.boundary import Boundary
from fxquant.capture.export import trace as export
from fxquant.capture.flat import FlatGraph
from fxquant.capture.gradients import GradientRecorder, describe_call, finish_graph, is_traced
from fxquant.capture.layers import is_layer
from fxquant.capture.structure import leaves_of, map_leaves, parts_of
from fxquant.core.torch_private.autograd import remove_backward_hooks
from fxquant.graph.edits import PathChooser, bypass
from fxquant.graph.registry import is_spelling

_GRADIENTS_OFF, _GRADIENTS_ON, _CALL_BEGINS = -1, -2, -3
"""Events. Any other is the number of a `_Call` that has ended."""


@torch.library.custom_op("fxquant::mark", mutates_args=())
def _mark(
    event: int, results: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor], sizes: Sequence[int]
) -> list[torch.Tensor]:
    return [result.clone() for result in results]


_mark.register_fake(lambda event, results, tensors, sizes: [result.clone() for result in results])
_MARK = has_side_effect(torch.ops.fxquant.mark.default)


@dataclass(frozen=True)
class _Call:
    module: nn.Module
    arguments: Any
    results: list[tuple[Any, ...]]
    """For each tensor in the result, the indices that lead to it."""


def trace_with_gradients(
    fresh_model: Callable[[], nn.Module], boundary: Boundary, dynamic_shapes: Any, inlined: Collection[type]
) -> tuple[FlatGraph, nn.Module]:
    """Like `export.trace`. `fresh_model` gives the same modules each time, with their attributes restored."""
    recorder = _Recorder(inlined)
    flat, _ = export.trace(lambda: recorder.attached(fresh_model()), boundary, dynamic_shapes)
    recorder.resolve_marks(flat)
    return flat, fresh_model()


class _Recorder(GradientRecorder):
    def __init__(self, inlined: Collection[type]) -> None:
        super().__init__(inlined)
        self.calls: list[_Call] = []
        self.marked_mode = True

    def attached(self, model: nn.Module) -> nn.Module:
        """`model`, changed so that it is recorded whenever it is exported."""
        for module in model.modules():
            if is_layer(module) and is_spelling(type(module)) and not isinstance(module, nn.Identity):
                remove_backward_hooks(module)  # it becomes one call again, and gets its hooks back
            else:
                self.take_over_hooks(module)
        forward = model.forward

        def recorded(*args: Any, **kwargs: Any) -> Any:
            self.marked_mode = True
            with self.recording() if torch.compiler.is_exporting() else contextlib.nullcontext():
                return forward(*args, **kwargs)

        model.forward = recorded
        return model

    def on_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.is_recording and func is torch.Tensor.register_hook:
            return self.record_hook(*args, **kwargs)
        if self.is_recording:
            self._mark_mode()
        return func(*args, **kwargs)

    def record_call(self, module: nn.Module, args: Any, kwargs: Any, compute: Callable[[], Any]) -> Any:
        self._mark_mode()
        _MARK(_CALL_BEGINS, [], [], [])
        result = compute()
        operands = list(filter(is_traced, leaves_of((args, kwargs))))
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        sizes = [x for x in operands if not isinstance(x, torch.Tensor)]
        results = _tensors_by_place(result)
        self.calls.append(_Call(module, (args, kwargs), list(results)))
        marked = iter(_MARK(len(self.calls) - 1, list(results.values()), tensors, sizes))
        return map_leaves(result, lambda leaf: next(marked) if isinstance(leaf, torch.Tensor) else leaf)

    def _mark_mode(self) -> None:
        if self.tracks_gradients != self.marked_mode:
            self.marked_mode = self.tracks_gradients
            _MARK(_GRADIENTS_ON if self.marked_mode else _GRADIENTS_OFF, [], [], [])

    def resolve_marks(self, flat: FlatGraph) -> None:
        graph, paths, is_off = flat.graph, PathChooser(flat.attributes), False
        since_begin: list[Node] = []
        without_gradients: set[Node] = set()
        for node in list(graph.nodes):
            event: Any = node.args[0] if node.target is _MARK else None
            if event is None:
                since_begin.append(node)
                without_gradients.update([node] if is_off else [])
                continue
            if event >= 0:
                new = _make_call(flat, node, self.calls[event], paths.choose("autograd"))
                without_gradients.update(new if is_off else [])
            graph.erase_node(node)
            if event == _CALL_BEGINS:
                since_begin = []
            elif event < 0:
                is_off = event == _GRADIENTS_OFF
            else:  # the call does all that was exported since it began
                for inner in reversed(since_begin):
                    if not inner.users:
                        graph.erase_node(inner)
        finish_graph(flat, without_gradients)


def _tensors_by_place(value: Any, place: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], torch.Tensor]:
    if (found := parts_of(value)) is None:
        return {place: value} if isinstance(value, torch.Tensor) else {}
    parts = (_tensors_by_place(part, (*place, key)).items() for key, part in found[1].items())
    return dict(itertools.chain.from_iterable(parts))


def _make_call(flat: FlatGraph, mark: Node, call: _Call, path: str) -> list[Node]:
    """Let the readers of `mark` read the call that it stands for. Returns the new nodes."""
    _, _, tensors, sizes = (iter(part) if isinstance(part, list) else part for part in mark.args)

    def operand(leaf: Any) -> Any:
        return next(tensors if isinstance(leaf, torch.Tensor) else sizes) if is_traced(leaf) else leaf  # type: ignore[arg-type]

    graph, previous = flat.graph, mark.prev
    flat.attributes[path] = call.module
    with graph.inserting_before(mark):
        node = graph.create_node("call_module", path, *map_leaves(call.arguments, operand))
        describe_call(node, call.module, flat.scopes.get(mark, ""))
        for pick in list(mark.users):
            result: Any = Proxy(node, GraphAppendingTracer(graph))
            for key in call.results[pick.args[1]]:  # type: ignore[index]
                result = result[key]
            bypass(pick, result.node)
    new = [previous.next]
    while new[-1].next is not mark:
        new.append(new[-1].next)
    return new
