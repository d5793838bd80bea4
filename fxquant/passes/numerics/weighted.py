"""Gives each call of a `WeightedOp` its reference form: a region of one step, which runs on torch ops."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node, Proxy
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer

from fxquant.config.scheme import Scheme
from fxquant.core.errors import ConfigError
from fxquant.core.qparams import WeightQParams
from fxquant.graph.edits import PathChooser, remove_dead_nodes, safe_name
from fxquant.graph.facts import facts, name_of, record, tensor_of
from fxquant.graph.registry import Call, call_of
from fxquant.graph.sharing import ConstantPool
from fxquant.nn.region import Region, StepNote
from fxquant.observers.weights import weight_qparams
from fxquant.ops.base import KernelOp
from fxquant.ops.builder import StepBuilder
from fxquant.ops.layer import quantized_weight, table_grid
from fxquant.ops.weighted import WeightedOp, gain_for, is_pick, weighted_mode
from fxquant.passes.planning.patterns import refusal
from fxquant.program.program import Program


class Settled(NamedTuple):
    """How a call's weights have been rounded already."""

    grids: Sequence[WeightQParams]
    gain: torch.Tensor | None = None


Grids = Mapping[str, Settled]
"""By the graph's names for calls."""


def replace_weighted_calls(
    nodes: Sequence[Node], schemes: Mapping[str, Scheme], grids: Grids | None = None
) -> dict[str, nn.Module]:
    """Replace the calls among `nodes` that have a scheme, and return the new modules by path.

    The others become plain torch ops. Without `grids` of its own, a weight takes that of the scheme's observer.
    """
    calls = [call for node in nodes if (call := call_of(node, WeightedOp))]
    for call in calls:
        for node in (call.node, *call.op.results(call)):
            record(node, kernel=False)
    replacer = _Replacer(nodes[0])
    for node in (call.node for call in calls if call.node.name in schemes):
        # Its arguments may have changed, if they were results of an earlier one.
        call = call_of(node, WeightedOp)
        assert call is not None
        replacer.replace(call, schemes[node.name], (grids or {}).get(node.name))
    if replacer.modules:
        remove_dead_nodes(nodes[0].graph)
    return replacer.modules


class _Replacer:
    def __init__(self, node: Node) -> None:
        self.modules: dict[str, nn.Module] = {}
        self._tracer, self._pool = GraphAppendingTracer(node.graph), ConstantPool()
        self._folder, self._names = PathChooser.around(node.graph).choose("rounded"), PathChooser()

    def replace(self, call: Call[WeightedOp], scheme: Scheme, settled: Settled | None) -> None:
        node, build, weights = call.node, StepBuilder(call.node), []
        matrices, first = call.op.rows(call), call.op.meeting_input(call)
        gain = settled.gain if settled else gain_for(scheme, [matrices[number] for number in first])
        for number, matrix in enumerate(matrices):
            rows = matrix / gain if gain is not None and number in first else matrix
            try:
                grid = settled.grids[number] if settled else weight_qparams(scheme.weight, rows)
            except ConfigError as error:
                raise ConfigError(f"{name_of(node)}: {error}") from error
            grid = table_grid(grid, rows.shape[1]) if call.op.is_table else grid
            weights.append(quantized_weight(grid.quantize(rows), grid, build, role=f"weight{number}"))
        as_proxy: Any = functools.partial(Proxy, tracer=self._tracer)
        with_proxies = replace(call, args={key: map_arg(value, as_proxy) for key, value in call.args.items()})
        previous = node.prev
        with node.graph.inserting_before(node):
            run = functools.partial(
                self._run, call, scheme, build, input_gain=build.optional_constant("gain", gain)
            )
            result = call.op.replacement(with_proxies, weights, build, run)
        for number in itertools.count():
            if (previous := previous.next) is node:
                break
            record(previous, name=f"{name_of(node)}:part{number}")
            if previous.target is operator.add and (add := call_of(previous, KernelOp)):
                record(previous, kernel=refusal(add) is None, tensor=tensor_of(node))
        _substitute(node, map_aggregate(result, operator.attrgetter("node")))

    def _run(
        self,
        call: Call[WeightedOp],
        scheme: Scheme,
        build: StepBuilder,
        kind: Any,
        inputs: Sequence[Proxy],
        count: int,
        /,
        **fields: Any,
    ) -> list[Proxy]:
        name, known = name_of(call.node), facts(call.node)
        given, made = (
            tuple(f"{stem}{i}" for i in range(n)) for stem, n in (("x", len(inputs)), ("y", count))
        )
        fields |= {"other_outputs": made[1:]} if count > 1 else {}
        fields["input_qmax"] = scheme.input_qmax if weighted_mode(scheme) == "dynamic" else None
        step = kind(name=name, inputs=given, output=made[0], **fields)
        notes = {name: StepNote(call.op.name, known.macs + known.other_macs, (), known.notes)}
        path = f"{self._folder}.{self._names.choose(safe_name(name))}"
        program = Program(given, made, (step,), {})
        self.modules[path] = Region(program, build.constants, notes, "portable", pool=self._pool)
        region: Any = self._tracer.create_proxy("call_module", path, tuple(inputs), {})
        results = [region[index] for index in range(count)]
        record(region.node, kernel=True)
        for result in results:
            record(result.node, kernel=True, tensor=known.tensor)
        return results


def _substitute(node: Node, new: Any) -> None:
    """Remove `node`. Its users read `new`, which is a node, or a tuple of those and of such tuples."""
    if isinstance(new, Node) and new.target is not operator.add:  # which is a step with a name of its own
        record(new, name=name_of(node), tensor=tensor_of(node))
    for user in list(node.users):
        if not isinstance(new, Node) and is_pick(user):
            _substitute(user, new[user.args[1]])
        else:
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: new if x is node else x)
    node.graph.erase_node(node)
