"""The one way in: picks a front end, and checks what it captured against the model."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from fxquant.capture.boundary import Boundary, attach_outputs
from fxquant.capture.checks.hooks import HookWatch, without_global_hooks
from fxquant.capture.checks.layouts import guard_layout
from fxquant.capture.checks.oracle import Oracle
from fxquant.capture.checks.refusals import refusal
from fxquant.capture.checks.size_caches import emptied, filled_caches
from fxquant.capture.checks.stale_results import allow_stale_results
from fxquant.capture.checks.torch_transformers import zero_padded_positions
from fxquant.capture.copies import attributes_restored, copy_model, settle_weights, sibling
from fxquant.capture.export import trace as export
from fxquant.capture.export.gradients import trace_with_gradients
from fxquant.capture.export.size_one import allow_sizes_of_one
from fxquant.capture.flat import FlatGraph
from fxquant.capture.in_place import isolate_writes
from fxquant.capture.origins import record_origins
from fxquant.capture.structure import cloned
from fxquant.capture.symbolic import trace as symbolic
from fxquant.capture.symbolic.ranks import fold_rank_reads
from fxquant.capture.symbolic.trace import Effort
from fxquant.core.errors import OTHER_ROUTE, CaptureError, ConfigError, warn
from fxquant.core.torch_private.modules import awaits_first_call
from fxquant.graph.edits import PathChooser, is_constant, module_of
from fxquant.graph.example import run_example
from fxquant.graph.facts import facts, name_of, record
from fxquant.graph.meta import CAPTURED_PATHS, FRONTEND, STAGE
from fxquant.graph.model import Model
from fxquant.graph.registry import is_spelling, recognise

FRONTENDS = {"auto": "auto", "export": "export"} | dict.fromkeys(("symbolic", "fx", "trace"), "symbolic")
_FEW_CONVS = 4
IsOpaque = Callable[[str, nn.Module], bool]


@dataclass(frozen=True)
class Captured:
    model: Model
    arguments: Mapping[str, Any] | None
    """The example's value for each of the graph's parameters, if there was an example."""

    def record_tensors(self) -> None:
        """Bring the nodes' tensor facts up to date after edits."""
        if self.arguments is not None:
            run_example(self.model, cloned(self.arguments))


def capture(
    model: nn.Module,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    frontend: str = "auto",
    dynamic_shapes: Any = None,
    training: bool | None = False,
    is_opaque: IsOpaque = lambda path, module: False,
    copy: bool = True,
    inlined: Collection[type] | None = None,
) -> Captured:
    """A graph that computes what `model` does, around copies of its modules.

    With example inputs, the graph is checked, its tensors are recorded and its effects are marked.
    `training` is the mode to capture in; None keeps each module's. `is_opaque` picks modules to keep whole.
    With `copy=False`, `model` must come from `copies.copy_model`, and the graph holds its very modules.
    With `inlined` too, it keeps `no_grad` blocks, backward hooks, and all custom Functions but those.
    """
    if not isinstance(frontend, str) or frontend not in FRONTENDS:
        raise ConfigError(f'There is no frontend {frontend!r}. Choose "auto", "symbolic" or "export".')
    frontend = FRONTENDS[frontend]
    if dynamic_shapes is not None:
        if frontend == "symbolic":
            raise ConfigError('Symbolic tracing fixes no size. With dynamic_shapes, pass frontend="export".')
        frontend = "export"
    source = copy_model(model) if copy else model
    if training is not None:
        source.train(training)
    if copy and not any(module.training for module in source.modules()):
        settle_weights(source)
    boundary = Boundary.of(source, args, kwargs)
    if boundary.has_example and any(map(awaits_first_call, source.modules())):
        Oracle(source, boundary)
    with without_global_hooks():
        caches = filled_caches(source, boundary)

    def search() -> Captured:
        ready = _Search(source, boundary, is_opaque, dynamic_shapes, copy, inlined)  # runs the global hooks
        with without_global_hooks(), torch.random.fork_rng(devices=[]):
            return ready.run(frontend)

    if caches:
        # If the code that fills them cannot be captured, the graph holds their contents and the example's sizes.
        with contextlib.suppress(CaptureError), emptied(source, caches):
            return search()
    return search()


class _Search:
    """Tries front ends in turn, until one gives a graph that is right and shows every layer."""

    def __init__(
        self,
        source: nn.Module,
        boundary: Boundary,
        is_opaque: IsOpaque,
        dynamic_shapes: Any,
        copy: bool,
        inlined: Collection[type] | None,
    ) -> None:
        self.source, self.boundary, self.is_opaque = source, boundary, is_opaque
        self.dynamic_shapes, self.copy, self.inlined = dynamic_shapes, copy, inlined
        self.restore_source: Callable[[], None] = lambda: None
        self.oracle = Oracle(sibling(source), boundary) if boundary.has_example else None
        self.onlookers = self.oracle.hooks.onlookers(source) if self.oracle else []
        self.failures: list[Exception] = []
        self.has_graph = False

    def run(self, frontend: str) -> Captured:
        if self.copy:
            return self._run(frontend)
        with attributes_restored(self.source) as self.restore_source:
            return self._run(frontend)

    def _run(self, frontend: str) -> Captured:
        # A hook that seems to look on may store a value that the model reads later.
        for keep_hooks in (False, True) if self.onlookers and self.copy else (False,):
            fallback = None
            for captured, is_doubtful in self._graphs(frontend, keep_hooks):
                fallback, self.has_graph = captured, True
                if not is_doubtful:
                    break
            if fallback is not None:
                self.restore_source()
                self._warn_of_losses(keep_hooks or self.oracle is None)
                if self.oracle and not self.source.training:
                    model = sibling(self.source)
                    if not keep_hooks:
                        self.oracle.hooks.remove_onlookers(model)
                    guard_layout(fallback.model, model, self.boundary, self.oracle)
                if self.oracle:
                    allow_stale_results(fallback.model, self.source, self.boundary, self.oracle)
                others_failed = frontend == "auto" and self.failures
                if others_failed and (hidden := _hidden_layers(fallback.model, self.is_opaque)):
                    reason = refusal(self.source, self.failures, frontend, self.oracle)
                    warn(f"The layers inside {hidden[0]} stay in float. With them, {reason}")
                return fallback
        reason = refusal(self.source, self.failures, frontend, self.oracle)
        raise CaptureError(f"{reason} {OTHER_ROUTE}") from self.failures[-1]

    def _graphs(self, frontend: str, keep_hooks: bool) -> Iterator[tuple[Captured, bool]]:
        def fresh_model() -> nn.Module:
            self.restore_source()
            model = sibling(self.source) if self.copy else self.source
            if self.oracle and not keep_hooks:
                self.oracle.hooks.remove_onlookers(model)
            return model

        # Export checks sizes once, up front, but it can take minutes to reason about them through many convs
        # or a recurrence.
        convs = sum(isinstance(module, nn.Conv2d | nn.Conv3d) for module in self.source.modules())
        is_recurrent = any(isinstance(module, nn.RNNBase) for module in self.source.modules())
        is_slow = frontend == "symbolic" or convs > _FEW_CONVS or is_recurrent
        first = Effort.SIZES if is_slow else Effort.PLAIN
        if frontend != "export":
            yield from self._traced(fresh_model, first)
        if frontend != "symbolic" and self.oracle:
            yield from self._exported(fresh_model)
        failures = list(self.failures)  # these give the better account
        if frontend == "auto" and not is_slow and self.oracle:
            yield from self._traced(fresh_model, Effort.SIZES)
        if frontend != "export" and self.oracle and not self.has_graph:
            yield from self._traced(fresh_model, Effort.TYPES)
        self.failures = failures

    def _traced(
        self, fresh_model: Callable[[], nn.Module], effort: Effort
    ) -> Iterator[tuple[Captured, bool]]:
        for variant in self.boundary.variants():
            try:
                flat = self._trace(model := fresh_model(), variant, effort)
                captured = self._checked(flat, model, variant, "symbolic")
            except Exception as error:  # the user's code runs on proxies, and can fail in any way
                self.failures.append(error)
                continue
            yield captured, flat.saw_proxies or bool(_hidden_layers(captured.model, self.is_opaque))
            if not flat.saw_proxies:
                return

    def _trace(self, model: nn.Module, boundary: Boundary, effort: Effort) -> FlatGraph:
        if self.oracle is not None:
            return symbolic.trace(model, boundary, self.is_opaque, effort, self.inlined)
        # With no example to run, only the trace itself shows which hooks merely look on.
        watch = HookWatch()
        with watch.watching(model):
            flat = symbolic.trace(model, boundary, self.is_opaque, effort)
        self.onlookers = watch.onlookers(model)
        return flat

    def _exported(self, fresh_model: Callable[[], nn.Module]) -> Iterator[tuple[Captured, bool]]:
        try:
            self._refuse_opaque_modules()
            nested = self.oracle.nested_encoders if self.oracle and self.copy else set()
            if self.inlined is None:
                flat, model = export.trace(
                    lambda: zero_padded_positions(fresh_model(), nested), self.boundary, self.dynamic_shapes
                )
            else:
                flat, model = trace_with_gradients(
                    fresh_model, self.boundary, self.dynamic_shapes, self.inlined
                )
            captured = self._checked(flat, model, self.boundary, "export")
        except ConfigError:
            raise
        except Exception as error:
            self.failures.append(error)
            return
        allow_sizes_of_one(captured.model, fresh_model(), self.boundary)
        captured.model.recompile()
        yield captured, False

    def _refuse_opaque_modules(self) -> None:
        for path, module in self.source.named_modules():
            if path and self.is_opaque(path, module):
                raise CaptureError(f"{path} is to be kept whole, which only symbolic tracing can do")

    def _checked(self, flat: FlatGraph, source: nn.Module, boundary: Boundary, frontend: str) -> Captured:
        modules = [node for node in flat.graph.nodes if node.op == "call_module"]
        opaque = [node for node in modules if self.is_opaque(node.target, flat.attributes[node.target])]
        if self.oracle is not None:
            self.oracle.check_state(flat.graph)
        model = _assemble(flat, source, boundary)
        FRONTEND.set(model, frontend)
        for node in opaque:
            record(node, effect=True)
        if self.oracle is None:
            return Captured(model, None)
        isolate_writes(model, self.oracle.check(model), will_train=not self.copy)
        _refuse_branches_on_state(model)
        fold_rank_reads(model)
        model.recompile()
        return Captured(model, boundary.arguments)

    def _warn_of_losses(self, kept_hooks: bool) -> None:
        if self.onlookers:
            where = ", ".join(path or "the model" for path in self.onlookers[:5])
            what = "was called with stand-ins for tensors" if kept_hooks else "is left out"
            warn(
                f"A hook on {where} only looks at values, so it {what}, and will not run with the new model. "
                "Return the values from forward instead, or look at layers with fxquant.compare."
            )
        if self.oracle and self.oracle.counters:
            warn(
                f"Each call changes {self.oracle.counters[0]}, and the graph holds its present value for ever. "
                "If results depend on it, make it a buffer that forward updates in place."
            )


def _refuse_branches_on_state(model: Model) -> None:
    """The tracer took the model's own tensors for constants, before it could see which are written to."""
    for kind in (bool, int, float):
        if not all(map(is_constant, model.graph.find_nodes(op="call_function", target=kind))):
            raise CaptureError("its code depends on a buffer that it also updates")


def _hidden_layers(model: Model, is_opaque: IsOpaque) -> list[str]:
    """The calls that have convs or linears inside but are not one, and need not be kept whole."""

    def stays_whole(node: Node) -> bool:
        module, origin = module_of(node), facts(node).origin
        if module is None or origin is None or not facts(node).effect:
            return False
        # In train mode, the dropouts inside are enough to give one of torch's transformer layers an effect.
        return not module.training or is_spelling(type(module)) or is_opaque(origin.path, module)

    working = (node for node in model.graph.nodes if facts(node).macs)
    return [name_of(node) for node in working if recognise(node) is None and not stays_whole(node)]


def _assemble(flat: FlatGraph, source: nn.Module, boundary: Boundary) -> Model:
    record_origins(flat, source)
    # Modules choose first, so that a tensor inside a called module moves out, and replacing one spares the other.
    paths = PathChooser()
    by_kind = sorted(flat.attributes, key=lambda path: not isinstance(flat.attributes[path], nn.Module))
    renamed = {path: paths.choose(path) for path in by_kind}
    for node in flat.graph.nodes:
        if node.op in ("call_module", "get_attr"):
            node.target = renamed[node.target]
    attributes = {renamed[path]: value for path, value in flat.attributes.items()}
    boundary.attach_inputs(flat.graph)
    attach_outputs(flat.graph, flat.output, attributes)
    meta = {STAGE.key: "float", CAPTURED_PATHS.key: tuple(attributes)}
    return Model.build(flat.graph, attributes, meta, source.training)
