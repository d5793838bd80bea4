"""Spares a module the capture that a like one has had: another block of the model, or itself before it was saved."""

import contextlib
import copy
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from fxquant.capture import Captured, capture
from fxquant.capture.batches import Arguments
from fxquant.capture.boundary import Boundary
from fxquant.capture.checks.oracle import agree
from fxquant.capture.structure import cloned, is_literal
from fxquant.eager.graphs.forms import Request
from fxquant.eager.graphs.guard import Guard
from fxquant.eager.graphs.stand_in import StandIn, int8_copy
from fxquant.graph.model import Model


@dataclass(frozen=True)
class Likeness:
    """What a graph was captured from. Its paths and its form are text, so that a file can hold it."""

    form: str
    code: int
    settings: Mapping[str, str]

    @classmethod
    def of(cls, module: nn.Module, guard: Guard, form: Hashable) -> "Likeness":
        settings = {repr(path): text for path, text in guard.settings().items()}
        return cls(f"{type(module).__qualname__} {form}", guard.reach.checksum(), settings)

    def covers(self, other: "Likeness", module: nn.Module, guard: Guard, request: Request) -> bool:
        """Whether the code takes the same path for `other`, which is `module` on `request`.

        Blocks often differ in a setting that this call never looks at, such as their index. So a copy is run in
        which each setting that differs is an object that notices any use. A graph checks that later calls take
        the path of its example, so those do not look at them either.
        """
        if (self.form, self.code) != (other.form, other.code):
            return False
        paths = {repr(path): path for path in guard.places}
        lost = (key for key in self.settings.keys() - paths.keys())
        if any(guard.reach.mentions(key.rstrip(",)'").rpartition("'")[2]) for key in lost):
            return False
        differing = [path for key, path in paths.items() if self.settings.get(key) != other.settings[key]]
        differing = [
            path for path in differing if repr(path) in self.settings or guard.reach.mentions(path[-1])
        ]
        if not differing:
            return True
        trial, trap = int8_copy(module, guard.reach), _Trap()
        places = Guard(trial, guard.reach).places
        for path in differing:
            container, key = places[path]
            value, was = container[key], self.settings.get(repr(path), "None")
            # `is None`, `is True` and `hasattr` would not spring the trap.
            is_plain = is_literal(value) and {was, repr(value)}.isdisjoint(("None", "True", "False"))
            if container is guard.places[path][0] or not is_plain or str(path[0]).startswith("<"):
                if guard.reach.mentions(key) or not isinstance(key, str):
                    return False
            else:
                container[key] = trap
        with contextlib.suppress(Exception):
            args, kwargs = cloned(request.arguments)
            request.callee(trial)(*args, **kwargs)
            return not trap.is_sprung
        return False


class _Trap:
    is_sprung = False

    def _spring(self, *args: Any) -> NoReturn:
        self.is_sprung = True
        raise TypeError("a setting was used")

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __index__ = _spring
    __str__ = __repr__ = __format__ = __getattr__ = _spring


@dataclass(frozen=True)
class _Template:
    likeness: Likeness
    outcome: Model | Exception
    blanks: Mapping[str, torch.Tensor]
    """What the graph holds in the place of the stand-in's tensors."""


class Templates:
    """The captures of one model's submodules, and the failures."""

    def __init__(self) -> None:
        self._known: list[_Template] = []

    def capture(
        self,
        module: nn.Module,
        guard: Guard,
        likeness: Likeness,
        stand_in: StandIn,
        request: Request,
        call: Arguments,
    ) -> Captured:
        """`call` is a copy of the request's arguments."""
        callee, (call, dynamic_shapes) = request.float_callee(stand_in.model), request.example(call)
        for known in self._known:
            if known.blanks.keys() == stand_in.tensors.keys() and known.likeness.covers(
                likeness, module, guard, request
            ):
                if isinstance(known.outcome, Exception):
                    raise known.outcome
                with contextlib.suppress(Exception):  # as for a size that the graph refuses
                    memo = {id(blank): stand_in.tensors[name] for name, blank in known.blanks.items()}
                    graph = copy.deepcopy(known.outcome, memo)
                    # A graph may hold what the code worked out from the other block's tensors.
                    if agree(*(model(*cloned(call[0]), **cloned(call[1])) for model in (graph, callee))):
                        return Captured(graph, Boundary.of(callee, *call).arguments)
        blanks = {name: nn.Parameter(torch.empty(0)) for name in stand_in.tensors}
        try:
            captured = capture(callee, *call, dynamic_shapes=dynamic_shapes)
        except Exception as error:
            self._known.append(_Template(likeness, type(error)(*error.args), blanks))  # without its frames
            raise
        memo = {id(tensor): blanks[name] for name, tensor in stand_in.tensors.items()}
        self._known.append(_Template(likeness, copy.deepcopy(captured.model, memo), blanks))
        return captured
