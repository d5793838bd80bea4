"""A graph that stands for a module, and the shortest way to call it."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxquant.backends.executor import Executable
from fxquant.capture.conditions import Condition, Expected, check_inputs
from fxquant.capture.half import widened
from fxquant.capture.structure import map_leaves
from fxquant.eager.graphs.forms import cast_leaves
from fxquant.eager.graphs.templates import Likeness
from fxquant.graph.edits import module_of, respell
from fxquant.graph.model import Model
from fxquant.nn.region import Region


@dataclass(frozen=True)
class Fused:
    graph: Model
    likeness: Likeness
    weights: int
    """`Guard.checksum`."""
    dtypes: tuple[torch.dtype | None, ...] = ()
    """Those of the output's leaves, for a module in half precision. The graph is in float32."""

    def __call__(self, args: Any, kwargs: Any) -> Any:
        forward = self.graph if "forward" in vars(self.graph) else self._forward  # `profile` sets one
        if not self.dtypes:
            return forward(*args, **kwargs)
        return cast_leaves(forward(*map_leaves(args, widened), **map_leaves(kwargs, widened)), self.dtypes)

    @functools.cached_property
    def _forward(self) -> Callable[..., Any]:
        """The graph's code without the checks that would take longer than a small block's kernels.

        A region would look at its buffers and for tracers in each call. The gate has done both.
        """
        twin = copy.copy(self.graph)
        for node in list(twin.graph.nodes):
            if isinstance(region := module_of(node), Region) and region.missing_range is None:
                respell(node, "call_function", _runner(region.executable), node.args)
            elif node.target is check_inputs:
                inputs, expected, conditions = node.args
                respell(node, "call_function", _checker(tuple(expected), tuple(conditions)), inputs)
        twin.recompile()
        return twin.forward


def _runner(executable: Executable) -> Callable[..., Any]:
    def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return executable(inputs)

    return run


@functools.lru_cache(maxsize=64)
def _checker(expected: tuple[Expected, ...], conditions: tuple[Condition, ...]) -> Callable[..., None]:
    """Like blocks share one, so only the first of them checks a new length."""
    passed: list[object] = [None]

    def check(inputs: Sequence[torch.Tensor]) -> None:
        if (signature := [(x.shape, x.dtype) for x in inputs]) != passed[0]:
            check_inputs(inputs, expected, conditions)
            passed[0] = signature

    return check
