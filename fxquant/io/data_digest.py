"""Hashes that tell whether two runs saw the same batches, and hold none of their values."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fxquant.capture.structure import description_of, is_literal, parts_of


class DataDigest:
    """Of the batches added so far. One hash would do to compare runs; three also tell how they differ."""

    def __init__(self) -> None:
        self.count = 0
        self._shapes, self._sequence, self._sum = hashlib.sha256(), hashlib.sha256(), 0

    def add(self, batch: Any) -> None:
        digest = hashlib.sha256()
        for form, values in _pieces(batch):
            self._shapes.update(form.encode())
            digest.update(form.encode())
            digest.update(values)
        self.count += 1
        self._sequence.update(digest.digest())
        self._sum = (self._sum + int.from_bytes(digest.digest())) % 2**256

    def to_json(self) -> dict[str, str]:
        unordered = hashlib.sha256(self._sum.to_bytes(32))
        hashes = {"ordered": self._sequence, "unordered": unordered, "shapes": self._shapes}
        return {name: digest.hexdigest() for name, digest in hashes.items()}

    def difference_from(self, stored: Mapping[str, Any]) -> str | None:
        """What sets these batches apart from those whose `to_json` was stored, if anything."""
        same = {name for name, value in self.to_json().items() if stored.get(name) == value}
        if "ordered" in same:
            return None
        if "unordered" in same:
            return "are the same ones in another order"
        if "shapes" in same:
            return "hold other values (other data, shuffling, random augmentation or another to_inputs)"
        return "have other shapes or types (another batch size, other data or another to_inputs)"


def _pieces(value: Any) -> Iterator[tuple[str, bytes | memoryview]]:
    """The form and the bytes of each part, which are the same in every process, layout and device."""
    if (found := parts_of(value)) is not None:
        parts = {ascii(key): part for key, part in found[1].items()}
        yield f"{found[0]}{sorted(parts)}", b""
        for key in sorted(parts):
            yield from _pieces(parts[key])
    elif not isinstance(value, torch.Tensor):
        yield type(value).__name__, ascii(_described(value)).encode()
    elif value.is_nested:
        yield from _pieces(value.unbind())
    else:
        dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
        # A fresh tensor, since a view as bytes needs stride 1 and no lazy conjugation.
        flat = torch.empty(dense.numel(), dtype=dense.dtype, device="cpu")
        flat.view(dense.shape).copy_(dense)
        yield f"{value.dtype}{list(value.shape)}", flat.view(torch.uint8).numpy().data


def _described(value: Any) -> Any:
    if is_literal(value):
        return value
    if isinstance(value, set | frozenset):  # their order changes from one process to the next
        return sorted(map(_described, value), key=ascii)
    return re.sub(" at 0x[0-9a-fA-F]+", "", description_of(value))  # and so do addresses
