"""Tensors as C code sees them, and the shared memory behind them."""

from typing import Any

import torch


def handle_target(tensor: torch.Tensor) -> int:
    """The word that an `AtenTensorHandle` of torch's C interface points to. It is valid while `tensor` lives."""
    return tensor._cdata


def mapped_again(shared: torch.UntypedStorage) -> torch.UntypedStorage | None:
    """Another mapping of the same shared memory, or None for a mapped file that has been closed."""
    untyped: Any = shared
    try:
        descriptor = untyped._get_shared_fd()
    except RuntimeError:  # It is shared by name, and asking for that name moves nothing.
        return untyped._new_shared_filename_cpu(*untyped._share_filename_cpu_())
    return None if descriptor < 0 else untyped._new_shared_fd_cpu(descriptor, shared.nbytes())
