"""What torch's dispatcher is doing, for which there is no public interface."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

T = TypeVar("T")
without_subclasses = torch._C.DisableTorchFunctionSubclass
"""A context in which torch treats a tensor of a subclass as a plain one."""


def is_intercepted() -> bool:
    """Whether a tracer, a dispatch mode or a `torch.func` transform is watching this thread's ops."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )


def untraced(function: Callable[..., T], *args: Any) -> T:
    """Calls it where `torch.jit.trace` does not look."""
    if (state := torch._C._get_tracing_state()) is None:
        return function(*args)
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return function(*args)
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def write_count(tensor: torch.Tensor) -> int:
    """A number that changes when the tensor is written to. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def hollow_parameter(cls: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of class `cls` that passes for an `nn.Parameter`. Its memory is one NaN.

    With none at all, C++ code that reads a module's parameters, as `torch.jit.save` does, would crash.
    """
    with torch.inference_mode(False):
        nothing = torch.full((), torch.nan, dtype=dtype, device=device).expand(*shape).detach()
        tensor: Any = torch.Tensor._make_subclass(cls, nothing)
    vars(tensor)["_is_param"] = True
    return tensor
