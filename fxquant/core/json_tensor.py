"""JSON as a tensor of bytes, which is all that a state_dict can hold."""

import json
import zlib
from typing import Any

import torch

MAX_BYTES = 128 * 2**20

_LONGEST_PLAIN = 16 * 2**10
"""Longer text is compressed. The program of an unrolled loop repeats itself, and can outweigh its weights."""
_ZLIB_START = b"\x78"


def json_tensor(data: Any) -> torch.Tensor:
    text = json.dumps(data, separators=(",", ":")).encode()
    stored = zlib.compress(text) if len(text) > _LONGEST_PLAIN else text
    return torch.frombuffer(bytearray(stored), dtype=torch.uint8).clone()


def is_compressed(tensor: torch.Tensor) -> bool:
    return _bytes(tensor[:1]) == _ZLIB_START


def json_text(tensor: Any, limit: int = MAX_BYTES) -> bytes:
    """Raises ValueError unless `tensor` holds a text of at most `limit` bytes."""
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.uint8 or tensor.dim() != 1:
        raise ValueError("a description is not a row of bytes")
    if not is_compressed(tensor):
        return _bytes(tensor)
    stream = zlib.decompressobj()
    try:
        text = stream.decompress(_bytes(tensor), limit + 1)
    except zlib.error as error:
        raise ValueError(f"a description is damaged ({error})") from None
    if len(text) > limit or not stream.eof:
        raise ValueError("a description is cut short, or too long")
    return text


def read_json_tensor(tensor: Any) -> Any:
    return json.loads(json_text(tensor))


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
