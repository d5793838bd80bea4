"""A model's float ops as ONNX, written by torch.onnx, with one placeholder node for each region."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from fxquant.capture.boundary import Boundary
from fxquant.capture.changes import Outcome
from fxquant.capture.export.trace import PoolsInTwoAxes
from fxquant.capture.flat import ONE_TRACER_AT_A_TIME
from fxquant.capture.structure import cloned, leaves_of, parts_of
from fxquant.core.forks import no_forks
from fxquant.core.torch_private.exporting import export_settings
from fxquant.graph.model import Model
from fxquant.io.onnx.conditions import SizeChecks
from fxquant.io.onnx.conv_ranges import RangeMeter
from fxquant.io.onnx.translations import translations
from fxquant.nn.region import Region
from fxquant.program import dataflow, shapes
from fxquant.program.onnx.nodes import ExportError

OPSET = 21
"""The first with blocked and four-bit DequantizeLinear."""
DOMAIN = "fxquant"


class Placeholder(nn.Module):
    """Runs a region and notes its inputs; under torch.onnx, it leaves a node with the region's number."""

    def __init__(self, region: Region, number: int) -> None:
        super().__init__()
        self.executable, self.number = region.executable, number
        self.examples: list[torch.Tensor] = []
        self.meter: RangeMeter | None = None

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if not torch.compiler.is_exporting():
            self.examples = self.examples or list(inputs)
            return tuple((self.meter or self.executable)(inputs))
        program = self.executable.program
        known = shapes.infer(program, self.executable.constants, [x.shape for x in inputs])
        sizes = [known[name] for name in program.outputs]
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::Region",
            inputs,
            {"number": self.number},
            dtypes=dataflow.output_dtypes(program),
            shapes=sizes,
            version=1,
        )
        layouts = self.executable.output_formats(self.examples, sizes)  # a later `view` may rely on them
        return tuple(y.contiguous(memory_format=layout) for y, layout in zip(outputs, layouts, strict=True))


def with_placeholders(model: Model, checks: SizeChecks) -> tuple[Model, list[Placeholder]]:
    regions = [(path, module) for path, module in model.named_modules() if isinstance(module, Region)]
    placeholders = {path: Placeholder(region, number) for number, (path, region) in enumerate(regions)}
    checks.take_over(graph := copy.copy(model).graph)
    return model.derive(graph, model.stage, placeholders), list(placeholders.values())


class _Flat(nn.Module):
    """Tensors in and tensors out, as in ONNX."""

    def __init__(self, model: Model, boundary: Boundary, checks: SizeChecks) -> None:
        super().__init__()
        self.model, self.call, self.checks = model, boundary.traced_call, checks

    def forward(self, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self.checks.inputs = leaves
        with PoolsInTwoAxes():
            output = self.call(self.model, leaves)
        return tuple(y for y in leaves_of(_results(output)) if isinstance(y, torch.Tensor))


def write_float_ops(model: Model, boundary: Boundary, checks: SizeChecks) -> ir.Model:
    """A model in which every axis is free that the model does not fix."""
    inputs = _unique(name for key, value in boundary.arguments.items() for name in _tensor_names(value, key))
    output, stored = _results(boundary.traced_call(model, cloned(boundary.leaves())))
    outputs = _unique(iter((*_tensor_names(output, ""), *stored)), taken=inputs)
    if not outputs:
        raise ExportError("The model returns no tensor, and ONNX has no other outputs. Return tensors.")
    leaves = tuple(cloned(boundary.leaves()))

    def write(fixes_ones: bool) -> Any:
        axes = ([a for a, n in enumerate(x.shape) if not (fixes_ones and a and n == 1)] for x in leaves)
        free = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes)
        checks.terms.clear()
        with no_forks(), ONE_TRACER_AT_A_TIME, _quiet(), export_settings():
            return torch.onnx.export(
                _Flat(model, boundary, checks).eval(),
                leaves,
                dynamic_shapes=(free,),
                input_names=inputs,
                output_names=outputs,
                opset_version=OPSET,
                custom_translation_table=translations(),
                verbose=False,
            )

    try:
        # Some of torch's ops broadcast only a fixed 1, such as that of an attention mask's heads. Given a free
        # one they fail, or tie it to the length that it is broadcast to.
        written, has_ones = None, any(1 in x.shape[1:] for x in leaves)
        with contextlib.suppress(*[torch.onnx.OnnxExporterError] * has_ones):
            written = write(fixes_ones=False)
        if written is None or (has_ones and not _takes(written.model.graph, leaves)):
            written = write(fixes_ones=True)
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(
            f"torch.onnx cannot write the model's float ops: {_first_causes(error)} Export the parts on either "
            "side of that op separately, or use fxquant.save."
        ) from error
    if changed := list(written.exported_program.graph_signature.buffers_to_mutate.values()):
        raise ExportError(
            f"The model updates {changed[0].removeprefix('model.')} in every call, and an ONNX model keeps no "
            "state. Make it an input and an output."
        )
    _name_axes(written.model.graph, written.exported_program.range_constraints)
    return written.model


def _takes(graph: ir.Graph, examples: Sequence[torch.Tensor]) -> bool:
    """Whether each declared size stands for one length in the examples."""
    inputs = zip(graph.inputs, examples, strict=True)
    axes = (zip(value.shape or (), x.shape, strict=False) for value, x in inputs)
    pairs = {(str(size), length) for each in axes for size, length in each}
    return len(pairs) == len(dict(pairs))


def _results(result: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """A call's output, and by name the tensors that it only stores in its arguments, which ONNX must return."""
    if not isinstance(result, Outcome):
        return result, {}
    returned, stored = set(map(id, leaves_of(result.output))), dict[str, torch.Tensor]()
    for place, parts in zip(result.ledger.changed, result.stored, strict=True):
        for key, part in parts.items():
            if key in place.advanced():
                raise ExportError(
                    f"Each call changes the number {place.name}[{key!r}], and an ONNX model would hold the "
                    "example's for ever. Make it a tensor."
                )
            names = _tensor_names(part, "_".join(map(str, ("new", place.argument, *place.path, key))))
            tensors = (leaf for leaf in leaves_of(part) if isinstance(leaf, torch.Tensor))
            stored |= {name: x for name, x in zip(names, tensors, strict=True) if id(x) not in returned}
    return result.output, stored


def _name_axes(graph: ir.Graph, limits: Mapping[Any, Any]) -> None:
    """torch's symbols (`s77`) become numbers where the model fixes them, else `batch` or `<tensor>_<axis>`."""
    known: dict[str, int | str] = {str(s): int(r.lower) for s, r in limits.items() if r.lower == r.upper}
    for index, value in enumerate((*graph.inputs, *graph.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(
                known.setdefault(n.value, "batch" if index == axis == 0 else f"{value.name}_{axis}")
                if isinstance(n, ir.SymbolicDim) and n.value
                else n
                for axis, n in enumerate(value.shape)
            )
    # Sizes worked out from the example hold only where torch's guards do, and runtimes trust them.
    for value in (value for node in graph for value in node.outputs if not value.is_graph_output()):
        value.type = value.shape = None


def _tensor_names(value: Any, stem: str) -> Iterator[str]:
    found = parts_of(value)
    if found is None:
        yield from [stem or "output"] if isinstance(value, torch.Tensor) else []
        return
    for key, part in zip(getattr(value, "_fields", found[1]), found[1].values(), strict=True):
        name = f"{stem or 'output'}_{key}" if stem or not isinstance(key, str) else key
        yield from _tensor_names(part, name)


def _unique(names: Iterator[str], taken: Sequence[str] = ()) -> list[str]:
    chosen: list[str] = []
    for name in names:
        while name in chosen or name in taken:
            name += "_"
        chosen.append(name)
    return chosen


def _first_causes(error: BaseException) -> str:
    """torch's own message is a page of advice; the op and the reason are in the errors behind it."""
    lines = []
    while (error := error.__cause__) is not None:  # type: ignore[assignment]
        lines.append(str(error).strip().partition("\n")[0][:300].rstrip(".") + ".")
    return " ".join(lines[-2:])


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """torch.onnx warns of its own deprecations and of optional packages, which the user can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
