"""The shapes in a model's graphs on a given input, as opposed to the example."""

import contextlib
import functools
from typing import Any

import torch
from torch import nn

from fxquant.capture.batches import Arguments
from fxquant.capture.structure import cloned
from fxquant.debug.parts import evaluating, graphs_in, inside
from fxquant.debug.replay import Walker
from fxquant.eager.graphs.gate import fused_parts
from fxquant.graph.edits import module_of
from fxquant.nn.region import Region
from fxquant.program import shapes


def shapes_on(model: nn.Module, arguments: Arguments) -> dict[str, tuple[int, ...]]:
    """By the ids of the outline's entries. Of a graph that is called several times, in its first call."""
    graphs, calls = graphs_in(model) | fused_parts(model), dict[str, Arguments]()
    found: dict[str, tuple[int, ...]] = {}

    def noting(path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        calls.setdefault(path, (cloned(args), cloned(kwargs)))
        return forward(*args, **kwargs)

    with evaluating(model), contextlib.ExitStack() as undo:
        for path, graph in graphs.items():  # a gate calls `forward` itself, so a hook would not run
            vars(graph)["forward"] = functools.partial(noting, path, graph.forward)
            undo.callback(vars(graph).pop, "forward", None)
        model(*cloned(arguments[0]), **cloned(arguments[1]))
    with evaluating(model):
        for path, call in calls.items():
            own: dict[str, Any] = {}
            for node, value in Walker(graphs[path], call).walk():
                if isinstance(value, torch.Tensor):
                    own[node.name] = value.shape
                elif isinstance(region := module_of(node), Region):
                    sources: Any = node.args
                    inner = shapes.infer(
                        region.program, region.constants, [own[each.name] for each in sources]
                    )
                    own |= {f"{node.name}/{name}": shape for name, shape in inner.items()}
            found |= {inside(path, name): tuple(shape) for name, shape in own.items()}
    return found
