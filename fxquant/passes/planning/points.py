"""Where values are observed, and who may read them rounded.

A static layer needs its input rounded. Other ops read a rounded value only to save memory traffic, and only
if the value comes from a kernel and all that is done with it leads to static layers.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch.fx import Node

from fxquant.config.scheme import Scheme
from fxquant.graph.facts import name_of, shape_of, tensor_of
from fxquant.graph.matcher import Match
from fxquant.ops.base import KernelCall, Operands
from fxquant.ops.builder import measures
from fxquant.ops.layer import layer_call


@dataclass(frozen=True)
class Point:
    """One observer. Nodes are given by the graph's names."""

    name: str
    """The observer's position, such as `layer1.0:add#0:out`."""
    value: str
    scheme: Scheme
    channel_axis: int | None
    layers: tuple[str, ...] = ()
    """The layers that take the value as their input."""
    readers: Mapping[str, str] = field(default_factory=dict)
    """Other nodes that may read it rounded, each with the name of the point that its result reaches next."""
    width: int | None = None
    """The channels that the layers take."""


def place_points(
    calls: Mapping[Node, KernelCall], layers: Mapping[Node, Scheme], matches: Mapping[Node, Match]
) -> tuple[Point, ...]:
    """The points in graph order, given the calls that run in kernels."""
    if not calls:
        return ()
    placer = _Placer(calls, layers, matches)
    nodes = list(next(iter(calls)).graph.nodes)
    for node in reversed(nodes):
        placer.visit(node)
    return tuple(point for node in nodes for point in placer.points.get(node, ()))


class _Placer:
    """Visits values last to first, so that it knows where a value's users lead."""

    def __init__(
        self, calls: Mapping[Node, KernelCall], layers: Mapping[Node, Scheme], matches: Mapping[Node, Match]
    ) -> None:
        self.calls = calls
        self.observed = {node: scheme for node, scheme in layers.items() if scheme.is_observed}
        # A 16-bit layer rounds its own input, so nothing else gains from reading that value rounded.
        self.static = {node for node, scheme in self.observed.items() if not scheme.is_wide}
        # The nodes of a fused group give one result, and nothing inside the group is rounded.
        self.result = {
            node: match.last
            for root, match in matches.items()
            for node in (root, *(link.node for link in match.links.values()))
        }
        self.inner = {node for node, last in self.result.items() if node is not last}
        self.points: dict[Node, list[Point]] = {}
        self.leads_to: dict[Node, Point] = {}

    def visit(self, value: Node) -> None:
        if value in self.inner or tensor_of(value) is None:
            return
        users = [user for user in value.users if not measures(user)]
        self._add_layer_points(value, [user for user in users if user in self.observed])
        others = [user for user in users if user not in self.static]
        reached = {user: point for user in others if (point := self._point_after(user))}
        readers = {user: point for user, point in reached.items() if value in self._roundable(user)}
        if not users:
            return
        if value not in self.calls or len(readers) < len(others):
            if not others:
                self.leads_to[value] = self.points[value][0]
            # An op's other operands are observed too: they tell how much a rounding error would grow.
            weighing = [point for user, point in reached.items() if self.calls[user].op.weighs_operands]
            if weighing and value not in self.points:
                self.points[value] = [self._point(value, weighing[0])]
        elif len(users) == 1 and readers and self.calls[users[0]].op.operands is Operands.COMMUTE:
            self.leads_to[value] = readers[users[0]]  # lowering moves that point's rounding up to here
        else:
            first, *rest = self.points.get(value) or [self._point(value, next(iter(readers.values())))]
            names = {user.name: point.name for user, point in readers.items()}
            first = replace(first, readers=names)
            self.points[value], self.leads_to[value] = [first, *rest], first

    def _add_layer_points(self, value: Node, layers: list[Node]) -> None:
        alike: dict[tuple[int, int], list[Node]] = defaultdict(list)
        for layer in layers:
            call = layer_call(layer)
            alike[id(self.observed[layer].activation), call.op.channel_axis(call.module)].append(layer)
        for (_, axis), group in alike.items():
            name = f"{name_of(value)}:out" if len(alike) == 1 else f"{name_of(group[0])}:in"
            names, width = tuple(layer.name for layer in group), shape_of(value)[axis]
            point = Point(name, value.name, self.observed[group[0]], axis, names, width=width)
            self.points.setdefault(value, []).append(point)

    def _point(self, value: Node, later: Point) -> Point:
        """A point that no layer needs. It is observed as the `later` one that it leads to."""
        rank = len(shape_of(value))
        axis = later.channel_axis if later.channel_axis is not None and -later.channel_axis <= rank else None
        return Point(f"{name_of(value)}:out", value.name, later.scheme, 1 - rank if rank > 3 else axis)

    def _point_after(self, user: Node) -> Point | None:
        return self.leads_to.get(self.result.get(user, user)) if user in self.calls else None

    def _roundable(self, user: Node) -> list[Node]:
        call = self.calls[user]
        return [] if call.op.operands is Operands.FLOAT else call.op.roundable(call)
