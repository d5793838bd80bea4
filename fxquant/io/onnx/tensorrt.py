"""Refuses what TensorRT 10's ONNX parser is documented to refuse, so that it shows at export and names the layer."""

import onnx_ir as ir

from fxquant.program.formats import Constants
from fxquant.program.onnx.nodes import ExportError
from fxquant.program.program import Program
from fxquant.steps import Layer

_REMEDY = 'Quantize with get_default_qconfig_mapping("tensorrt"), or with symmetric qint8 observers.'
_LACKING = frozenset(
    (
        *(
            "AffineGrid",
            "Bernoulli",
            "BitShift",
            "BitwiseAnd",
            "BitwiseNot",
            "BitwiseOr",
            "BitwiseXor",
            "Col2Im",
        ),
        *("Compress", "ConcatFromSequence", "DFT", "Det", "MaxUnpool", "Multinomial", "Unique"),
        *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "SplitToSequence"),
    )
)
"""Of the operators that torch.onnx writes. It also lacks all whose names start with "Sequence"."""


def check_grids(program: Program, constants: Constants) -> None:
    for step in program.steps:
        for quant in filter(None, map(program.formats.get, step.inputs)):
            if quant.zero_point != 128:
                raise ExportError(
                    f"{step.name}: its input's grid is not symmetric around zero, as TensorRT needs. {_REMEDY}"
                )
        if isinstance(step, Layer) and step.mode != "float" and step.rows(constants).zero_point.any():
            raise ExportError(f"{step.name}: its weight has zero points, which TensorRT lacks. {_REMEDY}")


def check_nodes(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        if lacking := _lacking(node):
            raise ExportError(
                f"{node.name}: TensorRT has no {lacking}. Write that part of the model in another way, export the "
                "parts on either side of it, or choose another runtime."
            )


def _lacking(node: ir.Node) -> str | None:
    op, attributes = node.op_type, node.attributes
    if op in _LACKING or op.startswith("Sequence"):
        return f"{op} operator"
    if op == "QuantizeLinear" and getattr(node.inputs[2], "const_value", None) is not None:
        dtype = node.inputs[2].const_value.dtype  # type: ignore[union-attr]
        return None if dtype == ir.DataType.INT8 else f"activations of type {dtype.name.lower()}"
    if op in ("MaxPool", "AveragePool") and max(attributes.get_ints("dilations", [1])) > 1:
        return "dilated pools"
    if op == "MaxPool" and any(y.uses() or y.is_graph_output() for y in node.outputs[1:]):
        return "indices of a max pool"
    if op == "ScatterND" and attributes.get_string("reduction", "none") != "none":
        return "ScatterND with a reduction"
    if op == "Resize" and (attributes.get_int("antialias") or attributes.get_string("mode", "") == "cubic"):
        return "cubic or antialiased resizing"
    return None
