"""What torch's dispatcher is doing, for which there is no public interface."""

import torch


def is_intercepted() -> bool:
    """Whether a tracer, a dispatch mode or a `torch.func` transform is watching this thread's ops."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )


def write_count(tensor: torch.Tensor) -> int:
    """A number that changes when the tensor is written to. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version
