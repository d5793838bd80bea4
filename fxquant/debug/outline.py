"""A model at any stage as one flat list of ops, with its regions opened. Every table and picture reads this."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fxquant import steps
from fxquant.core.errors import FxQuantError
from fxquant.core.qparams import BYTE_MAX, ActivationQParams
from fxquant.debug.kept import kept_layers
from fxquant.debug.parts import inside, is_kept
from fxquant.eager.graphs.fusing import LAYER
from fxquant.eager.graphs.gate import fused_parts
from fxquant.graph.edits import module_of, owner, target_of
from fxquant.graph.facts import TensorInfo, facts, name_of, tensor_of
from fxquant.graph.registry import recognise
from fxquant.nn.embedding import ReferenceEmbedding
from fxquant.nn.qat import TrainingLayer
from fxquant.nn.reference import ReferenceLayer
from fxquant.nn.region import Region, StepNote
from fxquant.nn.rounding import DynamicRounding, StaticRounding
from fxquant.observers.site import ObserverSite
from fxquant.ops.builder import measures
from fxquant.ops.weighted import weighted_mode
from fxquant.passes.planning.plan import PLAN
from fxquant.program import shapes
from fxquant.program.formats import Quant
from fxquant.program.program import Program, Step
from fxquant.program.sizes import Shape

Kind = Literal["input", "constant", "size", "observer", "rounding", "op", "output"]
_WITH_WORK = steps.Layer, steps.Weighted
_STEP_SETTINGS = ("kernel", "stride", "dilation", "padding", "groups", "amounts", "axis", "axes", "size")


@dataclass(frozen=True, kw_only=True)
class Entry:
    id: str
    """Unique in the outline; `inputs` and `fused_into` hold these."""
    name: str
    kind: Kind
    op: str
    inputs: tuple[str, ...] = ()
    shape: tuple[int, ...] | None = None
    """On the example inputs. None if the result is no tensor, or there was no example."""
    dtype: str | None = None
    scale: float | None = None
    zero_point: int | None = None
    mode: str = ""
    kernel: str = ""
    region: str = ""
    macs: int = 0
    fused: tuple[str, ...] = ()
    fused_into: str | None = None
    settings: str = ""
    notes: tuple[str, ...] = ()


def outline(model: nn.Module) -> list[Entry]:
    """The entries of each graph in `model`, in running order, and of the layers that lie in none."""
    return (_kept_entries(model) if is_kept(model) else []) + [
        _seen_from(path, entry)
        for path, graph in model.named_modules()
        if isinstance(graph, GraphModule)
        for entry in _entries(graph)
    ]


def _kept_entries(model: nn.Module) -> list[Entry]:
    """A fused graph's stand where its module's layers would."""
    graphs, layers, entries = fused_parts(model), list(kept_layers(model)), list[Entry]()
    fused = {path: [_seen_from(path, entry) for entry in _entries(graph)] for path, graph in graphs.items()}
    own = {LAYER + layer.own_name: layer for layer in layers if layer.own_name}
    covered = {note: e for each in fused.values() for e in each for note in e.notes if note in own}
    # A graph has counted its work on a real call, and the other layers' is taken to grow alike.
    growth = sum(e.macs for e in covered.values()) / max(sum(own[note].macs for note in covered), 1) or 1
    for layer in layers:
        path = next((path for path in graphs if f"{layer.name}.".startswith(f"{path}.".lstrip("."))), None)
        for entry in [] if path is None else fused.pop(path, []):
            where = f"in the graph of {path or 'the model'}"
            notes = [
                n
                for note in entry.notes
                for n in ((*own[note].notes[:-1], where) if note in own else (note,))
            ]
            entries.append(replace(entry, notes=tuple(notes)))
        if path is None or (layer.own_name and LAYER + layer.own_name not in covered):
            fields: Any = {"op": layer.op, "mode": layer.mode, "kernel": layer.kernel, "notes": layer.notes}
            macs = round(layer.macs * growth) if path is None else 0
            entries.append(Entry(id=f"{layer.name}/", name=layer.name, kind="op", macs=macs, **fields))
    return entries


def _seen_from(path: str, entry: Entry) -> Entry:
    if not path:
        return entry
    return replace(
        entry,
        id=inside(path, entry.id),
        name=inside(path, entry.name),
        inputs=tuple(inside(path, source) for source in entry.inputs),
        region=entry.region and inside(path, entry.region),
        fused=tuple(inside(path, name) for name in entry.fused),
        fused_into=entry.fused_into and inside(path, entry.fused_into),
    )


def _entries(model: GraphModule) -> Iterator[Entry]:
    nodes = {node.name: node for node in model.graph.nodes}
    hosts = {name: node.name for node in nodes.values() for name in facts(node).fused}
    ids: dict[Node, str] = {}
    kinds: dict[Node, Kind] = {}
    for node in nodes.values():
        if isinstance(region := module_of(node), Region):
            yield from _step_entries(node, region, ids)
        elif (value := picked_result(node)) is not None:
            ids[node] = f"{node.all_input_nodes[0].name}/{value}"
        else:
            ids[node], kinds[node] = node.name, _kind(node, kinds)
            entry = _node_entry(node, kinds[node])
            yield replace(
                entry,
                mode="fused" if node.name in hosts else entry.mode,
                inputs=tuple(ids[source] for source in node.all_input_nodes),
                fused=(*facts(node).folded, *(name_of(nodes[name]) for name in facts(node).fused)),
                fused_into=hosts.get(node.name),
            )


def picked_result(node: Node) -> str | None:
    """The program's name for the result, if `node` only picks one of a region's."""
    source: Any = node.args[0] if node.target is operator.getitem else None
    region = module_of(source) if isinstance(source, Node) else None
    index: Any = node.args[1] if isinstance(region, Region) else None
    return region.program.outputs[index] if isinstance(region, Region) else None


def _kind(node: Node, kinds: Mapping[Node, Kind]) -> Kind:
    if not node.op.startswith("call_"):
        return "input" if node.op == "placeholder" else "constant" if node.op == "get_attr" else "output"
    module, sources = module_of(node), node.all_input_nodes
    if isinstance(module, ObserverSite):
        return "observer"
    if isinstance(module, StaticRounding | DynamicRounding):
        return "rounding"
    from_sizes = sources and not tensor_of(node) and all(kinds.get(source) == "size" for source in sources)
    return "size" if from_sizes or measures(node) else "op"


def _node_entry(node: Node, kind: Kind) -> Entry:
    known, module = facts(node), module_of(node)
    info, grid = known.tensor, _grid(module)
    if info is None and kind == "constant" and isinstance(value := target_of(node), torch.Tensor):
        info = TensorInfo.of(value)
    return Entry(
        id=node.name,
        name=name_of(node),
        kind=kind,
        op=op_name(node) if node.op.startswith("call_") else kind,
        shape=None if info is None else info.shape,
        dtype=None if info is None else str(info.dtype).removeprefix("torch."),
        scale=None if grid is None else grid.scale,
        zero_point=None if grid is None else grid.zero_point,
        mode=_node_mode(node) if kind == "op" else "",
        kernel="torch" if kind == "op" and not known.kernel else "",
        macs=known.macs + known.other_macs,
        settings=_node_settings(node) if node.op.startswith("call_") else "",
        notes=known.notes,
    )


def op_name(node: Node) -> str:
    module = module_of(node)
    if isinstance(module, ObserverSite):
        return type(module.observer).__name__
    if isinstance(module, TrainingLayer):
        return "training layer"
    if call := recognise(node):
        return call.op.name
    if node.op == "call_method":
        return str(node.target)
    target = getattr(node.target, "overloadpacket", node.target) if module is None else type(module)
    return getattr(target, "__name__", type(target).__name__)


def _grid(module: nn.Module | None) -> ActivationQParams | None:
    if isinstance(module, ObserverSite):
        try:
            return module.qparams()
        except FxQuantError:  # no data yet, or an observer that only records
            return None
    return module.qparams if isinstance(module, StaticRounding) else None


def _node_mode(node: Node) -> str:
    plan = PLAN.get(owner(node))
    if plan is not None and (group := plan.groups.get(node.name)):
        return group.scheme.label
    if plan is not None and node.name in plan.tables:
        return weighted_mode(plan.tables[node.name])
    if isinstance(module_of(node), ReferenceEmbedding):
        return "weight_only"
    if plan is not None and facts(node).kernel:
        return "auto"  # the statistics will decide whether it reads int8
    roundings = [module_of(source) for source in node.all_input_nodes]
    if not isinstance(module_of(node), ReferenceLayer):
        return "int8" if any(isinstance(rounding, StaticRounding) for rounding in roundings) else "float"
    if isinstance(roundings[0], DynamicRounding):
        return "int16" if roundings[0].qmax > BYTE_MAX else "dynamic"
    if isinstance(roundings[0], StaticRounding):
        return "int16" if (grid := roundings[0].qparams) and grid.is_wide else "static"
    return "weight_only"


def _node_settings(node: Node) -> str:
    """A module's own description, or the arguments that are not just other nodes."""
    module = module_of(node)
    if module is not None:
        is_layer = isinstance(module, ReferenceLayer | TrainingLayer)
        is_torchs = is_layer or type(module).__module__.startswith("torch.nn.")
        return module.extra_repr() if is_torchs else ""  # another class's may differ from run to run
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: _Bare(name_of(source)))
    written = [_literal(value) for value in args if not isinstance(value, _Bare)]
    return ", ".join(written + [f"{key}={_literal(value)}" for key, value in kwargs.items()])


class _Bare(str):
    """A node's name among arguments: it is written without quotes."""


def _literal(value: Any) -> str:
    if isinstance(value, _Bare):
        return value
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_literal, value))})"
    if isinstance(value, slice):
        return ":".join("" if end is None else _literal(end) for end in (value.start, value.stop, value.step))
    if dataclasses.is_dataclass(value):
        return "?"  # a size that is computed in each call
    is_stable = value is ... or isinstance(value, int | float | str | torch.dtype | torch.device | None)
    return repr(value) if is_stable else type(value).__name__


def _step_entries(call: Node, region: Region, ids: Mapping[Node, str]) -> Iterator[Entry]:
    program, kernels = region.program, region.executable.kernels()
    sources: Any = call.args
    outer = {value: ids[source] for value, source in zip(program.inputs, sources, strict=True)}
    known = _example_shapes(region, [tensor_of(source) for source in sources])
    for step in program.steps:
        is_rounding = step.name not in region.notes
        note, quant = region.notes.get(step.name, StepNote("quantize")), program.formats.get(step.output)
        yield Entry(
            id=f"{call.name}/{step.output}",
            name=step.name,
            kind="rounding" if is_rounding else "op",
            op=note.op,
            inputs=tuple(outer.get(value, f"{call.name}/{value}") for value in dict.fromkeys(step.inputs)),
            shape=tuple(known[step.output]) if known else None,
            dtype="float32" if quant is None else "uint8",
            scale=None if quant is None or region.missing_range else quant.scale,
            zero_point=None if quant is None or region.missing_range else quant.zero_point,
            mode=step_mode(step, program),
            kernel=kernels.get(step.name, ""),
            region=name_of(call),
            # A region that was converted earlier has noted its work on another example.
            macs=step.macs(known) if note.macs and known and isinstance(step, _WITH_WORK) else note.macs,
            fused=note.fused,
            settings=_step_settings(step, quant),
            notes=note.notes,
        )


def _example_shapes(region: Region, inputs: list[TensorInfo | None]) -> Mapping[str, Shape]:
    known = [info.shape for info in inputs if info is not None]
    return shapes.infer(region.program, region.constants, known) if len(known) == len(inputs) else {}


def step_mode(step: Step, program: Program) -> str:
    weight = getattr(step, "weight", None)
    if isinstance(step, steps.Layer) and step.is_wide:
        return "int16"
    if isinstance(step, _WITH_WORK) and step.mode != "float":
        return step.mode
    if isinstance(weight, steps.Weight):
        return "float" if weight.scale is None else "weight_only"
    return "int8" if any(name in program.formats for name in (*step.inputs, step.output)) else "float"


def _step_settings(step: Step, output: Quant | None) -> str:
    written = []
    if isinstance(weight := getattr(step, "weight", None), steps.Weight):
        dtype = "float32" if weight.scale is None else f"int{weight.bits}"
        written.append(f"weight={dtype}{list(weight.shape)}")
    for key in _STEP_SETTINGS:
        value = getattr(step, key, None)
        is_usual = key in ("stride", "dilation", "groups") and value in (1, (1,), (1, 1), (1, 1, 1))
        if value is not None and not is_usual:
            written.append(f"{key}={_literal(value)}")
    if output is not None and output.gain is not None:
        written.append("output gain per channel")
    return ", ".join(written)
