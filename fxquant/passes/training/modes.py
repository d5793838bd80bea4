"""Gives a model that is prepared for training the float model's modes, and what its own `train()` does to them."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fxquant.capture.copies import copy_model
from fxquant.graph.edits import safe_name
from fxquant.graph.modes import MODE_CALLS, ModeChange, OwnModes


class Counterparts:
    """Which module of `prepared` stands for which of `source`, the float model whose layers it holds.

    `made_for` has the float path for each module that a pass made. Containers are known by their paths.
    """

    def __init__(self, prepared: nn.Module, source: nn.Module, made_for: Mapping[nn.Module, str]) -> None:
        self.prepared, self.source = prepared, source
        paths = {module: path for path, module in source.named_modules()}
        self._known = {**paths, **made_for}
        self._float_paths = set(paths.values())

    def float_paths(self, root: nn.Module | None = None, at: str = "") -> dict[str, str]:
        """For each module of `root`, which lies at `at`, the path of the float module whose mode it takes."""
        found: dict[str, str] = {}
        for path, module in (root or self.prepared).named_modules():
            full = f"{at}.{path}".strip(".")
            by_place = full if full in self._float_paths else found[path.rpartition(".")[0]]
            found[path] = self._known.get(module, by_place)
        return found

    def homes(self, float_paths: set[str]) -> dict[str, str]:
        """The module that holds each float module's mode. An empty one is added where there is none."""
        found: dict[str, str] = {}
        for path, float_path in self.float_paths().items():
            if path == float_path or float_path not in found:
                found[float_path] = path
        return {path: found[path] if path in found else self._add_home(path) for path in sorted(float_paths)}

    def _add_home(self, float_path: str) -> str:
        owner, names = self.prepared, []
        for name in map(safe_name, float_path.split(".")):
            while hasattr(owner, name) and not isinstance(getattr(owner, name), nn.Module):
                name += "_"
            if not hasattr(owner, name):
                owner.add_module(name, nn.Module())
            owner = getattr(owner, name)
            names.append(name)
        self._known[owner] = float_path
        return ".".join(names)

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        for path, float_path in self.float_paths().items():
            self.prepared.get_submodule(path).training = modes[float_path]

    def keep_own_train(self) -> None:
        """Record what `train()` and `eval()` do wherever they are overridden, for the containers to repeat."""
        if not any(map(_overrides_modes, self.source.modules())):
            return
        trial = copy_model(self.source)
        names = {id(parameter): name for name, parameter in self.source.named_parameters()}
        for path, container in self.prepared.named_modules():
            is_container = container is self.prepared or type(container) is nn.Module
            if not (is_container and path in self._float_paths):
                continue
            if any(map(_overrides_modes, trial.get_submodule(path).modules())):
                modules = self.float_paths(container, path)
                parameters = {own: names[id(p)] for own, p in container.named_parameters() if id(p) in names}
                if container is not self.prepared:
                    container.__class__ = OwnModes
                vars(container)["mode_changes"] = {
                    name: _change(trial, path, call, modules, parameters) for name, call in MODE_CALLS.items()
                }


def modes_of(model: nn.Module) -> dict[str, bool]:
    return {path: module.training for path, module in model.named_modules()}


def _overrides_modes(module: nn.Module) -> bool:
    methods = ((getattr(module, name), getattr(nn.Module, name)) for name in ("train", "eval"))
    return any(getattr(own, "__func__", None) is not plain for own, plain in methods)


def _change(
    trial: nn.Module,
    path: str,
    call: Callable[[nn.Module], Any],
    modules: Mapping[str, str],
    parameters: Mapping[str, str],
) -> ModeChange:
    """The call is made with every flag off, and with every flag on. A flag that ends alike is one that it sets."""
    ends = []
    for start in (False, True):
        for module in trial.modules():
            module.training = start
        for parameter in trial.parameters():
            parameter.requires_grad_(start and parameter.is_floating_point())
        with contextlib.suppress(Exception):  # a module may refuse a mode, and then stays as it is
            call(trial.get_submodule(path))
        ends.append((modes_of(trial), {name: p.requires_grad for name, p in trial.named_parameters()}))
    modes, trained = (dict(off.items() & on.items()) for off, on in zip(*ends, strict=True))
    return ModeChange(
        {own: modes.get(float_path) for own, float_path in modules.items()},
        {own: trained[name] for own, name in parameters.items() if name in trained},
    )
