"""What a graph's nodes name on the model: tensors, regions, output classes and modules."""

from typing import Any

import torch
from torch import nn

from fxquant.capture.structure import Assemble
from fxquant.core.json_tensor import is_compressed, json_tensor
from fxquant.core.torch_private.graphs import has_forward_hooks
from fxquant.core.typed_json import expect, require
from fxquant.io.saved import reference_modules
from fxquant.io.saved.outputs import AssembleByName, write_output_class
from fxquant.io.saved.torch_modules import read_torch_module, write_torch_module
from fxquant.io.saved.values import TensorReader, TensorWriter, read_literal, write_literal
from fxquant.nn.region import Region


def write_attribute(value: Any, path: str, tensors: TensorWriter) -> dict[str, Any]:
    if isinstance(value, torch.Tensor):
        return tensors.write(value, path)
    if not isinstance(value, nn.Module):
        return {"value": write_literal(value)}
    require(not any(map(has_forward_hooks, value.modules())), "it has a forward hook, which is code")
    if type(value) is Region:
        return _write_region(value, path, tensors)
    if isinstance(value, Assemble):
        return write_output_class(value)
    if type(value) in reference_modules.CLASSES:
        return reference_modules.write_reference_module(value, path, tensors)
    return write_torch_module(value, path, tensors)


def read_attribute(data: Any, tensors: TensorReader, backend: str | None) -> Any:
    if "tensor" in expect(dict, data):
        return tensors.read(data)
    if "value" in data:
        return read_literal(data["value"])
    if data["module"] == "region":
        return _read_region(data, tensors, backend)
    if data["module"] == "output":
        return AssembleByName(data)
    if data["module"] in reference_modules.KINDS:
        return reference_modules.read_reference_module(data, tensors)
    return read_torch_module(data, tensors)


def _write_region(region: Region, path: str, tensors: TensorWriter) -> dict[str, Any]:
    keys = {name: tensors.key_for(tensor, f"{path}.{name}") for name, tensor in region.constants.items()}
    data = {"module": "region", "portable": region.backend == "portable", "constants": keys}
    description = region.describe()
    if is_compressed(packed := json_tensor(description)):
        return data | {"description": tensors.store_json(packed, f"{path}.description")}
    return data | description


def _read_region(data: dict[str, Any], tensors: TensorReader, backend: str | None) -> Region:
    constants = {name: tensors.constant(key) for name, key in expect(dict, data["constants"]).items()}
    description = tensors.take_json(data["description"]) if "description" in data else data
    own_backend = "portable" if expect(bool, data["portable"]) else "auto"
    return Region.from_description(description, constants, backend or own_backend, tensors.pool)
