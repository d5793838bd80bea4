"""What a training graph calls to steer its backward pass as the float model's code did. None holds state."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import BackwardHook

from fxquant.core.torch_private.autograd import backward_hooks


def pause_gradients() -> bool:
    """Starts a `no_grad` block. Returns the caller's grad mode."""
    was_enabled = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    return was_enabled


def resume_gradients(was_enabled: bool) -> None:
    torch.set_grad_enabled(was_enabled)


class FunctionCall(nn.Module):
    """Applies a custom `autograd.Function`. `constants` are the arguments that a graph cannot hold, by position."""

    def __init__(self, function: Any, constants: Mapping[int, Any]) -> None:
        super().__init__()
        self.function, self.constants = function, dict(constants)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function.apply(*(self.constants.get(i, arg) for i, arg in enumerate(args)), **kwargs)


class TensorHook(nn.Module):
    """`x.register_hook(hook)`."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        super().__init__()
        self.hooks = (hook,)

    def forward(self, x: torch.Tensor) -> None:
        if x.requires_grad:
            x.register_hook(self.hooks[0])


class ModuleHooks(nn.Module):
    """The backward hooks of a module whose code is part of the graph. It is called on the module's
    arguments, and then on its results, and returns them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        hooks = backward_hooks(module)
        self.hooked = (module, hooks.full, hooks.pre)
        self.open_call: BackwardHook | None = None

    def forward(self, are_results: bool, *values: Any) -> Any:
        if not are_results:
            self.open_call = BackwardHook(*self.hooked)
            return self.open_call.setup_input_hook(values)
        call, self.open_call = self.open_call, None
        assert call is not None
        return call.setup_output_hook(values)
