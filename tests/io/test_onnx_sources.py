"""ONNX from models that keep their class, from models too large for one file, and through torch.onnx."""

import onnx
import pytest
import torch
from torch import nn

import fxquant
from fxquant import FxQuantError
from fxquant.io.onnx import writing
from tests.eager.kept import Experts, kept, mlp, tokens
from tests.io.runtimes import in_onnx_runtime, in_openvino
from tests.support.checks import converted_on, prepared_on, sqnr
from tests.support.nets import TinyResNet, image


def matrices(path):
    return [
        tensor.data_type
        for tensor in onnx.load(path).graph.initializer
        if min(tensor.dims[:2], default=0) > 2 and len(tensor.dims) > 1
    ]


def test_a_calibrated_model_that_keeps_its_class(tmp_path):
    x, path = image(3, batch=8), tmp_path / "model.onnx"
    quantized = kept(TinyResNet(), lambda m: m(x))
    before = quantized(x)
    fxquant.export_onnx(quantized, (x,), path)
    assert len(matrices(path)) == 6 and onnx.TensorProto.FLOAT not in matrices(path)
    assert quantized(x).equal(before)
    x = image(3, 10, 12, batch=3)
    assert sqnr(quantized(x), in_onnx_runtime(path, (x,), exact=False)[0]) > 33


@pytest.mark.parametrize("model", [nn.Linear(64, 8).eval(), mlp(64, 32, 8).bfloat16()], ids=["bare", "half"])
def test_dynamic_models(model, tmp_path):
    quantized, x = fxquant.quantize_dynamic(model), tokens(4).to(next(model.parameters()).dtype)
    fxquant.export_onnx(quantized, (x,), path := tmp_path / "model.onnx")
    assert sqnr(quantized(x), in_onnx_runtime(path, (x.float(),))[0]) > 35


def test_a_language_model_with_a_tied_head(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=60, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    quantized, path = fxquant.quantize_dynamic(GPT2LMHeadModel(config).eval()), tmp_path / "model.onnx"
    call = {"input_ids": torch.randint(60, (2, 6)), "use_cache": False}
    fxquant.export_onnx(quantized, (), path, example_kwargs=call, runtime="onnxruntime")
    assert matrices(path).count(onnx.TensorProto.INT8) == 5
    ids = torch.randint(60, (3, 9))
    assert sqnr(quantized(ids).logits, in_onnx_runtime(path, (ids,), exact=False)[0]) > 30


@pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: fxquant.quantize_dynamic(Experts()), "one graph.*submodules"),
        (lambda: fxquant.quantize_dynamic(mlp(64, 8)).train(), "train mode"),
        (lambda: kept(mlp(64, 8), id, fxquant.get_default_qconfig_mapping(mode="static")), "calibrat"),
    ],
)
def test_models_without_one_graph(make, words, tmp_path):
    with pytest.raises(FxQuantError, match=words):
        fxquant.export_onnx(make(), (tokens(),), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_large_weights_go_to_a_second_file(tmp_path, monkeypatch):
    mapping = fxquant.get_default_qconfig_mapping().set_module_name("2", None)
    mapping.set_module_name("4", fxquant.get_default_qconfig(mode="weight_only", weight_bits=4))
    x, folder = tokens(), tmp_path / "first"
    quantized = converted_on(mlp(64, 128, 128, 64), (x,), mapping, "portable")
    folder.mkdir()
    fxquant.export_onnx(quantized, (x,), whole := tmp_path / "whole.onnx")
    monkeypatch.setattr(writing, "LARGEST_FILE", 2**14)
    fxquant.export_onnx(quantized, (x,), folder / "model.onnx")
    path = folder.rename(tmp_path / "moved") / "model.onnx"
    assert sorted(file.name for file in tmp_path.rglob("*.*")) == [
        "model.onnx",
        "model.onnx.data",
        "whole.onnx",
    ]
    assert path.stat().st_size < 2**14 < whole.stat().st_size
    onnx.checker.check_model(path, full_check=True)
    for run in (in_onnx_runtime, in_openvino):
        assert run(path, (x,))[0].equal(run(whole, (x,))[0])


@pytest.mark.filterwarnings("ignore")
def test_torch_onnx_writes_a_reference_model_and_points_to_export_onnx(tmp_path):
    model, x, path = mlp(64, 8), tokens(4), tmp_path / "model.onnx"
    reference = fxquant.convert_to_reference_fx(prepared_on(model, (x,)))
    torch.onnx.export(reference, (x,), path, verbose=False)
    assert sqnr(reference(x), in_onnx_runtime(path, (x,))[0]) > 60
    for quantized in (fxquant.lower_fx(reference), fxquant.quantize_dynamic(model)):
        for dynamo in (True, False) if hasattr(torch.jit, "trace") else (True,):
            with pytest.raises(Exception, match=r"Use fxquant\.export_onnx"):
                torch.onnx.export(quantized, (x,), path, dynamo=dynamo, verbose=False)
        assert sqnr(model(x), quantized(x)) > 30
