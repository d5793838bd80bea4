"""`export_onnx`."""

import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fxquant.capture.batches import ToInputs, as_arguments, calls_from, iterate
from fxquant.capture.boundary import Boundary
from fxquant.capture.structure import cloned
from fxquant.core.errors import CALL_FAILURES, ConfigError, InputError
from fxquant.eager.layers.marked import quantizers_in
from fxquant.graph.model import Model
from fxquant.io.files import PathLike, replacing
from fxquant.io.onnx.conditions import SizeChecks, checked
from fxquant.io.onnx.conv_ranges import RangeMeter
from fxquant.nn.region import Region
from fxquant.nn.rounding import uncalibrated_error
from fxquant.passes.lowering.lower import lower
from fxquant.program.onnx.nodes import ExportError, Nodes
from fxquant.program.onnx.writer import StepWriter
from fxquant.steps import Recurrent

_LARGEST_FILE = 2**31 - 2**20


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
) -> None:
    """Write a converted or reference model as standard QuantizeLinear / DequantizeLinear ONNX, with free axes.

    `quantize_outputs` also rounds convs' results before their residuals and activations, which ONNX Runtime
    needs to run them in integers. `calibration` is batches on which to measure those results' ranges.
    `weight_type` is "uint8", which is exact on every CPU, or "int8", which is faster but saturates on x86
    without VNNI. "auto" is "int8" with `quantize_outputs`, and else "uint8".
    """
    for package in ("onnx", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise ExportError(f"export_onnx needs the package {package}. Run: pip install onnx onnxscript")
    import onnx_ir as ir

    from fxquant.io.onnx.assembly import fill_in
    from fxquant.io.onnx.float_ops import with_placeholders, write_float_ops

    if calibration is not None and not quantize_outputs:
        raise ConfigError("calibration is only for the nodes that quantize_outputs=True adds. Pass that too.")
    if weight_type not in ("auto", "int8", "uint8"):
        raise ConfigError(f'There is no weight_type {weight_type!r}. Choose "auto", "int8" or "uint8".')
    unsigned = weight_type == "uint8" or (weight_type == "auto" and not quantize_outputs)
    args, kwargs = as_arguments(() if example_inputs is None else example_inputs)
    kwargs.update(example_kwargs or {})
    with replacing(path) as draft, torch.inference_mode(False), torch.no_grad():
        host, placeholders = with_placeholders(_converted(model), checks := SizeChecks())
        boundary = Boundary.of(host, args, kwargs)
        _run(host, "example_inputs", args, kwargs)
        if calibration is not None:
            for placeholder in placeholders:
                executable = placeholder.executable
                placeholder.meter = RangeMeter(executable.program, executable.constants)
            for index, call in enumerate(calls_from(host, iterate(calibration), to_inputs)):
                _run(host, f"calibration batch {index}", *call)

        def write_region(builder: Nodes, number: int, inputs: Sequence[str]) -> list[str]:
            region = placeholders[number]
            ranges = (region.meter.ranges if region.meter else {}) if quantize_outputs else None
            program, constants = region.executable.program, region.executable.constants
            return StepWriter(builder, program, constants, region.examples, ranges, unsigned).write(inputs)

        written = write_float_ops(host, boundary, checks)
        names = dict(zip(boundary.leaf_names(), (str(x.name) for x in written.graph.inputs), strict=True))
        fill_in(written, write_region, lambda builder, result: checked(builder, host, checks, names, result))
        stored = (value.const_value for value in written.graph.initializers.values())
        if sum(tensor.nbytes for tensor in stored if tensor is not None) > _LARGEST_FILE:
            raise ExportError(
                "The model is larger than the 2 GB that one ONNX file holds. Export it in parts."
            )
        draft.write_bytes(ir.to_proto(written).SerializeToString())


def _converted(model: nn.Module) -> Model:
    if quantizers_in(model):
        raise ConfigError(
            f"This {type(model).__name__} keeps its class, and ONNX needs one graph. Export what prepare_fx and "
            "convert_fx make of the float model, or of a part of it."
        )
    if not isinstance(model, Model) or model.stage not in ("reference", "lowered"):
        got = f"a {model.stage} model" if isinstance(model, Model) else f"a {type(model).__name__}"
        raise ConfigError(f"export_onnx needs a model from convert_fx or quantize, but got {got}.")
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
