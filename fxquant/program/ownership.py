"""Constants in memory that only fxquant can free.

Holding a tensor does not hold its memory. `share_memory_`, which every torch.multiprocessing queue calls, and
`resize_` give a storage new memory and free the old, under all its aliases and while other threads read it.

So a region's constants lie in arrays that belong to no storage. Its buffers are one storage over such an array,
and its kernels have another, which nobody else can reach. Both see the same bytes, so nothing is held twice.
When torch moves a buffer it drops only its own reference, and the array lasts until the kernels go too.
"""

import weakref

import numpy as np
import torch

from fxquant.core.torch_private.dispatch import is_intercepted
from fxquant.core.torch_private.storages import mapped_again
from fxquant.program.formats import Constants

_arrays: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()
"""By address."""


def owned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy. That of an ordinary CPU tensor is in fxquant's memory."""
    if not _is_ordinary(tensor):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    array = np.empty(tensor.nbytes, np.uint8)
    _arrays[array.ctypes.data] = array
    return torch.frombuffer(array, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach()).data


def take_over(tensor: torch.Tensor) -> None:
    """Moves a tensor to fxquant's memory, unless other processes share it. Its aliases stay behind."""
    if _is_ordinary(tensor) and not tensor.is_shared() and tensor.data_ptr() not in _arrays:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = owned_copy(tensor)


def private_aliases(constants: Constants) -> dict[str, torch.Tensor]:
    """The constants as torch ops should read them, safe from `set_` and from assignments to `data`.

    Those in fxquant's memory are safe from being moved as well.
    """
    aliases = {name: tensor.data for name, tensor in constants.items()}
    return {name: x if (own := _from_array(x)) is None else own for name, x in aliases.items()}


def immovable(tensor: torch.Tensor) -> torch.Tensor:
    """The values, contiguous, at an address that lasts as long as the result. Copies as a last resort."""
    alias = tensor.data
    if (own := _from_array(alias)) is not None:
        return own.contiguous()
    # Even shared memory moves, when it is shared again under another strategy.
    if alias.is_shared() and (storage := mapped_again(alias.untyped_storage())) is not None:
        return alias.set_(storage, alias.storage_offset(), alias.shape, alias.stride()).contiguous()
    return alias.clone(memory_format=torch.contiguous_format)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.numel() > 0 and not is_intercepted()


def _from_array(alias: torch.Tensor) -> torch.Tensor | None:
    """The same tensor on a new storage, if it lies in fxquant's memory."""
    storage = alias.untyped_storage()
    address = storage.data_ptr()
    array = _arrays.get(address)
    # Had the storage moved just now, the address could already be another array's.
    if array is None or storage.data_ptr() != address:
        return None
    whole = torch.frombuffer(array, dtype=alias.dtype)
    return whole.as_strided(alias.shape, alias.stride(), alias.storage_offset())
