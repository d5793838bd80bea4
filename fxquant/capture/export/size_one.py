"""Lets an exported graph take a size of 1 where the model asks about it and then does the same anyway.

Hugging Face's attention asks whether there is more than one token, for example. The answer leaves a condition
that would refuse a single token. It is lifted only if the model is seen to run the same float ops at that size,
and the graph to give the model's results. An example that has a size of 1 itself is captured at 2 in the same way.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Interpreter
from torch.overrides import TorchFunctionMode

from fxquant.capture.boundary import Boundary, returned_leaves
from fxquant.capture.checks.oracle import Oracle, agree, varied
from fxquant.capture.conditions import Condition, check_inputs, first_failure
from fxquant.capture.flat import FlatGraph
from fxquant.capture.structure import cloned, map_leaves
from fxquant.graph.example import trial_run

_MOVES = ("__get__", "__getitem__", "contiguous", "view", "reshape", "expand", "to")


def allow_sizes_of_one(graph: GraphModule, model: nn.Module, boundary: Boundary) -> None:
    (check,) = graph.graph.find_nodes(op="call_function", target=check_inputs)
    shapes = [tuple(leaf.shape) for leaf in boundary.leaves()]
    for axes in _axes_that_go_together(shapes):
        conditions: Any = check.args[2]
        at_one, at_two = (_resized(shapes, axes, size) for size in (1, 2))
        if first_failure(conditions, at_one) is None or first_failure(conditions, at_two) is not None:
            continue
        check.update_arg(2, lifted(conditions, axes[0], at_one))
        if not _acts_alike(graph, model, _cut(boundary, at_one), _cut(boundary, at_two)):
            check.update_arg(2, conditions)


def lifted(
    conditions: Sequence[Condition], axis: tuple[int, int], at_one: Sequence[Sequence[int]]
) -> tuple[Condition, ...]:
    """`conditions`, where those that the shapes `at_one` break are waived if that axis of that input is 1."""
    is_one = ("==", ("size", *axis), 1)
    return tuple(
        (("or", is_one, term), line) if first_failure([(term, line)], at_one) else (term, line)
        for term, line in conditions
    )


def holds_for_example(flat: FlatGraph, model: nn.Module, boundary: Boundary, larger: Sequence[Any]) -> bool:
    """Whether a graph that was captured on the `larger` leaves is also right where the example has a size of 1."""
    supply = iter(larger)
    grown = map_leaves(
        dict(boundary.arguments), lambda leaf: next(supply) if boundary.is_free(leaf) else leaf
    )
    if _float_ops(model, boundary) != _float_ops(model, boundary.with_arguments(grown)):
        return False
    for leaves in (boundary.leaves(), boundary.with_arguments(varied(boundary.arguments)).leaves()):
        with trial_run(model):
            expected = returned_leaves(boundary.traced_call(model, cloned(leaves)))
        with trial_run(model):
            if not agree(list(_FlatRunner(flat).run(*cloned(leaves))), expected):
                return False
    return True


class _FlatRunner(Interpreter):
    def __init__(self, flat: FlatGraph) -> None:
        super().__init__(nn.Module(), graph=flat.graph)
        self.attributes, self.extra_traceback = flat.attributes, False

    def fetch_attr(self, target: str) -> Any:
        return self.attributes[target]


def _axes_that_go_together(shapes: list[tuple[int, ...]]) -> Iterator[list[tuple[int, int]]]:
    for axis, size in dict.fromkeys(pair for shape in shapes for pair in enumerate(shape) if pair[1] > 1):
        yield [(number, axis) for number, shape in enumerate(shapes) if shape[axis : axis + 1] == (size,)]


def _resized(shapes: list[tuple[int, ...]], axes: list[tuple[int, int]], size: int) -> list[tuple[int, ...]]:
    return [
        tuple(size if (number, axis) in axes else length for axis, length in enumerate(shape))
        for number, shape in enumerate(shapes)
    ]


def _cut(boundary: Boundary, shapes: list[tuple[int, ...]]) -> Boundary:
    supply = iter(shapes)

    def cut(leaf: Any) -> Any:
        return leaf[tuple(map(slice, next(supply)))].clone() if boundary.is_free(leaf) else leaf

    return boundary.with_arguments(map_leaves(dict(boundary.arguments), cut))


def _acts_alike(graph: GraphModule, model: nn.Module, at_one: Boundary, at_two: Boundary) -> bool:
    try:
        if _float_ops(model, at_one) != _float_ops(model, at_two):
            return False
        Oracle(model, at_one).check_results(graph)
    except Exception:  # the user's code can fail in any way, and then the condition stays
        return False
    return True


def _float_ops(model: nn.Module, boundary: Boundary) -> Counter[str]:
    names: Counter[str] = Counter()

    class Log(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
            if is_float and func.__name__ not in _MOVES:
                names[func.__name__] += 1
            return result

    leaves = [leaf.clone() for leaf in boundary.leaves()]
    with trial_run(model), Log():
        boundary.call(model, leaves)
    return names
