"""Ops whose weights are rounded without statistics: recurrent layers, stacked linears and bags.

Their calls stay as they were written until conversion, so state from before they had kernels still fits the model.
Conversion then puts a region of one step in each call's place, and lowering joins that step to its neighbours.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch.fx import Node

from fxquant.config.scheme import Scheme
from fxquant.graph.edits import constant_value, is_constant
from fxquant.graph.facts import tensor_of
from fxquant.graph.registry import Call
from fxquant.ops.base import KernelOp
from fxquant.ops.builder import StepBuilder, Unsupported
from fxquant.steps import Weight

Run = Callable[..., Sequence[Any]]
"""`run(step_class, inputs, outputs, **fields)` gives proxies for the step's `outputs` results."""
_SPREAD = 4
_LEAST_GAIN = 2.0**-40


class WeightedOp(KernelOp):
    starts_region = True
    why_no_step = "it gets its step at conversion"
    is_table = False
    """It only looks rows up, so like an embedding it is quantized only to save space."""

    def weights(self, call: Call) -> list[str | Node]:
        """The names of the module's weights, or a function's arguments. Raises `Unsupported` if there is no kernel."""
        raise NotImplementedError

    def axes(self, call: Call) -> tuple[int, ...]:
        """A weight's, in the order in which the last runs along a row and the others list the rows."""
        return (0, 1)

    def meeting_input(self, call: Call) -> list[int]:
        """The numbers of the `weights` that multiply the first input."""
        return [0]

    def replacement(self, call: Call, weights: Sequence[Weight], build: StepBuilder, run: Run) -> Any:
        """The call's result, in terms of its step. The tensors among the arguments of `call` are proxies."""
        raise NotImplementedError

    def results(self, call: Call) -> list[Node]:
        return list(_picks(call.node))

    def rows(self, call: Call) -> list[torch.Tensor]:
        weights = (tensor_at(call, place) for place in self.weights(call))
        return [weight.detach().permute(self.axes(call)).flatten(0, -2) for weight in weights]

    def check(self, call: Call) -> None:
        """Raises `Unsupported` unless the call can be converted."""
        for place in self.weights(call):
            if not is_constant(place):
                raise Unsupported("its weight is computed at run time")
            weight: Any = tensor_of(place) or tensor_at(call, place)
            if weight.dtype != torch.float32 or 0 in weight.shape:
                raise Unsupported("its weight is empty, or not float32")
        if is_constant(call.node):
            raise Unsupported("it is a constant")


def tensor_at(call: Call, place: Any) -> torch.Tensor:
    """A constant argument, or the module's attribute of that name."""
    return (
        getattr(call.module, place)
        if isinstance(place, str)
        else constant_value(getattr(place, "node", place))
    )


def gain_for(scheme: Scheme, weights: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """A gain for the input that these matrices meet, without data.

    Where a layer reads raw features, training has made the columns for large features small. One range for each
    row would leave the other features no levels, and one scale for each output would round those columns to zero.
    So the gain shrinks such a feature until its column is within `_SPREAD` of the largest. A small column may also
    be an idle one, whose noise grows as it is scaled up, which is why the columns are not evened out fully.
    """
    if not scheme.tunable or weighted_mode(scheme) != "dynamic":
        return None
    sizes = torch.stack([weight.detach().abs().amax(0).float() for weight in weights]).amax(0)
    gain = (sizes / sizes.max() * _SPREAD).clamp(_LEAST_GAIN, 1)
    return gain if gain.min() < 1 / _SPREAD else None


def weighted_mode(scheme: Scheme) -> Literal["dynamic", "weight_only"]:
    """No static range is observed for these ops, so whatever rounds their inputs is dynamic."""
    return "weight_only" if scheme.mode == "weight_only" or scheme.is_wide else "dynamic"


def is_pick(node: Node) -> bool:
    """Whether `node` takes a fixed part of what it reads."""
    return node.target is operator.getitem and node.all_input_nodes == [node.args[0]]


def _picks(node: Node) -> Iterator[Node]:
    for user in () if tensor_of(node) else filter(is_pick, node.users):
        yield from [user] if tensor_of(user) else _picks(user)
