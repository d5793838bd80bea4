"""What convs, transposed convs and linears have in common: a weight with one row per output channel."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn
from torch.fx import Node

from fxquant.core.layouts import from_rows, pack_int4, to_rows
from fxquant.core.qparams import WeightQParams
from fxquant.graph.edits import is_constant, target_of, upstream
from fxquant.graph.registry import Call, call_of
from fxquant.ops.base import KernelOp, setting
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.steps import Weight

_DETACH = ("detach", torch.detach, torch.ops.aten.detach.default)


class LayerModule(nn.Module):
    """What passes rely on in a conv, transposed conv or linear. It is only a type."""

    weight: torch.Tensor
    bias: torch.Tensor | None


class LayerOp(KernelOp):
    """Once a graph is normalised, each call with a constant weight is a plain torch module of its own."""

    starts_region = True
    can_be_dynamic_by_default = False

    def to_module(self, call: Call) -> tuple[nn.Module, Node]:
        """A module for a functional call, and the node to call it on. Raises `Unsupported` if there is none."""
        raise NotImplementedError

    def reference_class(self, module: LayerModule) -> Any:
        raise NotImplementedError

    def update_settings(self, module: LayerModule) -> None:
        """Make the module's attributes say what its call does. Model surgery changes some, and leaves the rest."""
        raise NotImplementedError

    def channel_axis(self, module: LayerModule) -> int:
        """The channel axis of the input and of the output, counted from the end."""
        return 1 - module.weight.dim()

    def transposed_groups(self, module: LayerModule) -> int | None:
        return None

    def groups(self, module: LayerModule) -> int:
        return getattr(module, "groups", 1)

    def rows(self, module: LayerModule) -> torch.Tensor:
        return to_rows(module.weight.detach(), self.transposed_groups(module))

    def weight_from_rows(self, module: LayerModule, rows: torch.Tensor) -> torch.Tensor:
        return from_rows(rows, module.weight.shape, self.transposed_groups(module))

    def layer_fields(self, call: Call, build: StepBuilder) -> dict[str, Any]:
        """The fields of a `Layer` step with a float input. Lowering adds the rounding and the fused ops."""
        if call.module is None:
            self.to_module(call)
            raise Unsupported("its input is a constant")
        module = cast(LayerModule, call.module)
        if 0 in module.weight.shape:
            raise Unsupported("its weight is empty")
        return {
            **build.common(call["input"]),
            "mode": "float",
            "weight": self._weight(module, build),
            "bias": build.optional_constant("bias", module.bias),
        }

    def _weight(self, module: Any, build: StepBuilder) -> Weight:
        if not hasattr(module, "weight_qparams"):
            return Weight(build.constant("weight", module.weight), None, tuple(module.weight.shape))
        groups = self.transposed_groups(module)
        return quantized_weight(module.int_weight(), module.weight_qparams, build, groups)


LayerCall = Call[LayerOp, LayerModule]


def layer_call(node: Node) -> LayerCall:
    """For a node that is known to call a layer's module."""
    call = call_of(node, LayerOp)
    assert call is not None and call.module is not None
    return cast(LayerCall, call)


def quantized_weight(
    values: torch.Tensor,
    grid: Any,
    build: StepBuilder,
    transposed_groups: int | None = None,
    role: str = "weight",
) -> Weight:
    """The constants for int8 `values` on a `WeightQParams` grid. Grouped grids of 4 bits are packed."""
    is_packed = grid.group_size is not None and grid.qmin >= -8 and grid.qmax <= 7
    stored = pack_int4(to_rows(values, transposed_groups)) if is_packed else values
    zero_point = grid.zero_point if grid.zero_point.any() else None
    return Weight(
        values=build.constant(role, stored),
        scale=build.constant(f"{role}_scale", grid.scale),
        shape=tuple(values.shape),
        zero_point=build.optional_constant(f"{role}_zero_point", zero_point),
        bits=4 if is_packed else 8,
        group_size=grid.group_size,
    )


def table_grid(grid: WeightQParams, width: int) -> WeightQParams:
    """Only grouped grids are packed, so one of 4 bits for whole rows is stated as one group in each."""
    if grid.group_size is not None or grid.qmin < -8 or grid.qmax > 7:
        return grid
    return replace(grid, scale=grid.scale[:, None], zero_point=grid.zero_point[:, None], group_size=width)


def set_weights(module: nn.Module, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
    """Give `module` these tensors. Parameters stay the same objects, so tied weights stay tied."""
    for name, tensor in (("weight", weight), ("bias", bias)):
        is_plain = tensor is not None and not isinstance(tensor, nn.Parameter)
        setattr(module, name, nn.Parameter(tensor.detach()) if tensor is not None and is_plain else tensor)
    return module.eval()


def constant_weights(call: Call) -> tuple[torch.Tensor, torch.Tensor | None]:
    weight, bias = setting(call, "weight"), setting(call, "bias")
    return as_parameter(weight, call["weight"]), None if bias is None else as_parameter(bias, call["bias"])


def as_parameter(value: torch.Tensor, source: Node) -> nn.Parameter:
    """A constant's value as a parameter, which is trained only if what it was computed from is."""
    if isinstance(value, nn.Parameter):
        return value
    is_trained = any(parameter.requires_grad for parameter in parameters_behind(source, detached=False))
    is_dense = value.is_contiguous() or (value.dim() == 4 and value.movedim(1, -1).is_contiguous())
    return nn.Parameter(value.detach() if is_dense else value.detach().contiguous(), is_trained)


def is_weight_for(x: Node, other: Node) -> bool:
    """Whether a product of the two is a layer on `x`. Fixed tables, such as a Fourier basis, are not weights."""
    return is_constant(other) and bool(parameters_behind(other)) and not is_constant(x)


def parameters_behind(constant: Node, detached: bool = True) -> list[nn.Parameter]:
    """Without `detached`, only those that a gradient would reach."""

    def is_followed(node: Node) -> bool:
        return detached or not (node.target in _DETACH or (node.target is getattr and node.args[1] == "data"))

    found: list[Any] = []
    for node in upstream([constant], is_followed):
        if node.op in ("get_attr", "call_module"):
            value = target_of(node)
            found += value.parameters() if isinstance(value, nn.Module) else [value]
    return [value for value in found if isinstance(value, nn.Parameter)]
