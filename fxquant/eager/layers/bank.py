"""The watched layers side by side in one prepared graph, so that the graph route's passes decide for them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from fxquant.core.layouts import to_rows
from fxquant.eager.layers.int8 import Int8Layer
from fxquant.eager.layers.marked import Slot
from fxquant.eager.layers.rounding import int8_layer, layout_of
from fxquant.eager.layers.uses import Form, Geometry
from fxquant.eager.layers.watched import Watcher
from fxquant.graph.facts import TensorInfo, record, shape_of
from fxquant.graph.meta import STAGE
from fxquant.graph.model import Model
from fxquant.ops.layer import layer_call, set_weights
from fxquant.passes.numerics.decide import decide_layers
from fxquant.passes.numerics.decisions import Decisions
from fxquant.passes.numerics.quantize_weights import reference_layer
from fxquant.passes.numerics.to_reference import without_observers
from fxquant.passes.planning.plan import PLAN, Group, Plan
from fxquant.passes.planning.points import Point
from fxquant.program.shapes import window_count
from fxquant.program.sizes import Shape


class Bank:
    """For slots whose watchers have all seen a use."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        graph, attributes = Graph(), dict[str, Any]()
        self.slots: dict[str, tuple[Slot, Form]] = {}
        """By the graph's names."""
        points = []
        for number, alike in enumerate(_with_one_input(slots)):
            first: Watcher = alike[0].quantizer
            attributes[f"site_{number}"] = first.site
            value = graph.placeholder(f"input_{number}")
            observed, layers = graph.call_module(f"site_{number}", (value,)), list[Node]()
            for slot in alike:
                form, geometry, shape = slot.quantizer.seen()
                attributes[path := f"layer_{len(self.slots)}"] = module = plain_layer(slot, form, geometry)
                layers.append(graph.call_module(path, (observed,)))
                before, after = _shapes(module, geometry, shape)
                record(value, tensor=TensorInfo(before, torch.float32))
                record(layers[-1], name=slot.name, tensor=TensorInfo(after, torch.float32))
                self.slots[layers[-1].name] = slot, form
            if first.scheme.activation is not None:
                names = tuple(layer.name for layer in layers)
                points.append(
                    Point(first.site.name, value.name, first.scheme, first.site.channel_axis, names)
                )
        graph.output(None)
        groups = {name: Group(slot.quantizer.scheme) for name, (slot, _) in self.slots.items()}
        self.plan = Plan(groups, frozenset(groups), {}, tuple(points))
        self.model = Model.build(
            graph, attributes, {STAGE.key: "prepared", PLAN.key: self.plan}, training=False
        )

    def layers(
        self, backend: str, decided: Decisions | None = None
    ) -> Iterator[tuple[Slot, Int8Layer | str]]:
        """Each slot's layer, or the reason why it stays in float."""
        plain, sites = without_observers(self.model)
        nodes = {node.name: node for node in plain.graph.nodes}
        decisions = decided or decide_layers(self.plan, nodes, sites)
        grids = {
            name: rounding.qparams for rounding in decisions.roundings.values() for name in rounding.readers
        }
        for name, (slot, form) in self.slots.items():
            call, choice, scheme = (
                layer_call(nodes[name]),
                decisions.layers[name],
                self.plan.groups[name].scheme,
            )
            if choice.mode == "float":
                yield slot, choice.reason or ""
                continue
            grid = grids.get(name)
            layer: Any = reference_layer(call, scheme, choice, None if grid is None else grid.scale)
            bias, shift = call.module.bias, layer.bias
            shift = shift if shift is None or bias is None else shift - bias
            pixels = shape_of(call["input"] if form.kind == "conv_transpose" else call.node)
            yield (
                slot,
                int8_layer(
                    slot,
                    form,
                    (to_rows(layer.int_weight(), layer.transposed_groups), layer.weight_qparams),
                    backend,
                    {
                        "gain": layer.input_gain,
                        "bias_shift": shift if shift is not None and shift.any() else None,
                    },
                    math.prod(pixels) // pixels[call.op.channel_axis(call.module)],
                    mode=choice.mode,
                    input=grid,
                    input_qmax=choice.input_qmax(scheme),
                    input_rotation=choice.input_rotation,
                    notes=(*scheme.notes, *choice.notes),
                ),
            )


def _with_one_input(slots: Sequence[Slot]) -> list[list[Slot]]:
    """Layers that read the same tensors, such as a query's, a key's and a value's, have the very same statistics.

    They get one grid and one gain, as in a graph, so that a fused graph rounds their input once.
    """
    alike = defaultdict(list)
    for slot in slots:
        site, scheme = slot.quantizer.site, slot.quantizer.scheme
        seen = b"".join(array.tobytes() for array in site.channels.arrays.values())
        alike[id(scheme), site.channel_axis, seen if site.has_data else slot.name].append(slot)
    return list(alike.values())


def plain_layer(slot: Slot, form: Form, geometry: Geometry) -> Any:
    """torch's own module for the slot's weight, in float32."""
    weight = layout_of(slot, form).float()
    if form.kind == "linear":
        module = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    else:
        is_transposed = form.kind == "conv_transpose"
        channels = (weight.shape[1] * form.groups, weight.shape[0])[:: -1 if is_transposed else 1]
        kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{len(geometry.stride)}d")
        window = weight.shape[2:], geometry.stride, tuple(before for before, _ in geometry.padding)
        module = kind(*channels, *window, dilation=geometry.dilation, groups=form.groups, device="meta")
    bias = getattr(slot.module, slot.attribute.replace("weight", "bias"), None)
    outputs = getattr(module, "out_channels", len(weight))
    is_its_bias = isinstance(bias, torch.Tensor) and bias.shape == (outputs,)
    return set_weights(module, weight, bias.detach().float() if is_its_bias else None)  # type: ignore[union-attr]


def _shapes(module: Any, geometry: Geometry, shape: Shape) -> tuple[Shape, Shape]:
    """Of the input and the output, given what `Watcher.seen` does."""
    if isinstance(module, nn.Linear):
        return (*shape[:-1], module.in_features), (*shape[:-1], module.out_features)
    lengths = []
    for n, k, s, (before, after), d in zip(shape[2:], module.kernel_size, *geometry[:3], strict=True):
        transposed = (n - 1) * s + d * (k - 1) + 1 - before - after
        lengths.append(max(transposed if module.transposed else window_count(n + before + after, k, s, d), 1))
    return (1, module.in_channels, *shape[2:]), (1, module.out_channels, *lengths)
