"""The functions and methods that a saved graph may call, by the names that files give them."""

import builtins
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch

from fxquant.capture import conditions
from fxquant.capture.changes import container_at, store_parts
from fxquant.capture.in_place import AUGMENTED, augmented
from fxquant.capture.structure import unpack_argument
from fxquant.capture.symbolic.proxies import PACKING
from fxquant.core.torch_private.operators import renamed_functions
from fxquant.core.typed_json import require
from fxquant.io.saved import allowed
from fxquant.nn import packed
from fxquant.ops.generation import ATTEND_TO_CACHE, ROTATE
from fxquant.passes.normalise.fold_batch_norm import require_matrix

_OWN = {
    "fxquant.attend_to_cache": ATTEND_TO_CACHE,
    "fxquant.check_inputs": conditions.check_inputs,
    "fxquant.container_at": container_at,
    "fxquant.in_place": augmented,
    "fxquant.require": conditions.require,
    "fxquant.require_matrix": require_matrix,
    "fxquant.rotate": ROTATE,
    "fxquant.sorted_state": packed.sorted_state,
    "fxquant.store_parts": store_parts,
    "fxquant.unpack_argument": unpack_argument,
    "fxquant.unsorted_state": packed.unsorted_state,
    "fxquant.with_data": packed.with_data,
}
_PYTHON = {"operator": operator, "builtins": builtins, "math": math}


def _tensor_ops() -> list[str]:
    # Sorted, because the first of a function's names is the one that is written.
    return sorted(name + suffix for name in allowed.TENSOR_OPS for suffix in ("", "_"))


def _candidates() -> Iterator[tuple[str, Any]]:
    yield from _OWN.items()
    yield from renamed_functions().items()
    for prefix, names in allowed.PYTHON_MODULES.items():
        yield from ((f"{prefix}.{name}", getattr(_PYTHON[prefix], name)) for name in names.split())
    for prefix, namespace in (("torch.nn.functional", torch.nn.functional), ("torch", torch)):
        yield from ((f"{prefix}.{name}", vars(namespace).get(name)) for name in _tensor_ops())
    yield from ((f"torch.nn.utils.rnn.{function.__name__}", function) for function in PACKING)
    for package, names in allowed.TORCH_PACKAGES.items():
        namespace = getattr(torch, package)
        yield from ((f"torch.{package}.{name}", getattr(namespace, name, None)) for name in names.split())


@functools.cache
def _functions() -> dict[str, Any]:
    return {name: function for name, function in _candidates() if callable(function)}


@functools.cache
def _names() -> dict[int, str]:
    return {id(function): name for name, function in reversed(_functions().items())}


@functools.cache
def _operators() -> frozenset[str]:
    in_packages = (f"{p}_{name}" for p, names in allowed.TORCH_PACKAGES.items() for name in names.split())
    return frozenset((*_tensor_ops(), *in_packages))


def find_function(name: str) -> Any:
    """The function that `name` stands for, or None if it is not allowed."""
    match name.split("."):
        case ["aten", stem, *overload] if stem in _operators() and len(overload) <= 1:
            packet = getattr(torch.ops.aten, stem, None)
            if packet is None or not overload:
                return packet
            return getattr(packet, overload[0]) if overload[0] in packet.overloads() else None
    return _functions().get(name)


def function_name(function: Any) -> str | None:
    name = _names().get(id(function)) or str(function)
    return name if find_function(name) is function else None


def is_method(name: str) -> bool:
    return name.removesuffix("_") in allowed.TENSOR_OPS and hasattr(torch.Tensor, name)


def check_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A few functions look something up by a name that they are given, or call what they are given."""
    require(not (function in (max, min) and kwargs), "it passes keywords to a builtin")
    if function is getattr:
        is_literal = len(args) == 2 and isinstance(args[1], str) and not kwargs
        require(is_literal and args[1] in allowed.ATTRIBUTES, f"it reads the attribute {args[1:2]}")
    if function is augmented:
        require(len(args) == 3 and args[1] in AUGMENTED, "it is no in-place operator")
