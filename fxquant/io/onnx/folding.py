"""Guards the two cases in which OpenVINO folds a per-channel Mul or Add into a later QuantizeLinear wrongly.

Both show only in the whole graph, since the constant and the free sizes may come from ops left to torch.
"""

import math

import onnx
from onnx import helper, numpy_helper

_FOLDED = ("Mul", "Div", "Add", "Sub", "LayerNormalization")
_LARGEST_SHAPE = 64
"""Constants with more elements hold no shape, so shape inference is spared their contents."""


def guard_folding(model: onnx.ModelProto) -> None:
    if any(node.op_type == "QuantizeLinear" for node in model.graph.node):
        _state_channels(model)
        _keep_signs(model.graph)


def _keep_signs(graph: onnx.GraphProto) -> None:
    """Factors of both signs lose them. A Max with minus infinity keeps such a product from its QuantizeLinear."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    rounded = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type not in ("Mul", "Div") or (result := node.output[0]) not in rounded:
            continue
        factors = (numpy_helper.to_array(constants[name]) for name in node.input if name in constants)
        if any(factor.size > 1 and (factor < 0).any() for factor in factors):
            floor = helper.make_tensor(f"{result}/floor", onnx.TensorProto.FLOAT, [], [-math.inf])
            graph.initializer.append(floor)
            node.output[0] = f"{result}/product"
            fence = helper.make_node("Max", [node.output[0], floor.name], [result], f"{result}/fence")
            graph.node.insert(index + 1, fence)


def _state_channels(model: onnx.ModelProto) -> None:
    """The number of channels must be known, and after a Reshape or Flatten of free sizes it is not.

    An Expand of the operand to the constant's shape changes nothing but what is known of it.
    """
    graph = model.graph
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
