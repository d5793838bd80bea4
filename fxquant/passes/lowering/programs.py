"""Writes the kernel program for a set of reference nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
from torch.fx import Node

from fxquant import steps
from fxquant.graph.edits import module_of
from fxquant.graph.facts import facts, name_of, shape_of, tensor_of
from fxquant.graph.model import Model
from fxquant.graph.registry import call_of
from fxquant.graph.sharing import ConstantPool
from fxquant.nn.region import Region, StepNote
from fxquant.nn.rounding import DynamicRounding, StaticRounding
from fxquant.ops.activations import Activation
from fxquant.ops.arithmetic import Add
from fxquant.ops.base import KernelCall, KernelOp, Operands
from fxquant.ops.builder import StepBuilder
from fxquant.passes.lowering.tighten import Draft, tighten
from fxquant.passes.planning.patterns import residual_of
from fxquant.program import dataflow
from fxquant.program.formats import Quant
from fxquant.program.program import Program, Step


@dataclass(frozen=True)
class Unit:
    """One step, and the nodes that it stands for."""

    step: Step
    build: StepBuilder
    note: StepNote
    commutes: bool = False
    """With rounding."""
    results: tuple[Node, ...] = ()
    """Those that pick the step's outputs, if its own node gives a tuple."""

    @property
    def needs(self) -> list[Node]:
        """The nodes whose values or shapes the step reads, before any rounding."""
        return [unrounded(node) for node in (*self.build.reads, *self.build.measured)]


def is_rounding(node: Node) -> bool:
    return isinstance(module_of(node), StaticRounding | DynamicRounding)


def _is_format(rounding: object) -> TypeGuard[StaticRounding]:
    """Whether its result is a value of the program, in bytes. A layer does any other rounding itself."""
    return isinstance(rounding, StaticRounding) and not (rounding.qparams and rounding.qparams.is_wide)


def unrounded(node: Node) -> Node:
    return node.all_input_nodes[0] if is_rounding(node) else node


def units_of(reference: Model) -> dict[Node, Unit]:
    """Each step, under the node that gives its result."""
    calls = {node.name: call_of(node, KernelOp) for node in reference.graph.nodes if facts(node).kernel}
    absorbed = {name for node in reference.graph.nodes for name in facts(node).fused}
    units = {
        node: _opened(node, region)
        for node in reference.graph.nodes
        if facts(node).kernel and isinstance(region := module_of(node), Region)
    }
    absorbed |= {result.name for unit in units.values() for result in unit.results}
    absorbed |= {result.name for call in calls.values() if call for result in call.op.results(call)}
    for name, call in calls.items():
        if call is not None and name not in absorbed:
            fused = tuple(link for linked in facts(call.node).fused if (link := calls[linked]))
            units[(call, *fused)[-1].node] = _unit(call, fused)
    return units


def _opened(node: Node, region: Region) -> Unit:
    """The step of a `WeightedOp`'s reference form, with the names that its values have in the graph."""
    (step,), build = region.program.steps, StepBuilder(node)
    picked = {user.args[1]: user.name for user in node.users}
    first, *others = (picked.get(index, f"{node.name}:{index}") for index in range(len(step.output_names)))
    sources: Any = node.args
    build.reads, build.constants = list(sources), region.constants
    names: Any = {"inputs": tuple(source.name for source in sources), "output": first}
    names |= {"other_outputs": tuple(others)} if others else {}
    return Unit(replace(step, **names), build, region.notes[step.name], results=tuple(node.users))


def _unit(call: KernelCall, fused: tuple[KernelCall, ...]) -> Unit:
    build = StepBuilder(call.node)
    step, result = call.op.step(call, build), call.node
    if isinstance(step, steps.Layer):
        rounding = module_of(build.reads[0])
        if _is_format(rounding):
            step = replace(step, mode="static")
        elif isinstance(rounding, StaticRounding | DynamicRounding):
            gain = build.optional_constant("input_gain", rounding.gain)
            step = replace(step, inputs=(unrounded(build.reads[0]).name,), input_gain=gain)
            if isinstance(rounding, StaticRounding):
                step = replace(step, mode="static16", input_grid=rounding.qparams)
            else:
                step = replace(
                    step, mode="dynamic", input_qmax=rounding.qmax, input_rotation=rounding.rotation
                )
    for link in fused:
        if isinstance(link.op, Add):
            step = replace(step, inputs=(*step.inputs, build.value(residual_of(link, result))))
        elif isinstance(link.op, Activation):
            step = replace(step, activation=link.op.activation(link))  # type: ignore[call-arg]
        step, result = replace(step, output=link.node.name), link.node
    commutes = call.op.operands is Operands.COMMUTE
    return Unit(step, build, _note(call, fused), commutes, tuple(call.op.results(call)))


def build_region(
    units: Sequence[Unit], inputs: Sequence[Node], outputs: Sequence[Node], backend: str, pool: ConstantPool
) -> Region:
    draft = Draft(outputs={node.name for node in outputs})
    lacking_ranges = []
    for unit in units:
        for index, node in enumerate(unit.build.reads):
            rounding = module_of(node)
            if _is_format(rounding) and node.name not in draft.formats:
                name = f"{unit.step.name}:in{index or ''}"
                draft.formats[node.name] = _format(node, rounding, draft.constants)
                draft.steps.append(steps.Convert(name=name, inputs=(unrounded(node).name,), output=node.name))
                lacking_ranges += [] if rounding.has_range else [rounding.name]
        draft.steps.append(unit.step)
        draft.constants.update(unit.build.constants)
        draft.measured.update(node.name for node in unit.build.measured)
        if unit.commutes:
            draft.commuting.add(unit.step.output)
    tighten(draft)
    program = Program(
        inputs=tuple(node.name for node in inputs),
        outputs=tuple(node.name for node in outputs),
        steps=tuple(draft.steps),
        formats=draft.formats,
        channels_last=any(map(_is_channels_last, outputs)) and not any(map(_is_channels_last, inputs)),
    )
    notes = {
        unit.step.name: replace(unit.note, fused=(*draft.folded.get(unit.step.name, ()), *unit.note.fused))
        for unit in units
    }
    return Region(program, draft.constants, notes, backend, next(iter(lacking_ranges), None), pool)


def _format(node: Node, rounding: StaticRounding, constants: dict[str, torch.Tensor]) -> Quant:
    grid = rounding.qparams
    if grid is None:
        return Quant(1.0, 0)  # never used: the region refuses to run until it is given ranges
    if rounding.gain is None:
        return Quant(grid.scale, grid.zero_point, grid.qmin, grid.qmax)
    constants[f"{node.name}_gain"] = rounding.gain
    return Quant(grid.scale, grid.zero_point, grid.qmin, grid.qmax, f"{node.name}_gain", rounding.axis)


def wrongly_channels_last(program: Program, inputs: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """A program gives all its images one layout. These are not channels-last in float, and a `view` may follow."""
    if not (program.channels_last or any(map(_is_channels_last, inputs))):
        return []
    images = (node for node in outputs if node.name in dataflow.image_values(program))
    plain = (node for node in images if len(shape_of(node)) in (4, 5) and not _is_channels_last(node))
    return list(filter(_has_layouts, plain))


def _has_layouts(image: Node) -> bool:
    """With one channel or one pixel, both layouts are the same."""
    _, channels, *sides = shape_of(image)
    return channels > 1 and max(sides) > 1


def _is_channels_last(node: Node) -> bool:
    info = tensor_of(node)
    return info is not None and info.channels_last


def _note(call: KernelCall, links: Sequence[KernelCall]) -> StepNote:
    nodes = [each.node for each in (call, *links)]
    known = facts(nodes[0])
    fused = (*known.folded, *map(name_of, nodes[1:]))
    notes = tuple(note for node in nodes for note in facts(node).notes)
    return StepNote(call.op.name, known.macs + known.other_macs, fused, notes)
