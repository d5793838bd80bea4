"""`export_onnx`."""

import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fxquant.backends import trimming
from fxquant.capture.batches import Arguments, ToInputs, as_arguments, calls_from, iterate
from fxquant.capture.boundary import Boundary
from fxquant.capture.half import widened
from fxquant.capture.structure import cloned, map_leaves
from fxquant.core.errors import CALL_FAILURES, CaptureError, ConfigError, InputError
from fxquant.eager.graphs.whole import whole_graph
from fxquant.eager.layers.marked import quantizers_in
from fxquant.graph.model import Model
from fxquant.io.files import PathLike, replacing
from fxquant.io.onnx.conditions import SizeChecks, checked
from fxquant.io.onnx.conv_ranges import RangeMeter
from fxquant.io.onnx.saturation import without_saturation
from fxquant.nn.region import Region
from fxquant.nn.rounding import uncalibrated_error
from fxquant.passes.lowering.lower import lower
from fxquant.program import shapes
from fxquant.program.onnx.dialects import DIALECTS, Dialect
from fxquant.program.onnx.nodes import ExportError, Nodes
from fxquant.program.onnx.writer import StepWriter
from fxquant.steps import Recurrent


def export_onnx(
    model: nn.Module,
    example_inputs: Any,
    path: PathLike,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    quantize_outputs: bool = False,
    calibration: Iterable[Any] | None = None,
    to_inputs: ToInputs | None = None,
    weight_type: str = "auto",
    runtime: str | None = None,
) -> None:
    """Write a converted or reference model as standard QuantizeLinear / DequantizeLinear ONNX, with free axes.

    `runtime` is "onnxruntime", "openvino" or "tensorrt", and chooses the form that runs in integers there. A model
    that keeps its class is written for calls like the example's. Above 2 GB the weights go to `path` + ".data".

    `quantize_outputs` also rounds convs' results before their residuals and activations, which ONNX Runtime
    needs to run them in integers. `calibration` is batches on which to measure those results' ranges.
    `weight_type` is "uint8", which is exact on every CPU, or "int8", which is faster but saturates on x86
    without VNNI. With a `runtime`, "auto" is int8 that is trimmed so that it cannot saturate. Without one, it is
    "int8" with `quantize_outputs`, and else "uint8".
    """
    for package in ("onnx", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise ExportError(f"export_onnx needs the package {package}. Run: pip install onnx onnxscript")
    from fxquant.io.onnx import tensorrt
    from fxquant.io.onnx.assembly import fill_in
    from fxquant.io.onnx.float_ops import with_placeholders, write_float_ops
    from fxquant.io.onnx.writing import write_model

    dialect = _dialect(runtime, quantize_outputs, calibration is not None, weight_type)
    quantize_outputs = quantize_outputs or dialect.rounds_sums
    unsigned = weight_type == "uint8" or (weight_type == "auto" and not (quantize_outputs or runtime))
    args, kwargs = as_arguments(() if example_inputs is None else example_inputs)
    kwargs.update(example_kwargs or {})
    with replacing(path) as draft, torch.inference_mode(False), torch.no_grad():
        if (
            is_kept := isinstance(model, nn.Module)
            and not isinstance(model, Model)
            and bool(quantizers_in(model))
        ):
            args, kwargs = map_leaves((args, kwargs), widened)
            model = _one_graph(model, (args, kwargs))
        host, placeholders = with_placeholders(_converted(model), checks := SizeChecks())
        for placeholder in placeholders if dialect.symmetric else ():
            tensorrt.check_grids(placeholder.executable.program, placeholder.executable.constants)
        boundary = Boundary.of(host, args, kwargs)
        _run(host, "example_inputs", args, kwargs)
        if calibration is not None and quantize_outputs:
            for placeholder in placeholders:
                executable = placeholder.executable
                placeholder.meter = RangeMeter(executable.program, executable.constants)
            for index, call in enumerate(calls_from(host, iterate(calibration), to_inputs)):
                _run(host, f"calibration batch {index}", *(map_leaves(call, widened) if is_kept else call))

        def write_region(builder: Nodes, number: int, inputs: Sequence[str]) -> list[str]:
            region = placeholders[number]
            ranges = (region.meter.ranges if region.meter else {}) if quantize_outputs else None
            program, constants = region.executable.program, region.executable.constants
            if dialect.tuned and trimming.may_trim(program):
                known = shapes.infer(program, constants, [x.shape for x in region.examples])
                program = trimming.trimmed(program, {name: len(shape) for name, shape in known.items()})
            if dialect.tuned and not dialect.symmetric and weight_type == "auto":
                program, constants = without_saturation(program, constants)
            return StepWriter(builder, program, constants, region.examples, ranges, unsigned, dialect).write(
                inputs
            )

        written = write_float_ops(host, boundary, checks)
        names = dict(zip(boundary.leaf_names(), (str(x.name) for x in written.graph.inputs), strict=True))
        fill_in(
            written,
            write_region,
            lambda builder, result: checked(builder, host, checks, names, result),
            dialect.guards_openvino,
        )
        if dialect.symmetric:
            tensorrt.check_nodes(written.graph)
        if runtime is not None:
            written.metadata_props["fxquant.runtime"] = runtime
        write_model(written, path, draft)


def _dialect(runtime: str | None, quantize_outputs: bool, is_calibrated: bool, weight_type: str) -> Dialect:
    if runtime not in tuple(DIALECTS):
        raise ConfigError(f'There is no runtime {runtime!r}. Choose "onnxruntime", "openvino" or "tensorrt".')
    if is_calibrated and not (quantize_outputs or runtime):
        raise ConfigError("calibration is only for the nodes that quantize_outputs=True adds. Pass that too.")
    if weight_type not in ("auto", "int8", "uint8"):
        raise ConfigError(f'There is no weight_type {weight_type!r}. Choose "auto", "int8" or "uint8".')
    if DIALECTS[runtime].symmetric and (quantize_outputs or weight_type == "uint8"):
        raise ConfigError(
            "TensorRT takes only int8, and needs no rounding after its convs. Leave out weight_type and "
            "quantize_outputs."
        )
    return DIALECTS[runtime]


def _one_graph(model: nn.Module, example: Arguments) -> Model:
    try:
        return whole_graph(model, example)
    except CaptureError as error:
        raise ExportError(
            f"ONNX needs one graph, and this call of the {type(model).__name__} has none: "
            f"{str(error).rstrip('.')}. Export its submodules one by one."
        ) from error


def _converted(model: nn.Module) -> Model:
    if not isinstance(model, Model) or model.stage not in ("reference", "lowered"):
        got = f"a {model.stage} model" if isinstance(model, Model) else f"a {type(model).__name__}"
        raise ConfigError(f"export_onnx needs a model from quantize, convert or convert_fx, but got {got}.")
    converted = lower(model, "auto") if model.stage == "reference" else model
    for module in converted.modules():
        if isinstance(module, Region) and module.missing_range is not None:
            raise uncalibrated_error(module.missing_range)
        for step in module.program.steps if isinstance(module, Region) else ():
            if isinstance(step, Recurrent) and step.form == "packed":
                raise ExportError(
                    f"{step.name}: it takes a packed sequence, which torch.onnx cannot write. Export a model that "
                    "passes it padded sequences, or one at a time."
                )
    return converted


def _run(model: Model, what: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return model(*cloned(args), **cloned(kwargs))
    except CALL_FAILURES as error:
        raise InputError(f"The model fails on {what}: {error} Pass inputs that it can run on.") from error
