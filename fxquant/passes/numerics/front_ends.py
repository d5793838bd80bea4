"""Finds the layers that read a model's raw inputs, and those whose small outputs a logarithm magnifies.

Rounding adds noise of one size to all of a layer's outputs. A logarithm makes that relative to each output, so the
faint bins of a spectrum, 60 or 80 dB below its peaks, come out as noise although the layer's own error is small. More
bits for the input are no remedy, as a weight of 8 bits already leaks the loud bins into them at -48 dB.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch.fx import Node

from fxquant.graph.edits import is_constant
from fxquant.graph.registry import recognise
from fxquant.observers.site import ObserverSite
from fxquant.ops.base import KernelOp, Operands
from fxquant.ops.layer import LayerCall

_MAGNIFIERS = {"log", "log2", "log10", "log1p", "angle", "atan2", "arctan2"}
_KEEPS_SMALL = {
    *(
        "abs",
        "absolute",
        "pow",
        "square",
        "sqrt",
        "hypot",
        "norm",
        "linalg_vector_norm",
        "sum",
        "mean",
        "avg_pool",
    ),
    *("add", "sub", "mul", "div", "truediv", "size_arithmetic", "matmul", "bmm", "einsum"),
    *("clamp", "clamp_min", "clip", "max", "maximum", "relu", "complex", "view_as_complex", "view_as_real"),
    *("getitem", "chunk", "split", "unbind", "stack", "squeeze", "to", "float", "type_as"),
}
"""With ops that only move values, these leave a small number small beside a large one."""
_LONG_FILTER = 32
"""Taps. Learned first layers for audio have 10 to 20, and the window of a spectrum has 64 or more."""


@dataclass(frozen=True)
class FrontEnds:
    """By the graph's names."""

    first: frozenset[str] | None
    """The layers with no other before them. None if that is not known."""
    magnified: frozenset[str]

    @classmethod
    def in_graph(cls, nodes: Mapping[str, Node], layers: Mapping[str, LayerCall]) -> Self:
        later: set[Node] = set()
        for node in nodes.values():
            if any(source in later or source.name in layers for source in node.all_input_nodes):
                later.add(node)
        passes_on: set[Node] = set()
        for node in reversed(list(nodes.values())):
            if any(user in passes_on or _magnifies(user, node) for user in node.users):
                layer = layers.get(node.name)
                if _keeps_small(node) if layer is None else node not in later or _is_filter_bank(layer):
                    passes_on.add(node)
        first = frozenset(name for name in layers if nodes[name] not in later)
        return cls(first, frozenset(name for name in layers if nodes[name] in passes_on))

    @classmethod
    def by_weights(cls, layers: Mapping[str, LayerCall]) -> Self:
        """Where no graph shows what follows a layer, a bank of filters is taken to feed a logarithm."""
        return cls(
            None, frozenset(name for name, call in layers.items() if _is_filter_bank(call, _LONG_FILTER))
        )

    def may_be_first(self, call: LayerCall, site: ObserverSite) -> bool:
        """Without a graph, any layer may be, unless its input has come through a ReLU."""
        if self.first is None:
            return 4 * int((site.channels.minimum == 0).sum()) <= len(site.channels.count)
        return call.node.name in self.first


def _names(node: Node) -> set[str]:
    own = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    call = recognise(node)
    return {
        str(own).partition(".")[0].rstrip("_"),
        *([call.op.name, str(call.args.get("kind"))] if call else []),
    }


def _magnifies(node: Node, operand: Node) -> bool:
    """A power below a half, as in `spectrum ** 0.3`, does too. A square root only undoes the square before it."""
    names = _names(node)
    if "pow" in names and node.args[0] is operand and len(node.args) == 2:
        return isinstance(node.args[1], float) and 0 < node.args[1] < 0.5
    return not names.isdisjoint(_MAGNIFIERS)


def _keeps_small(node: Node) -> bool:
    call = recognise(node)
    only_moves = call is not None and isinstance(call.op, KernelOp) and call.op.operands is Operands.COMMUTE
    return only_moves or (not _names(node).isdisjoint(_KEEPS_SMALL) and not is_constant(node))


def _is_filter_bank(call: LayerCall, least_taps: int = 1) -> bool:
    """Filters along a mono or stereo waveform; or sums over bands, as on a mel scale, with mostly zero weights."""
    layer: Any = call.module
    weight = layer.weight
    taps = weight.shape[2:]
    if taps.numel() > 1:
        is_along_time = max(taps) == taps.numel() >= least_taps
        return is_along_time and layer.in_channels <= 2 and not layer.transposed
    # One row is enough to clear nearly every weight.
    is_sum = bool(weight[0].min() >= 0 and weight.min() >= 0 and weight.shape[1] >= _LONG_FILTER)
    return is_sum and 0 < 2 * int(weight.count_nonzero()) < weight.numel()
