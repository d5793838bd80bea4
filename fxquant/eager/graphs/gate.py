"""Gives each call of a converted module to a fused graph if one fits, and else to the module's own code."""

import contextlib
import copy
import functools
import os
import re
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxquant.capture.batches import Arguments
from fxquant.capture.structure import cloned, leaves_of
from fxquant.core.errors import CaptureError
from fxquant.core.torch_private.dispatch import is_intercepted
from fxquant.core.torch_private.graphs import has_forward_hooks
from fxquant.core.torch_private.modules import CALL_OVERRIDE, global_hook_tables, plain_call
from fxquant.eager.graphs.cached_call import CachedRequest, cache_in, layer_index
from fxquant.eager.graphs.forms import Formless, Request
from fxquant.eager.graphs.fused import Fused
from fxquant.eager.graphs.fusing import fuse
from fxquant.eager.graphs.guard import Guard
from fxquant.eager.graphs.reach import Reach
from fxquant.eager.graphs.stand_in import StandIn
from fxquant.eager.graphs.templates import Likeness, Templates
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.settings import Settings
from fxquant.graph.example import ordinary_tensors
from fxquant.graph.model import Model

MOST_ATTEMPTS = 12
"""For one module, over all forms of call and all changes to it."""
_MOST_PROBES = 3
"""Calls of one form that may change state, as while a cache is filled, before that form is left to the own code."""
_IMPURE = "a call changes its state or its arguments, or draws random numbers"
_TRAINABLE = "its parameters need gradients"
_ATTRIBUTE = "_fxquant_gate"

_learning = threading.Lock()
_thread = threading.local()


@contextlib.contextmanager
def without_graphs() -> Iterator[None]:
    """In this thread, modules run their own code."""
    before, _thread.is_closed = getattr(_thread, "is_closed", False), True
    try:
        yield
    finally:
        _thread.is_closed = before


@dataclass
class Shared:
    """By the gates of one model."""

    backend: str
    templates: Templates = field(default_factory=Templates)
    proven: set[tuple[str, int]] = field(default_factory=set)
    """The forms and code for which a graph has been held to a module's own result in this process."""

    def __reduce__(self) -> Any:
        return Shared, (self.backend,)


class Gate:
    def __init__(self, module: nn.Module, shared: Shared) -> None:
        self._module, self._shared = weakref.ref(module, self._forget), shared
        self._known: dict[Hashable, list[tuple[Guard, Fused | str]]] = {}
        """Text says why a capture failed."""
        self._probes, self._attempts = Counter[Hashable](), 0
        self.stored: list[Fused] = []
        """Graphs from a file, until a call shows that they are of this module."""
        self.stored_refusals: dict[str, str] = {}
        self.reason = ""
        """Why the module last ran its own code, if it has."""
        self._latest: tuple[Guard, Fused] | None = None
        vars(module)[CALL_OVERRIDE] = self

    @property
    def graphs(self) -> list[Fused]:
        """Those that the module's next call could run."""
        known = (pair for pairs in list(self._known.values()) for pair in pairs)
        return [fused for guard, fused in known if isinstance(fused, Fused) and guard.holds()] + self.stored

    @property
    def refusals(self) -> dict[str, str]:
        """By their text, the forms of call that no graph can take, and why. A file spares others the attempts."""
        found = {str(form): _IMPURE for form, count in self._probes.items() if count >= _MOST_PROBES}
        for form, pairs in list(self._known.items()):
            found |= {str(form): why for guard, why in pairs[:1] if isinstance(why, str) and guard.holds()}
        return self.stored_refusals | found

    @property
    def latest(self) -> Fused | None:
        """The graph that took the last call, if it still holds."""
        return self._latest[1] if self._latest and self._latest[0].holds() else next(iter(self.stored), None)

    @functools.cached_property
    def _layer_index(self) -> int | None:
        module: Any = self._module()
        return layer_index(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if torch.compiler.is_compiling() or getattr(_thread, "is_closed", False):
            return plain_call(module, args, kwargs)
        try:
            if is_intercepted() or torch.is_autocast_enabled("cpu") or any(global_hook_tables()):
                raise Formless("it is called under autocast, a tracer or a global hook")
            if (index := self._layer_index) is not None and (cache := cache_in(args, kwargs)) is not None:
                request: Request = CachedRequest(args, kwargs, cache, index)
            else:
                request = Request(args, kwargs)
        except Formless as error:
            self.reason, self._latest = str(error), None
            return plain_call(module, args, kwargs)
        form, may_learn = request.form, self._attempts < MOST_ATTEMPTS
        for guard, fused in self._known.get(form, ()):
            if not guard.holds():
                continue
            if isinstance(fused, str) or (torch.is_grad_enabled() and guard.needs_gradients()):
                may_learn, self.reason = False, fused if isinstance(fused, str) else _TRAINABLE
                continue
            # A graph changes nothing, so it may give up at any point. If the input is bad, the own code will say so.
            try:
                output, self._latest = fused(*request.arguments), (guard, fused)
            except Exception:
                continue
            return request.finish(output)
        self._latest = None
        if not (may_learn and self._probes[form] < _MOST_PROBES and _learning.acquire(blocking=False)):
            return plain_call(module, args, kwargs)
        try:
            results = self._learn(module, request)
        finally:
            _learning.release()
        return results[0] if results else plain_call(module, args, kwargs)

    def _learn(self, module: nn.Module, request: Request) -> list[Any]:
        """The call's result, or nothing if it is still to be made.

        The module's own code runs first, to show whether a call changes anything. Only if it does not may the code
        be run again: by capture, or, should that fail, so that the children get their turn in this same call.
        """
        form, call = request.form, request.arguments
        if obstacle := self.stored_refusals.get(str(form)) or _obstacle(module):
            self.reason = obstacle
            return []
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()):
            self.reason = _TRAINABLE
            return []
        if not request.is_fit_example():
            with without_graphs():
                return [request.run(module)]
        guard = Guard(module, Reach(module))
        likeness = Likeness.of(module, guard, form)
        with without_graphs():
            stored, output = self._stored_for(module, guard, likeness, request)
        # A file's graph was checked against this very block. What may differ here, such as the version of a cache's
        # class, is the same for all blocks of a kind.
        if stored and (likeness.form, likeness.code) in self._shared.proven:
            return [self._adopt(module, guard, stored, request, output)]
        try:
            with without_graphs():
                request.rehearse(module, guard.reach)
        except Exception as error:
            self._note(form, guard, _cause(error))
            return []
        leaves, generator = leaves_of(call), torch.get_rng_state()
        with ordinary_tensors():
            before = cloned(call)
        with without_graphs():
            result = request.run(module)
        if not (
            guard.holds() and torch.equal(generator, torch.get_rng_state()) and _is_kept(call, leaves, before)
        ):
            self.reason = _IMPURE
            self._probes[form] += 1
            return [result]
        try:
            request.rewind(result)
            with without_graphs(), ordinary_tensors(), warnings.catch_warnings(action="ignore"):
                fused = stored or self._fused(module, guard, likeness, request, before, result)
            output = fused(*call)
            _check_alike(result, request.result_in(output))
        except Exception as error:  # the model's code can fail on stand-ins in any way
            self._note(form, guard, _cause(error))
            return []
        self._shared.proven.add((likeness.form, likeness.code))
        return [self._adopt(module, guard, fused, request, output)]

    def _adopt(self, module: nn.Module, guard: Guard, fused: Fused, request: Request, output: Any) -> Any:
        self._note(request.form, guard, fused)
        self._latest, self.stored = (guard, fused), [each for each in self.stored if each is not fused]
        for layer in module.modules():
            if isinstance(layer, Int8Layer):
                layer.release()
        return request.finish(output)

    def _stored_for(
        self, module: nn.Module, guard: Guard, likeness: Likeness, request: Request
    ) -> tuple[Fused | None, Any]:
        """A graph from the file that takes this call, and its output."""
        weights = guard.checksum() if self.stored else None
        for stored in self.stored:
            with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
                if stored.weights == weights and stored.likeness.covers(likeness, module, guard, request):
                    return stored, stored(*request.arguments)
        return None, None

    def _fused(
        self,
        module: nn.Module,
        guard: Guard,
        likeness: Likeness,
        request: Request,
        call: Arguments,
        result: Any,
    ) -> Fused:
        stand_in = StandIn(module, guard.reach)
        with stand_in.uncopied():
            captured = self._shared.templates.capture(module, guard, likeness, stand_in, request, call)
            graph = fuse(captured, stand_in, self._shared.backend, isinstance(request, CachedRequest))
        return Fused(graph, likeness, guard.checksum(), request.output_dtypes(module, result))

    def _note(self, form: Hashable, guard: Guard, fused: Fused | str) -> None:
        self._attempts, self.reason = self._attempts + 1, fused if isinstance(fused, str) else ""
        if self._attempts == MOST_ATTEMPTS:
            self.reason = f"it has been captured {MOST_ATTEMPTS} times, for other calls or settings"
        self._known[form] = [(guard, fused), *self._known.get(form, ())]

    def _forget(self, _: object) -> None:
        """Guards hold the module's attributes, and so this gate. The weights are not to wait for the collector."""
        vars(self).clear()

    # A copy of the module gets a gate of its own, which starts afresh.

    def __reduce__(self) -> Any:
        return Gate, (self._module(), self._shared)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Gate":
        module: Any = self._module()
        return Gate(copy.deepcopy(module, memo), copy.deepcopy(self._shared, memo))


def _cause(error: Exception) -> str:
    """Its first sentence. Saved models hold it, so a file's folder is left out."""
    return re.sub(r"(?<= at )\S*[/\\]", "", str(error).partition(". ")[0])[:300] or type(error).__name__


def _obstacle(module: nn.Module) -> str | None:
    for path, part in module.named_modules():
        if part.training or has_forward_hooks(part):
            return f"{path or 'it'} {'is in train mode' if part.training else 'has a hook'}"
    return None


def _check_alike(own: Any, fused: Any) -> None:
    """A last line of defence. The two round at other points, so they differ by far less noise than signal."""
    for want, got in zip(leaves_of(own), leaves_of(fused), strict=True):
        if torch.is_tensor(want) and want.is_floating_point() and want.shape == got.shape:
            want, got = (x.detach().double().nan_to_num(0, 0, 0) for x in (want, got))
            if (want - got).norm() > want.norm() / 2:
                raise CaptureError("its graph gives another answer than its code")


def _is_kept(call: Arguments, leaves: list[Any], before: Arguments) -> bool:
    """Whether the arguments hold the same objects as they did, with the same values."""
    now = leaves_of(call)
    return len(now) == len(leaves) and all(
        x is same
        and (not torch.is_tensor(x) or (x.shape == old.shape and bool(((x == old) | (old != old)).all())))
        for x, same, old in zip(now, leaves, leaves_of(before), strict=True)
    )


def gate_of(module: nn.Module) -> Gate | None:
    gate = vars(module).get(CALL_OVERRIDE)
    return gate if isinstance(gate, Gate) else None


def fused_parts(model: nn.Module) -> dict[str, Model]:
    """By path, the graphs that took their modules' last calls, but for those inside another."""
    found: dict[str, Model] = {}
    for path, module in model.named_modules():
        is_inside = any(path.startswith(f"{outer}.".lstrip(".")) for outer in found)
        if not is_inside and (gate := gate_of(module)) and (fused := gate.latest):
            found[path] = fused.graph
    return found


def install_gates(model: nn.Module, settings: Settings) -> None:
    """For each module that has code of its own around int8 layers. Any graphs that it had are dropped."""
    if not settings.graphs or os.environ.get("FXQUANT_GRAPHS") == "0":
        return
    shared = Shared(settings.backend)
    for module in model.modules():
        parts = [part for part in module.children() if not isinstance(part, Int8Layer)]
        holds_layers = any(isinstance(inner, Int8Layer) for part in parts for inner in part.modules())
        if holds_layers and type(module).forward is not nn.Module.forward:
            vars(module)[_ATTRIBUTE] = Gate(module, shared)
