"""A ResNet, a U-Net and DistilBERT: loaded in another process, and exported to other people's engines."""

import collections
import subprocess
import sys
from types import SimpleNamespace

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant import FxQuantError, export_onnx
from tests.io.runtimes import in_onnx_runtime, in_openvino, session
from tests.support.checks import converted_on, sqnr
from tests.support.nets import TinyResNet, TinyUNet, conv, image, net

IN_NEW_PROCESS = """
import pathlib, pickle, sys, torch, fxquant

folder = pathlib.Path(sys.argv[1])
runs = torch.load(folder / "runs.pt")
pickle.Unpickler = pickle.load = pickle.loads = torch.load = None
for name, (inputs, expected) in runs.items():
    output = fxquant.load(folder / f"{name}.fxq")(*inputs)
    if name == "distilbert":
        assert output.logits is output["logits"] and output.loss is None
        output = output.logits
    assert torch.equal(output, expected), name
assert not {"transformers", "torchvision", "tests", "onnx"} & sys.modules.keys()
"""


def distilbert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    sizes = {"vocab_size": 100, "dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2, "num_labels": 16}
    return DistilBertForSequenceClassification(DistilBertConfig(**sizes, initializer_range=0.1)).eval()


def sentences(batch, length):
    mask = torch.arange(length) < torch.randint(2, length + 1, (batch, 1))
    return torch.randint(100, (batch, length)), mask.long()


MODELS = {
    "resnet": (TinyResNet, lambda batch, size: (image(3, size, size + 2, batch),)),
    "unet": (TinyUNet, lambda batch, size: (image(3, size, size + 2, batch),)),
    "distilbert": (distilbert, sentences),
}


@pytest.fixture(scope="module")
def shipped():
    """Each model, with an example of batch 1 and with test inputs of other sizes."""
    torch.manual_seed(0)
    found = {}
    for name, (build, sample) in MODELS.items():
        model, batches, inputs = build(), [sample(16, 12) for _ in range(4)], sample(32, 16)
        quantized = fxquant.quantize(model, batches, to_inputs=lambda batch: batch, progress=False)
        with torch.no_grad():
            exact, own = (getattr(y := m(*inputs), "logits", y) for m in (model, quantized))
        found[name] = SimpleNamespace(
            quantized=quantized, batches=batches, example=sample(1, 12), inputs=inputs, exact=exact, own=own
        )
    return found


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def test_another_process_gives_equal_outputs_without_the_source(shipped, tmp_path):
    for name, case in shipped.items():
        fxquant.save(case.quantized, tmp_path / f"{name}.fxq")
    torch.save({name: (case.inputs, case.own) for name, case in shipped.items()}, tmp_path / "runs.pt")
    subprocess.run([sys.executable, "-c", IN_NEW_PROCESS, tmp_path], check=True)


def test_an_imported_output_class_comes_back(shipped, tmp_path):
    case = shipped["distilbert"]
    fxquant.save(case.quantized, tmp_path / "model.fxq")
    expected, actual = case.quantized(*case.inputs), fxquant.load(tmp_path / "model.fxq")(*case.inputs)
    assert type(actual) is type(expected)
    assert repr(actual) == repr(expected)
    assert torch.equal(actual[0], expected.logits)


def axes(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("name", MODELS)
def test_other_engines_run_the_export_at_other_sizes(name, shipped, path):
    case = shipped[name]
    export_onnx(case.quantized, case.example, path)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    assert axes(graph.input[0]) == (
        ["batch", "input_ids_1"] if name == "distilbert" else ["batch", 3, "x_2", "x_3"]
    )
    assert graph.output[0].name == ("logits" if name == "distilbert" else "output")
    own = sqnr(case.exact, case.own)
    assert abs(sqnr(case.exact, in_onnx_runtime(path, case.inputs, exact=False)[0]) - own) < 1
    assert sqnr(case.exact, in_openvino(path, case.inputs)[0]) > own - 3


@pytest.mark.parametrize("calibrated", [False, True])
def test_quantized_outputs_put_onnx_runtime_on_integer_convs(calibrated, shipped, path, tmp_path):
    case = shipped["resnet"]
    calibration = case.batches if calibrated else None
    export_onnx(case.quantized, case.example, path, quantize_outputs=True, calibration=calibration)
    session(path, optimized_path=tmp_path / "optimized.onnx")
    ops = collections.Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
    assert ops["QLinearConv"] >= (5 if calibrated else 4)
    assert sqnr(case.exact, in_onnx_runtime(path, case.inputs)[0]) > sqnr(case.exact, case.own) - 3


def test_weights_keep_their_bits_and_float_ops_their_place(path):
    def forward(m, x, extra):
        pooled, places = F.max_pool1d(x, 2, return_indices=True)
        y = F.max_unpool1d(m.dynamic(pooled), places, 2).cumsum(1)
        return {"scores": m.narrow(y) + extra["bias"], "count": 3}

    model = net(forward, dynamic=nn.Linear(32, 32), narrow=nn.Linear(64, 8))
    mapping = fxquant.get_default_qconfig_mapping(mode="dynamic").set_module_name(
        "narrow", fxquant.get_default_qconfig(mode="weight_only", weight_bits=4, group_size=32)
    )
    x, bias = torch.randn(2, 3, 64), torch.randn(8)
    reference = fxquant.convert_to_reference_fx(fxquant.prepare_fx(model, mapping, (x, {"bias": bias})))
    export_onnx(reference, (x,), path, example_kwargs={"extra": {"bias": bias}}, weight_type="int8")
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["x", "extra_bias", "scores"]
    stored = {(tensor.data_type, *tensor.dims) for tensor in graph.initializer}
    assert {(onnx.TensorProto.INT8, 32, 32), (onnx.TensorProto.INT4, 64, 8)} <= stored
    x = torch.randn(4, 5, 64) * torch.logspace(-1, 1, 5)[:, None]
    assert sqnr(reference(x, {"bias": bias})["scores"].detach(), in_onnx_runtime(path, (x, bias))[0]) > 55


def test_a_size_that_takes_another_branch_is_an_error(path):
    model = net(lambda m, x: m.a(x) if x.shape[-1] % 2 == 0 else m.b(x), a=conv(), b=conv())
    quantized = converted_on(model, (image(),), backend="portable")
    export_onnx(quantized, (image(),), path)
    x = image(width=12)
    assert sqnr(quantized(x), in_onnx_runtime(path, (x,))[0]) > 55
    with pytest.raises(Exception, match="captured for other input sizes"):
        in_onnx_runtime(path, (image(width=7),))


def test_what_cannot_be_exported_is_refused_and_nothing_is_written(shipped, path, tmp_path):
    def counting(m, x):
        m.calls.add_(1)
        return m.a(x) * m.calls

    stateful = net(counting, a=conv())
    stateful.register_buffer("calls", torch.zeros(1))
    case = shipped["resnet"]
    refusals = {
        "convert_fx": lambda: export_onnx(TinyResNet(), case.example, path),
        "example_inputs": lambda: export_onnx(case.quantized, (image(5),), path),
        "quantize_outputs": lambda: export_onnx(case.quantized, case.example, path, calibration=case.batches),
        "Cannot write": lambda: export_onnx(case.quantized, case.example, tmp_path / "none" / "model.onnx"),
        "calls": lambda: export_onnx(converted_on(stateful, (image(),)), image(), path),
        "digamma": lambda: export_onnx(
            converted_on(net(lambda m, x: m.a(x).digamma(), a=conv()), (image(),)), image(), path
        ),
    }
    for message, call in refusals.items():
        with pytest.raises(FxQuantError, match=message):
            call()
    assert list(tmp_path.iterdir()) == []


def test_onnx_runtime_takes_a_regions_result_times_a_reciprocal(tmp_path):
    model, x = net(lambda m, x: m.a(x) * (1 / x.size(2)), a=conv()), image()
    fxquant.export_onnx(converted_on(model, (x,)), (x,), tmp_path / "model.onnx")
    assert sqnr(model(x), in_onnx_runtime(tmp_path / "model.onnx", (x,))[0]) > 30
