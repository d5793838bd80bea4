"""Writes an ONNX model to a file, and its weights to a second one if they do not fit."""

from pathlib import Path

import onnx_ir as ir

from fxquant.io.files import PathLike, as_path, replacing

LARGEST_FILE = 2**31 - 2**26
"""Protocol buffers hold 2 GiB. The rest is left for the nodes."""
_LEAST_EXTERNAL = 1024
"""In bytes. Shapes and axes stay in the model, where shape inference reads them."""
_ALIGNMENT = 4096
"""Runtimes map the data into memory by pages."""


def write_model(model: ir.Model, path: PathLike, draft: Path) -> None:
    """`draft` is to replace `path`. The data's file is replaced only once both are written."""
    stored = [(x, x.const_value) for x in model.graph.initializers.values() if x.const_value is not None]
    if sum(tensor.nbytes for _, tensor in stored) <= LARGEST_FILE:
        draft.write_bytes(ir.to_proto(model).SerializeToString())
        return
    data_path = Path(f"{as_path(path)}.data")
    with replacing(data_path) as data_draft, data_draft.open("wb") as data:
        for value, tensor in stored:
            if tensor.nbytes >= _LEAST_EXTERNAL:
                data.write(bytes(-data.tell() % _ALIGNMENT))
                place = data_path.name, data.tell(), data.write(tensor.tobytes())
                value.const_value = ir.ExternalTensor(
                    *place, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=str(value.name)
                )
        draft.write_bytes(ir.to_proto(model).SerializeToString())
