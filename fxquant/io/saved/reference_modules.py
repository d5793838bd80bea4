"""The modules of a reference model: roundings, and layers with a grid for their weight."""

from typing import Any

import torch
from torch import nn

from fxquant.core import rotation
from fxquant.core.qparams import WORD_MAX, ActivationQParams, WeightQParams
from fxquant.core.typed_json import expect, expect_all, require
from fxquant.io.saved.torch_modules import read_torch_module, write_torch_module
from fxquant.io.saved.values import TensorReader, TensorWriter
from fxquant.nn import reference
from fxquant.nn.embedding import ReferenceEmbedding
from fxquant.nn.rounding import DynamicRounding, StaticRounding
from fxquant.observers.weights import check_qparams

KINDS = ("static_rounding", "dynamic_rounding", "reference_layer", "reference_embedding")
_LAYERS = tuple(getattr(reference, name) for name in reference.__all__)
CLASSES = (StaticRounding, DynamicRounding, ReferenceEmbedding, *_LAYERS)
_MOST_AXES = 64


def write_reference_module(module: Any, path: str, tensors: TensorWriter) -> dict[str, Any]:
    def store(name: str, tensor: torch.Tensor | None) -> str | None:
        return None if tensor is None else tensors.store(tensor, f"{path}.{name}")

    if isinstance(module, StaticRounding):
        grid = module.qparams
        assert grid is not None
        data = {"module": "static_rounding", "name": module.name, "axis": module.axis, "scale": grid.scale}
        return data | {"levels": [grid.zero_point, grid.qmin, grid.qmax], "gain": store("gain", module.gain)}
    if isinstance(module, DynamicRounding):
        data = {
            "module": "dynamic_rounding",
            "axis": module.axis,
            "qmax": module.qmax,
            "rotation": module.rotation,
        }
        return data | {"gain": store("gain", module.gain)}
    rows = module.weight_qparams
    data = {"scale": store("scale", rows.scale), "zero_point": store("zero_point", rows.zero_point)}
    data |= {"limits": [rows.qmin, rows.qmax], "group_size": rows.group_size}
    if isinstance(module, ReferenceEmbedding):
        return {"module": "reference_embedding", "values": store("values", module.values)} | data
    layer = write_torch_module(_float_layer(module), path, tensors)
    data["rotation"] = module.rotation
    return {"module": "reference_layer", "layer": layer, "gain": store("gain", module.input_gain)} | data


def read_reference_module(data: dict[str, Any], tensors: TensorReader) -> nn.Module:
    gain = None if data.get("gain") is None else tensors.take(data["gain"]).float()
    require(gain is None or (gain.dim() == 1 and (gain > 0).all()), "its gain is not a positive vector")
    size = expect(int, data.get("rotation", 1))
    require(rotation.fits(size, rotation.LARGEST), f"its rotation has size {size}")
    if data["module"].endswith("_rounding"):
        axis = expect(int, data["axis"])
        require(-_MOST_AXES <= axis < 0, f"its axis is {axis}")
        if data["module"] == "dynamic_rounding":
            require(0 < expect(int, data["qmax"]) <= WORD_MAX, "its limit is out of range")
            return DynamicRounding(axis, data["qmax"], gain, size)
        scale, levels = expect(float, data["scale"]), expect_all(int, data["levels"])
        require(
            0 < scale < 1e38 and all(0 <= level <= WORD_MAX for level in levels), "its grid is out of range"
        )
        return StaticRounding(expect(str, data["name"]), ActivationQParams(scale, *levels), gain, axis)
    qmin, qmax = expect_all(int, data["limits"])
    group = None if data["group_size"] is None else expect(int, data["group_size"])
    grid = WeightQParams(tensors.take(data["scale"]), tensors.take(data["zero_point"]), qmin, qmax, group)
    if data["module"] == "reference_embedding":
        values = tensors.take(data["values"])
        require(values.dtype == torch.int8 and values.dim() == 2, "its table is not an int8 matrix")
        check_qparams(grid, values)
        embedding = ReferenceEmbedding(grid.dequantize(values), grid)
        embedding.values = values
        return embedding
    layer = read_torch_module(expect(dict, data["layer"]), tensors)
    matching = [cls for cls in _LAYERS if type(layer) in cls.float_types]
    require(matching, "its layer has no reference form")
    result = matching[0].from_float(layer, grid, input_gain=gain)
    is_apt = isinstance(layer, nn.Linear) and rotation.fits(size, layer.in_features)
    require(size == 1 or is_apt, "its rotation does not fit its layer")
    result.set_rotation(size)
    return result


def _float_layer(module: Any) -> nn.Module:
    arguments = {name: getattr(module, name) for name in module.constructor_arguments}
    cls = module.float_types[0]
    if getattr(module, "padding_rule", None) is not None:
        cls, arguments["padding"] = module.float_types[1], module.padding_rule
    layer = cls(**arguments, bias=module.bias is not None, device="meta")
    layer.weight, layer.bias = module.weight, module.bias
    return layer
