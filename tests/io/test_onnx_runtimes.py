"""`export_onnx(runtime=...)` for ONNX Runtime and OpenVINO, in sessions with no setting."""

import collections

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import FxQuantError, steps
from fxquant.backends.executor import Executable
from fxquant.io.onnx.saturation import without_saturation
from fxquant.program.formats import Quant
from fxquant.program.formulas import Activation
from fxquant.program.program import Program
from tests.io.runtimes import in_onnx_runtime, in_openvino, openvino_core, session, with_fixed_sizes
from tests.io.test_onnx_steps import serialized
from tests.support.checks import converted_on, sqnr
from tests.support.nets import TinyResNet, conv, image, net


def run_plainly(runtime, path, inputs):
    arrays = [x.numpy() for x in inputs]
    if runtime == "openvino":
        return torch.as_tensor(openvino_core().compile_model(path, "CPU")(arrays)[0])
    running = onnxruntime.InferenceSession(path)
    return torch.as_tensor(
        running.run(None, {x.name: a for x, a in zip(running.get_inputs(), arrays, strict=True)})[0]
    )


def kernels(runtime, path):
    """What the runtime makes of the file."""
    if runtime == "openvino":
        compiled = openvino_core().compile_model(path, "CPU").get_runtime_model()
        notes = (node.get_rt_info() for node in compiled.get_ordered_ops())
        pairs = ((note["layerType"].astype(str), note["runtimePrecision"].astype(str)) for note in notes)
        layers = ("Convolution", "FullyConnected")
        return collections.Counter(precision in ("u8", "i8") for kind, precision in pairs if kind in layers)
    session(path, optimized := path.with_name("optimized.onnx"), exact=False)
    layers = (node.op_type for node in onnx.load(optimized).graph.node)
    layers = (op for op in layers if any(word in op for word in ("Conv", "MatMul", "Gemm")))
    return collections.Counter(op.startswith(("Q", "MatMulInteger")) for op in layers)


def cnn():
    def forward(m, x):
        y = F.hardswish(m.depthwise(m.trunk.layer1(m.trunk.stem(x))))
        y = y + m.narrow(F.relu6(m.wide(y)))
        return m.last(y)

    parts = {"wide": nn.Conv2d(16, 48, 1), "narrow": nn.Conv2d(48, 16, 1), "last": conv(16, 16, stride=2)}
    return net(forward, trunk=TinyResNet(16), depthwise=conv(16, 16, groups=16), **parts)


def encoder():
    def forward(m, x):
        y = m.norm(x + m.query(x).cumsum(1))
        return m.third(F.relu(m.second(F.gelu(m.first(y)))))[:, 0]

    linears = {name: nn.Linear(64, 64) for name in ("query", "first", "second", "third")}
    return net(forward, norm=nn.LayerNorm(64), **linears)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    ("build", "mode", "shape", "other", "layers"),
    [(cnn, "static", (4, 3, 24, 24), (3, 3, 18, 21), 9), (encoder, "dynamic", (2, 9, 64), (3, 5, 64), 4)],
)
def test_every_layer_runs_in_integers_and_is_right(runtime, build, mode, shape, other, layers, tmp_path):
    model, x, path = build(), torch.randn(shape), tmp_path / "model.onnx"
    quantized = converted_on(model, (x,), fxquant.get_default_qconfig_mapping(mode=mode), "portable")
    fxquant.export_onnx(quantized, (torch.zeros(shape),), path, runtime=runtime)
    onnx.checker.check_model(path, full_check=True)
    assert [(each.key, each.value) for each in onnx.load(path).metadata_props] == [
        ("fxquant.runtime", runtime)
    ]
    assert kernels(runtime, path) == {True: layers}
    x = torch.randn(other)
    assert sqnr(model(x), run_plainly(runtime, path, (x,))) > min(sqnr(model(x), quantized(x)) - 6, 32)


def test_gates_stay_in_integers_in_onnx_runtime(tmp_path):
    def forward(m, x):
        y = F.hardswish(m.first(x))
        return m.last(y * F.hardsigmoid(m.gate(F.adaptive_avg_pool2d(y, 1))))

    model, x = (
        net(forward, first=conv(8, 8), gate=nn.Conv2d(8, 8, 1), last=conv(8, 8)),
        2 * image(8, batch=16),
    )
    model.gate.bias.data += 1
    quantized = converted_on(model, (x,), fxquant.get_default_qconfig_mapping(mode="static"), "portable")
    fxquant.export_onnx(quantized, (x,), path := tmp_path / "model.onnx", runtime="onnxruntime")
    session(path, optimized := tmp_path / "optimized.onnx", exact=False)
    assert [node.op_type for node in onnx.load(optimized).graph.node].count("QLinearMul") == 2
    assert sqnr(quantized(x), run_plainly("onnxruntime", path, (x,))) > 32


def test_bicubic_resizing_between_integer_convs(tmp_path):
    up = nn.Upsample(scale_factor=2, mode="bicubic", align_corners=True)
    model, x = nn.Sequential(conv(), up, conv()).eval(), image()
    quantized = converted_on(model, (x,), backend="portable")
    fxquant.export_onnx(quantized, (x,), path := tmp_path / "model.onnx", runtime="onnxruntime")
    assert "Resize" not in [node.op_type for node in onnx.load(path).graph.node]
    assert sqnr(quantized(x), run_plainly("onnxruntime", path, (x,))) > 32


def test_a_rotation_after_a_relu_has_negative_values():
    weight, x = steps.Weight("w", "s", (8, 64)), torch.randn(2, 5, 64)
    constants = {"w": torch.randint(-60, 60, (8, 64), dtype=torch.int8), "s": torch.ones(8)}
    relu = steps.Activate(name="relu", inputs=("x",), output="r", activation=Activation("clamp", low=0.0))
    layer = steps.Linear(
        name="fc", inputs=("r",), output="y", mode="dynamic", weight=weight, input_rotation=4
    )
    program = Program(("x",), ("y",), (relu, layer), {})
    (actual,) = in_onnx_runtime(serialized(program, constants, [x], runtime="onnxruntime"), [x])
    assert sqnr(Executable(program, constants, "portable")([x])[0], actual) > 33


def harshest(kind, channels, outputs, groups, kernel):
    """Large weights of one sign, so that nearly every pair saturates on an input of 255."""
    shape = (channels, outputs // groups) if kind is steps.ConvTranspose else (outputs, channels // groups)
    values = torch.randint(40, 128, (*shape, *kernel), dtype=torch.int8)
    rank, geometry = len(kernel), {}
    if rank:
        geometry = {
            "stride": (1,) * rank,
            "dilation": (1,) * rank,
            "groups": groups,
            "padding": ((0, 0),) * rank,
        }
    if kind is steps.ConvTranspose:
        geometry |= {"padding": (0,) * rank, "output_padding": (0,) * rank}
    weight = steps.Weight("w", "s", tuple(values.shape))
    layer = kind(name="layer", inputs=("q",), output="y", mode="static", weight=weight, **geometry)
    return layer, {"w": values, "s": torch.full((outputs,), 1 / (127 * values.numel() / outputs))}


@pytest.mark.parametrize(
    "case",
    [
        *((steps.Linear, n, 16, 1, ()) for n in (64, 33)),
        *((steps.Conv, n, 16, 1, kernel) for n in (1, 3, 6, 32) for kernel in ((3, 3), (1, 1))),
        *((steps.Conv, 12, n, groups, (3, 3)) for n, groups in ((12, 12), (24, 12), (16, 4), (12, 2))),
        *((steps.Conv, 16, 16, groups, kernel) for groups in (1, 16) for kernel in ((5,), (3, 3, 3))),
        *((steps.ConvTranspose, n, n, groups, (3, 3)) for n, groups in ((16, 1), (3, 1), (16, 16))),
    ],
    ids=str,
)
def test_no_product_saturates(case):
    """Only a CPU without VNNI shows whether the pairs are those that the kernels add."""
    layer, constants = harshest(*case)
    x = torch.ones(2, case[1], *[7] * len(case[4]))
    first, last = (
        steps.Convert(name="in", inputs=("x",), output="q"),
        steps.Convert(name="out", inputs=("y",), output="z"),
    )
    for formats in ({"q": Quant(1 / 255, 0)}, {"q": Quant(1 / 255, 0), "y": Quant(1 / 255, 0)}):
        given = Program(("x",), ("z",), (first, layer, last), formats)
        program, fitted = without_saturation(given, constants)
        (expected,) = Executable(program, fitted, "portable")([x])
        assert sqnr(Executable(given, constants, "portable")([x])[0], expected) > 25
        model = serialized(program, fitted, [x], runtime="onnxruntime")
        torch.testing.assert_close(
            in_onnx_runtime(model, [x], exact=False)[0], expected, atol=1.1 / 255, rtol=0
        )
        model = serialized(program, fitted, [x], fixed_axis=-1 - len(case[4]), runtime="openvino")
        for source in (model, with_fixed_sizes(model, [x])):
            torch.testing.assert_close(in_openvino(source, [x])[0], expected, atol=1.1 / 255, rtol=0)


def test_weights_are_trimmed_unless_int8_is_asked_for(tmp_path):
    model, x, path = nn.Sequential(nn.Linear(64, 32)).eval(), torch.randn(8, 64), tmp_path / "model.onnx"
    model[0].weight.data[0, 0] = 10  # this row's other weights are small, so it is left as it is
    model[0].weight.data[0, 1] = 0
    quantized = converted_on(model, (x,), fxquant.get_default_qconfig_mapping(mode="static"), "portable")

    def weight(**options):
        fxquant.export_onnx(quantized, (x,), path, runtime="openvino", **options)
        (values,) = (t for t in onnx.load(path).graph.initializer if list(t.dims) == [64, 32])
        return torch.tensor(onnx.numpy_helper.to_array(values)).int()

    trimmed, whole = weight(), weight(weight_type="int8")
    assert (trimmed[0::2] + trimmed[1::2]).abs().max() <= 128 < (whole[0::2] + whole[1::2]).abs().max()
    assert trimmed[:, 0].equal(whole[:, 0])


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_asymmetric_weights_do_not_saturate(runtime, tmp_path):
    model, x = nn.Sequential(conv(16, 16), nn.ReLU(), conv(16, 8)).eval(), image(16).abs()
    weight = fxquant.PerChannelMinMaxObserver.with_args(dtype=torch.qint8)
    quantized = converted_on(model, (x,), {"": fxquant.QConfig(fxquant.MinMaxObserver, weight)}, "portable")
    fxquant.export_onnx(quantized, (x,), path := tmp_path / "model.onnx", runtime=runtime, calibration=[x])
    assert sqnr(quantized(x), run_plainly(runtime, path, (x,))) > 36


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"runtime": "tvm"}, "no runtime 'tvm'"),
        ({"runtime": ["openvino"]}, "no runtime"),
        ({"runtime": "tensorrt", "weight_type": "uint8"}, "only int8"),
        ({"runtime": "tensorrt", "quantize_outputs": True}, "no rounding"),
    ],
)
def test_bad_options(options, words, tmp_path):
    with pytest.raises(FxQuantError, match=words):
        fxquant.export_onnx(converted_on(TinyResNet(), (image(3),)), (image(3),), tmp_path / "x", **options)
    assert not list(tmp_path.iterdir())
