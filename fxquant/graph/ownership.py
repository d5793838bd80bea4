"""Lets a dropped model be freed at once.

torch's graph points back to its module. With that cycle, the weights stay until the cycle collector's next full
pass, which counts objects and not bytes, so a server that swaps models can run out of memory first.
"""

import weakref

from torch.fx import Graph, GraphModule

_owners: weakref.WeakKeyDictionary[Graph, weakref.ref[GraphModule]] = weakref.WeakKeyDictionary()


class _WeaklyOwnedGraph(Graph):
    @property
    def owning_module(self) -> GraphModule | None:
        owner = _owners.get(self)
        return None if owner is None else owner()

    @owning_module.setter
    def owning_module(self, model: GraphModule | None) -> None:
        if model is None:
            _owners.pop(self, None)
        else:
            _owners[self] = weakref.ref(model)


def own_weakly(model: GraphModule) -> None:
    """Whoever works on `model`'s nodes must hold on to `model` too."""
    graph = model.graph
    if type(graph) is Graph:
        graph.owning_module = None
        graph.__class__ = _WeaklyOwnedGraph
        graph.owning_module = model
