"""One call of the float model with gradients on, to learn what its training depends on besides its arithmetic."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxquant.capture.autograd_watch import AutogradWatch
from fxquant.capture.batches import Arguments
from fxquant.capture.copies import sibling
from fxquant.capture.flat import ONE_TRACER_AT_A_TIME
from fxquant.capture.layers import is_layer
from fxquant.capture.structure import cloned, map_leaves
from fxquant.core.forks import no_forks
from fxquant.core.torch_private.autograd import backward_hooks, saved_tensor_hooks
from fxquant.core.torch_private.graphs import DropoutBase
from fxquant.graph.example import tensors_in
from fxquant.graph.macs import MacCounter


@dataclass
class Survey:
    modes: dict[str, bool] = field(default_factory=dict)
    """By path, the `training` flags that the call read."""
    sets: dict[str, bool] = field(default_factory=dict)
    """Those that it changed, as a `forward` does that calls `self.backbone.eval()`."""
    steers_gradients: bool = False
    """Whether a graph of the arithmetic alone would have other gradients."""
    hooks_tensors: bool = False
    with_layers: set[type] = field(default_factory=set)
    """The custom Functions that call modules, convs or linears. Kept whole, they would hide those."""
    recomputes: bool = False
    """Whether it uses gradient checkpointing, or otherwise chooses how tensors are kept for backward."""
    legacy_hooks: list[str] = field(default_factory=list)
    """The paths of the modules, other than layers, that have a hook from `register_backward_hook`."""


def survey(model: nn.Module, example: Arguments) -> Survey:
    """`model`, in its present modes, on the example. If it fails there, capturing it will tell why."""
    surveyor, private = _Surveyor(), sibling(model)
    found = surveyor.found
    for path, module in private.named_modules():
        hooks = backward_hooks(module)
        if any(hooks) and (not is_layer(module) or not any(True for _ in module.parameters())):
            found.steers_gradients |= bool(hooks.full or hooks.pre)
            found.legacy_hooks += [path] if hooks.legacy and not is_layer(module) else []
        if not (is_layer(module) and isinstance(module, DropoutBase) and module.p == 0):
            _note_reads_of_mode(module, path, found.modes)
        module.register_forward_pre_hook(surveyor.on_module)
    with (
        no_forks(),
        ONE_TRACER_AT_A_TIME,
        torch.random.fork_rng(devices=[]),
        surveyor.watching(),
        contextlib.suppress(Exception),
    ):
        args, kwargs = map_leaves(cloned(example), tracked)
        private(*args, **kwargs)
    after = {path: vars(module)["training"] for path, module in private.named_modules()}
    found.sets = {p: after[p] for p, m in model.named_modules() if after.get(p, m.training) != m.training}
    return found


def tracked(leaf: Any) -> Any:
    """For a float tensor, a copy that has a gradient and that a model may write to."""
    is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    return leaf.requires_grad_().clone() if is_float else leaf


def _note_reads_of_mode(module: nn.Module, path: str, modes: dict[str, bool]) -> None:
    def read(module: nn.Module) -> bool:
        return modes.setdefault(path, vars(module)["training"])

    def write(module: nn.Module, mode: bool) -> None:
        vars(module)["training"] = mode

    kind: Any = type(module)
    try:
        module.__class__ = type(kind)(kind.__name__, (kind,), {"training": property(read, write)})
    except Exception:  # a class may refuse subclasses in any way
        read(module)


class _Surveyor(AutogradWatch):
    def __init__(self) -> None:
        super().__init__()
        self.found = Survey()
        self.module_calls = 0
        self.outer_hooks = saved_tensor_hooks()

    def on_module(self, *_: Any) -> None:
        self.module_calls += 1

    def on_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        found, result = self.found, func(*args, **kwargs)
        found.recomputes |= saved_tensor_hooks() != self.outer_hooks
        found.hooks_tensors |= func in (torch.Tensor.register_hook, torch.Tensor.retain_grad)
        found.steers_gradients |= func in (torch.Tensor.register_hook, torch.Tensor.detach_)
        if not self.tracks_gradients and (tensors_in(result) or func is torch.Tensor.__setitem__):
            operands = tensors_in([args, kwargs])
            found.steers_gradients |= any(x.requires_grad or isinstance(x, nn.Parameter) for x in operands)
        return result

    def on_function(self, function: Any, forward: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        calls = self.module_calls
        with MacCounter() as counter:
            result = forward()
        is_checkpoint = self.module_calls > calls or function.__module__ == "torch.utils.checkpoint"
        self.found.recomputes |= is_checkpoint
        if is_checkpoint or counter.macs:
            self.found.with_layers.add(function)
        else:
            self.found.steers_gradients = True
        return result
