"""Dotted names for the functions that graphs call. pickle cannot name many of torch's."""

import builtins
import functools
import math
import operator
from typing import Any

import torch

from fxquant.core.torch_private.graphs import is_overload

_NAMESPACES = {
    "operator": operator,
    "builtins": builtins,
    "math": math,
    "torch.nn.functional": torch.nn.functional,
    "torch": torch,
    "torch.fft": torch.fft,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
}


@functools.cache
def _names() -> dict[int, str]:
    return {
        id(value): f"{prefix}.{name}"
        for prefix, namespace in reversed(_NAMESPACES.items())
        for name, value in sorted(vars(namespace).items(), reverse=True)
        if callable(value)
    }


def dotted_name(target: object) -> str | None:
    """The name by which `lookup` finds `target`, if it is one of Python's or torch's functions."""
    return f"torch.ops.{target}" if is_overload(target) else _names().get(id(target))


def lookup(name: str) -> Any:
    if name.startswith("torch.ops."):
        return functools.reduce(getattr, name.split(".")[2:], torch.ops)
    prefix, _, attribute = name.rpartition(".")
    return getattr(_NAMESPACES[prefix], attribute)
