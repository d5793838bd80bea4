"""Private parts of `nn.Module` and of its wrappers, which copying a model for capture has to reach."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
HookTable = dict[int, Any]
BUFFER_TABLE, CHILDREN_TABLE = "_buffers", "_modules"
"""Where `vars(module)` holds the buffers and the submodules."""
CALL_OVERRIDE = "_compiled_call_impl"
"""A function under this name in `vars(module)` takes the module's calls. Copies and pickles leave it out."""


def plain_call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A call with the module's hooks, and without its `CALL_OVERRIDE`."""
    return module._call_impl(*args, **kwargs)


def load_hooks(module: nn.Module) -> list[Any]:
    return list(module._load_state_dict_pre_hooks.values())


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def hook_tables(module: nn.Module) -> tuple[HookTable, HookTable]:
    """The module's own forward pre-hooks and forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def global_hook_tables() -> tuple[HookTable, HookTable]:
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def move_hooks(outer: nn.Module, inner: nn.Module) -> None:
    """Give `inner` the forward hooks of the wrapper around it."""
    for key, hook in reversed(outer._forward_pre_hooks.items()):
        with_kwargs = key in outer._forward_pre_hooks_with_kwargs
        inner.register_forward_pre_hook(hook, prepend=True, with_kwargs=with_kwargs)
    for key, hook in outer._forward_hooks.items():
        inner.register_forward_hook(hook, with_kwargs=key in outer._forward_hooks_with_kwargs)


def children_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The module's own buffers, without the cost of `named_buffers`: converted models ask on every call."""
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def refresh_weight_list(module: nn.Module) -> None:
    """A recurrent layer lists its weights, and would keep a replaced one alive until its next call."""
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


def applied_padding(conv: Any) -> list[tuple[int, int]]:
    """What a conv pads each axis by unless its mode is "zeros". Assigning to `padding` does not change it."""
    amounts = conv._reversed_padding_repeated_twice
    return list(zip(amounts[0::2], amounts[1::2], strict=True))[::-1]


def own_state(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The module's buffers, parameters and plain attributes."""
    yield from module._buffers.items()
    yield from module._parameters.items()
    yield from ((name, value) for name, value in vars(module).items() if name not in _BOOKKEEPING)


def wrapped_child(module: nn.Module) -> str | None:
    """If `module` only distributes or compiles another, that child's name."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        # A subclass with a forward of its own may compute something more.
        return "module" if type(module).forward.__module__.startswith("torch.") else None
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return "_orig_mod" if frames is not None and isinstance(module, frames.OptimizedModule) else None


def uncompiled(function: Any) -> Any:
    while "_dynamo" in getattr(getattr(function, "__code__", None), "co_filename", ""):
        inner = getattr(function, "_torchdynamo_orig_callable", None) or getattr(
            function, "__wrapped__", None
        )
        if inner is None:
            break
        function = inner
    return function


def awaits_first_call(module: nn.Module) -> bool:
    """A lazy module takes its final class on its first call, even if its weights were loaded."""
    return hasattr(module, "_initialize_hook")


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


_BOOKKEEPING = frozenset(vars(nn.Module()))
