"""What the float model does, which a captured graph must do too."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from fxquant.capture.boundary import Boundary
from fxquant.capture.changes import Path, Place, places_in
from fxquant.capture.checks.hooks import HookWatch
from fxquant.capture.checks.torch_transformers import noting_nested_encoders
from fxquant.capture.structure import cloned, description_of, is_literal, leaves_of, map_leaves, pattern_of
from fxquant.core.errors import CaptureError, ConfigError
from fxquant.core.torch_private.modules import own_state
from fxquant.core.user_code import line_of
from fxquant.graph.example import Behaviour, plain_run, record_run, trial_run
from fxquant.ops.builder import measures


class Mismatch(CaptureError):
    """The graph was made, but computes something else than the model."""


class _LostChange(CaptureError):
    """The model changes an argument in a way that no graph can."""


class Call(NamedTuple):
    arguments: Mapping[str, Any]
    output: Any
    arguments_after: dict[str, Any]


class Oracle:
    """Runs `model` on the example, and then on other values of the same shapes.

    The second call shows up a graph that is right only by chance, as with a mask of all ones, and one that
    has lost the state which the model carries from call to call.
    """

    def __init__(self, model: nn.Module, boundary: Boundary) -> None:
        self.hooks = HookWatch()
        self.calls: list[Call] = []
        self.changed_arguments: set[str] = set()
        """The arguments in whose lists, dicts or objects a call replaces, adds or removes something."""
        self.results_left: dict[Path, Any] = {}
        """What the first call stored where the example has None or no entry. A key starts with an argument's name."""
        self.advanced: list[Path] = []
        """The numbers in arguments that the first call changed."""
        self.nested_encoders: set[str] = set()
        self.generator = torch.get_rng_state()
        before = _plain_state(model)
        with (
            self.hooks.watching(model),
            noting_nested_encoders(model, self.nested_encoders),
            trial_run(model),
        ):
            try:
                self._run(model, boundary)
            except _LostChange:
                raise
            except Exception as error:
                raise ConfigError(
                    f"The float {type(model).__name__} fails on the example inputs{line_of(error)}: {error}. "
                    "Pass example inputs that the model can run on."
                ) from error
            after_one = _plain_state(model)
            with contextlib.suppress(Exception):  # the model need not take made-up values
                self._run(model, boundary.with_arguments(varied(boundary.arguments)))
        after = _plain_state(model)
        self.changed = [name for name, value in after.items() if _differs(before.get(name), value)]
        """The attributes that calls assign to."""
        self.counters = [n for n in self.changed if type(after[n]) is int and after[n] != after_one.get(n)]
        """Those among them that are numbers, and go on changing."""
        self.replaced = [n for n in self.changed if _is_other_tensor(before.get(n), after[n])]
        """Those among them that held a tensor, and now hold other values."""

    def _run(self, model: nn.Module, boundary: Boundary) -> None:
        arguments = cloned(dict(boundary.arguments))
        places = places_in(arguments)
        sealed = {name: (leaf, _fingerprint(leaf)) for name, leaf in _sealed(arguments, places).items()}
        output = boundary.apply(model, arguments)
        for name, (leaf, before) in sealed.items():
            if _fingerprint(leaf) != before:
                raise _LostChange(
                    f"forward changes {name}, a {type(leaf).__name__}, and the new model could not. Keep that "
                    "state in a list, dict or dataclass, or in an object that has its attributes from the start."
                )
        changed = [place for place in places if place.is_changed()]
        _refuse_shared(changed, boundary.arguments)
        self.changed_arguments.update(place.argument for place in changed)
        if not self.calls:
            # An object without tensors is checked as a whole, so it may come back only if it just gains results.
            is_whole = not any(p.is_hidden and not p.only_gains() for p in changed)
            self.advanced = [(p.argument, *p.path, key) for p in changed for key in p.advanced()]
            self.results_left = {
                (place.argument, *place.path, key): cloned(part)
                for place in changed
                if not isinstance(place.container, list) and (is_whole or not place.is_hidden)
                for key, part in place.stored().items()
                if place.before.get(key) is None and part is not None
            }
        self.calls.append(Call(boundary.arguments, cloned(output), cloned(arguments)))

    def check(self, graph: GraphModule) -> dict[Node, Behaviour]:
        """Raise unless `graph` agrees. Records its tensors on the example, and returns what each node did."""
        with trial_run(graph):
            torch.set_rng_state(self.generator)
            example, *others = self.calls
            actual, behaviours = record_run(graph, arguments := cloned(example.arguments))
            self._compare(actual, arguments, example, "the example inputs")
            for call in others:
                actual = plain_run(graph, arguments := cloned(call.arguments))
                self._compare(actual, arguments, call, "inputs like the example")
        return behaviours

    def check_state(self, graph: Graph) -> None:
        """Refuse a graph that reads a tensor which calls replace. It may take many calls for that to show."""
        for node in graph.find_nodes(op="get_attr"):
            if node.target in self.replaced and not all(map(measures, node.users)):
                raise Mismatch(f"forward reads {node.target}, and assigns to it")

    def check_results(self, graph: GraphModule) -> None:
        """Like `check`, but it records nothing."""
        with trial_run(graph):
            for call in self.calls:
                actual = plain_run(graph, arguments := cloned(call.arguments))
                self._compare(actual, arguments, call, "these inputs")

    def _compare(self, actual: Any, arguments_after: Mapping[str, Any], call: Call, inputs: str) -> None:
        if not agree(actual, call.output):
            raise Mismatch(f"the captured graph gives another result than the model on {inputs}")
        for name in self.changed_arguments:
            if not agree(arguments_after[name], call.arguments_after[name]):
                raise Mismatch(f"the captured graph leaves another {name} than the model on {inputs}")


def _sealed(arguments: Mapping[str, Any], places: list[Place]) -> dict[str, Any]:
    """By name, the objects that are neither taken apart nor constants, such as a deque or one with slots."""
    parts = {f"{place.name}[{key!r}]": part for place in places for key, part in place.before.items()}
    opened = {id(place.container) for place in places}
    return {
        f"{name}[{index}]" if isinstance(value, tuple) else name: leaf
        for name, value in {**arguments, **parts}.items()
        for index, leaf in enumerate(value if isinstance(value, tuple) else [value])
        if not (
            id(leaf) in opened or is_literal(leaf) or isinstance(leaf, torch.Tensor | tuple) or callable(leaf)
        )
    }


def _fingerprint(value: Any) -> tuple[str, str]:
    try:
        return description_of(value), repr(object.__getstate__(value))
    except TypeError:  # a class that is written in C
        return description_of(value), ""


def _refuse_shared(changed: list[Place], example: Mapping[str, Any]) -> None:
    """Front ends work on copies, in which a container that is given twice is two."""
    names: dict[int, list[str]] = defaultdict(list)
    for place in places_in(example):
        names[id(place.container)].append(place.name)
    for shared in names.values():
        if len(shared) > 1 and any(place.name in shared for place in changed):
            raise _LostChange(
                f"forward changes {shared[0]}, which in the example is the same object as {shared[1]}. "
                "Give each a container of its own."
            )


def agree(actual: Any, expected: Any) -> bool:
    same_structure = pattern_of(actual, _anything) == pattern_of(expected, _anything)
    return same_structure and all(map(_agree, leaves_of(actual), leaves_of(expected)))


def _anything(leaf: Any) -> bool:
    return True


def _agree(got: Any, wanted: Any) -> bool:
    if not isinstance(wanted, torch.Tensor):
        return not isinstance(got, torch.Tensor) and description_of(got) == description_of(wanted)
    if not isinstance(got, torch.Tensor) or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not (wanted.is_floating_point() or wanted.is_complex()) or not wanted.numel():
        return torch.equal(got, wanted)
    # Masks hold huge numbers, which must not set the tolerance for the rest.
    sizes = wanted.abs().nan_to_num(0, 0, 0)
    slack = 1e-4 * float(sizes.masked_fill(sizes > 1e30, 0).max())
    return torch.allclose(got, wanted, 1e-4, slack, equal_nan=True)


def varied(arguments: Mapping[str, Any]) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)

    def vary(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or not leaf.numel() or leaf.layout != torch.strided:
            return leaf
        values = leaf.detach().flatten().clone()
        is_flat = bool((values == values[0]).all())
        if leaf.is_floating_point():
            noise = torch.rand(values.shape, generator=generator).to(values)
            values = values + noise - 1 if is_flat and values[0] == 0 else values * (1 - noise / 2)
        elif is_flat and len(values) > 1 and values[0] in (0, 1):
            values[-1] = not values[0]
        elif leaf.dtype != torch.bool:
            values = values.roll(1) if values.max() > 1 and leaf.dim() > 1 else values
        return torch.empty_like(leaf).copy_(values.view(leaf.shape))

    return map_leaves(dict(arguments), vary)


def _plain_state(model: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): list(value) if isinstance(value, list) else value
        for path, module in model.named_modules()
        for name, value in own_state(module)
    }


def _is_other_tensor(before: Any, after: Any) -> bool:
    are_dense = all(isinstance(x, torch.Tensor) and x.layout == torch.strided for x in (before, after))
    return are_dense and before.shape == after.shape and not torch.equal(before, after)


def _differs(before: Any, after: Any) -> bool:
    if isinstance(before, list) and isinstance(after, list):
        return len(before) != len(after) or any(map(_differs, before, after))
    return before != after if type(before) is type(after) in (int, float, str, bool) else before is not after
