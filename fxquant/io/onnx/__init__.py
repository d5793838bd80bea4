"""ONNX export. Each step has a small form of standard ops; torch.onnx writes the float ops between regions."""

from fxquant.io.onnx import layers, moves, norms, pointwise, pools, resizing, transformer  # noqa: F401
from fxquant.io.onnx.export import export_onnx
from fxquant.io.onnx.writer import ExportError, StepWriter, onnx_form

__all__ = ["ExportError", "StepWriter", "export_onnx", "onnx_form"]
