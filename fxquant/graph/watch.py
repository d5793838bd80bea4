"""Lets tools see the graph after each pass, though passes know nothing of the tools."""

from collections.abc import Callable

from torch.fx import GraphModule

Watcher = Callable[[str, GraphModule], None]
_watchers: list[Watcher] = []


def watch(watcher: Watcher) -> None:
    """Call `watcher(pass name, model)` after every pass. It must not change the model, nor run it."""
    _watchers.append(watcher)


def after_pass(name: str, model: GraphModule) -> None:
    for watcher in _watchers:
        watcher(name, model)
