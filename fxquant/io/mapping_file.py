"""A QConfigMapping as a JSON file."""

from typing import Any

from fxquant.config.mapping import QConfigMapping, as_mapping
from fxquant.core.errors import ConfigError
from fxquant.io.container import MAX_HEADER_BYTES
from fxquant.io.files import FileError, PathLike, reading, replacing


def save_qconfig_mapping(qconfig_mapping: Any, path: PathLike) -> None:
    """Write our mapping, torch.ao's, or the dict form of either, atomically."""
    text = as_mapping(qconfig_mapping).to_json()
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def load_qconfig_mapping(path: PathLike) -> QConfigMapping:
    """Read a mapping from JSON in UTF-8, -16 or -32. Nothing in the file is imported or run."""
    with reading(path) as source:
        if source.stat().st_size > MAX_HEADER_BYTES:
            raise FileError(f"{path} is too large to be a config. Check the path.")
        data = source.read_bytes()
    try:
        return QConfigMapping.from_json(data)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
