"""Private torch interfaces that tell how a model steers its backward pass."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

SET_GRAD_ENABLED = torch._C._set_grad_enabled
"""What `no_grad`, `enable_grad` and `set_grad_enabled` call. A `TorchFunctionMode` sees it."""


class BackwardHooks(NamedTuple):
    full: list[Callable[..., Any]]
    pre: list[Callable[..., Any]]
    legacy: list[Callable[..., Any]]
    """From `register_backward_hook`, which hooks whichever op the module happens to end with."""


def backward_hooks(module: nn.Module) -> BackwardHooks:
    hooks, pre = list(module._backward_hooks.values()), list(module._backward_pre_hooks.values())
    return BackwardHooks(hooks, pre, []) if module._is_full_backward_hook else BackwardHooks([], pre, hooks)


def remove_backward_hooks(module: nn.Module) -> None:
    """The old tables stay as they are, so that they can be put back."""
    vars(module).update(_backward_hooks=OrderedDict(), _backward_pre_hooks=OrderedDict())


def copy_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Register `source`'s hooks on `target`, as `deepcopy` does not. Returns whether there were any."""
    before, after = source._backward_hooks or {}, source._post_accumulate_grad_hooks or {}
    if before or after:
        was_trained = target.requires_grad
        target.requires_grad_()
        for hook in before.values():
            target.register_hook(hook)
        for hook in after.values():
            target.register_post_accumulate_grad_hook(hook)
        target.requires_grad_(was_trained)
    return bool(before or after)


def saved_tensor_hooks() -> Any:
    """The innermost `saved_tensors_hooks` that are in force, as under non-reentrant checkpointing, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
