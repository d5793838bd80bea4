"""Reading JSON that may be damaged, within limits."""

import json
from typing import Any

MAX_NESTING = 64


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, except that repeated keys and nesting beyond `MAX_NESTING` are a ValueError too."""
    too_deep = ValueError(f"it is nested more than {MAX_NESTING} levels deep")
    try:
        document = json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise too_deep from None
    level = [document]
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
        if not level:
            return document
    raise too_deep


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result
