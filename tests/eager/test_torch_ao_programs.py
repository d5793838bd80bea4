"""torch.ao's eager programs, with only the import changed."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxquant
from tests.eager.kept import assert_int8, mlp, tokens
from tests.support.checks import assert_matches, rows_of, sqnr
from tests.support.nets import conv, image, net, norm


class Stubbed(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = fxquant.QuantStub(), fxquant.DeQuantStub()
        self.conv, self.bn, self.relu, self.last = conv(32, 32), norm(32), nn.ReLU(), conv(32, 32)
        self.skip = fxquant.nn.FloatFunctional()
        self.eval()

    def forward(self, x):
        x = self.quant(x)
        return self.dequant(self.skip.add_relu(self.last(self.relu(self.bn(self.conv(x)))), x))


def modes(model):
    return {name: row.mode for name, row in rows_of(model).items() if row.macs}


@pytest.mark.parametrize("name", ["prepare", "prepare_qat", "convert", "quantize_dynamic", "fuse_modules"])
def test_the_parameters_are_torchs(name):
    theirs = inspect.signature(getattr(pytest.importorskip("torch.ao.quantization"), name)).parameters
    ours = inspect.signature(getattr(fxquant, name)).parameters
    assert list(ours)[: len(theirs)] == list(theirs)


@pytest.mark.parametrize("inplace", [False, True])
def test_the_static_recipe(inplace):
    model = Stubbed()
    fused = fxquant.fuse_modules(model, [["conv", "bn", "relu"]])
    assert isinstance(fused.bn, nn.Identity) and isinstance(model.bn, nn.BatchNorm2d)
    assert_matches(model, fused, (image(32),), 100)
    fused.qconfig = fxquant.get_default_qconfig("x86")
    prepared = fxquant.prepare(fused, inplace=inplace)
    prepared(image(32, batch=16))
    quantized = fxquant.convert(prepared, inplace=inplace)
    assert (quantized is fused) == inplace and not hasattr(quantized, "qconfig")
    assert_matches(model, quantized, (image(32),), 30)
    assert_int8(quantized, model)


def test_qconfig_attributes_choose_the_layers():
    model = nn.Sequential(mlp(64, 64, 64), nn.Linear(64, 64)).eval()
    model[0].qconfig, model[0][2].qconfig = fxquant.get_default_qconfig(mode="static"), None
    prepared = fxquant.prepare(model)
    prepared(tokens())
    assert modes(fxquant.convert(prepared)) == {"0.0": "static", "0.2": "float", "1": "float"}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (None, ["dynamic", "dynamic"]),
        ({nn.Linear}, ["dynamic", "dynamic"]),
        ({"2"}, ["float", "dynamic"]),
        ({nn.Linear: fxquant.default_dynamic_qconfig, "0": None}, ["float", "dynamic"]),
        ({"": fxquant.per_channel_dynamic_qconfig}, ["dynamic", "dynamic"]),
    ],
)
def test_the_dynamic_spec_chooses_the_layers(spec, expected):
    model = mlp(64, 128, 64)
    quantized = fxquant.quantize_dynamic(model, spec, dtype=torch.qint8)
    assert list(modes(quantized).values()) == expected
    assert_matches(model, quantized, (tokens(),), 30)
    assert type(model[2].weight) is nn.Parameter


def test_a_table_is_int8_on_request():
    model, ids = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64)).eval(), torch.randint(100, (3, 5))
    spec = {
        nn.Embedding: fxquant.float_qparams_weight_only_qconfig,
        nn.Linear: fxquant.default_dynamic_qconfig,
    }
    quantized = fxquant.quantize_dynamic(model, spec)
    assert_matches(model, quantized, (ids,), 30)
    assert_int8(quantized, model)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: fxquant.quantize_dynamic(m, mapping={nn.Linear: nn.Identity}), "swaps none"),
        (lambda m: fxquant.quantize_dynamic(m, dtype=torch.int32), "dtype=torch.int32"),
        (lambda m: fxquant.quantize_dynamic(m, {"missing"}, inplace=True), "missing"),
        (lambda m: fxquant.quantize_dynamic(m, {"0": fxquant.default_qconfig}), "needs calibration"),
        (lambda m: fxquant.prepare(m, observer_non_leaf_module_list=[nn.Sequential]), "swaps none"),
        (lambda m: fxquant.prepare(fxquant.prepare(m)), "already"),
        (lambda m: fxquant.convert(m), "needs a model from prepare"),
        (lambda m: fxquant.convert(fxquant.prepare(m), is_reference=True), "no reference model"),
        (lambda m: fxquant.fuse_modules(m, ["0", "7"], inplace=True), "cannot be fused"),
        (lambda m: fxquant.export_onnx(fxquant.prepare(m), (tokens(),), "unused.onnx"), "not converted"),
    ],
)
def test_what_cannot_be_done_is_refused_and_changes_nothing(call, words):
    model = mlp(64, 128, 64)
    before = repr(model)
    with pytest.raises(fxquant.FxQuantError, match=words):
        call(model)
    assert repr(model) == before and type(model[0].weight) is nn.Parameter


def test_training_in_place_keeps_the_optimizer_working():
    def forward(m, x, labels=None):
        return m.body(x) if labels is None else {"loss": F.cross_entropy(m.body(x), labels)}

    model, x = net(forward, body=mlp(64, 128, 8)).train(), tokens(256)
    optimizer, labels, losses = torch.optim.Adam(model.parameters(), 3e-3), x[:, :8].argmax(1), []
    assert fxquant.prepare_qat(model, inplace=True) is model
    for _ in range(40):
        optimizer.zero_grad()
        losses.append(model(x, labels)["loss"])
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4
    model.eval().apply(fxquant.disable_observer)
    quantized = fxquant.convert(model)
    assert sqnr(model(x), quantized(x)) > 55
    assert sqnr(model.apply(fxquant.disable_fake_quant)(x), quantized(x)) < 50


def test_the_qat_recipe_with_fused_batch_norms():
    model = fxquant.fuse_modules_qat(Stubbed().train(), [["conv", "bn", "relu"]])
    model.qconfig = fxquant.get_default_qat_qconfig("x86")
    prepared = fxquant.prepare_qat(model)
    means = []
    for step in range(3):
        if step == 2:
            prepared.apply(fxquant.freeze_bn_stats)
        prepared(image(32, batch=8))
        means.append(prepared.conv[1].running_mean.clone())
    assert not torch.equal(means[0], means[1]) and torch.equal(means[1], means[2])
    prepared.eval().apply(fxquant.disable_observer)
    assert_matches(prepared, fxquant.convert(prepared), (image(32),), 30)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_saves_memory_and_changes_no_gradient(reentrant):
    def forward(m, x, saves):
        return checkpoint(m.block, x, use_reentrant=reentrant) if saves else m.block(x)

    model = net(forward, block=nn.Sequential(conv(16, 16), nn.GELU(), conv(16, 16))).train()
    batches, found = [image(16).mul(scale).requires_grad_() for scale in (1, 3)], []
    for saves in (False, True):
        prepared, sizes = fxquant.prepare_qat(model), []
        for x in batches:
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t, s=sizes: s.append(t.numel()) or t, lambda t: t
            ):
                loss = prepared(x, saves).square().sum()
            loss.backward()
        found.append((sum(sizes), prepared.block[0].weight.grad, prepared.state_dict()))
    assert found[1][0] < found[0][0] / 2
    torch.testing.assert_close(found[1][1:], found[0][1:])


def test_training_warns_of_a_computed_weight():
    model = mlp(64, 64, 64)
    nn.utils.parametrizations.weight_norm(model[2])
    with pytest.warns(fxquant.FxQuantWarning, match="weight of 2 is computed"):
        prepared = fxquant.prepare_qat(model)
    prepared(tokens())
    quantized = fxquant.convert(prepared)
    assert modes(quantized) == {"0": "static", "2": "float"}
    assert_matches(model, quantized, (tokens(),), 30)


def test_a_layer_without_a_kernel_gets_a_warning_if_it_is_asked_for(recwarn):
    model = nn.ModuleDict({"pair": nn.Bilinear(8, 8, 64), "head": nn.Linear(64, 64)})
    fxquant.quantize_dynamic(model, {nn.Linear})
    assert not recwarn
    with pytest.warns(fxquant.FxQuantWarning, match="no int8 kernel for pair,"):
        fxquant.quantize_dynamic(model, {nn.Linear, nn.Bilinear})
