"""The torch.export front end. It runs the model's Python code on tensors that have sizes but no values."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from fxquant.capture.boundary import Boundary
from fxquant.capture.conditions import Condition, check_inputs, first_failure
from fxquant.capture.export.graph import flat_graph
from fxquant.capture.export.guards import GuardLog
from fxquant.capture.export.size_one import holds_for_example, lifted
from fxquant.capture.flat import ONE_TRACER_AT_A_TIME, FlatGraph
from fxquant.capture.layers import layer_settings, reconfigured_layers
from fxquant.capture.shadowing import shadowed_builtins
from fxquant.capture.structure import leaves_of, parts_of
from fxquant.core.errors import CaptureError, ConfigError
from fxquant.core.forks import no_forks
from fxquant.core.torch_private import exporting
from fxquant.graph.facts import record

Axes = set[tuple[int, int]]
"""Pairs of an input's number and one of its axes."""
_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class _Export:
    program: Any
    inputs: list[Node]
    output: Any
    conditions: tuple[Condition, ...]
    reconfigured: set[str]
    """The paths of the layers whose settings `forward` assigns to."""

    def flat(self, model: nn.Module) -> FlatGraph:
        is_traced = [isinstance(leaf, _TRACED) for leaf in leaves_of(self.output)]
        return flat_graph(self.program, model, self.output, is_traced, self.reconfigured)


def trace(
    fresh_model: Callable[[], nn.Module], boundary: Boundary, dynamic_shapes: Any
) -> tuple[FlatGraph, nn.Module]:
    """The graph, and the copy of the model whose modules it calls. Exporting can leave a copy unfit for reuse."""
    leaves = [leaf.detach().contiguous().clone() for leaf in boundary.leaves()]
    if dynamic_shapes is None:
        exported = _with_free_sizes(fresh_model, boundary, leaves)
    else:
        exported = _export(fresh_model(), boundary, leaves, _per_leaf(dynamic_shapes, boundary))
    flat = exported.flat(model := fresh_model())
    add_input_check(flat, boundary, exported.conditions)
    return flat, model


def add_input_check(flat: FlatGraph, boundary: Boundary, conditions: tuple[Condition, ...]) -> None:
    placeholders = flat.graph.find_nodes(op="placeholder")
    inputs = zip(placeholders, boundary.leaf_names(), boundary.leaves(), strict=True)
    tensors = {node: (name, x.dim(), x.dtype) for node, name, x in inputs if isinstance(x, torch.Tensor)}
    with flat.graph.inserting_before(next(node for node in flat.graph.nodes if node.op != "placeholder")):
        check = flat.graph.call_function(check_inputs, (tuple(tensors), tuple(tensors.values()), conditions))
    record(check, name="inputs:check", effect=True)


def _with_free_sizes(fresh_model: Callable[[], nn.Module], boundary: Boundary, leaves: list[Any]) -> _Export:
    """A size of 1 often ends up fixed, though the model takes any. Then a larger example is tried."""
    shapes = [leaf.shape for leaf in leaves]
    ones = {(number, axis) for number, shape in enumerate(shapes) for axis, n in enumerate(shape) if n == 1}
    batch = {(number, axis) for number, axis in ones if axis == 0}

    def attempt(grown: Axes, fixed: Axes) -> _Export:
        factors = [[1 + ((number, a) in grown) for a in range(x.dim())] for number, x in enumerate(leaves)]
        examples = list(map(torch.Tensor.repeat, leaves, factors)) if grown else leaves
        dims = [
            {axis: torch.export.Dim.AUTO for axis in range(len(shape)) if (number, axis) not in fixed}
            for number, shape in enumerate(shapes)
        ]
        exported = _export(fresh_model(), boundary, examples, dims, fixes_sizes=True)
        if first_failure(exported.conditions, shapes) is None:
            return exported
        is_one_axis = len({axis for _, axis in grown}) == 1
        if is_one_axis and holds_for_example(exported.flat(fresh_model()), fresh_model(), boundary, examples):
            return replace(exported, conditions=lifted(exported.conditions, min(grown), shapes))
        raise CaptureError("the captured graph does not hold for the example's sizes")

    def takes(exported: _Export, grown: Axes) -> bool:
        larger = [
            [n + ((number, a) in grown) for a, n in enumerate(shape)] for number, shape in enumerate(shapes)
        ]
        return first_failure(exported.conditions, larger) is None

    every = {(number, axis) for number, shape in enumerate(shapes) for axis in range(len(shape))}
    second = {(number, axis) for number, axis in ones if axis == 1}  # the batch of a sequence-first model
    none: Axes = set()
    # Axes to grow and axes to fix, likeliest first.
    plans = [(batch, none), (batch, ones - batch), (ones, none), (second, ones - second)]
    plans += [(none, none), (none, ones), (none, every)]
    best: _Export | None = None
    for index, (grown, fixed) in enumerate(plans):
        if (grown, fixed) in plans[:index]:
            continue
        if best is not None and (takes(best, grown) or (takes(best, batch) and not batch <= grown)):
            continue
        try:
            best = attempt(grown, fixed)
        except Exception as error:  # the user's code can fail in any way
            if exporting.is_data_dependent(error) or (best is None and (grown, fixed) == plans[-1]):
                raise
    assert best is not None
    return best


class _OnLeaves(nn.Module):
    """The model as a function from tensors to tensors, which export needs no registered types for."""

    def __init__(self, model: nn.Module, call: Callable[[nn.Module, Sequence[Any]], list[Any]]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *leaves: torch.Tensor) -> list[Any]:
        return self.call(self.model, leaves)


def _export(
    model: nn.Module,
    boundary: Boundary,
    leaves: Sequence[Any],
    dims: Sequence[Any],
    fixes_sizes: bool = False,
) -> _Export:
    log, outputs, settings = GuardLog(fixes_sizes), [], layer_settings(model)
    reconfigured: set[str] = set()

    def call(module: nn.Module, fakes: Sequence[Any]) -> list[Any]:
        with (
            log.watching(fakes),
            shadowed_builtins(module, {"len": _length}),
            exporting.rolled_recurrences(),
            PoolsInTwoAxes(),
        ):
            outputs.append(boundary.traced_call(module, fakes))
        reconfigured.update(reconfigured_layers(module, settings))
        return [leaf for leaf in leaves_of(outputs[-1]) if isinstance(leaf, _TRACED)]

    with (
        no_forks(),
        ONE_TRACER_AT_A_TIME,
        _quiet(),
        exporting.export_settings(),
        exporting.plain_transformers(),
        torch.no_grad(),
    ):
        free = (tuple(dims),) if leaves else None
        program = torch.export.export(
            _OnLeaves(model, call), tuple(leaves), dynamic_shapes=free, strict=False
        )
    names = program.graph_signature.user_inputs
    inputs = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    conditions = log.conditions(program.graph, [node.meta["val"] for node in inputs])
    return _Export(program, inputs, outputs[-1], conditions, reconfigured)


class PoolsInTwoAxes(TorchFunctionMode):
    """torch's 1-d max pool reads plain sizes, which would fix the length. Its 2-d one does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_pool = func in (torch.max_pool1d, F.max_pool1d) and not (kwargs or {}).get("return_indices")
        return (_max_pool1d if is_pool else func)(*args, **(kwargs or {}))


def _max_pool1d(
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> torch.Tensor:
    window = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    pairs: Any = [(unit, own[0] if isinstance(own, tuple | list) else own) for unit, own in window]
    return torch.max_pool2d(input.unsqueeze(-2), *pairs, ceil_mode).select(-2, 0)  # type: ignore[call-arg]


def _length(value: Any) -> Any:
    """Python's `len` must give an int, which would fix the batch size."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Export logs, warns and prints about attempts that may fail, in terms that users cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _per_leaf(dynamic_shapes: Any, boundary: Boundary) -> list[Any]:
    """`torch.export`'s `dynamic_shapes`, which follows the model's arguments, for each free leaf."""
    given = boundary.as_called()
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) == len(given):
        dynamic_shapes = dict(zip(given, dynamic_shapes, strict=True))
    extras = {name: value for name, value in boundary.arguments.items() if name not in given}
    if not isinstance(dynamic_shapes, Mapping) or not set(dynamic_shapes) <= {*given, *extras}:
        raise ConfigError(
            f"dynamic_shapes does not fit the example's arguments ({', '.join(given)}). Pass a dict by "
            "those names, or a tuple with one item for each, as torch.export takes."
        )

    def pick(value: Any, spec: Any, name: str) -> Iterator[Any]:
        if (found := parts_of(value)) is None:
            yield from [spec] if boundary.is_free(value) else []
            return
        specs = ("", {}) if spec is None else parts_of(spec)
        if specs is None or not set(specs[1]) <= set(found[1]):
            raise ConfigError(
                f"dynamic_shapes for {name} does not have that argument's structure. Give it one."
            )
        for key, part in found[1].items():
            yield from pick(part, specs[1].get(key), f"{name}[{key!r}]")

    def spec_of(name: str, value: Any) -> Any:
        is_var_keyword = boundary.signature.parameters[name].kind.name == "VAR_KEYWORD"
        by_key = {key: dynamic_shapes.get(key) for key in value} if is_var_keyword else None
        return dynamic_shapes.get(name, by_key)

    return [
        spec for name, value in boundary.arguments.items() for spec in pick(value, spec_of(name, value), name)
    ]
