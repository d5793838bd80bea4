"""The symbolic tracing front end."""

import contextlib
import enum
import inspect
import itertools
import operator
import threading
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.fx import Node, Proxy, Tracer
from torch.fx.proxy import TraceError

from fxquant.capture.boundary import Boundary, returned_leaves
from fxquant.capture.conditions import require
from fxquant.capture.copies import attributes_restored
from fxquant.capture.flat import ONE_TRACER_AT_A_TIME, FlatGraph
from fxquant.capture.gradients import GradientRecorder, describe_call, finish_graph
from fxquant.capture.layers import is_layer, layer_settings, reconfigured_layers
from fxquant.capture.shadowing import shadowed_builtins
from fxquant.capture.symbolic.bytecode import answer_that_raises, is_caching
from fxquant.capture.symbolic.partial_run import PartialRun
from fxquant.capture.symbolic.proxies import PACKING, TRACEABLE_BUILTINS, StandIn, packing_kept_whole
from fxquant.core.forks import no_forks
from fxquant.core.torch_private.autograd import remove_backward_hooks
from fxquant.core.user_code import current_line
from fxquant.graph.edits import attribute, named_paths

# These wrap functions only so that their own tests can trace them, and the functions have no side effects.
_LIBRARIES = ("torchvision.", "timm.")


class Effort(enum.IntEnum):
    """How much the tracer takes from the example. Each level can follow more code, and fixes more."""

    PLAIN = 0
    SIZES = 1
    """Branches on sizes and types go as in the example, and sizes are checked in each call."""
    TYPES = 2
    """Tensors' dtypes and devices are those of the example, too."""


class _Tracer(Tracer):
    proxy_buffer_attributes = True

    def __init__(
        self, boundary: Boundary, is_opaque: Callable[[str, nn.Module], bool], effort: Effort
    ) -> None:
        super().__init__(autowrap_functions=PACKING)
        self.boundary = boundary
        self.is_opaque = is_opaque
        self.paths = [""]
        self.scopes: dict[Node, str] = {}
        self.output: Any = None
        self.saw_proxies = False
        self.follows_sizes = effort >= Effort.SIZES
        self.fixes_types = effort >= Effort.TYPES
        self.partial_run: PartialRun | None = None
        self.is_running = False
        self.thread = threading.get_ident()
        self.undecided: TraceError | None = None
        """From a branch that could not be followed. The model's code may have caught it."""
        self.looked_up: dict[Node, str] = {}
        """The values that were looked up in a dict or set, each with its line."""
        self.cached: set[Node] = set()
        self.recorder: GradientRecorder | None = None
        self.without_gradients: set[Node] = set()

    @property
    def records(self) -> bool:
        """torch sends every thread's module calls to the tracer."""
        return not self.is_running and threading.get_ident() == self.thread

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> Any:
        if kind == "call_method" and target == "register_hook":
            if self.recorder:  # to any other graph, a hook on gradients means nothing
                self.recorder.record_hook(*args, **kwargs)
            return None
        if inspect.isfunction(target) and target.__module__.startswith(_LIBRARIES):
            count, before = len(self.graph.nodes), (self.saw_proxies, self.follows_sizes, self.undecided)
            self.saw_proxies, self.follows_sizes = False, True
            try:
                with contextlib.suppress(Exception):  # then the function stays one call
                    result = target(*args, **kwargs)
                    if not self.saw_proxies:
                        return result
            finally:
                self.saw_proxies, self.follows_sizes, self.undecided = before
            self._undo(count)
        return super().create_proxy(kind, target, args, kwargs, *more, **options)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.create_proxy("call_function", function, args, {})

    def decide(self, obj: Proxy, caller: FrameType) -> bool:
        """Take the example's branch, if a check in each call can stand for the other one."""
        node = obj.node
        outcome = self._ask(lambda run: run.outcome(node, answer_that_raises(caller)))
        if outcome is None:
            try:
                return self.to_bool(obj)
            except TraceError as error:
                self.undecided = error
                raise
        if self._is_own(node):
            return self.number(obj, bool)
        if isinstance(self._ask(lambda run: run.value(node)), bool):
            # Under torch.export this is a SymBool, which is never equal to a number.
            self.call(require, obj if outcome else self.call(torch.sym_not, obj), current_line())
        else:
            self._require(operator.ne if outcome else operator.eq, obj, 0, current_line())
        return outcome

    def number(self, obj: Proxy, kind: type) -> Any:
        """`kind(obj)`, for a value that follows from the model's own tensors, such as a flag in a buffer."""
        node = obj.node
        if not self._is_own(node):
            raise TypeError(f"{kind.__name__}() needs a number that the inputs do not change")
        value = kind(self._ask(lambda run: run.value(node)))
        self._require(operator.eq, self.call(kind, obj), value, current_line())
        return value

    def fixed_attribute(self, obj: Proxy, name: str) -> Any:
        """A tensor's dtype or device as it is on the example, for code that cannot take a proxy for one."""
        node = obj.node
        value = self._ask(lambda run: getattr(run.value(node), name))
        if name == "dtype":
            self._require(operator.eq, self.call(getattr, obj, name), value, current_line())
        return value

    def _is_own(self, node: Node) -> bool:
        return bool(self._ask(lambda run: run.value(node) is not None and node not in run.from_inputs))

    def _require(self, relation: Callable[..., Any], obj: Proxy, value: Any, line: str) -> None:
        self.call(require, self.call(relation, obj, value), line)

    def note_key(self, obj: Proxy, caller: FrameType) -> None:
        """No dict or set holds a proxy, though it may hold the size. Only for a cache is a miss harmless."""
        if is_caching(caller):
            self.cached.add(obj.node)
        else:
            self.looked_up.setdefault(obj.node, current_line())

    def _fix_keys(self) -> None:
        for node, line in self.looked_up.items():
            if node not in self.cached and self.boundary.has_example:
                self.follows_sizes = True
                key = self._ask(lambda run: run.value(node))  # noqa: B023
                if isinstance(key, int | float | torch.Size):
                    self._require(operator.eq, self.proxy(node), key, line)

    def class_of(self, obj: Proxy) -> type:
        node = obj.node
        kind = self._ask(lambda run: type(run.value(node)))
        self.saw_proxies |= kind is None
        return kind or type(obj)

    def length(self, obj: Proxy) -> Any:
        node = obj.node
        if self._ask(lambda run: isinstance(run.value(node), torch.Tensor)):
            return obj.size(0)
        return self.call(len, obj) if self.follows_sizes else len(obj)

    def example_value(self, obj: Proxy) -> Any:
        """At any effort. It is for what sizes cannot change, such as the number of a call's results."""
        before, self.follows_sizes = self.follows_sizes, True
        try:
            return self._ask(lambda run: run.value(obj.node))
        finally:
            self.follows_sizes = before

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
        return super().getattr(attr, attr_val, parameter_proxy_cache) if self.records else attr_val

    def _undo(self, count: int) -> None:
        for node in list(self.graph.nodes)[: count - 1 : -1]:
            is_remembered = node.op == "get_attr" or node.target is getattr or node in self.looked_up
            if not node.users and not is_remembered:
                self.graph.erase_node(node)

    def proxy(self, node: Node) -> Proxy:
        if self.recorder and node not in self.scopes and not self.recorder.tracks_gradients:
            self.without_gradients.add(node)
        self.scopes.setdefault(node, self.paths[-1])
        return StandIn(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m is not self.root and (self.is_opaque(module_qualified_name, m) or is_layer(m))

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.records:
            return forward(*args, **kwargs)
        self.paths.append(self.path_of_module(m))
        try:
            return super().call_module(m, forward, args, kwargs)
        finally:
            self.paths.pop()

    def _fresh(self, leaf: Any) -> Any:
        """A tensor that the code made without the inputs is kept by the graph, and the caller may write to it."""
        return self.call(torch.clone, leaf) if isinstance(leaf, torch.Tensor) else leaf

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        def run(*leaves: Proxy) -> list[Any]:
            settings, generator = layer_settings(self.root), torch.get_rng_state()
            self.output = self.boundary.traced_call(self.root, leaves)
            if changed := reconfigured_layers(self.root, settings):
                raise TraceError(f"forward changes the settings of {changed[0]}")
            if not torch.equal(generator, torch.get_rng_state()):
                raise TraceError("forward draws random numbers, which the graph would keep for ever")
            if self.undecided is not None:
                raise self.undecided
            self._fix_keys()
            return list(map(self._fresh, returned_leaves(self.output)))

        count = len(self.boundary.leaves())
        return run, [self.create_proxy("placeholder", f"leaf_{index}", (), {}) for index in range(count)]


class _Recorder(GradientRecorder):
    def __init__(self, tracer: _Tracer, inlined: Collection[type]) -> None:
        super().__init__(inlined)
        self.tracer = tracer

    def record_call(self, module: nn.Module, args: Any, kwargs: Any, compute: Callable[[], Any]) -> Any:
        root = self.tracer.root
        path = next(path for n in itertools.count() if not hasattr(root, path := f"autograd_{n}"))
        root.add_module(path, module)
        result = self.tracer.create_proxy("call_module", path, args, kwargs)
        describe_call(result.node, module, self.tracer.paths[-1])
        example = self.tracer.example_value(result)
        return tuple(result[i] for i in range(len(example))) if isinstance(example, tuple) else result


def trace(
    model: nn.Module,
    boundary: Boundary,
    is_opaque: Callable[[str, nn.Module], bool],
    effort: Effort,
    inlined: Collection[type] | None = None,
) -> FlatGraph:
    """Unless `inlined` is None, the graph keeps what `GradientRecorder` records."""
    tracer = _Tracer(boundary, is_opaque, effort)
    recorder = tracer.recorder = None if inlined is None else _Recorder(tracer, inlined)
    with (
        no_forks(),
        ONE_TRACER_AT_A_TIME,
        shadowed_builtins(model, TRACEABLE_BUILTINS),
        packing_kept_whole(),
        attributes_restored(model),
    ):
        for module in _traced_modules(model, "", is_opaque):
            # torch would look for a tensor inside a proxy for ever, to hang a hook on.
            recorder.take_over_hooks(module) if recorder else remove_backward_hooks(module)
        with recorder.recording() if recorder else contextlib.nullcontext():
            graph = tracer.trace(model)
        attributes = {path: attribute(model, path) for path in named_paths(graph)}
    for node in graph.nodes:  # with this mark, generated code would register the call with every later tracer
        node.meta.pop("is_wrapped", None)
    flat = FlatGraph(graph, attributes, tracer.scopes, tracer.output, saw_proxies=tracer.saw_proxies)
    if recorder:
        finish_graph(flat, tracer.without_gradients)
    return flat


def _traced_modules(
    module: nn.Module, path: str, is_opaque: Callable[[str, nn.Module], bool]
) -> Iterator[nn.Module]:
    yield module
    for name, child in module.named_children():
        if not (is_opaque(inner := f"{path}.{name}".lstrip("."), child) or is_layer(child)):
            yield from _traced_modules(child, inner, is_opaque)
