"""One copy of each constant, however many regions use it, in memory and in a state_dict.

A layer that the model calls in a loop can lie in a new region on every round.
"""

import zlib
from collections.abc import Iterable, MutableMapping
from typing import Any

import torch

from fxquant.core.json_tensor import json_tensor, read_json_tensor
from fxquant.program.ownership import owned_copy, take_over

ALIASES = "shared_constants"
"""A state_dict's table from each key that it leaves out to the key that holds the tensor.

safetensors refuses a state in which two keys share memory, so the table stands in for them.
"""
_LEAST_BYTES = 256
"""Below this, a tensor takes about as much room as its row in the table."""


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


class ConstantPool:
    """Makes the private, contiguous copies that regions hold. Equal tensors get the same copy."""

    def __init__(self) -> None:
        self._copies: dict[tuple[object, ...], torch.Tensor] = {}
        self._handed_out: set[torch.Tensor] = set()

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in self._handed_out:
            self._handed_out.add(tensor := self._copy(tensor))
        return tensor

    def take(self, tensor: torch.Tensor) -> None:
        """Hand out `tensor` itself, which is contiguous and which nobody else holds."""
        take_over(tensor)
        self._handed_out.add(tensor)

    def adopt(self, copy: torch.Tensor) -> None:
        """Hand out `copy`, which another pool made, for tensors that equal it."""
        self._copies.setdefault((copy.shape, copy.dtype, copy.device, checksum(copy)), copy)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        # Only tensors made outside inference mode count their writes.
        with torch.inference_mode(False):
            copy = owned_copy(tensor)
        if copy.nbytes < _LEAST_BYTES or copy.is_meta:
            return copy
        flat = copy.view(-1)
        if flat[0] == flat[-1] and (flat == flat[0]).all():
            return copy  # unrelated layers start with the same ones or zeros
        key = (copy.shape, copy.dtype, copy.device, checksum(copy))
        first = self._copies.setdefault(key, copy)
        return first if first is copy or torch.equal(first, copy) else copy


def drop_repeats(state: MutableMapping[str, Any], prefix: str, constants: Iterable[tuple[str, Any]]) -> None:
    """Leave each of `constants`, given with its key after `prefix`, in `state` only once."""
    first: dict[int, str] = {}
    aliases = {}
    for key, tensor in constants:
        if prefix + key in state and first.setdefault(id(tensor), key) != key:
            aliases[key] = first[id(tensor)]
            del state[prefix + key]
    if aliases:
        state[prefix + ALIASES] = json_tensor(aliases)


def restore_repeats(state: MutableMapping[str, Any], prefix: str) -> None:
    """Undo `drop_repeats`, for the model at `prefix` and those inside it. Raises ValueError for a bad table."""
    tables = [key for key in map(str, state) if key.startswith(prefix) and f".{key}".endswith(f".{ALIASES}")]
    for table in sorted(tables, key=len):  # an inner table may point to a key that an outer one left out
        aliases, folder = read_json_tensor(state.pop(table)), table.removesuffix(ALIASES)
        if not isinstance(aliases, dict):
            raise ValueError("it is no table")
        for key, holder in aliases.items():
            if f"{folder}{holder}" in state:
                state[folder + key] = state[f"{folder}{holder}"]
