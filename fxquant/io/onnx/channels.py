"""States how many channels a value has, where OpenVINO needs to know and the graph does not say.

OpenVINO folds a per-channel Mul or Add into a later QuantizeLinear, also across pools and moves. If the number of
channels is free in its eyes, as it is after a Reshape or Flatten of free sizes, the folded node gives wrong numbers.
"""

import math

import onnx
from onnx import helper

_FOLDED = ("Mul", "Div", "Add", "Sub", "LayerNormalization")
_LARGEST_SHAPE = 64
"""Constants with more elements hold no shape, so shape inference is spared their contents."""


def state_channels(model: onnx.ModelProto) -> None:
    """Expands such a node's operand to the constant's shape, which changes nothing but what is known of it."""
    graph = model.graph
    if all(node.op_type != "QuantizeLinear" for node in graph.node):
        return
    constants, known = {tensor.name: list(tensor.dims) for tensor in graph.initializer}, _fixed_axes(model)
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        operands = [place for place, name in enumerate(node.input) if name and name not in constants]
        if node.op_type not in _FOLDED or len(operands) != 1:
            continue
        shape = next((constants[name] for name in node.input if name in constants), [])
        axes = {axis for axis, length in enumerate(shape, -len(shape)) if length > 1}
        source, name = node.input[operands[0]], f"{node.output[0]}/expanded"
        if len(axes) == 1 and not axes <= known.get(source, set()):
            target = helper.make_tensor(f"{name}/shape", onnx.TensorProto.INT64, [len(shape)], shape)
            graph.initializer.append(target)
            node.input[operands[0]] = name
            graph.node.insert(index, helper.make_node("Expand", [source, target.name], [name], name))


def _fixed_axes(model: onnx.ModelProto) -> dict[str, set[int]]:
    """For each value, the axes whose lengths ONNX can infer, counted from the end."""
    small, inputs = [], list(model.graph.input)
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) <= _LARGEST_SHAPE:
            small.append(tensor)
        else:
            inputs.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    light = helper.make_model(
        helper.make_graph(model.graph.node, "shapes", inputs, [], small), opset_imports=model.opset_import
    )
    inferred = onnx.shape_inference.infer_shapes(light, data_prop=True).graph
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*inputs, *inferred.value_info)}
    return {
        name: {axis for axis, dim in enumerate(dims, -len(dims)) if dim.HasField("dim_value")}
        for name, dims in shapes.items()
    }
