"""What it takes to add an op from outside the package. `examples/custom_op.py` shows how."""

from fxquant.graph.registry import Spelling, register_op
from fxquant.ops.base import KernelOp, Operands, setting
from fxquant.ops.builder import Unsupported
from fxquant.ops.samples import Sample
from fxquant.program.mixing import Mixing
from fxquant.program.program import Step, onnx_form, portable_kernel, shape_rule

__all__ = [
    "KernelOp",
    "Mixing",
    "Operands",
    "Sample",
    "Spelling",
    "Step",
    "Unsupported",
    "onnx_form",
    "portable_kernel",
    "register_op",
    "setting",
    "shape_rule",
]
