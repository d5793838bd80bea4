"""Each step's ONNX form, between random formats and with random geometry, in ONNX Runtime and OpenVINO."""

import functools
import json
import math
import os
from dataclasses import fields, replace

import onnx_ir as ir
import pytest
import torch

from fxquant import steps
from fxquant.backends.executor import Executable
from fxquant.io.onnx.assembly import IR_VERSION, guard_folding
from fxquant.io.onnx.builder import GraphBuilder
from fxquant.io.onnx.float_ops import OPSET
from fxquant.program.formats import Quant
from fxquant.program.onnx.dialects import DIALECTS
from fxquant.program.onnx.writer import StepWriter
from fxquant.program.program import Program
from fxquant.program.sizes import OPERATORS, Arithmetic, Dim
from tests.io.runtimes import in_onnx_runtime, in_openvino, with_fixed_sizes
from tests.io.samples import FIXTURES
from tests.kernels import test_layer_properties as layers
from tests.kernels import test_step_properties as others
from tests.kernels import test_transformer_properties as transformers
from tests.kernels.harness import seeded
from tests.support.checks import sqnr
from tests.support.strict import OWN_STEPS

ROUNDS = int(os.environ.get("FXQUANT_TEST_ROUNDS", "1"))


def serialized(program, constants, inputs, unsigned_weights=False, fixed_axis=None, runtime=None):
    def lengths(x):
        return [n if axis == fixed_axis else None for axis, n in enumerate(x.shape, -x.dim())]

    given = [
        ir.val(name, ir.DataType.from_numpy(x.numpy().dtype), lengths(x))
        for name, x in zip(program.inputs, inputs, strict=True)
    ]
    builder = GraphBuilder(ir.Graph(given, [], nodes=[], opset_imports={"": OPSET}, name="step"))
    dialect = DIALECTS[runtime]
    outputs = StepWriter(builder, program, constants, inputs, None, unsigned_weights, dialect).write(
        program.inputs
    )
    builder.graph.outputs.append(result := builder.values[builder.op("Identity", *outputs)])
    result.dtype = ir.DataType.FLOAT
    model = ir.Model(builder.graph, ir_version=IR_VERSION)
    if dialect.guards_openvino:
        guard_folding(model, builder)
    return ir.to_proto(model).SerializeToString()


def random_format(rng, x, name, constants, axis, gains=True):
    """A format that holds most of `x`, and its step at each element."""
    axis, gain, factor = axis or -rng.randint(1, max(x.dim(), 1)), None, torch.tensor(1.0)
    if gains and x.dim() >= -axis and rng.random() < 0.5:
        gain = f"{name}_gain"
        constants[gain] = torch.rand(x.shape[axis]) + 0.5
        factor = constants[gain].reshape(-1, *[1] * (-axis - 1))
    finite = (x * factor).nan_to_num(0, 0, 0)
    low, high = 0.9 * min(float(finite.min()), 0), 0.9 * max(float(finite.max()), 0.01)
    qmin, qmax = rng.choice([(0, 255)] * 3 + [(0, 127), (1, 255)])
    scale = (high - low) / (qmax - qmin)
    return Quant(scale, qmin + round(-low / scale), qmin, qmax, gain, axis), scale / factor


def around(rng, case):
    """The case's step in a program, with inputs that lie on their grids, and the step of its output's grid."""
    constants, formats, before, operands, inputs = dict(case.constants), {}, [], [], []
    for i, x in enumerate(case.inputs):
        plain = i == 0 and case.first_format == "plain"
        if (
            x.is_floating_point()
            and x.numel()
            and i not in case.float_inputs
            and (plain or rng.random() < 0.8)
        ):
            formats[f"q{i}"], step = random_format(rng, x, f"q{i}", constants, case.channel_axis, not plain)
            before.append(steps.Convert(name=f"in{i}", inputs=(f"x{i}",), output=f"q{i}"))
            x = (x / step).round() * step
        operands.append(f"q{i}" if f"q{i}" in formats else f"x{i}")
        inputs.append(x)
    names = tuple(f"x{i}" for i in range(len(inputs)))
    program = Program(names, ("y",), (*before, replace(case.step, inputs=tuple(operands))), formats)
    (y,) = Executable(program, constants, "portable")(inputs)
    if not y.numel() or rng.random() < 0.3:
        return program, constants, inputs, torch.tensor(0.0)
    axis = case.channel_axis if y.dim() >= -(case.channel_axis or 0) else None
    formats["y"], step = random_format(rng, y, "y", constants, axis)
    last = steps.Convert(name="out", inputs=("y",), output="z")
    return replace(program, steps=(*program.steps, last), outputs=("z",)), constants, inputs, step


def compare(rng, case, precision=1e-4, runtime=None):
    program, constants, inputs, step = around(rng, case)
    (expected,) = Executable(program, constants, "portable")(inputs)
    if not expected.numel() or not expected.isfinite().all():
        return
    unsigned = rng.random() < 0.5
    free = serialized(program, constants, inputs, unsigned, runtime=runtime)
    for model in (free, with_fixed_sizes(free, inputs)):
        (actual,) = in_onnx_runtime(model, inputs, exact=not unsigned)
        assert actual.shape == expected.shape, program
        errors, slack = (actual - expected).abs(), precision * (1 + expected.abs().max())
        assert (errors <= slack + step).all(), (float(errors.max()), [x.shape for x in inputs], program)
        assert (errors > slack).sum() <= 2 + 0.3 * errors.numel(), program  # ties may round either way


def compare_in_openvino(rng, case):
    """With fixed sizes, and with all but the channels free."""
    program, constants, inputs, step = around(rng, case)
    (expected,) = Executable(program, constants, "portable")(inputs)
    if not expected.numel() or not expected.isfinite().all() or is_beyond_openvino(case.step):
        return
    model = serialized(program, constants, inputs, unsigned_weights=True, fixed_axis=case.channel_axis)
    for source in (model, with_fixed_sizes(model, inputs)):
        (actual,) = in_openvino(source, inputs)
        assert actual.shape == expected.shape, program
        allowed = 3e-4 * (1 + expected.abs().max()) + step + rounding_on_input_grids(program, case.step)
        assert ((actual - expected).abs() <= allowed).all(), ([x.shape for x in inputs], program)


def is_beyond_openvino(step):
    """It gets 1 x 1 convs with both stride and padding wrong, as the manual says."""
    if not isinstance(step, steps.Conv | steps.ConvTranspose):
        return False
    return max(step.weight.shape[2:]) == 1 < max(step.stride) and bool(torch.tensor(step.padding).any())


def rounding_on_input_grids(program, step):
    """OpenVINO averages and clamps integers without leaving their grid. Gains here are at least a half."""
    scale = max((2 * quant.scale for name, quant in program.formats.items() if name != "y"), default=0)
    is_scaled_up = isinstance(step, steps.AvgPool) and step.divisor
    return scale * (max(math.prod(step.kernel) / step.divisor, 1) if is_scaled_up else 1)


MAKERS = [
    *(others.convert, others.activate, others.binary, others.affine, others.cat, others.pad, others.upsample),
    *(
        others.max_pool,
        others.avg_pool,
        others.adaptive_avg_pool,
        others.mean,
        others.reduce,
        others.prelu,
        others.view,
    ),
    *(transformers.layer_norm, transformers.attention, transformers.embedding),
    *(
        others.interpolate,
        others.pixel_shuffle,
        others.divide,
        transformers.rms_norm,
        transformers.group_norm,
        transformers.softmax,
    ),
]


@pytest.mark.parametrize("make", MAKERS)
def test_steps(make):
    for seed in range(15 * ROUNDS):
        rng = seeded(seed)
        compare(rng, make(rng), runtime=[None, "onnxruntime"][seed % 2])


@pytest.mark.parametrize("make", [layers.conv_case, layers.transposed_case, layers.linear_case])
@pytest.mark.parametrize("mode", ["static", "dynamic", "int16", "static16", "float"])
def test_layers(make, mode):
    for seed in range(15 * ROUNDS):
        rng = seeded(seed)
        compare(rng, make(rng, mode), precision=3e-4)


@pytest.mark.parametrize("make", [layers.conv_case, layers.transposed_case, layers.linear_case])
def test_static_layers_for_onnx_runtime(make):
    """Convs without a grid for their sums are products of windows."""
    for seed in range(30 * ROUNDS):
        rng = seeded(seed)
        compare(rng, make(rng, "static"), precision=3e-4, runtime="onnxruntime")


@pytest.mark.parametrize("make", [layers.conv_case, layers.transposed_case, layers.linear_case])
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "tensorrt"])
def test_dynamic_layers_with_a_fixed_zero_point(make, runtime):
    """They round to another grid, so they are held to the layer that rounds nothing."""
    for seed in range(8 * ROUNDS):
        case = make(seeded(seed), "dynamic")
        step = replace(case.step, inputs=("x",), input_qmax=255, input_gain=None, activation=None, bias=None)
        program, inputs = Program(("x",), ("y",), (step,), {}), case.inputs[:1]
        exact = replace(program, steps=(replace(step, mode="float"),))
        (expected,) = Executable(exact, case.constants, "portable")(inputs)
        if expected.any() and expected.isfinite().all() and not is_beyond_openvino(step):
            model = serialized(program, case.constants, inputs, True, case.channel_axis, runtime)
            run = functools.partial(in_onnx_runtime, fuses=runtime != "tensorrt")
            (actual,) = (in_openvino if runtime == "openvino" else run)(model, inputs)
            assert actual.shape == expected.shape and sqnr(expected, actual) > 28, program


@pytest.mark.parametrize("make", MAKERS)
def test_steps_in_openvino(make):
    for seed in range(6 * ROUNDS):
        rng = seeded(seed)
        compare_in_openvino(rng, make(rng))


@pytest.mark.parametrize("make", [layers.conv_case, layers.transposed_case, layers.linear_case])
@pytest.mark.parametrize("mode", ["static", "dynamic", "int16", "static16", "float"])
def test_layers_in_openvino(make, mode):
    for seed in range(6 * ROUNDS):
        rng = seeded(seed)
        compare_in_openvino(rng, make(rng, mode))


def test_every_step_and_field_has_a_form():
    known = json.loads((FIXTURES / "program_fields_v1.json").read_text())
    assert len(OWN_STEPS) >= 28
    for cls in OWN_STEPS:
        assert cls.has_hook("write_onnx")
        names = [field.name for field in fields(cls)]
        assert names == known.get(cls.__name__), "Handle the new field in its ONNX form, then list it there."


@pytest.mark.parametrize("op", OPERATORS)
def test_sizes_are_computed_at_run_time_as_python_does(op):
    negative = functools.partial(Arithmetic, "sub", 4)
    amount = Arithmetic("add", Arithmetic(op, negative(Dim("x", -1)), 3), 20)
    program = Program(
        ("x",), ("y",), (steps.Pad(name="pad", inputs=("x",), output="y", amounts=(amount, 1)),), {}
    )
    model = serialized(program, {}, [torch.zeros(2, 4)])
    for width in (2, 5, 9):
        x = torch.randn(3, width)
        assert torch.equal(in_onnx_runtime(model, [x])[0], Executable(program, {}, "portable")([x])[0])


def test_a_bias_too_large_for_int32_steps_is_kept():
    weight = steps.Weight("w", "s", (3, 2, 1))
    geometry = {"stride": (1,), "dilation": (1,), "padding": ((0, 0),)}
    conv = steps.Conv(
        name="conv", inputs=("q",), output="y", mode="static", weight=weight, bias="b", **geometry
    )
    program = Program(
        ("x",), ("y",), (steps.Convert(name="in", inputs=("x",), output="q"), conv), {"q": Quant(0.05, 128)}
    )
    values = torch.tensor([[100, -3], [0, 0], [127, 5]], dtype=torch.int8)[..., None]
    constants = {"w": values, "s": torch.tensor([1e-12, 1.0, 0.01]), "b": torch.tensor([2.0, 0.013, 0.0])}
    x = torch.randn(2, 2, 5)
    (actual,) = in_onnx_runtime(serialized(program, constants, [x]), [x])
    torch.testing.assert_close(actual, Executable(program, constants, "portable")([x])[0])
