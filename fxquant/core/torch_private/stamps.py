"""Tells whether tensors are still what they were. Converted models ask on every call, so it has to be quick."""

from collections.abc import Callable, Collection

import torch


class Stamp:
    def __init__(self, tensors: Collection[torch.Tensor]) -> None:
        self._marks = [_marks_of(tensor) for tensor in tensors]

    def add(self, tensors: Collection[torch.Tensor]) -> None:
        self._marks += map(_marks_of, tensors)

    def fits(self, tensors: Collection[torch.Tensor]) -> bool:
        """Whether these are the same tensors, and none has been moved or written to."""
        if len(tensors) != len(self._marks):
            return False
        try:
            for tensor, (known, writes, locate, address) in zip(tensors, self._marks):  # noqa: B905 (it is slow)
                if (
                    tensor is not known
                    or (writes is not None and tensor._version != writes)
                    or locate() != address
                ):
                    return False
        except RuntimeError:  # its contents were swapped for those of an inference tensor
            return False
        return True


def _marks_of(tensor: torch.Tensor) -> tuple[torch.Tensor, int | None, Callable[[], int], int]:
    """Inference tensors count no writes, and a tensor of a subclass may have no address."""
    locate: Callable[[], int] = tensor.data_ptr if type(tensor) in (torch.Tensor, torch.nn.Parameter) else int
    return tensor, None if tensor.is_inference() else tensor._version, locate, locate()
