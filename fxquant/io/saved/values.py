"""The values in a graph as JSON. An array is a tuple, and an object has one key, which gives its kind."""

import math
import operator
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from fxquant.core.json_tensor import json_text
from fxquant.core.json_text import parse_json
from fxquant.core.typed_json import Unfit, expect, expect_all, require
from fxquant.graph.frozen import Reference
from fxquant.graph.sharing import ConstantPool
from fxquant.io.container import MAX_HEADER_BYTES

_DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
complex64 complex128"""
_LAYOUTS = "strided contiguous_format channels_last channels_last_3d preserve_format"
_CONSTANTS = {f"torch.{name}": getattr(torch, name) for name in f"{_DTYPES} {_LAYOUTS}".split()}
_CONSTANTS |= {"...": ..., "inf": math.inf, "-inf": -math.inf, "nan": math.nan}


def write_literal(value: Any) -> Any:
    """An argument of a call, or a setting of a module."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"constant": str(float(value))}
    if isinstance(value, Reference):
        return {"node": value.name}
    if type(value) is tuple:
        return [write_literal(item) for item in value]
    if isinstance(value, list | torch.Size):
        return {"list" if isinstance(value, list) else "size": write_literal(tuple(value))}
    if isinstance(value, dict):
        return {"dict": [write_literal((key, item)) for key, item in value.items()]}
    if isinstance(value, slice):
        return {"slice": write_literal((value.start, value.stop, value.step))}
    if isinstance(value, complex):
        return {"complex": write_literal((value.real, value.imag))}
    if isinstance(value, torch.device):
        return {"device": "cpu"}  # where a loaded model's tensors are
    if value is ...:
        return {"constant": "..."}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format) and str(value) in _CONSTANTS:
        return {"constant": str(value)}
    if type(value).__module__ == "numpy" and hasattr(value, "is_integer"):
        return operator.index(value) if hasattr(value, "__index__") else write_literal(float(value))
    raise Unfit(f"it uses a {type(value).__name__}, which is not plain data")


def read_literal(data: Any, nodes: Container[str] = ()) -> Any:
    """`nodes` are those that it may refer to."""
    if isinstance(data, list):
        return tuple(read_literal(item, nodes) for item in data)
    if not isinstance(data, dict):
        return data
    require(len(data) == 1, "a value does not have exactly one kind")
    ((kind, content),) = data.items()
    match kind:
        case "node":
            require(expect(str, content) in nodes, f"it reads {content!r} before that is computed")
            return Reference(content)
        case "constant":
            require(expect(str, content) in _CONSTANTS, f"there is no constant {content!r}")
            return _CONSTANTS[content]
        case "device" if content == "cpu":
            return torch.device("cpu")
        case "size":
            return torch.Size(expect_all(int, content))
    parts = read_literal(expect(list, content), nodes)
    match kind, parts:
        case "list", _:
            return list(parts)
        case "dict", _:
            return dict(parts)
        case "slice", [start, stop, step]:
            return slice(start, stop, step)
        case "complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
    raise Unfit(f"a value of kind {kind!r} cannot be read")


class TensorWriter:
    """Collects a file's tensors. One that the model uses in several places is stored once."""

    def __init__(self, joins_aliases: bool = False) -> None:
        self._joins = joins_aliases
        self.stored: dict[str, torch.Tensor] = {}
        self._keys: dict[object, str] = {}
        self._text_left = MAX_HEADER_BYTES

    def store(self, tensor: torch.Tensor, path: str) -> str:
        is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
        require(is_dense and not tensor.is_meta and not tensor.is_nested, f"{path} is not a dense tensor")
        require(str(tensor.dtype) in _CONSTANTS and tensor.dtype != torch.complex128, f"it is {tensor.dtype}")
        while path in self.stored:
            path += "'"
        self.stored[path] = tensor.resolve_conj().resolve_neg()
        return path

    def store_json(self, tensor: torch.Tensor, path: str) -> str:
        self._text_left -= len(json_text(tensor, self._text_left))
        return self.store(tensor, path)

    def key_for(self, tensor: torch.Tensor, path: str) -> str:
        # A fused graph holds its model's tensors as other objects.
        is_plain = (
            tensor.layout == torch.strided and tensor.numel() and not (tensor.is_nested or tensor.is_conj())
        )
        alias = (
            (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if is_plain and self._joins
            else tensor
        )
        if alias not in self._keys:
            self._keys[alias] = self.store(tensor, path)
        return self._keys[alias]

    def write(self, tensor: torch.Tensor, path: str) -> dict[str, Any]:
        data: dict[str, Any] = {"tensor": self.key_for(tensor, path)}
        if isinstance(tensor, nn.Parameter):
            data["trainable"] = tensor.requires_grad
        if not tensor.is_contiguous():
            # torch picks kernels and output layouts by the weights' layout.
            data["order"] = list(tensor.dim_order())
        return data


class TensorReader:
    """Hands out a file's tensors. None is copied more than once, whatever the document asks for."""

    def __init__(self, stored: dict[str, torch.Tensor]) -> None:
        self.unread = stored
        self.pool = ConstantPool()
        self._shared: dict[str, torch.Tensor] = {}
        self._constants: dict[str, torch.Tensor] = {}
        self._text_left = MAX_HEADER_BYTES

    def take(self, key: Any) -> torch.Tensor:
        require(expect(str, key) in self.unread, f"the tensor {key!r} is missing")
        return self.unread.pop(key)

    def take_json(self, key: Any) -> Any:
        """Compressed text has the header's limit, for all of it together."""
        text = json_text(self.take(key), self._text_left)
        self._text_left -= len(text)
        return parse_json(text)

    def constant(self, key: Any) -> torch.Tensor:
        """A tensor from `pool`, which several regions may ask for."""
        if expect(str, key) not in self._constants:
            self._constants[key] = self.pool.copy_of(self.take(key))
        return self._constants[key]

    def read(self, data: Any) -> torch.Tensor:
        key = expect(str, expect(dict, data)["tensor"])
        if key not in self._shared:
            stored = self.take(key)
            order = expect_all(int, data.get("order", list(range(stored.dim()))))
            tensor = torch.empty_permuted(stored.shape, order, dtype=stored.dtype, device="cpu").copy_(stored)
            is_parameter = "trainable" in data
            self._shared[key] = (
                nn.Parameter(tensor, expect(bool, data["trainable"])) if is_parameter else tensor
            )
        return self._shared[key]
