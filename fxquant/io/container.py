"""The file that all of fxquant's formats share: safetensors with a kind, a version and a JSON document.

Reading runs nothing from the file, and allocates no more than a small multiple of its size.
"""

import hashlib
import json
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import safetensors
import safetensors.torch
import torch

from fxquant.core.json_text import parse_json
from fxquant.io.files import (
    FileError,
    FileLike,
    PathLike,
    file_name,
    is_file_object,
    read_from,
    reading,
    replacing,
    write_to,
)

MAX_HEADER_BYTES = 32 * 2**20

_PREFIX = "fxquant."
_READERS = {"observer_state": "load_observer_state", "model": "load"}
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Contents:
    version: int
    tensors: dict[str, torch.Tensor]
    document: dict[str, Any]
    """Parsed JSON. The checksum finds damage, not forgery, so the caller still checks what it says."""


def write(
    path: FileLike, kind: str, version: int, tensors: Mapping[str, torch.Tensor], document: Mapping[str, Any]
) -> None:
    """A path is written atomically: a kill or a full disk leaves an earlier file there whole."""
    data = encode(kind, version, tensors, document)
    if is_file_object(path):
        write_to(path, data)
        return
    with replacing(cast(PathLike, path)) as draft:
        draft.write_bytes(data)


def read(path: FileLike, kind: str, newest_version: int) -> Contents:
    if is_file_object(path):
        return decode(read_from(path), kind, newest_version, file_name(path))
    with reading(cast(PathLike, path)) as source, source.open("rb") as file:
        # The header comes first, so that a large file of the wrong sort or size is refused without being read.
        size = os.fstat(file.fileno()).st_size
        header = file.read(_header_length(file.read(_LENGTH_BYTES), size, str(path)))
        metadata = _checked_metadata(header, size, kind, newest_version, str(path))
        file.seek(0)
        return _contents(file.read(size), metadata, str(path))


def encode(
    kind: str, version: int, tensors: Mapping[str, torch.Tensor], document: Mapping[str, Any]
) -> bytes:
    # Copies, because safetensors refuses views and tensors that share memory.
    own = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    text = json.dumps(document, separators=(",", ":"))
    try:
        parse_json(text)
    except ValueError as error:
        raise FileError(f"This {kind} could not be read back, as {error}. Simplify it.") from None
    metadata = {"format": _PREFIX + kind, "version": str(version), "document": text}
    data = safetensors.torch.save(own, metadata | {"sha256": _checksum(text, own)})
    if int.from_bytes(data[:_LENGTH_BYTES], "little") > MAX_HEADER_BYTES:
        raise FileError(
            f"This {kind} needs a header of more than {MAX_HEADER_BYTES} bytes. Save it in parts."
        )
    return data


def decode(data: bytes, kind: str, newest_version: int, name: str) -> Contents:
    """`read` for bytes in memory, which errors call `name`."""
    header = data[_LENGTH_BYTES : _LENGTH_BYTES + _header_length(data[:_LENGTH_BYTES], len(data), name)]
    return _contents(data, _checked_metadata(header, len(data), kind, newest_version, name), name)


def damaged(name: PathLike, cause: object) -> FileError:
    return FileError(f"{name} is damaged: {str(cause)[:300]}. Copy or save it again.")


def _header_length(start: bytes, size: int, name: str) -> int:
    if size == 0:
        raise FileError(f"{name} is empty. Copy or save it again.")
    if start.startswith((b"PK\3\4", b"\x80\2\x8a")):
        raise FileError(f"{name} is a zip or pickle file, as torch.save writes. Open it with torch.load.")
    length = int.from_bytes(start, "little")
    if length > MAX_HEADER_BYTES:
        raise FileError(
            f"{name} is not an fxquant file: it does not start with a safetensors header of at most "
            f"{MAX_HEADER_BYTES} bytes. Check the path."
        )
    if _LENGTH_BYTES + length > size:
        raise damaged(name, f"it is truncated, at {size} bytes")
    return length


def _checked_metadata(header: bytes, size: int, kind: str, newest_version: int, name: str) -> dict[str, Any]:
    try:
        parsed = parse_json(header.decode())
    except ValueError as error:
        raise damaged(name, f"its header is not valid JSON ({error})") from None
    metadata = parsed.get("__metadata__") if isinstance(parsed, dict) else None
    if not isinstance(metadata, dict) or not str(metadata.get("format")).startswith(_PREFIX):
        raise FileError(f"{name} is a safetensors file that fxquant did not write. Check the path.")
    if (found := metadata["format"].removeprefix(_PREFIX)) != kind:
        remedy = f"Open it with fxquant.{_READERS[found]}." if found in _READERS else "Upgrade fxquant."
        raise FileError(f"{name} holds fxquant's {found[:40]!r} format, not {kind!r}. {remedy}")
    version = metadata.get("version")
    if not (isinstance(version, str) and version.isdecimal() and len(version) < 10 and int(version) > 0):
        raise damaged(name, "it has no valid format version")
    if int(version) > newest_version:
        raise FileError(
            f"{name} has format version {version}, which is newer than the version {newest_version} "
            "that this fxquant reads. Upgrade fxquant."
        )
    _check_size(parsed, _LENGTH_BYTES + len(header), size, name)
    return metadata


def _check_size(header: dict[str, Any], start: int, size: int, name: str) -> None:
    """A safetensors file ends where its last tensor does. Offsets count from `start`, the header's end."""
    try:
        ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
        expected = start + operator.index(max(ends, default=0))
    except (LookupError, TypeError):
        raise damaged(name, "its header does not say where each tensor lies") from None
    if size < expected:
        raise damaged(name, f"it is truncated, at {size} of {expected} bytes")
    if size > expected:
        raise damaged(name, f"it has {size - expected} bytes more than the {expected} that its header gives")


def _contents(data: bytes, metadata: dict[str, Any], name: str) -> Contents:
    try:
        tensors = safetensors.torch.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError, TypeError) as error:
        raise damaged(name, f"its tensors do not fit its header ({error})") from None
    text = metadata.get("document", "")
    if metadata.get("sha256") != _checksum(text, tensors):
        raise damaged(name, "its contents do not match its checksum")
    try:
        document = parse_json(text)
    except ValueError as error:
        raise damaged(name, f"its document is not valid JSON ({error})") from None
    if not isinstance(document, dict):
        raise damaged(name, "its document is not a JSON object")
    return Contents(int(metadata["version"]), tensors, document)


def _checksum(text: str, tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
