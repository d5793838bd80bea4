"""Files for TensorRT, held to its parser's documented rules and run in ONNX Runtime. TensorRT is not run.

The rules are from onnx-tensorrt's docs/operators.md for 10.15, and the reference pages of IQuantizeLayer and
IDequantizeLayer.
"""

import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import nn

import fxquant
from fxquant import FxQuantError
from tests.io.runtimes import in_onnx_runtime
from tests.io.samples import FIXTURES
from tests.support.checks import converted_on, sqnr
from tests.support.nets import TinyResNet, TinyUNet, conv, image, net

PRESET = fxquant.get_default_qconfig_mapping("tensorrt")


def check_parser_rules(path):
    """Returns how many convs and products read both operands straight from DequantizeLinear."""
    onnx.checker.check_model(path, full_check=True)
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph, layers = model.graph, 0
    assert [(opset.domain, 9 <= opset.version <= 24) for opset in model.opset_import] == [("", True)]
    constants = {tensor.name: tensor for tensor in graph.initializer}
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info, *graph.output)}
    types |= {name: tensor.data_type for name, tensor in constants.items()}
    makers = {name: node.op_type for node in graph.node for name in node.output}
    assert TensorProto.UINT8 not in types.values()
    for node in graph.node:
        quantized = [types.get(name) in (TensorProto.INT8, TensorProto.INT4) for name in node.input]
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            assert not any(quantized), node.name
        else:
            assert quantized == [node.op_type == "DequantizeLinear", False, True], node.name
            scale, zero_point = (onnx.numpy_helper.to_array(constants[name]) for name in node.input[1:])
            assert (scale > 0).all() and not zero_point.astype(int).any() and scale.shape == zero_point.shape
            assert node.input[0] in constants or scale.ndim == 0, node.name
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            layers += all(makers.get(name) == "DequantizeLinear" for name in node.input[:2])
            assert all(constants[bias].data_type == TensorProto.FLOAT for bias in node.input[2:])
    return layers


def check_export(quantized, inputs, path, layers, least_db=40):
    fxquant.export_onnx(quantized, inputs, path := path / "model.onnx", runtime="tensorrt")
    assert check_parser_rules(path) == layers
    # Unfused, as ONNX Runtime's own int8 kernels saturate on some CPUs.
    assert sqnr(quantized(*inputs), in_onnx_runtime(path, inputs, exact=False, fuses=False)[0]) > least_db


def uneven():
    """With gains, padding that depends on the size, a size read from integers, and a dead channel."""

    def forward(m, x):
        y = F.relu(m.first(x))
        z = m.second(F.pad(y, (0, y.size(3) % 3 + 1, 0, 1)))
        return m.last(F.interpolate(F.relu6(z), y.shape[2:]))

    model = net(forward, first=conv(3, 8), second=conv(8, 8, stride=2), last=conv(8, 4))
    spread = torch.logspace(-1, 1, 8)[:, None, None]
    model.first.weight.data *= spread[..., None]
    model.second.weight.data /= spread
    model.last.weight.data[0] = 0
    return model


@pytest.mark.parametrize(("build", "layers"), [(TinyResNet, 6), (TinyUNet, 4), (uneven, 3)])
def test_the_preset(build, layers, tmp_path):
    model, x = build(), image(3, 16, 16, batch=8)
    quantized = converted_on(model, (x,), PRESET, "portable")
    assert sqnr(model(x), quantized(x)) > 27
    check_export(quantized, (x,), tmp_path, layers)


def test_torch_aos_recipe(tmp_path):
    ao = pytest.importorskip("torch.ao.quantization")
    activation = ao.HistogramObserver.with_args(qscheme=torch.per_tensor_symmetric, dtype=torch.qint8)
    mapping = ao.QConfigMapping().set_global(ao.QConfig(activation, ao.default_per_channel_weight_observer))
    check_export(converted_on(TinyResNet(), (x := image(3),), mapping, "portable"), (x,), tmp_path, 6)


def test_the_preset_for_training_and_for_a_model_that_keeps_its_class(tmp_path):
    model, x = TinyResNet(), image(3)
    kept = fxquant.prepare(model, qconfig_mapping=PRESET)
    trained = fxquant.prepare_qat_fx(model.train(), fxquant.get_default_qat_qconfig_mapping("tensorrt"), (x,))
    kept(x), trained(x)
    check_export(fxquant.convert(kept), (x,), tmp_path, 6, 30)
    check_export(fxquant.convert_fx(trained.eval()), (x,), tmp_path, 6)


def test_tables_and_dynamic_and_weight_only_layers(tmp_path):
    model = nn.Sequential(nn.Embedding(20, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)).eval()
    mapping = fxquant.get_default_qconfig_mapping("tensorrt", mode="dynamic")
    mapping.set_module_name("0", fxquant.get_default_qconfig(mode="weight_only"))
    mapping.set_module_name("3", fxquant.get_default_qconfig(mode="weight_only", weight_bits=4))
    tokens = (torch.randint(20, (2, 5)),)
    check_export(converted_on(model, tokens, mapping, "portable"), tokens, tmp_path, 1, 35)


def test_the_preset_is_kept_in_json():
    stored = fxquant.QConfigMapping.from_json((FIXTURES / "tensorrt_mapping_v1.json").read_text())
    assert stored.global_qconfig == PRESET.global_qconfig != fxquant.get_default_qconfig()
    assert fxquant.QConfigMapping.from_json(PRESET.to_json()).global_qconfig == PRESET.global_qconfig


ASYMMETRIC = PRESET.global_qconfig._replace(
    weight=fxquant.PerChannelMinMaxObserver.with_args(dtype=torch.qint8)
)
WIDE = PRESET.global_qconfig._replace(activation=fxquant.MinMaxObserver.with_args(dtype=torch.int16))


@pytest.mark.parametrize(
    ("last", "mapping", "words"),
    [
        (nn.ReLU(), None, r'^0: .* not symmetric .*get_default_qconfig_mapping\("tensorrt"\)'),
        (nn.ReLU(), {"": ASYMMETRIC}, "^0: its weight has zero points"),
        (nn.ReLU(), {"": WIDE}, "^0/.* no activations of type uint16"),
        (nn.MaxPool2d(2, dilation=2), PRESET, "^1/.* no dilated pools"),
        (nn.MaxPool2d(2, return_indices=True), PRESET, "no indices of a max pool"),
    ],
)
def test_what_the_parser_would_refuse(last, mapping, words, tmp_path):
    x = image() + 2
    quantized = converted_on(nn.Sequential(conv(), last).eval(), (x,), mapping, "portable")
    with pytest.raises(FxQuantError, match=words):
        fxquant.export_onnx(quantized, (x,), tmp_path / "model.onnx", runtime="tensorrt")
    assert not list(tmp_path.iterdir())
