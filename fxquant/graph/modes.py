"""Train and eval mode in a model that is prepared for training: which graph runs, and what `train()` does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from fxquant.core.errors import warn
from fxquant.graph.frozen import FrozenGraph
from fxquant.graph.meta import Meta


@dataclass(frozen=True)
class ModeGraph:
    """The model's code, as captured with its modules in certain modes."""

    graph: FrozenGraph | None
    """None is the model's own `graph`."""
    training: bool
    """The mode of the model itself."""
    assumes: Mapping[str, bool]
    """By path, the modes that the graph has built in. Modules that it calls look at their own."""
    sets: Mapping[str, bool] = field(default_factory=dict)
    """By path, the modes that the model's code puts modules in on each call."""

    def misfit(self, model: nn.Module) -> str | None:
        """The path of a module that is in another mode than the graph assumes."""
        misfits = (path for path, mode in self.assumes.items() if model.get_submodule(path).training != mode)
        return next(misfits, None)


MODE_GRAPHS = Meta[tuple[ModeGraph, ...]]("mode_graphs")
"""Those that a model for training chooses among in each call."""
TRAINING_GRAPH = Meta[FrozenGraph]("training_graph")
"""What pickles of version 0.1 hold instead."""


def mode_graphs(model: nn.Module) -> Sequence[ModeGraph]:
    if frozen := TRAINING_GRAPH.get(model):
        return ModeGraph(None, False, {}), ModeGraph(frozen, True, {})
    return MODE_GRAPHS.get(model) or ()


def running_graph(model: nn.Module, graphs: Sequence[ModeGraph]) -> ModeGraph:
    """One that fits the modules' modes, or else one for the mode of `model` itself."""
    likeliest = sorted(graphs, key=lambda graph: graph.training != model.training)
    return next((graph for graph in likeliest if graph.misfit(model) is None), likeliest[0])


def by_mode(graphs: Sequence[ModeGraph], forwards: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """A `forward` method that picks among `forwards`, the code of each of `graphs`."""
    code = dict(zip(map(id, graphs), forwards, strict=True))

    def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        graph = running_graph(model, graphs)
        if (path := graph.misfit(model)) is not None:
            ran, asked = ("train", "eval") if graph.assumes[path] else ("eval", "train")
            warn(
                f"{path or 'The model'} is in {asked} mode, but runs its code for {ran} mode, as this mix of "
                "modes was not captured. Put the float model's modules in these modes, and prepare it then."
            )
        for path, mode in graph.sets.items():
            model.get_submodule(path).training = mode
        # An error inside one of the graph's no_grad blocks must not leave gradients off.
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            return code[id(graph)](model, *args, **kwargs)

    return forward


@dataclass(frozen=True)
class ModeChange:
    """What a call of a float module's own `train` or `eval` does to all that is inside it."""

    modes: Mapping[str, bool | None]
    """By path. None leaves a module's mode as it is."""
    requires_grad: Mapping[str, bool]


MODE_CALLS: dict[str, Callable[[nn.Module], Any]] = {
    "train(True)": lambda module: module.train(True),
    "train(False)": lambda module: module.train(False),
    "eval()": lambda module: module.eval(),
}


class OwnModes(nn.Module):
    """Stands for a float module that overrides `train` or `eval`, or holds one that does.

    `mode_changes`, if it is set, has a `ModeChange` for each of `MODE_CALLS`. They are data, so a prepared model
    does not need the float model's classes.
    """

    def train(self, mode: bool = True) -> Self:
        return _change_modes(self, f"train({mode})", mode)

    def eval(self) -> Self:
        return _change_modes(self, "eval()", False)


def _change_modes(owner: Any, call: str, mode: bool) -> Any:
    change = vars(owner).get("mode_changes", {}).get(call)
    if change is None:
        return nn.Module.train(owner, mode)
    before = {path: (module, module.training) for path, module in owner.named_modules()}
    nn.Module.train(owner, mode)
    for path in before.keys() & change.modes.keys():
        module, was_training = before[path]
        module.training = was_training if change.modes[path] is None else change.modes[path]
    for name, parameter in owner.named_parameters():
        parameter.requires_grad_(change.requires_grad.get(name, parameter.requires_grad))
    return owner
